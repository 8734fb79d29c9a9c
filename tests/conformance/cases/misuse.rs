//! Misuse gets a typed error, and changes nothing.

use streampool::{Error, Misuse, Pool, Request, Result, host};

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases};
use crate::lane::{Kind, Lane};

pub fn all() -> Vec<Case> {
    cases![
        a_double_free,
        a_foreign_or_interior_pointer,
        an_impossible_request,
        a_range_outside_a_buffer,
        a_queue_of_another_device for [Kind::Registered, Kind::Bare],
        a_queue_of_another_platform,
    ]
}

/// The misuse that `call` is refused for.
#[track_caller]
fn refusal<T: std::fmt::Debug>(pool: &Pool, call: impl FnOnce() -> Result<T>) -> Misuse {
    let state = || {
        let stats = pool.stats();
        (stats.used, stats.reserved, stats.allocs, stats.frees)
    };
    let before = state();
    let outcome = call();
    assert_eq!(state(), before);
    match outcome {
        Err(Error::Misuse(misuse)) => misuse,
        other => panic!("expected misuse, not {other:?}"),
    }
}

fn a_double_free(t: &Fixture) -> Outcome {
    let (pool, [first, second]) = (t.pool()?, t.lanes());
    for size in [KIB, 8 * MIB] {
        let ptr = first.alloc(&pool, size);
        first.free(&pool, ptr);
        for lane in [&first, &second] {
            // SAFETY: the pool refuses the call.
            let misuse = refusal(&pool, || unsafe { pool.free_raw(lane.on(), ptr) });
            assert!(matches!(misuse, Misuse::DoubleFree(at) if at == ptr), "{misuse:?}");
        }
        let pair = [pool.alloc(first.queue(), size)?, pool.alloc(first.queue(), size)?];
        assert_ne!(pair[0].ptr(), pair[1].ptr());
    }
    Ok(())
}

fn a_foreign_or_interior_pointer(t: &Fixture) -> Outcome {
    let (pool, other, [lane]) = (t.pool()?, t.pool()?, t.lanes());
    // SAFETY: the pool refuses the call.
    let free = |ptr| refusal(&pool, || unsafe { pool.free_raw(lane.on(), ptr) });
    let elsewhere = other.alloc_sync(KIB)?;
    for size in [KIB, 8 * MIB] {
        let block = pool.alloc(lane.queue(), size)?;
        for offset in [1, 256, size - 1] {
            let misuse = free(block.ptr().offset(offset));
            assert!(matches!(misuse, Misuse::InteriorPointer { base, .. } if base == block.ptr()));
        }
        for foreign in [elsewhere.ptr(), t.scratch(KIB)] {
            assert!(matches!(free(foreign), Misuse::ForeignPointer(at) if at == foreign));
        }
        block.free()?;
    }
    Ok(())
}

fn an_impossible_request(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool()?, t.device.create_queue()?);
    let refuse = |request: Request| refusal(&pool, || pool.alloc(&queue, request));
    assert!(matches!(refuse(Request::new(usize::MAX)), Misuse::SizeOverflow(_)));
    for align in [0, 3, 768] {
        let misuse = refuse(Request::new(KIB).alignment(align));
        assert!(matches!(misuse, Misuse::BadAlignment(given) if given == align));
    }
    Ok(())
}

fn a_range_outside_a_buffer(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool()?, t.device.create_queue()?);
    let mut block = pool.alloc(&queue, 100)?;
    block.fill(4)?;
    for offset in [99, 101, usize::MAX] {
        let write = refusal(&pool, || block.write(offset, &[1, 2]));
        let read = refusal(&pool, || block.read(offset, &mut [0; 2]));
        assert!(matches!((write, read), (Misuse::OutOfBounds { .. }, Misuse::OutOfBounds { .. })));
    }
    queue.synchronize()?;
    t.expect(block.ptr(), 100, 4);
    Ok(())
}

fn a_queue_of_another_device(t: &Fixture, kind: Kind) -> Outcome {
    let (pool, lane) = (t.pool()?, Lane::new(&t.second_device()?, kind)?);
    let misuse = refusal(&pool, || pool.alloc_raw(lane.on(), KIB));
    assert!(matches!(misuse, Misuse::WrongDevice { .. }), "{misuse:?}");
    Ok(())
}

fn a_queue_of_another_platform(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool()?, t.device.create_queue()?);
    let foreign = host::Options::new().platform()?.device(0)?.create_queue()?;
    let (block, event) = (pool.alloc(&queue, KIB)?, foreign.record()?);
    for misuse in [
        refusal(&pool, || pool.alloc(&foreign, KIB)),
        refusal(&pool, || pool.record_use(&foreign, block.ptr())),
        refusal(&pool, || pool.alloc_after(&queue, KIB, &[event])),
    ] {
        assert!(matches!(misuse, Misuse::WrongPlatform { .. }), "{misuse:?}");
    }
    Ok(())
}
