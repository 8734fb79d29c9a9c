//! Shrunk programs that once failed.

use streampool_pool::MemoryKind::*;
use streampool_sim::Pace::*;

use crate::machine::run;
use crate::program::End::Home;
use crate::program::Extra::Plain;
use crate::program::Make::Raw;
use crate::program::Op::*;
use crate::program::{Blow, End, Make, Op, PoolSpec, Program};

fn program(ops: Vec<Op>) -> Program {
    let (without, diverted, pool) = Default::default();
    Program { seed: 0, pace: Manual, devices: 1, memory_mib: None, without, diverted, pool, ops }
}

fn alloc(lane: usize, size: usize) -> Op {
    Alloc { pool: 0, lane, size, extra: Plain, make: Raw }
}

#[test]
fn a_host_wait_is_counted_though_the_reclaim_then_fails() {
    let pool = PoolSpec { kind: Host, limit_mib: Some(41), ..PoolSpec::default() };
    for nth in 0..8 {
        let mut ops = vec![alloc(0, 7 << 20), alloc(0, 8 << 20), alloc(0, 7 << 20)];
        ops.extend([Free(0, Home), Free(0, Home), Fail(nth, Blow::Error), alloc(0, 34 << 20)]);
        run(&Program { pace: AtOnce, pool, ..program(ops) });
    }
}

#[test]
fn a_failure_during_a_wait_on_a_bare_stream_is_reported_at_once() {
    use crate::program::Sort::*;
    for nth in 0..16 {
        // The new stream asks whether it can have the slot of the queue that is gone.
        let ops = vec![NewLane(Created, 0), Record(0), NewLane(Bare, 0), DropLane(0)];
        run(&program([ops, vec![Fail(nth, Blow::Error), Await { event: 0, lane: 0 }]].concat()));
    }
}

#[test]
fn a_failure_while_the_default_queue_is_registered_is_reported_at_once() {
    use crate::program::Sort::*;
    run(&program(vec![NewLane(Created, 0), DropLane(0), Fail(0, Blow::Error), NewLane(Legacy, 0)]));
}

#[test]
fn a_second_failure_in_a_buffers_drop_is_reported_too() {
    let buffer = Alloc { pool: 0, lane: 0, size: 4096, extra: Plain, make: Make::Safe };
    let ops = vec![buffer, Hint { block: 0, lane: 0, which: 0 }, Flaky(100), Free(0, End::Idle)];
    run(&Program { pool: PoolSpec { kind: Shared, ..PoolSpec::default() }, ..program(ops) });
}

#[test]
fn a_small_request_sees_the_room_that_another_pool_made() {
    let other = Alloc { pool: 1, lane: 0, size: 256, extra: Plain, make: Raw };
    let ops = vec![NewPool(PoolSpec::default()), alloc(0, 84 << 20), Free(0, Home), other];
    run(&Program { memory_mib: Some(85), ..program(ops) });
}

#[test]
fn a_moved_page_does_not_take_on_its_neighbours_later_fence() {
    use crate::program::{Make::Safe, Sort::*, Tell::Afterwards};
    let from = |pool, lane, size| Alloc { pool, lane, size, extra: Plain, make: Raw };
    let small = |pool| from(pool, 0, 256);
    let safe = Alloc { pool: 0, lane: 0, size: 256, extra: Plain, make: Safe };
    let mut ops = vec![DropPool(0), small(0), Free(0, Home), NewPool(PoolSpec::default())];
    ops.extend([from(1, 0, 41 << 20), from(1, 0, 25 << 20), small(0), small(1), small(1)]);
    ops.extend([small(0), Free(5, Home), small(0), DropLane(0), safe]);
    ops.extend([4, 6, 8, 4].map(|block| Free(block, Home)));
    ops.extend([NewLane(Created, 0), NewLane(Bare, 0), small(0), small(0)]);
    ops.extend([Trim { pool: 0, keep_mib: 0 }, Use { block: 2, lane: 7, tell: Afterwards }]);
    ops.extend([Free(1, Home), small(0), Free(0, Home), small(0), from(1, 1, 256)]);
    run(&program(ops));
}

#[test]
fn a_failure_before_a_hint_that_fails_is_reported_at_once() {
    use crate::program::Sort::*;
    let pool = PoolSpec { kind: Shared, ..PoolSpec::default() };
    for seed in 0..64 {
        // The new stream asks whether it can have the slot of the queue that is gone.
        let mut ops = vec![alloc(0, 4096), NewLane(Created, 0), NewLane(Bare, 0), DropLane(1)];
        ops.extend([Flaky(40), Hint { block: 0, lane: 1, which: 0 }]);
        run(&Program { seed, pool, ..program(ops) });
    }
}

