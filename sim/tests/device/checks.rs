//! Each check fails when it should, and passes once the mistake is mended.

use streampool_pool::Order;
use streampool_pool::backend::{DefaultQueue, Driver, Identity};
use streampool_sim::ViolationKind::*;
use streampool_sim::{Pace, Sim};

use crate::{PAGE, Rig};

#[test]
fn live_blocks_may_not_overlap() {
    let rig = Rig::new();
    rig.sim.allocated(rig.a, rig.slab, 256);
    rig.sim.allocated(rig.a, rig.slab.offset(256), 256);
    rig.clean();
    rig.sim.allocated(rig.a, rig.slab.offset(511), 256);
    rig.caught(Overlap);
}

#[test]
fn two_addresses_of_one_page_overlap() {
    let rig = Rig::new();
    let (_, first, second) = rig.aliased_page();
    rig.sim.allocated(rig.a, first, 256);
    rig.sim.kernel(rig.a, second, 256);
    rig.caught(Overlap);
    rig.sim.allocated(rig.a, second, 256);
    rig.caught(Overlap);
}

#[test]
fn a_race_is_found_though_the_work_has_run_and_names_both_uses() {
    let rig = Rig::new();
    rig.sim.allocated(rig.a, rig.slab, 256);
    let (first, ()) = (line!(), rig.sim.kernel(rig.a, rig.slab, 256));
    rig.sim.freed(rig.slab);
    let (second, ()) = (line!(), rig.sim.allocated(rig.b, rig.slab, 256));
    let report = rig.sim.check().unwrap_err().to_string();
    for (line, queue) in [(first, rig.a), (second, rig.b)] {
        assert!(report.contains(&format!("checks.rs:{line}:")), "{report}");
        assert!(report.contains(&format!("queue {:#x}", queue.0)), "{report}");
    }
    rig.caught(Race);
}

#[test]
fn a_race_follows_a_moved_page() {
    let rig = Rig::new();
    let (_, first, second) = rig.aliased_page();
    rig.use_once(rig.a, first);
    rig.use_once(rig.a, second);
    rig.clean();
    rig.use_once(rig.b, first);
    rig.caught(Race);
}

#[test]
fn waits_are_transitive_and_a_stale_event_orders_nothing() {
    let rig = Rig::new();
    let middle = rig.sim.create_stream(0);
    rig.use_once(rig.a, rig.slab);
    rig.order(rig.a, middle);
    rig.order(middle, rig.b);
    let stale = rig.record(rig.b);
    rig.use_once(rig.b, rig.slab);
    rig.clean();
    raw!(rig.driver.wait(rig.a, stale).unwrap());
    rig.use_once(rig.a, rig.slab);
    rig.caught(Race);
}

#[test]
fn what_the_host_has_seen_finish_is_ordered() {
    let rig = Rig::new();
    rig.use_once(rig.a, rig.slab);
    let event = rig.record(rig.a);
    rig.sim.host_access(rig.slab, 1);
    rig.caught(Race);
    assert!(rig.is_complete(event));
    rig.sim.host_access(rig.slab, 1);
    rig.use_once(rig.b, rig.slab);
    rig.clean();
    rig.sim.allocated_sync(rig.slab, 256);
    rig.caught(Race);
}

#[test]
fn work_on_another_queue_must_follow_the_former_owner_too() {
    let rig = Rig::new();
    rig.use_once(rig.a, rig.slab);
    raw!(rig.driver.fill(rig.b, rig.slab, 0, 256).unwrap());
    rig.caught(Race);
    rig.order(rig.b, rig.a);
    rig.sim.allocated(rig.a, rig.slab, 256);
    rig.clean();
    rig.sim.kernel(rig.sim.create_stream(0), rig.slab, 256);
    rig.caught(Race);
}

