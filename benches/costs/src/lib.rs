//! Steps whose costs are counted here, and timed by the benchmark.
//!
//! This package has few dependencies, so that every change can afford an optimised build of it.

pub mod crowds;
pub mod shapes;

use std::ops::Range;

use fastrand::Rng;
use streampool_pool::{DevicePtr, Pool, Queue, Result};

/// An allocation or a free. A block keeps its slot while it is live.
#[derive(Clone, Copy)]
pub struct Step {
    /// 0 for a free.
    pub bytes: u64,
    /// The index of its block.
    pub slot: u32,
    /// The index of its stream.
    pub stream: u32,
}

/// Runs steps of one stream on our raw interface.
#[inline(never)]
pub fn play(pool: &Pool, queue: &Queue, blocks: &mut [DevicePtr], steps: &[Step]) -> Result<()> {
    for step in steps {
        let block = &mut blocks[step.slot as usize];
        if step.bytes == 0 {
            // SAFETY: no work uses the block, and the slot is left null.
            unsafe { pool.free_raw(queue, std::mem::take(block))? };
        } else {
            *block = pool.alloc_raw(queue, step.bytes as usize)?;
        }
    }
    Ok(())
}

/// Keeps blocks of log-uniform sizes live, and replaces a random one each time.
pub struct Churn {
    /// Allocates the blocks.
    pub fill: Vec<Step>,
    /// A run that is not timed.
    pub warm_up: Vec<Step>,
    /// No two are alike.
    pub runs: [Vec<Step>; 5],
    /// Frees the blocks.
    pub drain: Vec<Step>,
}

impl Churn {
    /// Replacements in a run.
    pub const PAIRS: usize = 20_000;

    /// The same steps in every run of the benchmark.
    pub fn new(live: usize, sizes: Range<usize>) -> Self {
        let (mut size_rng, mut slot_rng) = (Rng::with_seed(1), Rng::with_seed(2));
        let (least, ratio) = (sizes.start as f64, sizes.end as f64 / sizes.start as f64);
        let mut alloc =
            |slot| Step { bytes: (least * ratio.powf(size_rng.f64())) as u64, slot, stream: 0 };
        let free = |slot| Step { bytes: 0, slot, stream: 0 };
        let slots = 0..live as u32;
        let fill = slots.clone().map(&mut alloc).collect();
        let [warm_up, runs @ ..] = [(); 6].map(|()| {
            let victims = (0..Self::PAIRS).map(|_| slot_rng.u32(slots.clone()));
            victims.flat_map(|slot| [free(slot), alloc(slot)]).collect()
        });
        Self { fill, warm_up, runs, drain: slots.map(free).collect() }
    }
}
