//! What is timed, the same for every allocator.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use streampool_cli::replay::Allocator;
use streampool_cli::trace::Operation;

use crate::machine::Machine;

/// One run to warm up, and five to take the median of.
pub const RUNS: usize = 6;
/// Pairs in a run.
pub const PAIRS: usize = 20_000;

/// The median of the runs after the first.
pub fn median(runs: &[Duration]) -> Duration {
    let mut warm = runs[1..].to_vec();
    warm.sort_unstable();
    warm[warm.len() / 2]
}

/// Each thread allocates and frees one block `count` times, on a queue of its own.
#[derive(Clone, Copy)]
pub struct Pairs {
    /// The block's size.
    pub bytes: usize,
    /// Pairs for each thread in a run.
    pub count: usize,
    /// Threads that share the allocator.
    pub threads: usize,
}

impl Pairs {
    /// Times the allocator's own calls.
    pub fn time(self, machine: &Machine, allocator: &impl Allocator) -> Result<Vec<Duration>> {
        self.time_with(machine, allocator, |allocator, queue, bytes| {
            let ptr = allocator.alloc(queue, bytes)?;
            // SAFETY: the block is fresh.
            unsafe { allocator.free(queue, black_box(ptr)) }
        })
    }

    /// Times `pair`. A run lasts from the first thread's start to the last one's end.
    pub fn time_with<A: Allocator>(
        self,
        machine: &Machine,
        allocator: &A,
        pair: impl Fn(&A, &A::Queue, usize) -> streampool::Result<()> + Sync,
    ) -> Result<Vec<Duration>> {
        let together = Barrier::new(self.threads);
        let threads = machine.on_threads(self.threads, |entered| {
            // A thread that has failed still meets the others, or they would wait for ever.
            let mut queue = entered.and_then(|()| Ok(allocator.create_queue()?));
            let spans = [(); RUNS].map(|()| {
                together.wait();
                let start = Instant::now();
                let run =
                    |q| (0..self.count).try_for_each(|_| pair(allocator, q, black_box(self.bytes)));
                if let Ok(Err(error)) = queue.as_ref().map(run) {
                    queue = Err(error.into());
                }
                (start, Instant::now())
            });
            queue.map(|_| spans)
        })?;
        let span = |run: usize| {
            let spans = threads.iter().map(|spans| spans[run]);
            spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).map(|(start, end)| end - start)
        };
        Ok((0..RUNS).filter_map(span).collect())
    }
}

/// Keeps blocks of log-uniform sizes live, and replaces a random one each time.
pub struct Churn {
    /// How many blocks are live.
    pub live: usize,
    /// Allocates them.
    pub fill: Vec<Operation>,
    /// Each has [`PAIRS`] replacements, and no two are alike.
    pub runs: [Vec<Operation>; RUNS],
    /// Frees them.
    pub drain: Vec<Operation>,
}

impl Churn {
    /// The same operations in every run of the benchmark.
    pub fn new(live: usize, sizes: Range<usize>) -> Self {
        let (mut size_rng, mut slot_rng) = (Rng::with_seed(1), Rng::with_seed(2));
        let (least, ratio) = (sizes.start as f64, sizes.end as f64 / sizes.start as f64);
        let mut alloc = |slot| {
            let bytes = (least * ratio.powf(size_rng.f64())) as usize;
            Operation::Alloc { slot, stream: 0, bytes }
        };
        let free = |slot| Operation::Free { slot, stream: 0 };
        let slots = 0..live as u32;
        let fill = slots.clone().map(&mut alloc).collect();
        let runs = [(); RUNS].map(|()| {
            let victims = (0..PAIRS).map(|_| slot_rng.u32(slots.clone()));
            victims.flat_map(|slot| [free(slot), alloc(slot)]).collect()
        });
        Self { live, fill, runs, drain: slots.map(free).collect() }
    }

    /// The fill, the runs and the drain.
    pub fn script(&self) -> Script<'_> {
        let parts = [&self.fill].into_iter().chain(&self.runs).chain([&self.drain]);
        Script { streams: 1, slots: self.live, parts: parts.map(Vec::as_slice).collect() }
    }
}

/// Lists of operations that are timed one by one, with a wait for the device after each.
pub struct Script<'a> {
    /// The number of streams.
    pub streams: usize,
    /// The number of slots.
    pub slots: usize,
    /// The lists.
    pub parts: Vec<&'a [Operation]>,
}