#[test]
fn an_out_of_order_queue_orders_only_by_events() {
    let rig = Rig::new();
    let queue = rig.driver.create_queue(Order::OutOfOrder).unwrap();
    rig.use_once(queue, rig.slab);
    rig.order(queue, queue);
    rig.use_once(queue, rig.slab);
    rig.clean();
    rig.record(queue);
    rig.use_once(queue, rig.slab);
    rig.caught(Race);
}

#[test]
fn a_reused_handle_is_another_queue() {
    let rig = Rig::new();
    let identify = || raw!(rig.driver.identify_queue(rig.a).unwrap());
    let old = identify();
    rig.use_once(rig.a, rig.slab);
    raw!(rig.sim.destroy_stream(rig.a));
    assert_eq!(rig.sim.create_stream(0), rig.a);
    assert!(matches!(old, Identity::Unique(_)) && identify() != old);
    rig.use_once(rig.a, rig.slab);
    rig.caught(Race);
}

#[test]
fn the_legacy_stream_orders_only_blocking_streams() {
    let rig = Rig::new();
    let legacy = rig.driver.default_queue(DefaultQueue::Legacy).unwrap();
    let [first, second] = [(); 2].map(|()| rig.sim.create_blocking_stream(0));
    rig.use_once(first, rig.slab);
    rig.record(legacy);
    rig.use_once(second, rig.slab);
    rig.use_once(legacy, rig.slab);
    rig.clean();
    rig.use_once(rig.a, rig.slab);
    rig.caught(Race);
}

#[test]
fn each_thread_has_its_own_default_stream() {
    let rig = Rig::new();
    let handle = rig.driver.default_queue(DefaultQueue::PerThread).unwrap();
    rig.use_once(handle, rig.slab);
    rig.use_once(handle, rig.slab);
    rig.clean();
    std::thread::scope(|scope| drop(scope.spawn(|| rig.use_once(handle, rig.slab))));
    rig.caught(Race);
}

#[test]
fn access_needs_a_mapping_a_grant_and_a_live_block() {
    let rig = Rig::with(Sim::builder().devices(2));
    let (pages, peer) = (rig.pages(), rig.sim.create_stream(1));
    let (base, page) = (pages.reserve(PAGE).unwrap(), pages.create(PAGE).unwrap());
    let refused = |queue, ptr| {
        rig.sim.kernel(queue, ptr, 1);
        rig.caught(BadAccess);
    };
    refused(rig.a, base);
    raw!(pages.map(base, page, PAGE).unwrap());
    refused(rig.a, base);
    raw!(pages.grant(base, PAGE, &[]).unwrap());
    for ptr in [base, rig.slab] {
        rig.sim.allocated(rig.a, ptr, 1);
        refused(peer, ptr);
    }
    raw!(pages.grant(base, PAGE, &[1]).unwrap());
    rig.provider.allow_peer(1).unwrap();
    for ptr in [base, rig.slab] {
        rig.sim.kernel(peer, ptr, 1);
        rig.clean();
        rig.sim.freed(ptr);
        refused(peer, ptr);
    }
}

#[test]
fn memory_may_not_go_early() {
    let rig = Rig::new();
    let (pages, (page, first, second)) = (rig.pages(), rig.aliased_page());
    rig.use_once(rig.a, first);
    rig.sim.allocated(rig.a, second, 256);
    raw! {
        pages.release(page, PAGE).unwrap_err();
        rig.caught(EarlyRelease);
        pages.unreserve(first, 2 * PAGE).unwrap_err();
        rig.caught(EarlyRelease);
        pages.unmap(first, PAGE).unwrap();
        rig.caught(EarlyRelease);
        pages.unmap(second, PAGE).unwrap();
        rig.caught(EarlyRelease);
        rig.driver.fill(rig.a, rig.slab, 0, 1).unwrap();
        rig.provider.free(rig.slab, PAGE).unwrap();
        rig.caught(EarlyRelease);
    }
}

