//! Which graph a block belongs to, and what an announcement holds off.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use streampool_pool::backend::{DefaultQueue, Driver};
use streampool_pool::{Backing, Error, Event, GraphMemory, Misuse, On, QueueOptions};
use streampool_sim::CaptureMode::{Global, Relaxed};
use streampool_sim::{Call, Sim};

use crate::{MIB, Rig, Target, replay, stalled};

#[test]
fn a_use_declared_before_a_capture_covers_the_graph() {
    for late in [true, false] {
        let rig = Rig::new(Sim::builder(), |pool| pool);
        let ([home], memory) = (rig.queues(), GraphMemory::new(&rig.device));
        let user = rig.device.create_queue_with(QueueOptions::new().late_fences(late)).unwrap();
        let block = rig.alloc(&home, 8 * MIB);
        rig.device.synchronize().unwrap();
        rig.pool.record_use(&user, block.ptr).unwrap();
        let graph = rig.capture(&memory, &user, Global, || {
            rig.sim.kernel(&user, block.ptr, block.len);
            let records = rig.sim.calls(Call::Record);
            rig.free(&home, block);
            assert_eq!(rig.sim.calls(Call::Record), records + 1, "only its own queue gets one");
        });
        rig.device.synchronize().unwrap();
        assert!(!rig.alloc(&home, 8 * MIB).overlaps(block));
        replay(&graph, &user);
    }
}

#[test]
fn a_use_declared_in_a_capture_covers_the_queues_work_before_it() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([home, user], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let block = rig.alloc(&home, 8 * MIB);
    user.wait(&home.record().unwrap()).unwrap();
    rig.sim.kernel(&user, block.ptr, block.len);
    let declare = || rig.pool.record_use(&user, block.ptr).unwrap();
    drop(rig.capture(&memory, &user, Global, declare));
    // With no replay, the graph's end says nothing of that kernel.
    memory.release(&home).unwrap();
    rig.free(&home, block);
    home.synchronize().unwrap();
    assert!(!rig.alloc(&home, 8 * MIB).overlaps(block));
}

#[test]
fn a_block_of_another_graph_is_from_outside() {
    for released in [false, true] {
        let rig = Rig::new(stalled(), |pool| pool);
        let ([home, user], [first, second]) =
            (rig.queues(), [(); 2].map(|()| GraphMemory::new(&rig.device)));
        let mut buffer = None;
        rig.capture(&first, &home, Global, || buffer = rig.pool.alloc(&home, MIB).ok());
        if released {
            first.release(&home).unwrap();
            rig.device.synchronize().unwrap();
        }
        rig.capture(&second, &home, Global, || {
            let moved = buffer.as_mut().unwrap().move_to(&user);
            assert!(matches!(moved, Err(Error::Misuse(Misuse::Capturing(_)))), "{moved:?}");
        });
    }
}

#[test]
fn graph_memory_that_was_never_used_goes_with_no_driver_call() {
    let rig = Rig::new(stalled(), |pool| pool);
    let (memory, stream) = (GraphMemory::new(&rig.device), rig.sim.create_stream(0));
    // A device-wide event would end this capture, which the pool has not seen.
    rig.begin_capture(stream, Global);
    drop(memory);
    assert!(rig.sim.end_capture(stream).is_some());
}

#[test]
fn a_capture_moves_only_its_own_buffers_to_another_queue() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([trunk, branch], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let mut outside = rig.pool.alloc(&trunk, MIB).unwrap();
    rig.capture(&memory, &trunk, Global, || {
        assert!(matches!(outside.move_to(&branch), Err(Error::Misuse(Misuse::Capturing(_)))));
        let mut inside = rig.pool.alloc(&trunk, MIB).unwrap();
        inside.move_to(&branch).unwrap();
        inside.move_to(&trunk).unwrap();
    });
    assert_eq!(outside.queue(), Some(&trunk));
}