#[test]
fn a_mapping_that_a_failed_move_left_goes_before_the_pages_others() {
    use crate::program::{Make::*, Sort::Borrowed, Without::StreamIds};
    let made = |make, lane, size| Alloc { pool: 0, lane, size, extra: Plain, make };
    let mut ops = vec![made(Safe, 7, 1 << 20), Flaky(30), alloc(9, 256), Free(2, Home)];
    ops.extend([Free(3, End::NoQueue), Wait { first: 2, then: 9 }, DropLane(4)]);
    ops.extend([NewLane(Borrowed, 1), made(Sync, 6, 3950381), Free(9, Home), Steps(25)]);
    ops.extend([Record(10), alloc(5, 9038541), DropLane(6), Query(9), made(Safe, 9, 4 << 20)]);
    ops.extend([Trim { pool: 0, keep_mib: 2 }, Steps(28), made(Safe, 3, 290)]);
    let pool = PoolSpec { slack: Some(8.0), ..PoolSpec::default() };
    run(&Program { seed: 110, without: vec![StreamIds], pool, ..program(ops) });
}

#[test]
fn advice_on_a_block_that_is_passed_through_ends_with_its_allocation() {
    let alignment = Some(2 << 20);
    let pool = PoolSpec { kind: Shared, alignment, passthrough: true, ..PoolSpec::default() };
    for size in [100, 1 << 20] {
        let ops = vec![alloc(0, size), Hint { block: 0, lane: 0, which: 1 }];
        run(&Program { diverted: true, pool, ..program(ops) });
    }
}

#[test]
fn a_failed_drop_does_not_wait_for_a_device_that_never_had_the_block() {
    use crate::program::Sort::NoLateFences;
    let buffer = Alloc { pool: 0, lane: 0, size: 4096, extra: Plain, make: Make::Safe };
    let ops = vec![NewLane(NoLateFences, 0), buffer, Fail(0, Blow::Error), Free(0, End::Idle)];
    run(&Program { devices: 2, ..program([ops, vec![Lose(1)]].concat()) });
}

#[test]
fn a_tight_slab_that_is_badly_aligned_is_not_freed_behind_a_wait() {
    let slabs = PoolSpec { slabs: true, ..PoolSpec::default() };
    let pool = PoolSpec { threshold_mib: Some(0), alignment: Some(8192), ..slabs };
    let other =
        PoolSpec { limit_mib: Some(27), threshold_mib: Some(40), slack: Some(0.0), ..slabs };
    let small = Alloc { pool: 1, lane: 0, size: 1647, extra: Plain, make: Raw };
    let ops = vec![NewPool(other), alloc(0, 6925941), small, alloc(0, 17)];
    run(&Program { memory_mib: Some(9), pool, ..program(ops) });
}

#[test]
fn a_passed_through_block_that_starts_between_two_units_keeps_within_the_limit() {
    let (alignment, limit_mib) = (Some(128 << 10), Some(1));
    let pool = PoolSpec { passthrough: true, alignment, limit_mib, ..PoolSpec::default() };
    run(&Program { diverted: true, pool, ..program(vec![alloc(0, 1 << 10); 8]) });
}

#[test]
fn a_queue_does_not_wait_for_its_own_frees_that_another_took_over() {
    use crate::program::Sort::Borrowed;
    let pool = PoolSpec { budget_mib: Some(0), ..PoolSpec::default() };
    let mut ops = vec![alloc(0, 1 << 20), alloc(0, 42 << 20), NewLane(Borrowed, 0)];
    ops.extend([alloc(0, 24577), Free(1, Home), alloc(1, 2 << 20), alloc(0, 256)]);
    run(&Program { pool, ..program(ops) });
}

#[test]
fn the_wait_for_releasing_the_last_slab_is_counted() {
    use crate::program::Step::Input;
    let pool = PoolSpec { private_slabs: true, limit_mib: Some(9), ..PoolSpec::default() };
    let capture = Capture {
        lane: 0,
        announce: false,
        share: false,
        mode: streampool_sim::CaptureMode::Global,
        body: vec![Input { pool: 4, size: 1681009, freed_on: Some(11) }],
    };
    let private = |size| PrivateAlloc { pool: 0, which: 0, stream: 0, size };
    let mut ops = vec![alloc(0, 256), capture.clone(), private(256), private(1 << 20), capture];
    ops.extend([DropPool(0), alloc(0, 6 << 20), alloc(0, 256), alloc(0, 4194401)]);
    let without = vec![crate::program::Without::DeviceEvents];
    run(&Program { memory_mib: Some(9), without, pool, ..program(ops) });
}