#[test]
fn an_old_address_can_go_while_the_new_one_is_busy() {
    let rig = Rig::new();
    let (_, first, second) = rig.aliased_page();
    rig.use_once(rig.a, first);
    let event = rig.record(rig.a);
    rig.sim.allocated(rig.a, second, 256);
    rig.sim.kernel(rig.a, second, 256);
    assert!(rig.is_complete(event));
    raw!(rig.pages().unmap(first, PAGE).unwrap());
    rig.clean();
}

#[test]
fn dead_handles_are_refused() {
    let rig = Rig::new();
    let (event, page) = (rig.record(rig.a), rig.pages().create(PAGE).unwrap());
    let twice = |call: &dyn Fn() -> bool| {
        assert!(call() && !call());
        rig.caught(DeadHandle);
    };
    twice(&|| raw!(rig.driver.destroy_queue(rig.a).is_ok()));
    twice(&|| raw!(rig.driver.destroy_event(event).is_ok()));
    twice(&|| raw!(rig.pages().release(page, PAGE).is_ok()));
    twice(&|| raw!(rig.provider.free(rig.slab, PAGE).is_ok()));
    rig.sim.freed(rig.slab);
    rig.caught(DeadHandle);
}

#[test]
fn pages_map_whole_and_once_at_each_address() {
    let rig = Rig::new();
    let (pages, (page, first, _)) = (rig.pages(), rig.aliased_page());
    let (large, spare) = (pages.create(2 * PAGE).unwrap(), pages.reserve(PAGE).unwrap());
    for (at, page, size) in [(first, page, PAGE), (spare, large, PAGE), (spare, large, 2 * PAGE)] {
        raw!(pages.map(at, page, size).unwrap_err());
        rig.caught(BadCall);
    }
    raw!(pages.unmap(first, 2 * PAGE).unwrap_err());
    rig.caught(DeadHandle);
}

#[test]
fn overcommitting_is_granted_and_reported() {
    let honest = Rig::with(Sim::builder().memory(PAGE));
    honest.provider.alloc(1).unwrap_err();
    honest.clean();
    let rig = Rig::with(Sim::builder().memory(PAGE).overcommits(true));
    rig.provider.alloc(1).unwrap();
    rig.caught(Overcommit);
}

#[test]
fn leaks_are_listed() {
    let rig = Rig::new();
    let event = rig.record(rig.a);
    assert_eq!(
        rig.sim.finish().unwrap_err().message,
        "slabs and mappings: 1, queues: 2, events: 1"
    );
    [rig.a, rig.b].into_iter().for_each(|stream| raw!(rig.sim.destroy_stream(stream)));
    raw! {
        rig.driver.destroy_event(event).unwrap();
        rig.provider.free(rig.slab, PAGE).unwrap();
    }
    rig.sim.finish().unwrap();
}

#[test]
fn needed_bytes_are_live_or_truly_pending_and_counted_once() {
    let rig = Rig::with(Sim::builder().pace(Pace::Manual));
    rig.use_once(rig.a, rig.slab);
    rig.use_once(rig.a, rig.slab);
    rig.use_once(rig.b, rig.slab.offset(256));
    assert_eq!(rig.sim.usage().needed, 512);
    rig.sim.step(rig.a);
    assert_eq!(rig.sim.usage().needed, 512);
    rig.sim.step(rig.a);
    let usage = rig.sim.usage();
    assert_eq!((usage.needed, usage.peak_needed), (256, 512));
}

#[test]
fn a_destroyed_queues_wait_for_another_device_counts_when_its_own_is_synchronised() {
    let rig = Rig::with(Sim::builder().devices(2));
    rig.provider.allow_peer(1).unwrap();
    let (peer, other) = (rig.sim.driver(1), rig.sim.create_stream(1));
    rig.use_once(other, rig.slab);
    let event = peer.create_event().unwrap();
    raw! {
        peer.record(event, other).unwrap();
        rig.driver.wait(rig.a, event).unwrap();
    }
    raw!(rig.sim.destroy_stream(rig.a));
    rig.driver.synchronize().unwrap();
    raw!(rig.provider.free(rig.slab, PAGE).unwrap());
    rig.clean();
}
