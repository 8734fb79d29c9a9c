//! Several pools on one device.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use streampool_pool::{Backing, Pool, Request};
use streampool_sim::{Call, Fault};

use crate::{MIB, Rig, stalled};

#[test]
fn a_pointer_query_finds_the_inner_of_two_nested_blocks() {
    let rig = Rig::new(stalled(), |pool| pool);
    let outer = rig.pool.alloc_sync(8 * MIB).unwrap();
    // SAFETY: the outer block is idle, and outlives the inner pool.
    let inner = unsafe { Pool::builder(&rig.device).over(outer.ptr(), outer.size()) };
    let inner = inner.build().unwrap();
    let block = inner.alloc_sync(1000).unwrap();
    let found = rig.device.find(block.ptr().offset(999)).unwrap();
    assert_eq!((found.pool, found.size), (inner.id(), 1000));
}

#[test]
fn dropped_pools_do_not_pile_up() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    for _ in 0..10 {
        let pool = Pool::builder(&rig.device).build().unwrap();
        pool.alloc(&queue, 100 * MIB).unwrap().fill(1).unwrap();
        drop(pool);
        rig.sim.run_all();
    }
    assert!(rig.sim.usage().peak_held < 200 * MIB, "{:?}", rig.sim.usage());
}

#[test]
fn a_request_that_can_never_fit_empties_no_pool() {
    let rig = Rig::new(stalled(), |pool| pool.initial_size(64 * MIB));
    let other = Pool::builder(&rig.device).initial_size(64 * MIB).build().unwrap();
    rig.refusal(&rig.queues::<1>()[0], 1 << 40);
    assert_eq!([&rig.pool, &other].map(|pool| pool.stats().reserved), [64 * MIB; 2]);
}

#[test]
fn a_trim_that_waits_for_the_device_holds_up_no_other_thread() {
    trim_beside_another_thread(Request::new(64 * MIB));
    trim_beside_another_thread(Request::new(64 * MIB).isolated());
}

fn trim_beside_another_thread(trimmed: Request) {
    let rig = Rig::new(stalled(), |pool| pool.backing(Backing::Slabs));
    let [held, other] = rig.queues();
    let blocks = [(); 2].map(|()| rig.alloc(&other, 64 * MIB));
    drop(rig.pool.alloc(&held, trimmed).unwrap());
    // Synchronising the queue or the device would release an isolated block here.
    held.record().unwrap().synchronize().unwrap();
    thread::scope(|scope| {
        let (hold, (_done, ended)) = (rig.sim.hold(&held), mpsc::channel::<()>());
        // Lets go in the end, so that a failure is not a hang.
        scope.spawn(move || drop((ended.recv_timeout(Duration::from_secs(30)), hold)));
        let trim = scope.spawn(|| rig.pool.trim(0).unwrap());
        while rig.sim.calls(Call::Free) == 0 {
            thread::yield_now();
        }
        blocks.into_iter().for_each(|block| rig.free(&other, block));
        rig.alloc(&other, 100 * MIB);
        assert!(!trim.is_finished());
    });
}

#[test]
fn a_slab_that_the_driver_will_not_free_stays_in_use() {
    let rig = Rig::new(stalled(), |pool| pool.backing(Backing::Slabs).limit(64 * MIB));
    let [queue] = rig.queues();
    let block = rig.cycle(&queue, 64 * MIB);
    rig.device.synchronize().unwrap();
    rig.sim.inject(Fault::always().of([Call::Free]));
    assert!(rig.pool.trim(0).is_err());
    rig.sim.clear_faults();
    assert_eq!(rig.alloc(&queue, 64 * MIB).ptr, block.ptr);
}

#[test]
fn an_isolated_slab_that_the_driver_will_not_free_is_not_reused() {
    let rig = Rig::new(stalled(), |pool| pool.backing(Backing::Slabs));
    let [queue] = rig.queues();
    let block = rig.pool.alloc(&queue, Request::new(64 * MIB).isolated()).unwrap();
    let ptr = block.ptr();
    drop(block);
    rig.sim.inject(Fault::always().of([Call::Free]));
    assert!(rig.device.synchronize().is_err());
    rig.sim.clear_faults();
    assert_ne!(rig.alloc(&queue, 64 * MIB).ptr, ptr);
    rig.drain_and_trim();
    assert_eq!(rig.sim.usage().held, 64 * MIB);
}

#[test]
fn a_platform_equals_only_itself() {
    let [ours, theirs] = [(); 2].map(|()| Rig::new(stalled(), |pool| pool));
    assert!(ours.device.platform() == ours.pool.device().platform());
    assert!(ours.device.platform() != theirs.device.platform());
}
