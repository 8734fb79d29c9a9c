//! Pools: their settings, their statistics, and giving memory back.

use streampool::{Backing, Error, MemoryKind, Pool};

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases, needs};
use crate::lane::Kind;

/// How far the driver's free figure may stray, for its own page tables and the like.
const NOISE: usize = 16 * MIB;

pub fn all() -> Vec<Case> {
    cases![
        a_device_has_one_default_pool,
        the_initial_size_is_taken_at_once,
        memory_is_kept_until_trimmed,
        the_threshold_releases_the_rest,
        a_trim_leaves_live_and_pending_blocks,
        a_pool_is_dropped_with_live_and_pending_blocks,
        a_pool_divides_the_users_memory,
        statistics_follow_a_block,
        the_threshold_applies_after_a_wait_that_the_pool_never_saw,
        settings_are_read_from_text,
    ]
}

fn a_device_has_one_default_pool(t: &Fixture) -> Outcome {
    let pool = t.device.default_pool(MemoryKind::Device)?;
    assert_eq!(pool, t.device.platform().device(0)?.default_pool(MemoryKind::Device)?);
    assert_ne!(pool, t.pool()?);
    let block = pool.alloc_sync(KIB)?;
    assert_eq!(t.device.find(block.ptr()).unwrap().pool, pool.id());
    Ok(())
}

fn the_initial_size_is_taken_at_once(t: &Fixture) -> Outcome {
    let (pool, queue) =
        (t.pool_with(|builder| builder.initial_size(64 * MIB))?, t.device.create_queue()?);
    let before = pool.stats();
    assert_eq!((before.reserved, before.cached), (64 * MIB, 64 * MIB));
    let _blocks = [pool.alloc(&queue, 20 * MIB)?, pool.alloc(&queue, 30 * MIB)?];
    assert_eq!((pool.stats().reserved, pool.stats().growths), (64 * MIB, before.growths));
    Ok(())
}

fn memory_is_kept_until_trimmed(t: &Fixture) -> Outcome {
    const SIZE: usize = 64 * MIB;
    let (pool, [lane]) = (t.pool()?, t.lanes());
    for ptr in [(); 4].map(|()| lane.alloc(&pool, SIZE)) {
        lane.stamp(ptr, SIZE, 1);
        lane.free(&pool, ptr);
    }
    lane.queue().synchronize()?;
    let (held, free) = (pool.stats().reserved, t.free_memory());
    assert!(held >= 4 * SIZE);

    let first = pool.trim(2 * SIZE)?;
    assert!((SIZE..=3 * SIZE).contains(&pool.stats().reserved), "{:?}", pool.stats());
    assert_eq!((first + pool.trim(0)?, pool.stats().reserved), (held, 0));
    assert!(t.free_memory() + NOISE >= free + held, "{} from {free}", t.free_memory());
    Ok(())
}

fn the_threshold_releases_the_rest(t: &Fixture) -> Outcome {
    let (pool, [lane]) = (t.pool_with(|builder| builder.release_threshold(64 * MIB))?, t.lanes());
    let blocks = [(); 8].map(|()| lane.alloc(&pool, 32 * MIB));
    blocks.into_iter().for_each(|ptr| lane.free(&pool, ptr));
    lane.queue().synchronize()?;
    let stats = pool.stats();
    assert!((32 * MIB..=96 * MIB).contains(&stats.reserved), "{stats:?}");
    Ok(())
}

fn a_trim_leaves_live_and_pending_blocks(t: &Fixture) -> Outcome {
    const SIZE: usize = 4 * MIB;
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let (live, pending) = (lane.filled(&pool, SIZE, 1), lane.filled(&pool, SIZE, 2));
    let (witness, hold) = (t.scratch(SIZE), t.hold(&lane));
    lane.copy(witness, pending, SIZE);
    lane.free(&pool, pending);
    if t.provider.free_waits() && t.backing == Backing::Slabs {
        hold.release_soon();
    }
    pool.trim(0)?;
    hold.release();
    lane.synchronize();
    t.expect(live, SIZE, 1);
    t.expect(witness, SIZE, 2);
    lane.free(&pool, live);
    Ok(())
}

