//! Advice and prefetching: applied where they can be, and otherwise a warning and still an event.

use std::sync::{Arc, Mutex};

use streampool::backend::{Lack, MemorySpec};
use streampool::{
    Advice, Destination, DevicePtr, Error, Event, Hint, Hinted, MemoryKind, Misuse, On, Reason,
    Result,
};

use crate::fixture::{Case, Fixture, KIB, Outcome, cases, needs, poll};
use crate::hold::A_MOMENT;
use crate::lane::Kind;
use crate::race::OLD;

const SIZE: usize = 128 * KIB;
const READ_MOSTLY: Hint = Hint::Advice(Advice::SET_READ_MOSTLY);
const TO_DEVICE: Hint = Hint::Prefetch(Destination::Device);

pub fn all() -> Vec<Case> {
    let shared: Vec<Case> = cases![
        each_hint_is_applied_or_named for Kind::ALL,
        mixed_flags_name_only_those_ignored,
        foreign_and_queueless_memory_takes_hints,
        a_free_waits_for_a_prefetch_elsewhere,
    ];
    let any =
        || -> Vec<Case> { cases![a_hint_waits_for_its_list, bad_ranges_and_flags_are_errors] };
    let other = || -> Vec<Case> { cases![other_memory_gives_a_warning] };
    let mut all = cases![warnings_are_told_once_or_are_errors];
    all.extend(shared.into_iter().chain(any()).map(|case| case.in_memory(MemoryKind::Shared)));
    all.extend(other().into_iter().map(|case| case.in_memory(MemoryKind::Host)));
    all.extend(other().into_iter().chain(any()));
    all
}

fn every_hint() -> impl Iterator<Item = Hint> {
    let prefetches = [Destination::Device, Destination::Host].map(Hint::Prefetch);
    Advice::all().iter().map(Hint::Advice).chain(prefetches)
}

fn give(
    t: &Fixture,
    on: On,
    (ptr, len): (DevicePtr, usize),
    hint: Hint,
    wait: &[Event],
) -> Result<Hinted> {
    // SAFETY: the cases free nothing before its hints have finished.
    unsafe {
        match hint {
            Hint::Advice(advice) => t.device.advise(on, ptr, len, advice, wait),
            Hint::Prefetch(to) => t.device.prefetch(on, ptr, len, to, wait),
            _ => unreachable!(),
        }
    }
}

/// Why the back end says that it cannot apply one flag, or a prefetch, to shared memory.
fn lack(t: &Fixture, hint: Hint) -> Option<Reason> {
    let lack = t.driver().hints().map_or(Some(Lack::Backend), |hints| match hint {
        Hint::Advice(Advice::DEFAULT) => hints.lacks_advice(Advice::CLEAR_READ_MOSTLY),
        Hint::Advice(flag) => hints.lacks_advice(flag),
        Hint::Prefetch(to) => hints.lacks_prefetch(to),
        _ => unreachable!(),
    });
    lack.map(Reason::from)
}

#[track_caller]
fn expect(t: &Fixture, hinted: Hinted, ignored: Hint, reason: Option<Reason>) -> Outcome {
    let expected = reason.map(|reason| (t.device.platform().name().to_owned(), reason, ignored));
    assert_eq!(hinted.warning.map(|it| (it.backend, it.reason, it.ignored)), expected);
    Ok(hinted.event.synchronize()?)
}

fn each_hint_is_applied_or_named(t: &Fixture, kind: Kind) -> Outcome {
    let (pool, lane) = (t.pool()?, t.lane(kind)?);
    let ptr = lane.filled(&pool, SIZE, OLD);
    lane.barrier();
    for hint in every_hint() {
        let hinted = give(t, lane.on(), (ptr.offset(1), SIZE - 1), hint, &[])?;
        expect(t, hinted, hint, lack(t, hint))?;
    }
    t.expect(ptr, SIZE, OLD);
    lane.free(&pool, ptr);
    Ok(())
}

fn mixed_flags_name_only_those_ignored(t: &Fixture) -> Outcome {
    let buffer = t.pool()?.alloc(&t.device.create_queue()?, SIZE)?;
    // No back end has all of these.
    let mixed = Advice::SET_READ_MOSTLY | Advice::BIAS_UNCACHED | Advice::SET_ACCESSED_BY_HOST;
    let lacking = mixed.iter().filter(|&flag| lack(t, Hint::Advice(flag)).is_some()).collect();
    let warning = buffer.advise(0, SIZE, mixed, &[])?.warning.unwrap();
    assert_eq!(warning.ignored, Hint::Advice(lacking));
    Ok(())
}

fn foreign_and_queueless_memory_takes_hints(t: &Fixture) -> Outcome {
    let provider = t.driver().provider(MemorySpec::new(MemoryKind::Shared))?;
    let (foreign, buffer) = (provider.alloc(SIZE)?, t.pool()?.alloc_sync(SIZE)?);
    for hint in [READ_MOSTLY, TO_DEVICE] {
        for ptr in [foreign, buffer.ptr()] {
            expect(t, give(t, On::no_queue(), (ptr, SIZE), hint, &[])?, hint, lack(t, hint))?;
        }
    }
    let past_the_end = give(t, On::no_queue(), (foreign.offset(1), SIZE), READ_MOSTLY, &[]);
    assert!(matches!(past_the_end, Err(Error::Misuse(Misuse::OutOfBounds { .. }))));
    expect(t, buffer.prefetch(0, 1, Destination::Device, &[])?, TO_DEVICE, lack(t, TO_DEVICE))?;
    // SAFETY: the slab is ours, and its hints have finished.
    Ok(unsafe { provider.free(foreign, SIZE) }?)
}

