//! The rules of graph capture.

use std::sync::mpsc;

use streampool_pool::backend::{DefaultQueue, Driver};
use streampool_sim::ViolationKind::*;
use streampool_sim::{CaptureMode, Graph, Pace, Sim};

use crate::{PAGE, Rig};

fn capture(rig: &Rig, body: impl FnOnce()) -> Option<Graph> {
    raw!(rig.sim.begin_capture(rig.a, CaptureMode::Global));
    body();
    rig.sim.end_capture(rig.a)
}

#[test]
fn captured_work_runs_only_at_a_replay() {
    let rig = Rig::new();
    let graph = capture(&rig, || raw!(rig.driver.fill(rig.a, rig.slab, 1, 1).unwrap()));
    assert_ne!(rig.read(rig.slab, 1), [1]);
    raw!(graph.unwrap().replay(rig.a));
    assert_eq!(rig.read(rig.slab, 1), [1]);
}

#[test]
fn forbidden_calls_invalidate_a_capture() {
    let calls: [fn(&Rig) -> bool; 7] = [
        |rig| raw!(rig.driver.identify_queue(rig.a).is_err()),
        |rig| raw!(rig.driver.describe_queue(rig.a).is_err()),
        |rig| raw!(rig.driver.wait(rig.a, rig.record(rig.b)).is_err()),
        |rig| raw!(rig.driver.is_complete(rig.record(rig.a)).is_err()),
        |rig| raw!(rig.driver.record_device(rig.record(rig.b)).is_err()),
        |rig| raw!(rig.provider.free(rig.slab, PAGE).is_err()),
        |rig| rig.driver.synchronize().is_err(),
    ];
    for call in calls {
        let rig = Rig::new();
        assert!(capture(&rig, || assert!(call(&rig))).is_none());
        rig.caught(Capture);
    }
}

#[test]
fn the_mode_decides_whose_frees_are_forbidden() {
    use CaptureMode::*;
    for (mode, expected) in
        [(Global, [false; 2]), (ThreadLocal, [false, true]), (Relaxed, [true; 2])]
    {
        let rig = Rig::new();
        raw!(rig.sim.begin_capture(rig.a, mode));
        let free = || raw!(rig.provider.free(rig.provider.alloc(1).unwrap(), 1).is_ok());
        assert_eq!(
            [free(), std::thread::scope(|scope| scope.spawn(free).join().unwrap())],
            expected
        );
    }
}

#[test]
fn the_legacy_stream_may_not_meet_a_blocking_capture() {
    let rig = Rig::new();
    let legacy = rig.driver.default_queue(DefaultQueue::Legacy).unwrap();
    capture(&rig, || rig.sim.kernel(legacy, rig.slab, 1)).unwrap();
    raw!(rig.sim.begin_capture(rig.sim.create_blocking_stream(0), CaptureMode::Relaxed));
    assert!(!raw!(rig.driver.is_idle(legacy).unwrap()));
    rig.clean();
    rig.sim.kernel(legacy, rig.slab, 1);
    rig.caught(Capture);
}

#[test]
fn a_late_fence_inside_a_capture_is_useless_afterwards() {
    let (rig, mut fence) = (Rig::new(), None);
    capture(&rig, || fence = Some(rig.record(rig.a))).unwrap();
    raw!(rig.driver.is_complete(fence.unwrap()).unwrap_err());
    rig.caught(Capture);
}

#[test]
fn streams_join_by_events_and_must_be_joined_back() {
    let rig = Rig::new();
    let id = |queue| raw!(rig.driver.captures().unwrap().capture_id(queue).unwrap());
    let forked = capture(&rig, || {
        rig.use_once(rig.a, rig.slab);
        rig.order(rig.a, rig.b);
        assert!(id(rig.b).is_some() && id(rig.b) == id(rig.a));
        rig.use_once(rig.b, rig.slab);
        rig.clean();
        rig.use_once(rig.a, rig.slab);
        rig.caught(Race);
        rig.order(rig.b, rig.a);
    });
    assert!(forked.is_some() && id(rig.b).is_none());
    assert!(capture(&rig, || rig.order(rig.a, rig.b)).is_none());
    rig.caught(Capture);
}

#[test]
fn a_capture_may_take_only_memory_known_to_be_idle() {
    let rig = Rig::new();
    rig.use_once(rig.a, rig.slab);
    capture(&rig, || rig.use_once(rig.a, rig.slab));
    rig.caught(Race);
}

#[test]
fn a_replay_is_checked_against_whoever_has_its_memory_now() {
    let rig = Rig::new();
    let [first, second] =
        [(); 2].map(|()| capture(&rig, || rig.use_once(rig.a, rig.slab)).unwrap());
    raw!(first.replay(rig.a));
    raw!(first.replay(rig.b));
    raw!(second.replay(rig.b));
    rig.clean();
    raw!(first.replay(rig.a));
    rig.caught(Race);
    rig.sim.allocated(rig.b, rig.slab, 1);
    rig.caught(Race);
    rig.driver.synchronize().unwrap();
    raw!(first.replay(rig.a));
    rig.caught(Overlap);
}

#[test]
fn a_graph_is_gone_once_destroyed_and_finished() {
    let (rig, (send, gone)) = (Rig::with(Sim::builder().pace(Pace::Manual)), mpsc::channel());
    let graph = capture(&rig, || {
        raw! {
            let callback = Box::new(move || send.send(()).unwrap());
            rig.driver.captures().unwrap().on_graph_gone(rig.a, callback).unwrap();
        }
    });
    raw!(graph.unwrap().replay(rig.a));
    assert!(gone.try_recv().is_err());
    rig.sim.run_all();
    gone.try_recv().unwrap();
}