#[test]
fn a_spill_takes_no_more_than_the_host_has() {
    let pool = PoolSpec { spill_mib: 200, ..PoolSpec::default() };
    let without = vec![crate::program::Without::Honesty];
    run(&Program { memory_mib: Some(43), without, pool, ..program(vec![alloc(0, 44 << 20)]) });
}

#[test]
fn a_wait_for_a_graph_that_follows_two_devices_is_counted() {
    use streampool_sim::CaptureMode::Relaxed;

    use crate::program::Sort::{Bare, OutOfOrder};
    use crate::program::Step::*;
    let capture = |lane, body| Capture { lane, announce: false, share: true, mode: Relaxed, body };
    let take = |size| Take { pool: 0, size };
    let beside = Beside { lane: 2, pool: 0, size: 1 << 20 };
    let ops = vec![
        PrivateAlloc { pool: 0, which: 1, stream: 1, size: 4 << 20 },
        Alloc { pool: 0, lane: 0, size: 3 << 20, extra: Plain, make: Make::Safe },
        NewLane(OutOfOrder, 0),
        PrivateFree { pool: 0, block: 0, shared: true },
        capture(7, vec![]),
        NewLane(Bare, 1),
        AllowPeer(2),
        Sleep { pool: 0, tag: Some(0), backup: true, keep: false, body: vec![Free(5, Home)] },
        PrivateRelease { pool: 0, which: 1 },
        Wait { first: 5, then: 2 },
        capture(6, vec![beside, take(6742401), Give(4), take(626641), take(1986865)]),
    ];
    let (pool, without) =
        (PoolSpec { device: 1, ..PoolSpec::default() }, vec![crate::program::Without::StreamIds]);
    run(&Program { seed: 119, devices: 2, memory_mib: Some(13), without, pool, ..program(ops) });
}

#[test]
fn a_buffer_that_cannot_grow_beside_a_capture_is_not_out_of_memory() {
    use crate::program::Sort::*;
    use crate::program::Step::{self, Give, Input, Take};
    use crate::program::Without::{LateFences, WaitingFrees};
    let take = |size| Take { pool: 0, size };
    let input = Input { pool: 0, size: 256, freed_on: Some(6) };
    let mut body = vec![take(28 << 20), take(66157281), Step::Advance(16), take(25403841)];
    body.extend([take(2845105), input, Give(4), Step::Advance(6), Give(5)]);
    let mode = streampool_sim::CaptureMode::ThreadLocal;
    let ops = vec![
        Wait { first: 11, then: 6 },
        Alloc { pool: 0, lane: 5, size: 46463201, extra: Plain, make: Make::After(9) },
        NewLane(Borrowed, 0),
        NewLane(Borrowed, 1),
        NewLane(OwnedBlocking, 1),
        Capture { lane: 2, announce: false, share: false, mode, body },
        NewLane(Legacy, 1),
        DropLane(5),
        NewGrowable { pool: 0, lane: 9, capacity: 8 << 20 },
        Resize { growable: 0, lane: 1, part: 126, shared: Some(6) },
        NewGrowable { pool: 0, lane: 0, capacity: 41451201 },
        NewGrowable { pool: 0, lane: 4, capacity: 1464001 },
        NewGrowable { pool: 0, lane: 2, capacity: 32 << 20 },
        Resize { growable: 0, lane: 3, part: 61, shared: None },
        Resize { growable: 8, lane: 0, part: 72, shared: None },
    ];
    let pool = PoolSpec { device: 1, default: true, ..PoolSpec::default() };
    let without = vec![LateFences, WaitingFrees];
    run(&Program { seed: 239, devices: 2, without, pool, ..program(ops) });
}

#[test]
fn the_smallest_block_on_a_slab_needs_room_for_its_alignment() {
    let pool = PoolSpec { private_slabs: true, alignment: Some(2 << 20), ..PoolSpec::default() };
    let ops = vec![alloc(0, 2 << 20), PrivateAlloc { pool: 0, which: 1, stream: 0, size: 0 }];
    run(&Program { memory_mib: Some(5), pool, ..program(ops) });
}

#[test]
fn frees_that_a_queue_took_over_do_not_merge_with_its_later_ones() {
    use crate::program::Sort::Created;
    let ops = vec![
        alloc(0, 256),
        alloc(0, 56 << 20),
        Free(1, Home),
        NewLane(Created, 0),
        alloc(1, 2 << 20),
        Record(1),
        Run(1),
        Free(1, Home),
        alloc(0, 2 << 20),
    ];
    run(&Program { pool: PoolSpec { budget_mib: Some(4), ..PoolSpec::default() }, ..program(ops) });
}
