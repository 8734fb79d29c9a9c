//! The rules of the back-end traits, on which everything else rests.

use streampool::backend::Identity;
use streampool::{DevicePtr, MemoryKind};

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, Stop, cases, needs, poll};
use crate::hold::A_MOMENT;
use crate::lane::Kind;

pub fn all() -> Vec<Case> {
    cases![
        a_wait_keeps_the_record_that_it_saw,
        a_destroyed_queue_still_runs_its_work,
        a_device_event_covers_every_queue,
        queue_ids_are_never_reused,
        native_memory_is_found_from_any_address,
    ]
}

fn a_wait_keeps_the_record_that_it_saw(t: &Fixture) -> Outcome {
    let [held, waiter, idle] = t.lanes();
    let ptr = t.scratch(KIB);
    let hold = t.hold(&held);
    held.fill(ptr, KIB, 1);
    let event = held.mark();
    assert!(!event.is_complete());
    waiter.wait(&event);
    waiter.fill(ptr, KIB, 2);

    event.record(&idle);
    t.eventually(|| event.is_complete());
    drop(event);
    let waited = waiter.mark();
    assert!(!poll(A_MOMENT, || waited.is_complete()));
    hold.release();
    waited.synchronize();
    t.expect(ptr, KIB, 2);
    Ok(())
}

fn a_destroyed_queue_still_runs_its_work(t: &Fixture) -> Outcome {
    let (lane, ptr) = (t.lane(Kind::Bare)?, t.scratch(KIB));
    let hold = t.hold(&lane);
    lane.fill(ptr, KIB, 3);
    let done = lane.mark();
    drop(lane);
    assert!(!done.is_complete());
    hold.release();
    done.synchronize();
    t.expect(ptr, KIB, 3);
    Ok(())
}

fn a_device_event_covers_every_queue(t: &Fixture) -> Outcome {
    let (held, idle) = (t.lane(Kind::Bare)?, t.lane(Kind::Bare)?);
    let (hold, event) = (t.hold(&held), idle.mark());
    drop(held);
    needs(event.record_device(), "no device-wide events")?;
    assert!(!poll(A_MOMENT, || event.is_complete()));
    hold.release();
    t.eventually(|| event.is_complete());
    Ok(())
}

fn queue_ids_are_never_reused(t: &Fixture) -> Outcome {
    let mut seen = Vec::new();
    for _ in 0..16 {
        let lane = t.lane(Kind::Bare)?;
        // SAFETY: the queue is live.
        let identify = || unsafe { t.driver().identify_queue(lane.raw) };
        let id = identify()?;
        needs(id != Identity::Unknown, "no queue ids")?;
        assert_eq!(identify()?, id);
        assert!(!seen.contains(&id));
        seen.push(id);
    }
    Ok(())
}

fn native_memory_is_found_from_any_address(t: &Fixture) -> Outcome {
    let natives = t.driver().natives().ok_or(Stop::Skip("no native handles".into()))?;
    let base = t.scratch(2 * MIB);
    let Some(block) = natives.query(base.offset(2 * MIB - 1))? else {
        return needs(natives.query(base)?.is_some(), "no pointer queries")
            .and(Err(Stop::Fail("only the base address is found".into())));
    };
    assert_eq!((block.base, block.size), (base, 2 * MIB));
    assert_eq!((block.kind, block.device), (MemoryKind::Device, 0));
    assert_eq!(natives.query(DevicePtr::from_ptr(&block))?, None);
    Ok(())
}
