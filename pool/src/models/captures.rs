//! An announcement against each call that would end its capture in error.

use super::device::{Pace, Rig};
use super::{explore, race};
use crate::{Error, GraphMemory, Misuse, On};

fn capture(rig: &Rig, all_queues: bool) {
    let memory = GraphMemory::new(&rig.device);
    let _announced = memory.announce(&rig.queues[0]).unwrap();
    rig.capture(Some(&rig.queues[0]).filter(|_| !all_queues));
}

#[test]
fn no_late_fence_lands_in_a_capture() {
    explore(3, || {
        let rig = Rig::new(Pace::Prompt, 1);
        rig.free(&rig.queues[0], rig.take(&rig.queues[0]).unwrap());
        let want = |rig: &Rig| {
            let timeline = rig.queues[0].home();
            rig.device.timelines().poll(timeline.open(), true);
        };
        race(&rig, |rig| capture(rig, false), want);
        rig.take_the_rest(&rig.queues[1], 1);
    });
}

#[test]
fn nor_on_a_queue_that_is_registered_meanwhile() {
    explore(3, || {
        let rig = Rig::new(Pace::Prompt, 1);
        let mut kept = None;
        let register = |rig: &Rig| {
            kept = rig.device.create_queue().ok();
            kept.iter()
                .for_each(|queue| _ = rig.device.timelines().poll(queue.home().open(), true));
        };
        race(&rig, register, |rig| capture(rig, true));
    });
}

#[test]
fn the_device_is_not_synchronised_in_a_capture() {
    explore(3, || {
        let synchronize = |rig: &Rig| match rig.device.synchronize() {
            Err(Error::Misuse(Misuse::Capturing(_))) => {}
            other => other.unwrap(),
        };
        race(&Rig::new(Pace::Stalled, 1), |rig| capture(rig, false), synchronize);
    });
}

#[test]
fn a_free_with_no_queue_gets_its_event_before_or_after_a_capture() {
    explore(3, || {
        let rig = Rig::new(Pace::Stalled, 1);
        let ptr = rig.take(&rig.queues[1]).unwrap();
        race(&rig, |rig| capture(rig, false), move |rig| rig.free(On::no_queue(), ptr));
        assert_eq!(rig.device_events(), 1);
        rig.take_the_rest(&rig.queues[0], 1);
    });
}
