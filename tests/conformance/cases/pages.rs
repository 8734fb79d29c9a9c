//! Free memory is usable memory: free pages move to where they are needed, and live ones stay.

use streampool::Error;

use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases, poll};
use crate::hold::A_MOMENT;

pub fn all() -> Vec<Case> {
    cases![
        scattered_frees_serve_a_large_request,
        small_survivors_do_not_strand_a_large_block,
        small_block_pages_serve_a_large_request,
        pages_move_under_running_work for [Taker::SameQueue, Taker::OtherQueue],
        a_pinned_block_outlasts_its_free,
    ]
}

/// Fills a limit with 64 MiB blocks over four queues, frees every second one, and asks for 45%.
fn scattered_frees_serve_a_large_request(t: &Fixture) -> Outcome {
    const BLOCK: usize = 64 * MIB;
    const LIMIT: usize = 16 * BLOCK;
    const LARGE: usize = LIMIT / 100 * 45;
    t.needs_pages()?;
    let (pool, lanes) = (t.pool_with(|builder| builder.limit(LIMIT))?, t.lanes::<4>());
    let mut blocks = Vec::new();
    for byte in 0..16u8 {
        let lane = &lanes[usize::from(byte / 4)];
        let ptr = lane.alloc(&pool, BLOCK);
        lane.stamp(ptr, BLOCK, byte);
        blocks.push((lane, ptr, byte));
    }
    blocks.iter().step_by(2).for_each(|(lane, ptr, _)| lane.free(&pool, *ptr));

    let large = lanes[0].alloc(&pool, LARGE);
    lanes[0].stamp(large, LARGE, 0xFF);
    lanes.iter().for_each(|lane| lane.synchronize());
    t.expect_stamp(large, LARGE, 0xFF);
    lanes[0].free(&pool, large);
    for &(lane, ptr, byte) in blocks.iter().skip(1).step_by(2) {
        t.expect_stamp(ptr, BLOCK, byte);
        lane.free(&pool, ptr);
    }
    assert_eq!(pool.stats().peak_reserved, LIMIT);
    Ok(())
}

fn small_survivors_do_not_strand_a_large_block(t: &Fixture) -> Outcome {
    const LARGE: usize = 352 * MIB;
    t.needs_pages()?;
    let (pool, [lane]) = (t.pool_with(|builder| builder.limit(512 * MIB))?, t.lanes());
    lane.free(&pool, lane.alloc(&pool, LARGE));
    let survivors: Vec<_> = (0..30).map(|byte| (lane.filled(&pool, MIB / 2, byte), byte)).collect();
    let large = lane.alloc(&pool, LARGE);
    lane.stamp(large, LARGE, 0xFF);
    lane.free(&pool, large);
    lane.synchronize();
    for (ptr, byte) in survivors {
        t.expect(ptr, MIB / 2, byte);
        lane.free(&pool, ptr);
    }
    Ok(())
}

fn small_block_pages_serve_a_large_request(t: &Fixture) -> Outcome {
    const LIMIT: usize = 16 * MIB;
    t.needs_pages()?;
    let (pool, [lane]) = (t.pool_with(|builder| builder.limit(LIMIT))?, t.lanes());
    let mut small: Vec<_> = (0..LIMIT / (16 * KIB)).map(|_| lane.alloc(&pool, 16 * KIB)).collect();
    let survivor = small.swap_remove(small.len() / 2);
    lane.fill(survivor, 16 * KIB, 1);
    small.into_iter().for_each(|ptr| lane.free(&pool, ptr));
    let large = lane.filled(&pool, LIMIT - 2 * MIB, 2);
    lane.synchronize();
    t.expect(survivor, 16 * KIB, 1);
    t.expect(large, LIMIT - 2 * MIB, 2);
    [survivor, large].into_iter().for_each(|ptr| lane.free(&pool, ptr));
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Taker {
    SameQueue,
    OtherQueue,
}

/// Held work has yet to read two blocks at their old addresses when their pages get a new one.
fn pages_move_under_running_work(t: &Fixture, taker: Taker) -> Outcome {
    const SIZE: usize = 4 * MIB;
    t.needs_pages()?;
    let aliases = t.provider.pages().is_some_and(|pages| pages.aliases());
    crate::fixture::needs(aliases, "a page has one address at a time")?;
    let (pool, lanes) = (t.pool_with(|builder| builder.limit(4 * SIZE))?, t.lanes::<2>());
    let (owner, taker) = (&lanes[0], &lanes[taker as usize]);
    let mut blocks = [0, 1, 2, 3].map(|byte| owner.filled(&pool, SIZE, byte));
    blocks.sort();
    blocks.into_iter().zip(0..).for_each(|(ptr, byte)| owner.fill(ptr, SIZE, byte));
    let (witnesses, hold) = ([t.scratch(SIZE), t.scratch(SIZE)], t.hold(owner));
    for (witness, ptr) in witnesses.into_iter().zip([blocks[0], blocks[2]]) {
        owner.copy(witness, ptr, SIZE);
        owner.free(&pool, ptr);
    }

    let large = taker.filled(&pool, 2 * SIZE, 0xFF);
    let written = taker.mark();
    assert!(!poll(A_MOMENT, || written.is_complete()));
    pool.trim(0)?;
    hold.release();
    written.synchronize();
    owner.synchronize();

    let stats = pool.stats();
    assert!(stats.moves > 0 && stats.host_waits == 0, "{stats:?}");
    for (ptr, byte) in [witnesses[0], blocks[1], witnesses[1], blocks[3]].into_iter().zip(0..) {
        t.expect(ptr, SIZE, byte);
    }
    t.expect(large, 2 * SIZE, 0xFF);
    [large, blocks[1], blocks[3]].into_iter().for_each(|ptr| owner.free(&pool, ptr));
    Ok(())
}

/// A registration still refers to the block's pages, so they must be neither released nor moved.
fn a_pinned_block_outlasts_its_free(t: &Fixture) -> Outcome {
    const SIZE: usize = 8 * MIB;
    let (pool, [lane]) = (t.pool_with(|builder| builder.limit(3 * SIZE))?, t.lanes());
    let mut blocks = [(); 3].map(|()| lane.filled(&pool, SIZE, 7));
    blocks.sort();
    let pin = pool.pin(blocks[0])?;
    [blocks[0], blocks[2]].into_iter().for_each(|ptr| lane.free(&pool, ptr));
    lane.queue().synchronize()?;

    pool.trim(0)?;
    match pool.alloc(lane.queue(), 2 * SIZE) {
        Err(Error::OutOfMemory(report)) => assert!(report.pinned >= SIZE, "{report}"),
        other => panic!("pinned pages were taken: {other:?}"),
    }
    t.expect(blocks[0], SIZE, 7);

    drop(pin);
    lane.free(&pool, blocks[1]);
    lane.queue().synchronize()?;
    pool.trim(0)?;
    assert_eq!((pool.stats().pinned, pool.stats().reserved), (0, 0));
    Ok(())
}
