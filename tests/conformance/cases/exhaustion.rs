//! Limits hold, and running out of memory is an error that loses nothing.

use std::sync::{Arc, Mutex};

use streampool::{Error, OutOfMemory, Result};

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases};

pub fn all() -> Vec<Case> {
    cases![
        a_limit_is_never_exceeded,
        a_limit_can_be_changed,
        the_error_explains_itself,
        a_request_beyond_the_device_changes_nothing,
        the_callback_can_make_room,
        headroom_is_left_to_the_driver,
        an_idle_pool_gives_way_to_another,
    ]
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("expected to run out of memory, not {other:?}"),
    }
}

fn a_limit_is_never_exceeded(t: &Fixture) -> Outcome {
    const LIMIT: usize = 32 * MIB;
    let (pool, queue) = (t.pool_with(|builder| builder.limit(LIMIT))?, t.device.create_queue()?);
    for size in [2 * MIB, 64 * KIB, 8 * MIB, LIMIT] {
        let blocks: Result<Vec<_>> = (0..LIMIT / size).map(|_| pool.alloc(&queue, size)).collect();
        let _blocks = blocks?;
        assert_eq!(refused(pool.alloc(&queue, size)).used, LIMIT);
    }
    assert_eq!(pool.stats().peak_reserved, LIMIT);
    Ok(())
}

fn a_limit_can_be_changed(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool_with(|builder| builder.limit(8 * MIB))?, t.device.create_queue()?);
    refused(pool.alloc(&queue, 16 * MIB));
    pool.set_limit(None)?;
    drop(pool.alloc(&queue, 16 * MIB)?);
    queue.synchronize()?;
    pool.set_limit(Some(4 * MIB))?;
    assert!(pool.stats().reserved <= 4 * MIB);
    assert_eq!(refused(pool.alloc(&queue, 6 * MIB)).limit, Some(4 * MIB));
    Ok(())
}

fn the_error_explains_itself(t: &Fixture) -> Outcome {
    let (pool, queue) = (t.pool_with(|builder| builder.limit(16 * MIB))?, t.device.create_queue()?);
    let _live = pool.alloc(&queue, 6 * MIB)?;
    let report = refused(pool.alloc(&queue, 12 * MIB));
    assert_eq!((report.size, report.used, report.limit), (12 * MIB, 6 * MIB, Some(16 * MIB)));
    assert_eq!(report.reserved, report.used + report.pending + report.cached);
    assert!(report.device_free.is_some_and(|free| free > 0));
    let text = report.to_string().to_lowercase();
    for part in
        ["12.0 mib", "6.0 mib", "16.0 mib", "live", "pending", "cached", "pinned", "limit", "free"]
    {
        assert!(text.contains(part), "no {part:?} in {text:?}");
    }
    drop(pool.alloc(&queue, 4 * MIB)?);
    Ok(())
}

fn a_request_beyond_the_device_changes_nothing(t: &Fixture) -> Outcome {
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let (kept, total) = (lane.filled(&pool, MIB, 1), t.provider.memory_info()?.total);
    let before = pool.stats().reserved;
    match pool.alloc(lane.queue(), 2 * total) {
        Err(Error::OutOfMemory(_)) => {}
        other => assert!(other.is_err() && 2 * total > t.provider.max_alloc(), "{other:?}"),
    }
    assert!(pool.stats().reserved <= before);
    let later = lane.filled(&pool, 4 * MIB, 2);
    lane.synchronize();
    t.expect(kept, MIB, 1);
    t.expect(later, 4 * MIB, 2);
    [kept, later].into_iter().for_each(|ptr| lane.free(&pool, ptr));
    Ok(())
}

fn the_callback_can_make_room(t: &Fixture) -> Outcome {
    let (cache, queue) = (Arc::new(Mutex::new(Vec::new())), t.device.create_queue()?);
    let evict = cache.clone();
    let pool = t.pool_with(|builder| {
        builder.limit(8 * MIB).on_out_of_memory(move |_| evict.lock().unwrap().pop().is_some())
    })?;
    let hoard = pool.alloc(&queue, 8 * MIB)?;
    cache.lock().unwrap().push(hoard);
    let _block = pool.alloc(&queue, 8 * MIB)?;
    assert!(cache.lock().unwrap().is_empty());
    refused(pool.alloc(&queue, KIB));
    Ok(())
}

fn headroom_is_left_to_the_driver(t: &Fixture) -> Outcome {
    let queue = t.device.create_queue()?;
    let headroom = t.free_memory() - 128 * MIB;
    let pool = t.pool_with(|builder| builder.headroom(headroom))?;
    let _block = pool.alloc(&queue, 32 * MIB)?;
    refused(pool.alloc(&queue, 256 * MIB));
    assert!(t.free_memory() >= headroom);
    Ok(())
}

/// Headroom stands in for a device that is nearly full.
fn an_idle_pool_gives_way_to_another(t: &Fixture) -> Outcome {
    let (idle, queue) = (t.pool()?, t.device.create_queue()?);
    let headroom = t.free_memory() - 256 * MIB;
    let needy = t.pool_with(|builder| builder.headroom(headroom))?;
    drop(idle.alloc(&queue, 224 * MIB)?);
    queue.synchronize()?;
    let _block = needy.alloc(&queue, 128 * MIB)?;
    assert!(idle.stats().reserved <= 128 * MIB, "{:?}", idle.stats());
    Ok(())
}