#[test]
fn captures_at_one_time_each_have_their_own_memory() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([a, b], memories) = (rig.queues(), [(); 2].map(|()| GraphMemory::new(&rig.device)));
    rig.capture(&memories[0], &a, Relaxed, || {
        rig.capture(&memories[1], &b, Relaxed, || {
            rig.cycle(&a, 8 * MIB);
            rig.alloc(&b, 4 * MIB);
        });
    });
    assert_eq!(rig.pool.stats().graph_owned, 12 * MIB);
    memories[0].release(&a).unwrap();
    assert_eq!(rig.pool.stats().graph_owned, 4 * MIB);
}

#[test]
fn an_announcement_that_ends_leaves_another_with_the_same_memory() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([a, b], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let _graph = rig.capture(&memory, &a, Relaxed, || {
        drop(memory.announce(&b).unwrap());
        rig.cycle(&a, 8 * MIB);
    });
    memory.release(&a).unwrap();
    assert_eq!(rig.pool.stats().graph_owned, 0);
}

#[test]
fn graphs_that_share_memory_reuse_it_across_queues() {
    let rig = Rig::new(stalled(), |pool| pool.limit(8 * MIB));
    let (queues, memory) = (rig.queues::<2>(), GraphMemory::new(&rig.device));
    for queue in [&queues[0], &queues[1], &queues[0]] {
        let graph = rig.capture(&memory, queue, Global, || _ = rig.cycle(queue, 8 * MIB));
        replay(&graph, &queues[0]);
    }
}

#[test]
fn a_branch_of_a_capture_reuses_only_what_it_is_ordered_after() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([trunk, branch], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let graph = rig.capture(&memory, &trunk, Global, || {
        let before = rig.cycle(&trunk, 8 * MIB);
        let fork = trunk.record().unwrap();
        assert!(matches!(fork.is_complete(), Err(Error::Misuse(Misuse::Capturing(_)))));
        branch.wait(&fork).unwrap();
        assert!(rig.alloc(&branch, 8 * MIB).overlaps(before));
        let after = rig.cycle(&trunk, 8 * MIB);
        assert!(!rig.alloc(&branch, 8 * MIB).overlaps(after));
        trunk.wait(&branch.record().unwrap()).unwrap();
    });
    replay(&graph, &trunk);
}

#[test]
fn per_thread_streams_in_one_capture_are_told_apart() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([origin], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let handle = rig.sim.driver(0).default_queue(DefaultQueue::PerThread).unwrap();
    let branch = |fork: &Event| {
        handle.on(&rig.device).wait(fork).unwrap();
        let block = rig.cycle(handle, 8 * MIB);
        origin.wait(&handle.on(&rig.device).record().unwrap()).unwrap();
        block
    };
    thread::scope(|scope| {
        let ((send, taken), (_end, ended)) = (mpsc::channel(), mpsc::channel::<()>());
        rig.capture(&memory, &origin, Relaxed, || {
            let fork = origin.record().unwrap();
            let own = branch(&fork);
            scope.spawn(move || {
                send.send(branch(&fork)).unwrap();
                // Its stream ends with it, and must outlast the capture.
                _ = ended.recv();
            });
            assert!(!taken.recv().unwrap().overlaps(own));
        });
    });
}

#[test]
fn memory_is_not_released_while_a_capture_is_announced() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([origin, other], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let _announced = memory.announce(&origin).unwrap();
    assert!(matches!(memory.release(&other), Err(Error::Misuse(Misuse::Capturing(_)))));
}

#[test]
fn a_free_with_no_queue_gets_its_event_when_the_capture_ends() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let buffer = rig.pool.alloc_sync(8 * MIB).unwrap();
    let ptr = buffer.ptr();
    rig.capture(&memory, &queue, Global, || drop(buffer));
    rig.sim.run_all();
    assert_eq!(rig.alloc(&queue, 8 * MIB).ptr, ptr);
}

