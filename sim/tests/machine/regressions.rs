//! Shrunk programs that once failed.

use streampool_pool::MemoryKind::*;
use streampool_sim::Pace::*;

use crate::machine::run;
use crate::program::End::Home;
use crate::program::Make::Raw;
use crate::program::Op::*;
use crate::program::{Op, PoolSpec, Program};

fn program(ops: Vec<Op>) -> Program {
    let pool = PoolSpec::default();
    Program { seed: 0, pace: Manual, devices: 1, memory_mib: None, without: Vec::new(), pool, ops }
}

fn alloc(lane: usize, size: usize) -> Op {
    Alloc { pool: 0, lane, size, align: 1, zeroed: false, make: Raw }
}

#[test]
fn a_host_wait_is_counted_though_the_reclaim_then_fails() {
    let pool = PoolSpec { kind: Host, limit_mib: Some(41), ..PoolSpec::default() };
    for nth in 0..8 {
        let mut ops = vec![alloc(0, 7 << 20), alloc(0, 8 << 20), alloc(0, 7 << 20)];
        ops.extend([Free(0, Home), Free(0, Home), Fail(nth), alloc(0, 34 << 20)]);
        run(&Program { pace: AtOnce, pool, ..program(ops) });
    }
}

#[test]
fn a_small_request_sees_the_room_that_another_pool_made() {
    let other = Alloc { pool: 1, lane: 0, size: 256, align: 1, zeroed: false, make: Raw };
    let ops = vec![NewPool(PoolSpec::default()), alloc(0, 84 << 20), Free(0, Home), other];
    run(&Program { memory_mib: Some(85), ..program(ops) });
}

#[test]
fn a_moved_page_does_not_take_on_its_neighbours_later_fence() {
    use crate::program::{Make::Safe, Sort::*, Tell::Afterwards};
    let from = |pool, lane, size| Alloc { pool, lane, size, align: 1, zeroed: false, make: Raw };
    let small = |pool| from(pool, 0, 256);
    let safe = Alloc { pool: 0, lane: 0, size: 256, align: 1, zeroed: false, make: Safe };
    let mut ops = vec![DropPool(0), small(0), Free(0, Home), NewPool(PoolSpec::default())];
    ops.extend([from(1, 0, 41 << 20), from(1, 0, 25 << 20), small(0), small(1), small(1)]);
    ops.extend([small(0), Free(5, Home), small(0), DropLane(0), safe]);
    ops.extend([4, 6, 8, 4].map(|block| Free(block, Home)));
    ops.extend([NewLane(Created, 0), NewLane(Bare, 0), small(0), small(0)]);
    ops.extend([Trim { pool: 0, keep_mib: 0 }, Use { block: 2, lane: 7, tell: Afterwards }]);
    ops.extend([Free(1, Home), small(0), Free(0, Home), small(0), from(1, 1, 256)]);
    run(&program(ops));
}
