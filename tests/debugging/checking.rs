//! Guards and poison.

use streampool::backend::DriverErrorKind;
use streampool::sim::{CaptureMode, Fault, Sim};
use streampool::{DevicePtr, GraphMemory, On, Order, Queue, QueueOptions, Request};

use crate::Rig;

const CHECK: &str = "check=true";
const POISON: u8 = 0xff;

fn read(queue: &Queue, ptr: DevicePtr, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: callers pass a live block of at least `len` bytes.
    unsafe { queue.read(ptr, &mut bytes) }.unwrap();
    bytes
}

#[test]
fn an_overrun_is_reported_with_its_offset_and_a_full_write_is_not() {
    for rig in Rig::both(CHECK) {
        let [queue] = rig.queues();
        for size in [1, 256, 1000, 1 << 20, (4 << 20) + 3] {
            for past in [None, Some(0), Some(255)] {
                let mut buffer = rig.pool.alloc(&queue, Request::new(size).zeroed()).unwrap();
                let ptr = buffer.ptr();
                assert_eq!(rig.pool.find(ptr).unwrap().usable_size, size);
                buffer.fill(1).unwrap();
                // SAFETY: the overrun stays within the block's guard bytes.
                past.inspect(|past| unsafe { queue.fill(ptr.offset(size + past), 1, 1) }.unwrap());
                drop(buffer);
                queue.synchronize().unwrap();
                assert_eq!(rig.overruns(), Vec::from_iter(past.map(|it| (ptr, size, size + it))));
            }
        }
        drop(queue);
        rig.finish();
    }
}

#[test]
fn every_way_to_free_checks_and_poisons() {
    for rig in Rig::both(CHECK) {
        let ([own, other], pool) = (rig.queues(), &rig.pool);
        let unordered = QueueOptions::new().order(Order::OutOfOrder);
        let unordered = rig.device.create_queue_with(unordered).unwrap();
        let peer = rig.device.platform().device(1).unwrap().create_queue().unwrap();
        // SAFETY: `other` outlives the case.
        let bare = unsafe { On::bare(&rig.device, other.raw()) };
        for way in 0..8 {
            let ptr = pool.alloc_raw(if way == 7 { On::no_queue() } else { (&own).into() }, 100);
            let ptr = ptr.unwrap();
            // SAFETY: the overrun stays within the block's guard bytes.
            unsafe { own.fill(ptr, 1, 101) }.unwrap();
            let written = [own.record().unwrap()];
            match way {
                // SAFETY: the block was written on this queue.
                0 => unsafe { pool.free_raw(&own, ptr) },
                // SAFETY: the free waits for the write.
                1 => unsafe { pool.free_raw_after(&other, ptr, &written) }.map(drop),
                // SAFETY: as above.
                2 => unsafe { pool.free_raw_after(bare, ptr, &written) }.map(drop),
                // SAFETY: as above.
                3 => unsafe { pool.free_raw_after(&unordered, ptr, &written) }.map(drop),
                // SAFETY: as above.
                4 => unsafe { pool.free_raw_after(&peer, ptr, &written) }.map(drop),
                // SAFETY: the write has finished.
                5 => own.synchronize().and_then(|()| unsafe { pool.free_idle(ptr) }),
                // SAFETY: the free follows all work on the device.
                _ => unsafe { pool.free_raw(On::no_queue(), ptr) },
            }
            .unwrap();
            rig.device.synchronize().unwrap();
            assert_eq!(rig.overruns(), [(ptr, 100, 100)], "{way}");
            assert_eq!(read(&own, ptr, 100), [POISON; 100], "{way}");
            peer.synchronize().unwrap();
        }
        drop((own, other, unordered, peer));
        rig.finish();
    }
}

#[test]
fn poison_comes_after_earlier_work_and_before_later_work() {
    for rig in Rig::both(CHECK) {
        let [queue] = rig.queues();
        let [mut freed, before, after] = [(); 3].map(|()| rig.pool.alloc(&queue, 64).unwrap());
        let ptr = freed.ptr();
        freed.fill(7).unwrap();
        // SAFETY: the block is live, and only this queue uses it.
        unsafe { queue.copy(before.ptr(), ptr, 64) }.unwrap();
        drop(freed);
        // SAFETY: the pool keeps the freed block's memory, and this reads its poison on purpose.
        unsafe { queue.copy(after.ptr(), ptr, 64) }.unwrap();
        let mut next = rig.pool.alloc(&queue, 64).unwrap();
        next.fill(9).unwrap();
        let seen = [&before, &after, &next].map(|buffer| read(&queue, buffer.ptr(), 64));
        assert_eq!((next.ptr(), seen), (ptr, [7, POISON, 9].map(|byte| vec![byte; 64])));
    }
}