#[test]
fn the_legacy_stream_gets_no_event_for_a_free_during_a_capture() {
    let rig = Rig::new(stalled(), |pool| pool);
    let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let legacy = rig.device.default_queue().unwrap();
    let _announced = memory.announce(&queue).unwrap();
    let records = rig.sim.calls(Call::Record);
    rig.cycle(&legacy, MIB);
    assert_eq!(rig.sim.calls(Call::Record), records);
}

#[test]
fn an_announcement_waits_for_a_synchronisation_in_progress() {
    for by_the_pools_thread in [false, true] {
        let rig = Rig::new(Sim::builder().device_events(false), |pool| pool);
        let ([held, origin], memory) = (rig.queues(), GraphMemory::new(&rig.device));
        let ptr = rig.pool.alloc_raw(On::no_queue(), MIB).unwrap();
        thread::scope(|scope| {
            let hold = rig.sim.hold(&held);
            scope.spawn(|| match by_the_pools_thread {
                // SAFETY: the block has no work.
                true => unsafe { rig.pool.free_raw(On::no_queue(), ptr).unwrap() },
                false => rig.device.synchronize().unwrap(),
            });
            while rig.sim.host_waits() == 0 {
                thread::yield_now();
            }
            let announcing = scope.spawn(|| drop(memory.announce(&origin).unwrap()));
            thread::sleep(Duration::from_millis(50));
            assert!(!announcing.is_finished());
            drop(hold);
        });
    }
}

#[test]
fn an_export_during_a_capture_is_refused_where_it_can_have_no_event() {
    let rig = Rig::new(stalled(), |pool| pool.shareable(true));
    let ([origin, other], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let (block, legacy) = (rig.alloc(&other, MIB), rig.device.default_queue().unwrap());
    rig.device.synchronize().unwrap();
    // SAFETY: no buffer owns the block, and its allocation has finished.
    let export = |queue| unsafe { rig.pool.export_raw(queue, block.ptr) };
    rig.capture(&memory, &origin, Global, || {
        export(&other).unwrap();
        for queue in [&origin, &legacy] {
            assert!(matches!(export(queue), Err(Error::Misuse(Misuse::Capturing(_)))));
        }
    });
}

#[test]
fn a_capture_that_runs_out_frees_no_slab() {
    let rig = Rig::new(stalled(), |pool| pool.backing(Backing::Slabs).limit(64 * MIB));
    let stream = rig.sim.create_stream(0);
    rig.cycle(stream, 32 * MIB);
    rig.device.synchronize().unwrap();
    rig.begin_capture(stream, Global);
    rig.refusal(stream, 48 * MIB);
    assert!(rig.sim.end_capture(stream).is_some());
}

#[test]
fn debugging_modes_leave_a_capture_valid() {
    for mode in ["check=true", "passthrough=true"] {
        let rig = Rig::new(stalled(), |pool| pool.settings(mode).unwrap());
        let (captured, other) = (rig.sim.create_blocking_stream(0), rig.sim.create_stream(0));
        let legacy = rig.device.default_queue().unwrap();
        let blocks = [rig.alloc(other, MIB), rig.alloc(&legacy, MIB), rig.alloc(captured, MIB)];
        rig.device.synchronize().unwrap();
        rig.begin_capture(captured, Relaxed);
        let fills = rig.sim.calls(Call::Fill);
        rig.free(captured, blocks[2]);
        rig.sim.freed(blocks[1].ptr);
        // SAFETY: its work has finished.
        unsafe { rig.pool.free_raw(&legacy, blocks[1].ptr).unwrap() };
        assert_eq!(rig.sim.calls(Call::Fill), fills, "{mode}");
        rig.free(other, blocks[0]);
        assert_eq!(rig.sim.calls(Call::Fill) > fills, mode == "check=true");
        assert!(rig.sim.end_capture(captured).is_some(), "{mode}");
    }
}
