//! The back end on Intel's real driver. No command runs there, so no test reads any memory.

use streampool_level_zero_rig::run_on_intel;
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{Backing, MemoryKind, Order, Pool};

use crate::{List, MIB, devices, quirks};

macro_rules! on_intel {
    ($($($module:ident)::+ as $name:ident,)*) => {$(
        #[test]
        #[ignore = "needs .ci/rigs/level-zero-intel"]
        fn $name() {
            run_on_intel($($module)::+);
        }
    )*};
}

on_intel! {
    quirks::importing_a_slab_closes_and_leaks_no_file as slabs_are_imported,
    quirks::importing_a_page_closes_and_leaks_no_file as pages_are_imported,
    quirks::gates_open_after_events_have_been_recycled as gates_open,
    quirks::a_block_past_the_largest_allocation_gets_a_slab as limits_are_relaxed,
    queues_of_both_orders_wait_for_each_other as queues_are_accepted,
    pools_grow_reuse_and_trim as pools_are_accepted,
}

fn queues_of_both_orders_wait_for_each_other() {
    let [device] = devices();
    assert!(device.info().name.contains("Intel"), "{:?}", device.info());
    let orders = [Order::InOrder, Order::OutOfOrder];
    let lists = orders.map(|order| List::with(&device, order));
    // Enough for each event to be recycled from one order to the other.
    for round in 0..600 {
        lists[round % 2].wait(&lists[round / 3 % 2].record());
    }
    for (list, order) in lists.iter().zip(orders) {
        // SAFETY: the list is live.
        assert_eq!(unsafe { device.describe_queue(list.raw) }.unwrap().order, order);
    }
}

fn pools_grow_reuse_and_trim() {
    use Backing::{Pages, Slabs};
    use MemoryKind::{Device, Host, Shared};
    let device = streampool_level_zero::platform().unwrap().device(0).unwrap();
    let queues = [(); 2].map(|()| device.create_queue().unwrap());
    for (kind, backing) in [(Device, Pages), (Device, Slabs), (Host, Slabs), (Shared, Slabs)] {
        let pool =
            Pool::builder(&device).kind(kind).backing(backing).limit(64 * MIB).build().unwrap();
        for (round, size) in [100, 3 * MIB, 40 * MIB, 5 * MIB, 60 * MIB].into_iter().enumerate() {
            let block = pool.alloc(&queues[round % 2], size).unwrap();
            let found = device.dyn_driver().natives().unwrap().query(block.ptr()).unwrap();
            assert_eq!(found.map(|found| found.kind), Some(kind), "{backing:?}");
        }
        device.synchronize().and_then(|()| pool.trim(0)).unwrap();
        assert_eq!(pool.stats().reserved, 0);
    }
}
