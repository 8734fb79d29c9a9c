//! Queues that are not what they seem.

use std::thread;

use streampool_pool::backend::{DefaultQueue, Driver};
use streampool_pool::{On, QueueOptions, Request};
use streampool_sim::Call;

use crate::{MIB, Rig, stalled};

#[test]
fn a_declared_use_on_a_busy_queue_reads_the_old_contents() {
    for limit in [MIB * 1024, MIB * 2] {
        let rig = Rig::new(stalled(), |pool| pool.limit(limit));
        let [a, b] = rig.queues();
        let block = rig.alloc_filled(&a, 2 * MIB, 1);
        b.wait(&a.record().unwrap()).unwrap();
        let mut seen = 0;
        // SAFETY: `seen` outlives the copy, which is run below.
        unsafe { rig.sim.driver(0).download(b.raw(), &raw mut seen, block.ptr, 1).unwrap() };
        rig.pool.record_use(&b, block.ptr).unwrap();
        rig.free(&a, block);
        rig.alloc_filled(&a, 2 * MIB, 2);
        rig.sim.run(&a);
        rig.sim.run(&b);
        assert_eq!((seen, rig.sim.host_waits()), (1, 0));
    }
}

#[test]
fn per_thread_default_streams_are_told_apart() {
    for (ids, freed_by_a_third) in [(true, false), (true, true), (false, false), (false, true)] {
        let rig = Rig::new(stalled().stream_ids(ids), |pool| pool);
        let handle = rig.sim.driver(0).default_queue(DefaultQueue::PerThread).unwrap();
        let own = || On::per_thread(&rig.device).unwrap();
        let (first, written) = thread::scope(|scope| {
            let first = scope.spawn(|| {
                let block = rig.alloc(handle, MIB);
                let written = own().record().unwrap();
                if !freed_by_a_third {
                    rig.free(handle, block);
                }
                (block, written)
            });
            first.join().unwrap()
        });
        if freed_by_a_third {
            let free = || own().wait(&written).map(|()| rig.free(handle, first)).unwrap();
            thread::scope(|scope| drop(scope.spawn(free)));
        }
        let second = rig.cycle(handle, MIB);
        assert!(!second.overlaps(first));
        assert!(!ids || rig.alloc(handle, MIB).overlaps(second), "one thread reuses its own");
    }
}

#[test]
fn a_recycled_handle_does_not_inherit_pending_frees() {
    for ids in [true, false] {
        let rig = Rig::new(stalled().stream_ids(ids), |pool| pool);
        let old = rig.sim.create_stream(0);
        let first = rig.cycle(old, MIB);
        // SAFETY: the test has only device memory.
        unsafe { rig.sim.destroy_stream(old) };
        let new = rig.sim.create_stream(0);
        assert_eq!(new, old);
        assert!(!rig.alloc(new, MIB).overlaps(first));
    }
}

#[test]
fn a_forgotten_declaration_is_reported_with_both_uses() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [a, b] = rig.queues();
    let block = rig.alloc(&a, 4096);
    b.wait(&a.record().unwrap()).unwrap();
    rig.sim.kernel(&b, block.ptr, block.len);
    rig.free(&a, block);
    rig.alloc(&a, 4096);
    let report = rig.sim.take_violations().remove(0).to_string();
    assert!(report.starts_with("Race: `allocated`") && report.contains("`kernel`"), "{report}");
}

#[test]
fn a_wait_that_another_thread_adds_during_a_free_does_not_stand_for_a_use() {
    for _ in 0..20 {
        let rig = Rig::new(stalled(), |pool| pool);
        let [home, shared, user, last] = rig.queues();
        let block = rig.alloc(&home, 2 * MIB);
        let ready = home.record().unwrap();
        [&shared, &user].iter().for_each(|queue| queue.wait(&ready).unwrap());
        rig.sim.kernel(&user, block.ptr, block.len);
        // SAFETY: the queue outlives the handle.
        let used = unsafe { On::bare(&rig.device, user.raw()) };
        rig.pool.record_use(used, block.ptr).unwrap();
        let after_use = used.record().unwrap();
        // The free records an event on each of these, which keeps it busy for a while.
        let eager = || rig.device.create_queue_with(QueueOptions::new().late_fences(false));
        let idle: Vec<_> = (0..500).map(|_| eager().unwrap()).collect();
        idle.iter().for_each(|queue| rig.pool.record_use(queue, block.ptr).unwrap());

        let records = rig.sim.calls(Call::Record);
        rig.sim.freed(block.ptr);
        thread::scope(|scope| {
            // SAFETY: the queue follows the allocation, and the other use is declared.
            scope.spawn(|| unsafe { rig.pool.free_raw(&shared, block.ptr).unwrap() });
            while rig.sim.calls(Call::Record) == records {
                thread::yield_now();
            }
            let before_the_wait = shared.record().unwrap();
            shared.wait(&after_use).unwrap();
            before_the_wait.synchronize().unwrap();
        });
        idle.iter().for_each(|queue| _ = rig.sim.run(queue));
        rig.alloc(&last, 2 * MIB);
    }
}

/// A search of the whole heap begins by asking the driver about other queues' frees.
#[test]
fn aligned_requests_and_frees_already_waited_for_need_no_search() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [a, b] = rig.queues();
    let blocks: Vec<_> = (0..200).map(|_| rig.alloc(&a, 2 * MIB)).collect();
    b.wait(&a.record().unwrap()).unwrap();
    blocks.iter().step_by(2).for_each(|&block| rig.free(&b, block));
    a.wait(&b.record().unwrap()).unwrap();
    let aligned = || rig.pool.alloc_raw(&a, Request::new(256).alignment(1024)).unwrap();
    aligned();

    let calls = rig.sim.total_calls();
    for _ in 0..90 {
        rig.alloc(&a, 2 * MIB);
        assert!(aligned().addr().is_multiple_of(1024));
    }
    assert_eq!(rig.sim.total_calls(), calls);
}

#[test]
fn a_use_with_no_late_fences_gets_its_event_at_the_free() {
    let rig = Rig::new(stalled(), |pool| pool.limit(2 * MIB));
    let [home] = rig.queues();
    let user = rig.device.create_queue_with(QueueOptions::new().late_fences(false)).unwrap();
    let block = rig.alloc(&home, 2 * MIB);
    rig.pool.record_use(&user, block.ptr).unwrap();
    rig.free(&home, block);
    // A collective that waits for `home`, and that a late event would sit behind.
    let _collective = rig.sim.hold(&user);
    rig.alloc(&home, 2 * MIB);
    assert!(rig.sim.run(&home), "deadlock");
}

#[test]
fn a_stalled_queues_events_stay_few_and_are_seldom_polled() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    (0..2000).for_each(|_| drop(queue.record().unwrap()));
    assert!(rig.sim.usage().events <= 300, "{:?}", rig.sim.usage());
    assert!(rig.sim.calls(Call::IsComplete) <= 100);
}