fn a_pool_is_dropped_with_live_and_pending_blocks(t: &Fixture) -> Outcome {
    const SIZE: usize = 64 * MIB;
    let (pool, [lane]) = (t.builder().build()?, t.lanes());
    let witness = t.scratch(2 * KIB);
    let (mut live, pending) = (pool.alloc(lane.queue(), SIZE)?, lane.alloc(&pool, SIZE));
    lane.stamp(pending, SIZE, 0);
    lane.synchronize();
    let free = t.free_memory();

    let hold = t.hold(&lane);
    lane.fill(pending, KIB, 1);
    lane.copy(witness, pending, KIB);
    lane.free(&pool, pending);
    drop(pool);
    live.fill(2)?;
    lane.copy(witness.offset(KIB), live.ptr(), KIB);
    drop(live);
    hold.release();

    lane.queue().synchronize()?;
    t.expect(witness, KIB, 1);
    t.expect(witness.offset(KIB), KIB, 2);
    t.eventually(|| t.device.synchronize().is_ok() && t.free_memory() + NOISE >= free + 2 * SIZE);
    Ok(())
}

fn a_pool_divides_the_users_memory(t: &Fixture) -> Outcome {
    const SIZE: usize = 6 * MIB;
    let (base, lane) = (t.scratch(SIZE), t.lane(Kind::Registered)?);
    // SAFETY: the scratch memory outlives the pool, and is used only through it.
    let pool = unsafe { Pool::builder(&t.device).over(base, SIZE) }.build()?;
    let blocks = [1, 2, 3].map(|byte| (lane.filled(&pool, SIZE / 3, byte), byte));
    assert!(matches!(pool.alloc(lane.queue(), KIB), Err(Error::OutOfMemory(_))));
    lane.synchronize();
    for (ptr, byte) in blocks {
        assert!(base <= ptr && ptr.offset(SIZE / 3) <= base.offset(SIZE));
        t.expect(ptr, SIZE / 3, byte);
        lane.free(&pool, ptr);
    }
    pool.trim(0)?;
    assert_eq!(lane.filled(&pool, SIZE, 4), base);
    lane.free(&pool, base);
    lane.queue().synchronize()?;
    Ok(())
}

fn statistics_follow_a_block(t: &Fixture) -> Outcome {
    const ASKED: usize = 3 * MIB + 1;
    let rounded = 3 * MIB + t.provider.alignment();
    let (pool, [lane]) = (t.pool()?, t.lanes());
    let figures = || {
        let stats = pool.stats();
        (stats.requested, stats.used, stats.pending, stats.peak_used)
    };
    let ptr = lane.alloc(&pool, ASKED);
    assert_eq!(figures(), (ASKED, rounded, 0, rounded));

    let hold = t.hold(&lane);
    lane.free(&pool, ptr);
    let (_, used, pending, _) = figures();
    assert!(used == 0 && pending >= rounded, "{:?}", pool.stats());
    hold.release();
    lane.queue().synchronize()?;
    assert_eq!(figures(), (0, 0, 0, rounded));

    let calls = pool.stats().driver_calls;
    (0..100).for_each(|_| lane.free(&pool, lane.alloc(&pool, ASKED)));
    let stats = pool.stats();
    assert_eq!((stats.allocs, stats.frees), (101, 101));
    assert_eq!(stats.driver_calls == calls, !lane.is_fenced_only_in_calls());

    lane.queue().synchronize()?;
    pool.trim(0)?;
    assert!(pool.stats().peak_reserved >= rounded);
    pool.reset_peaks();
    assert_eq!((pool.stats().peak_used, pool.stats().peak_reserved), (0, 0));
    Ok(())
}

fn settings_are_read_from_text(t: &Fixture) -> Outcome {
    let pool = t.builder().settings("limit=4MiB")?.build()?;
    assert!(matches!(pool.alloc_sync(6 * MIB), Err(Error::OutOfMemory(_))));
    for (text, culprit) in [("limit=plenty", "limit"), ("limit=4MiB,colour=red", "colour")] {
        let error = t.builder().settings(text).and_then(|builder| builder.build()).unwrap_err();
        assert!(matches!(&error, Error::Setting { name, .. } if name == culprit), "{error}");
    }
    Ok(())
}

fn the_threshold_applies_after_a_wait_that_the_pool_never_saw(t: &Fixture) -> Outcome {
    let (pool, [lane]) = (t.pool_with(|builder| builder.release_threshold(0))?, t.lanes());
    lane.free(&pool, lane.filled(&pool, 4 * MIB, 1));
    lane.mark().synchronize();
    if t.driver().is_simulated() {
        let waits = t.backing == streampool::Backing::Slabs && t.provider.free_waits();
        needs(!waits, "only the pool's thread may wait to free a slab, and a simulator has none")?;
        pool.catch_up()?;
    }
    t.eventually(|| pool.stats().reserved == 0);
    Ok(())
}