#[test]
fn a_declared_use_is_waited_for_by_neither_the_host_nor_the_freeing_queue() {
    let rig = Rig::stalled(Sim::builder(), CHECK);
    let ([own, user], sim) = (rig.queues(), rig.sim());
    let (mut block, copy) = (rig.pool.alloc(&own, 64).unwrap(), rig.pool.alloc(&user, 64).unwrap());
    let ptr = block.ptr();
    block.fill(7).unwrap();
    user.wait(&own.record().unwrap()).unwrap();
    let held = sim.hold(&user);
    block.record_use(&user).unwrap();
    // SAFETY: both blocks are live, and the use is declared.
    unsafe { user.copy(copy.ptr(), ptr, 64) }.unwrap();
    // SAFETY: the overrun stays within the block's guard bytes.
    unsafe { user.fill(ptr.offset(70), 0, 1) }.unwrap();
    drop(block);
    let mut next = rig.pool.alloc(&own, 64).unwrap();
    next.fill(9).unwrap();
    assert!(sim.run(&own) && next.ptr() != ptr);
    sim.run_all();
    assert_eq!((sim.host_waits(), rig.overruns()), (0, vec![]));

    drop(held);
    rig.device.synchronize().unwrap();
    assert_eq!(rig.overruns(), [(ptr, 64, 70)]);
    assert_eq!([copy.ptr(), ptr].map(|it| read(&own, it, 64)), [[7; 64], [POISON; 64]]);
    drop((copy, next, own, user));
    rig.finish();
}

#[test]
fn later_frees_report_an_overrun_with_no_synchronisation() {
    let rig = Rig::stalled(Sim::builder(), CHECK);
    let [queue] = rig.queues();
    let ptr =
        // SAFETY: the overrun stays within the block's guard bytes.
        rig.pool.alloc(&queue, 10).inspect(|it| unsafe { queue.fill(it.ptr(), 0, 11) }.unwrap());
    let ptr = ptr.map(|buffer| buffer.ptr()).unwrap();
    rig.sim().run_all();
    drop(rig.pool.alloc(&queue, 10).unwrap());
    assert_eq!((rig.overruns(), rig.sim().host_waits()), (vec![(ptr, 10, 10)], 0));
}

#[test]
fn a_capture_survives_and_its_graph_poisons_nothing() {
    for announced in [true, false] {
        let rig = Rig::stalled(Sim::builder(), CHECK);
        let ([queue, beside], sim, pool) = (rig.queues(), rig.sim(), &rig.pool);
        let (memory, raw) = (GraphMemory::new(&rig.device), sim.create_stream(0));
        let stream = if announced { queue.raw() } else { raw };
        // SAFETY: the stream is never destroyed.
        let on = if announced { On::queue(&queue) } else { unsafe { On::bare(&rig.device, raw) } };
        let weights = pool.alloc_raw(on, 64).unwrap();
        rig.device.synchronize().unwrap();
        // SAFETY: the block is live, and only this queue uses it.
        unsafe { beside.write(weights, &[7; 64]) }.unwrap();

        let capture = announced.then(|| memory.announce(&queue).unwrap());
        // SAFETY: the test has only device memory.
        unsafe { sim.begin_capture(stream, CaptureMode::Global) };
        let [scratch, output] = [(); 2].map(|()| pool.alloc_raw(on, 64).unwrap());
        // SAFETY: both blocks are live, and all their work is in the capture or done.
        unsafe { pool.free_raw(on, scratch).and(pool.free_raw(on, weights)) }.unwrap();
        let outside = pool.alloc(&beside, 5).unwrap();
        let overrun = (outside.ptr(), 5, 5);
        // SAFETY: the overrun stays within the block's guard bytes.
        unsafe { beside.fill(outside.ptr(), 0, 6) }.unwrap();
        drop(outside);
        let graph = sim.end_capture(stream).unwrap_or_else(|| panic!("{:?}", sim.check()));
        drop(capture);

        // SAFETY: the graph touches only device memory, which it still holds.
        unsafe { graph.replay(stream) };
        rig.device.synchronize().unwrap();
        assert_eq!(read(&beside, weights, 64), [7; 64]);
        // SAFETY: the block is live, and the replay is before this point.
        unsafe { pool.free_raw(on, output) }.unwrap();
        rig.device.synchronize().unwrap();
        assert_eq!(rig.overruns(), [overrun]);
        sim.check().unwrap();
    }
}

