//! One pass, with the pool's figures read at chosen operations.

use serde::Serialize;
use streampool::{Error, Pool, Result, Stats};

use super::reuse::{Owners, Reuse};
use super::{Change, Groups};
use crate::replay::Player;
use crate::trace::Trace;

/// Reading the figures walks the pool's cached blocks, so the more blocks, the fewer stretches.
fn stretches(trace: &Trace) -> usize {
    (30_000_000 / trace.slots()).clamp(200, 1500)
}

/// A failure ends the charts, so early stretches are short enough for this many to precede it.
const LEAST_STRETCHES: usize = 100;

/// The pool after an operation. Calls are totals up to then.
#[derive(Serialize)]
pub(super) struct Sample {
    pub operation: usize,
    live: usize,
    rounding: usize,
    pending: usize,
    reserved: usize,
    driver_calls: u64,
    page_calls: u64,
}

/// How the allocations were served, as the pool counts them.
#[derive(Serialize)]
pub(super) struct Served {
    allocs: u64,
    bucket_hits: u64,
    own_range_hits: u64,
    completed_hits: u64,
    moves: u64,
    growths: u64,
    inserted_waits: u64,
    host_waits: u64,
    peak_reserved: usize,
}

pub(super) struct Pass {
    pub samples: Vec<Sample>,
    /// The sample with the most live bytes, or the one before the failure.
    pub moment: usize,
    pub failure: Option<String>,
    pub reuse: Vec<Reuse>,
    pub served: Served,
}

pub(super) fn play(
    mut player: Player,
    pool: &Pool,
    trace: &Trace,
    groups: &Groups,
    played: impl Fn(u64),
) -> Result<Pass> {
    let sample = |operation| Sample::new(operation, pool.stats());
    let (mut samples, mut failure) = (vec![sample(0)], None);
    let mut owners = Owners::new(groups.names.len(), trace.slots());
    let mut stops = turning_points(trace).into_iter().peekable();
    for (done, &operation) in trace.operations().iter().enumerate() {
        match player.play(&[operation]) {
            Err(Error::OutOfMemory(error)) => {
                samples.retain(|sample| sample.operation != done);
                samples.push(sample(done));
                failure = Some(error.to_string());
                break;
            }
            outcome => outcome?,
        }
        match Change::of(operation) {
            Some(Change::Alloc { slot, stream, bytes }) => {
                let start = player.block(slot as u32).addr();
                owners.alloc(slot, start..start + bytes, groups.group(stream));
            }
            Some(Change::Free { slot, stream }) => owners.free(slot, groups.group(stream)),
            None => {}
        }
        if let Some(stop) = stops.next_if_eq(&(done + 1)) {
            played((stop - samples[samples.len() - 1].operation) as u64);
            samples.push(sample(stop));
        }
    }
    // Of equal peaks the first is taken, but not the empty pool's.
    let highest = (1..samples.len()).rev().max_by_key(|&at| samples[at].live);
    let moment = highest.filter(|_| failure.is_none()).unwrap_or(samples.len() - 1);
    Ok(Pass { samples, moment, failure, reuse: owners.totals, served: Served::new(pool.stats()) })
}

/// The operations after which live bytes are at their highest and lowest in each stretch, and the
/// last. So no peak falls between two samples.
fn turning_points(trace: &Trace) -> Vec<usize> {
    let count = trace.operations().len();
    let stretch = count.div_ceil(stretches(trace));
    let (mut sizes, mut live, mut points) = (vec![0; trace.slots()], 0, vec![count]);
    let mut done = 0;
    while done < count {
        let first = done + 1;
        done = count.min(done + (done / LEAST_STRETCHES).clamp(1, stretch));
        let (mut lowest, mut highest) = ((usize::MAX, first), (0, first));
        for (at, &operation) in (first..).zip(&trace.operations()[first - 1..done]) {
            match Change::of(operation) {
                Some(Change::Alloc { slot, bytes, .. }) => {
                    (sizes[slot], live) = (bytes, live + bytes)
                }
                Some(Change::Free { slot, .. }) => live -= sizes[slot],
                None => {}
            }
            lowest = if live < lowest.0 { (live, at) } else { lowest };
            highest = if live > highest.0 { (live, at) } else { highest };
        }
        points.extend([lowest.1, highest.1]);
    }
    points.sort_unstable();
    points.dedup();
    points
}

impl Sample {
    fn new(operation: usize, stats: Stats) -> Self {
        let Stats { requested: live, used, pending, reserved, driver_calls, page_calls, .. } =
            stats;
        Self { operation, live, rounding: used - live, pending, reserved, driver_calls, page_calls }
    }
}

impl Served {
    fn new(stats: Stats) -> Self {
        Self {
            allocs: stats.allocs,
            bucket_hits: stats.bucket_hits,
            own_range_hits: stats.own_range_hits,
            completed_hits: stats.completed_hits,
            moves: stats.moves,
            growths: stats.growths,
            inserted_waits: stats.inserted_waits,
            host_waits: stats.host_waits,
            peak_reserved: stats.peak_reserved,
        }
    }
}
