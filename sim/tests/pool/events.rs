//! When the pool records events, and how many it keeps.

use std::time::{Duration, Instant};

use streampool_pool::backend::{DefaultQueue, Driver};
use streampool_pool::{On, QueueOptions};
use streampool_sim::{Call, Sim};

use crate::{MIB, Rig, Target, stalled};

#[test]
fn with_no_late_fences_a_free_never_waits_for_later_work() {
    // The larger count is past that at which other queues' events are thinned out.
    for later_frees in [0, 1, 300] {
        let rig = Rig::new(stalled(), |pool| pool.limit(10 * MIB));
        let [other] = rig.queues();
        let eager = rig.device.create_queue_with(QueueOptions::new().late_fences(false)).unwrap();
        rig.cycle(&eager, 256);
        let small = rig.alloc(&eager, 256);
        rig.cycle(&eager, 8 * MIB);
        let _collective = rig.sim.hold(&eager);
        (0..later_frees).for_each(|_| _ = rig.cycle(&eager, small.len));
        rig.alloc(&other, 8 * MIB);
        assert!(rig.sim.run(&other), "deadlock after {later_frees} frees");
    }
}

#[test]
fn frees_on_a_bare_stream_share_an_event_until_someone_looks() {
    let rig = Rig::new(stalled(), |pool| pool);
    let stream = rig.sim.create_stream(0);
    (0..100).for_each(|_| _ = rig.cycle(stream, 4096));
    assert_eq!([Call::Record, Call::CreateEvent].map(|call| rig.sim.calls(call)), [100, 1]);
}

#[test]
fn finished_events_are_used_again() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    let [queue] = rig.queues();
    (0..100).for_each(|_| queue.synchronize().unwrap());
    assert!(rig.sim.calls(Call::CreateEvent) <= 2);
}

#[test]
fn queues_that_are_gone_leave_few_events() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    (0..100).for_each(|_| _ = rig.cycle(&rig.queues::<1>()[0], 256));
    assert!(rig.sim.usage().events <= 4, "{:?}", rig.sim.usage());
}

#[test]
fn the_frees_of_a_queue_that_is_gone_return_with_no_synchronisation() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [gone, next] = rig.queues();
    let block = rig.cycle(&gone, 8 * MIB);
    drop(gone);
    rig.sim.run_all();
    assert!(rig.alloc(&next, 8 * MIB).overlaps(block));
}

#[test]
fn the_legacy_stream_gets_an_event_only_when_memory_is_short() {
    let rig = Rig::new(stalled(), |pool| pool.limit(16 * MIB));
    let ([other], legacy) = (rig.queues(), rig.sim.driver(0).default_queue(DefaultQueue::Legacy));
    let block = rig.cycle(legacy.unwrap(), 8 * MIB);
    assert!(!rig.alloc(&other, 8 * MIB).overlaps(block));
    assert_eq!(rig.sim.calls(Call::Record), 0);
    rig.alloc(&other, 8 * MIB);
    assert_eq!((rig.sim.calls(Call::Record), rig.sim.host_waits()), (1, 0));
}

#[test]
fn a_busy_queues_frees_get_events_that_do_not_cover_its_later_work() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [busy, other] = rig.queues();
    let blocks = [(); 2].map(|()| rig.alloc(&busy, 64 * MIB));
    rig.cycle(&busy, 16 * MIB);
    rig.alloc(&other, 16 * MIB);
    rig.free(&busy, blocks[0]);
    rig.sim.run(&busy);
    let _later = rig.sim.hold(&busy);
    assert!(rig.alloc(&other, 64 * MIB).overlaps(blocks[0]));
}

#[test]
fn what_the_host_has_seen_finish_is_no_longer_pending() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    for len in [4096, 8 * MIB] {
        rig.cycle(&queue, len);
        let event = queue.record().unwrap();
        assert_eq!(rig.pool.stats().pending, len);
        event.synchronize().unwrap();
        assert_eq!(rig.pool.stats().pending, 0);
    }
}

#[test]
fn with_no_device_wide_events_a_free_with_no_queue_still_finishes() {
    let rig = Rig::new(stalled().device_events(false), |pool| pool);
    let block = rig.alloc(&rig.queues::<1>()[0], 8 * MIB);
    rig.sim.freed(block.ptr);
    // SAFETY: all its work is on the device.
    unsafe { rig.pool.free_raw(On::no_queue(), block.ptr).unwrap() };
    let deadline = Instant::now() + Duration::from_secs(20);
    while rig.pool.stats().pending > 0 {
        assert!(Instant::now() < deadline, "the free is still pending");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn bare_streams_that_are_gone_are_forgotten() {
    let rig = Rig::new(Sim::builder(), |pool| pool);
    for _ in 0..700 {
        let stream = rig.sim.create_stream(0);
        rig.cycle(stream, 256);
        // SAFETY: the test has only device memory.
        unsafe { rig.sim.destroy_stream(stream) };
    }
    assert!(rig.sim.usage().events <= 300, "{:?}", rig.sim.usage());
}

#[test]
fn one_stream_with_no_id_does_not_pass_its_order_to_another() {
    let rig = Rig::new(stalled().stream_ids(false), |pool| pool);
    let ([queue], [busy, idle]) = (rig.queues(), [(); 2].map(|()| rig.sim.create_stream(0)));
    let block = rig.alloc(busy, 8 * MIB);
    rig.sim.freed(block.ptr);
    // SAFETY: all its work is on the device.
    unsafe { rig.pool.free_raw(On::no_queue(), block.ptr).unwrap() };
    queue.wait(&idle.on(&rig.device).record().unwrap()).unwrap();
    assert!(!rig.alloc(&queue, 8 * MIB).overlaps(block));
}