#[test]
fn a_wrong_free_poisons_nothing() {
    for rig in Rig::both(CHECK) {
        let [queue] = rig.queues();
        let mut buffer = rig.pool.alloc(&queue, 64).unwrap();
        buffer.fill(7).unwrap();
        // SAFETY: an interior pointer is refused.
        unsafe { rig.pool.free_raw(&queue, buffer.ptr().offset(8)) }.unwrap_err();
        assert_eq!(read(&queue, buffer.ptr(), 64), [7; 64]);
    }
}

#[test]
fn no_failed_driver_call_lets_poison_reach_the_next_owner() {
    for (nth, declared) in (0..40).flat_map(|nth| [(nth, false), (nth, true)]) {
        // The limit leaves the next owner no other memory.
        let rig = Rig::stalled(Sim::builder(), "check=true,limit=4MiB");
        let ([own, user], sim) = (rig.queues(), rig.sim());
        let buffer = rig.pool.alloc(&own, 2 << 20).unwrap();
        declared.then(|| buffer.record_use(&user).unwrap());
        sim.inject(Fault::nth(nth).kind(DriverErrorKind::Other));
        drop(buffer);
        sim.clear_faults();
        assert_eq!(rig.reports.lock().unwrap().is_empty(), sim.failed_calls() == 0, "{nth}");
        assert!(sim.run(&own) && sim.run(&user));
        let mut next = rig.pool.alloc(&user, 2 << 20).unwrap();
        next.fill(9).unwrap();
        sim.run(&user);
        rig.device.synchronize().unwrap();
        assert_eq!(read(&user, next.ptr(), 64), [9; 64], "{nth}");
        sim.check().unwrap();
    }
}

#[test]
fn poison_and_the_next_guard_wait_for_undeclared_uses_and_an_overrun_is_still_found() {
    for device_events in [true, false] {
        let rig = Rig::stalled(Sim::builder().device_events(device_events), "check=true");
        let options = streampool::QueueOptions::new().undeclared_uses(true);
        let (owner, [reader]) = (rig.device.create_queue_with(options).unwrap(), rig.queues());
        let (mut block, copy) =
            (rig.pool.alloc(&owner, 1000).unwrap(), rig.pool.alloc(&reader, 1000).unwrap());
        let ptr = block.ptr();
        block.fill(7).unwrap();
        // SAFETY: the guard is there.
        unsafe { owner.fill(ptr.offset(1000), 1, 1).unwrap() };
        owner.synchronize().unwrap();
        let hold = rig.sim().hold(&reader);
        // SAFETY: the owner's rule covers this read.
        unsafe { reader.copy(copy.ptr(), ptr, 1000).unwrap() };
        drop(block);
        // Its guard would lie inside the freed block.
        let next = rig.pool.alloc(&owner, 900).unwrap();
        owner.synchronize().unwrap();
        drop(hold);

        let mut read = [0; 1000];
        copy.read(0, &mut read).unwrap();
        assert_eq!(read, [7; 1000]);
        rig.device.synchronize().unwrap();
        assert_eq!(rig.overruns(), [(ptr, 1000, 1000)]);
        drop((next, copy, owner, reader));
        rig.finish();
    }
}

#[test]
fn a_guard_is_not_read_before_another_queue_has_written_it() {
    let rig = Rig::stalled(Sim::builder().device_events(false), CHECK);
    let options = QueueOptions::new().undeclared_uses(true);
    let (owner, [writer]) = (rig.device.create_queue_with(options).unwrap(), rig.queues());
    let hold = rig.sim().hold(&writer);
    rig.pool.alloc(&writer, 1000).unwrap().free_on(&owner).unwrap();
    owner.record().unwrap().synchronize().unwrap();
    drop((hold, owner, writer));
    rig.finish();
}
