//! Several pools on one device.

use streampool_pool::Pool;

use crate::{MIB, Rig, stalled};

#[test]
fn a_pointer_query_finds_the_inner_of_two_nested_blocks() {
    let rig = Rig::new(stalled(), |pool| pool);
    let outer = rig.pool.alloc_sync(8 * MIB).unwrap();
    let inner = unsafe { Pool::builder(&rig.device).over(outer.ptr(), outer.len()) };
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