fn a_free_waits_for_a_prefetch_elsewhere(t: &Fixture) -> Outcome {
    needs(lack(t, TO_DEVICE).is_none(), "no prefetching")?;
    let (pool, [owner, other]) = (t.pool()?, t.lanes());
    let ptr = owner.alloc(&pool, SIZE);
    let hold = t.hold(&other);
    let prefetched = give(t, other.on(), (ptr, SIZE), TO_DEVICE, &[])?.event;
    owner.free(&pool, ptr);
    owner.queue().synchronize()?;
    assert_eq!(pool.trim(0)?, 0, "the memory went before its prefetch");
    hold.release();
    prefetched.synchronize()?;
    assert!(pool.trim(0)? >= SIZE);
    Ok(())
}

fn other_memory_gives_a_warning(t: &Fixture) -> Outcome {
    let (pool, [lane], ordinary) = (t.pool()?, t.lanes(), vec![0u8; SIZE]);
    let buffer = pool.alloc(lane.queue(), SIZE)?;
    let places = [
        (buffer.ptr(), Some(t.memory)),
        (t.scratch(SIZE), Some(MemoryKind::Device)),
        (DevicePtr::from_ptr(ordinary.as_ptr()), None),
    ];
    for (ptr, kind) in places {
        for hint in every_hint() {
            let hinted = give(t, lane.on(), (ptr, SIZE), hint, &[])?;
            expect(t, hinted, hint, Some(Reason::NotShared(kind)))?;
        }
    }
    Ok(())
}

fn a_hint_waits_for_its_list(t: &Fixture) -> Outcome {
    let (pool, [producer, consumer]) = (t.pool()?, t.lanes());
    let buffer = pool.alloc(consumer.queue(), SIZE)?;
    for hint in [READ_MOSTLY, TO_DEVICE] {
        let hold = t.hold(&producer);
        let wait = [producer.queue().record()?];
        let event = give(t, consumer.on(), (buffer.ptr(), SIZE), hint, &wait)?.event;
        assert!(!poll(A_MOMENT, || event.is_complete().unwrap()));
        hold.release();
        event.synchronize()?;
    }
    Ok(())
}

fn bad_ranges_and_flags_are_errors(t: &Fixture) -> Outcome {
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let (buffer, freed) = (pool.alloc(lane.queue(), KIB)?, lane.alloc(&pool, KIB));
    lane.free(&pool, freed);
    let ptr = buffer.ptr();
    let refusal = |range, hint| match give(t, lane.on(), range, hint, &[]) {
        Err(Error::Misuse(misuse)) => misuse,
        other => panic!("{hint:?} on {range:?} gave {other:?}"),
    };
    for hint in [READ_MOSTLY, TO_DEVICE] {
        assert_eq!(refusal((ptr, 0), hint), Misuse::EmptyRange);
        assert_eq!(refusal((freed, KIB), hint), Misuse::DoubleFree(freed));
        assert!(matches!(refusal((DevicePtr::NULL, 1), hint), Misuse::UnknownHandle { .. }));
        let endless = (DevicePtr::from_ptr(&raw const hint), usize::MAX);
        assert!(matches!(refusal(endless, hint), Misuse::OutOfBounds { .. }));
        for (offset, len) in [(0, KIB + 1), (1, KIB), (1, usize::MAX)] {
            let expected = Misuse::OutOfBounds { offset, len, size: KIB };
            assert_eq!(refusal((ptr.offset(offset), len), hint), expected);
        }
    }
    for both in [
        Advice::SET_READ_MOSTLY | Advice::CLEAR_READ_MOSTLY,
        Advice::BIAS_CACHED | Advice::BIAS_UNCACHED,
        Advice::SET_PREFERRED_LOCATION | Advice::SET_PREFERRED_LOCATION_HOST,
    ] {
        let hint = Hint::Advice(both | Advice::SET_ACCESSED_BY_HOST);
        assert_eq!(refusal((ptr, KIB), hint), Misuse::ContradictoryAdvice(both));
    }
    let unknown = Hint::Advice(Advice::from_bits_retain(1 << 20 | 2));
    assert_eq!(refusal((ptr, KIB), unknown), Misuse::UnknownAdvice(1 << 20));
    // The buffer's neighbour is no business of the buffer's.
    let neighbour = buffer.advise(4 * KIB, 1, Advice::DEFAULT, &[]);
    assert!(matches!(neighbour, Err(Error::Misuse(Misuse::OutOfBounds { .. }))));
    Ok(())
}

fn warnings_are_told_once_or_are_errors(t: &Fixture) -> Outcome {
    let (buffer, platform) = (t.pool()?.alloc_sync(KIB)?, t.device.platform());
    let heard = Arc::new(Mutex::new(Vec::new()));
    let hear = heard.clone();
    platform.on_warning(move |warning| hear.lock().unwrap().push(warning.clone()));
    let advise = || buffer.advise(0, KIB, Advice::SET_READ_MOSTLY, &[]);
    let warning = advise()?.warning.unwrap();
    assert_eq!(advise()?.warning.as_ref(), Some(&warning));
    assert_eq!(*heard.lock().unwrap(), std::slice::from_ref(&warning));

    platform.set_strict(true);
    let strict = advise();
    platform.set_strict(false);
    assert!(matches!(strict, Err(Error::AdapterSpecific(found)) if *found == warning));
    Ok(())
}
