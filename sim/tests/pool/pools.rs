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
