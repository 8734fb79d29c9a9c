//! The Rust crate's own calls, inlined as its users get them. They run in this process.

use std::hint::black_box;
use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use cudarc::driver::CudaContext;
use streampool::backend::RawQueue;
use streampool::{DevicePtr, On, Pool, Queue};
use streampool_costs::{Churn, play};

use crate::cases::{CHURN, PAIRS};
use crate::machine::Machine;
use crate::results::{Figures, Part, Results, median};

pub(crate) const RAW: &str = "Raw";
pub(crate) const BUFFER: &str = "`Buffer`";
const CHURNS: [(&str, usize, Range<usize>); 3] = [
    (CHURN, 1000, 256..16 << 20),
    ("Churn, up to 8 KiB", 1000, 256..8 << 10),
    ("The same, a million live", 1_000_000, 256..8 << 10),
];

/// Runs the part.
pub fn run(machine: &Machine, rounds: usize, results: &mut Results) -> Result<()> {
    let stream = machine.is_cuda().then(|| CudaContext::new(0)?.new_stream()).transpose()?;
    for _ in 0..rounds {
        let mut add = |case, who, figures| results.add(Part::Micro, case, who, figures);
        for (case, bytes) in PAIRS {
            add(case, RAW, pairs(machine, |pool, queue| raw(pool, On::queue(queue), bytes)));
            let buffer = |pool: &Pool, queue: &Queue| {
                pool.alloc(queue, black_box(bytes)).map(|buffer| drop(black_box(buffer)))
            };
            add(case, BUFFER, pairs(machine, buffer));
            if let Some(stream) = &stream {
                let handle = RawQueue(stream.cu_stream() as usize);
                let bare = |pool: &Pool, _: &Queue| {
                    // SAFETY: the stream is live, and belongs to the device's primary context.
                    raw(pool, unsafe { On::bare(pool.device(), handle) }, bytes)
                };
                add(case, "Raw, on a bare handle", pairs(machine, bare));
            }
        }
        for (case, live, sizes) in CHURNS {
            add(case, RAW, churn(machine, &Churn::new(live, sizes)));
        }
    }
    Ok(())
}

#[inline(always)]
fn raw(pool: &Pool, on: On, bytes: usize) -> streampool::Result<()> {
    let ptr = pool.alloc_raw(on, black_box(bytes))?;
    // SAFETY: the block is fresh.
    unsafe { pool.free_raw(on, black_box(ptr)) }
}

/// Runs `work` on a fresh pool. It returns the nanoseconds of each run of [`Churn::PAIRS`] pairs.
fn on_fresh_pool(
    machine: &Machine,
    work: impl FnOnce(&Pool, &Queue) -> Result<Vec<f64>> + Send,
) -> Result<Figures> {
    let (pool, queue) = (Pool::builder(&machine.device).build()?, machine.device.create_queue()?);
    let runs = machine.pinned(|| {
        // Programs that use CUDA have its context current, which spares us a switch in each call.
        let _context = machine.is_cuda().then(|| CudaContext::new(0)).transpose()?;
        work(&pool, &queue)
    })?;
    machine.device.synchronize()?;
    pool.trim(0)?;
    Ok(vec![("ns", median(&runs) / Churn::PAIRS as f64)])
}

fn pairs(
    machine: &Machine,
    pair: impl Fn(&Pool, &Queue) -> streampool::Result<()> + Sync,
) -> Result<Figures> {
    on_fresh_pool(machine, |pool, queue| {
        let run = |_| time(|| Ok((0..Churn::PAIRS).try_for_each(|_| pair(pool, queue))?));
        (0..11).map(run).collect()
    })
}

fn churn(machine: &Machine, churn: &Churn) -> Result<Figures> {
    on_fresh_pool(machine, |pool, queue| {
        let mut blocks = vec![DevicePtr::NULL; churn.fill.len()];
        let mut run = |steps| Ok(play(pool, queue, &mut blocks, steps)?);
        run(&churn.fill)?;
        run(&churn.warm_up)?;
        let runs = churn.runs.iter().map(|steps| time(|| run(steps))).collect();
        run(&churn.drain)?;
        runs
    })
}

/// The nanoseconds that `work` takes.
pub(crate) fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_nanos() as f64)
}
