//! When work runs, and when calls fail.

use std::time::Duration;

use streampool_pool::Order;
use streampool_pool::backend::{Driver, DriverErrorKind};
use streampool_sim::{Call, Fault, Pace, Sim, ViolationKind};

use crate::{PAGE, Rig};

#[test]
fn a_manual_queue_advances_only_when_told_and_respects_waits() {
    let rig = Rig::with(Sim::builder().pace(Pace::Manual));
    let first = rig.record(rig.a);
    rig.order(rig.a, rig.b);
    let last = rig.record(rig.b);
    assert!(!rig.is_complete(first) && !rig.sim.step(rig.b));
    assert!(rig.sim.step(rig.a) && rig.is_complete(first) && !rig.is_complete(last));
    raw!(rig.driver.synchronize_event(last).unwrap());
    assert!(rig.is_complete(last));
    assert_eq!(rig.sim.host_waits(), 1);
}

#[test]
fn a_lagging_device_is_exactly_that_far_behind() {
    let rig = Rig::with(Sim::builder().pace(Pace::Lag(3)));
    let event = rig.record(rig.a);
    rig.sim.tick();
    rig.sim.kernel(rig.b, rig.slab, 1);
    assert!(!rig.is_complete(event));
    rig.sim.tick();
    assert!(rig.is_complete(event));
}

#[test]
fn a_hold_stops_its_queue_and_its_waiters_until_dropped() {
    let rig = Rig::new();
    let hold = rig.sim.hold(rig.a);
    assert!(rig.is_complete(rig.record(rig.b)));
    rig.order(rig.a, rig.b);
    raw!(rig.sim.destroy_stream(rig.a));
    let event = rig.record(rig.b);
    std::thread::scope(|scope| {
        scope.spawn(|| rig.driver.synchronize().unwrap());
        while rig.sim.host_waits() == 0 {
            std::thread::yield_now();
        }
        assert!(!rig.is_complete(event));
        drop(hold);
    });
    assert!(rig.is_complete(event));
}

#[test]
fn blocking_behind_ones_own_hold_is_a_deadlock() {
    let rig = Rig::with(Sim::builder().patience(Duration::ZERO));
    let _hold = rig.sim.hold(rig.a);
    rig.driver.synchronize().unwrap_err();
    rig.caught(ViolationKind::Deadlock);
}

#[test]
fn the_seed_decides_the_order_of_unordered_work() {
    let last_writer = |seed| {
        let rig = Rig::with(Sim::builder().pace(Pace::Manual).seed(seed));
        let unordered = rig.driver.create_queue(Order::OutOfOrder).unwrap();
        for (queue, byte) in [(rig.a, 1), (unordered, 2), (unordered, 3)] {
            raw!(rig.driver.fill(queue, rig.slab, byte, 1).unwrap());
        }
        assert_eq!(rig.sim.step_random(9), 3);
        rig.read(rig.slab, 1)[0]
    };
    let [once, again] = [(); 2].map(|()| (0..40).map(last_writer).collect::<Vec<_>>());
    assert_eq!(once, again);
    assert!([1, 2, 3].iter().all(|byte| once.contains(byte)));
}

#[test]
fn a_fault_strikes_the_chosen_call_and_changes_nothing() {
    let rig = Rig::new();
    rig.sim.inject(Fault::nth(1).of([Call::Alloc]));
    rig.provider.alloc(PAGE).unwrap();
    rig.record(rig.a);
    assert_eq!(rig.provider.alloc(PAGE).unwrap_err().kind, DriverErrorKind::OutOfMemory);
    rig.provider.alloc(PAGE).unwrap();
    assert_eq!((rig.sim.usage().held, rig.sim.calls(Call::Alloc)), (3 * PAGE, 4));
    rig.sim.inject(Fault::random(0.5));
    let failures = (0..200).filter(|_| rig.provider.memory_info().is_err()).count();
    assert!((60..140).contains(&failures));
    assert_eq!(rig.sim.failed_calls(), failures as u64 + 1);
}

#[test]
fn loss_and_shutdown_are_for_good() {
    let rig = Rig::with(Sim::builder().devices(2));
    let failure = |device| rig.sim.driver(device).synchronize().err().map(|error| error.kind);
    rig.sim.inject(Fault::nth(0).kind(DriverErrorKind::DeviceLost));
    let lost = Some(DriverErrorKind::DeviceLost);
    assert_eq!([0, 0, 1].map(failure), [lost, lost, None]);
    rig.sim.shut_down();
    assert_eq!(failure(1), Some(DriverErrorKind::ShutDown));
}
