//! Seeded shapes of ordinary programs, on which placement is judged.

use fastrand::Rng;
use streampool_pool::{DevicePtr, Pool, Result};

use crate::Step;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A kind of program. The seed draws its sizes, counts and lifetimes.
pub type Kind = fn(&mut Shape);

/// Each kind, by name.
pub const KINDS: [(&str, Kind); 8] = [
    ("kept-results", Shape::kept_results),
    ("history", Shape::history),
    ("streams-in-turn", Shape::streams_in_turn),
    ("phases", Shape::phases),
    ("growing-cache", Shape::growing_cache),
    ("training", Shape::training),
    ("serving", Shape::serving),
    ("dataframes", Shape::dataframes),
];

/// The steps of one program.
pub struct Shape {
    /// They end with nothing live.
    pub steps: Vec<Step>,
    /// The most bytes that are live at once.
    pub peak_live: u64,
    live: u64,
    /// By slot: the step that allocated each block that is live.
    blocks: Vec<Option<Step>>,
    stream: u32,
    rng: Rng,
}

impl Shape {
    /// Draws a program of one of the [`KINDS`].
    pub fn new(kind: Kind, seed: u64) -> Self {
        let (steps, blocks, rng) = (Vec::new(), Vec::new(), Rng::with_seed(seed));
        let mut shape = Self { steps, peak_live: 0, live: 0, blocks, stream: 0, rng };
        kind(&mut shape);
        shape.free(0..shape.blocks.len() as u32);
        shape
    }

    /// Runs it twice, since memory that is left from one run must serve the next.
    pub fn play(&self, pool: &Pool) -> Result<()> {
        let streams = self.steps.iter().map(|step| step.stream).max().unwrap_or(0);
        let queues = (0..=streams).map(|_| pool.device().create_queue());
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let mut blocks = vec![DevicePtr::NULL; self.blocks.len()];
        for step in self.steps.iter().chain(&self.steps) {
            crate::play(pool, &queues[step.stream as usize], &mut blocks, &[*step])?;
        }
        Ok(())
    }

    fn alloc(&mut self, bytes: u64) -> u32 {
        let step =
            Step { bytes: bytes.max(1), slot: self.blocks.len() as u32, stream: self.stream };
        self.live += step.bytes;
        self.peak_live = self.peak_live.max(self.live);
        self.blocks.push(Some(step));
        self.steps.push(step);
        step.slot
    }

    fn free(&mut self, slots: impl IntoIterator<Item = u32>) {
        for step in slots.into_iter().filter_map(|slot| self.blocks[slot as usize].take()) {
            self.live -= step.bytes;
            self.steps.push(Step { bytes: 0, ..step });
        }
    }

    /// A number whose logarithm is uniform.
    fn between(&mut self, low: u64, high: u64) -> u64 {
        (low as f64 * (high as f64 / low as f64).powf(self.rng.f64())) as u64
    }

    fn many(&mut self, count: u64, low: u64, high: u64) -> Vec<u32> {
        let one = |_| {
            let bytes = self.between(low, high);
            self.alloc(bytes)
        };
        (0..count).map(one).collect()
    }

    /// Each large temporary leaves a smaller result behind, as in quantising a model.
    fn kept_results(&mut self) {
        let (total, size) = (self.between(2 * GIB, 40 * GIB), self.between(8 * MIB, 256 * MIB));
        let (kept, spread) = (size / self.between(4, 64), self.rng.u64(1..=2));
        let (results, scratches) = (self.rng.u64(1..=2), self.rng.u64(0..=2));
        let mut temporaries = Vec::new();
        for _ in 0..total / size {
            let scratch = self.many(scratches, size / 16, size);
            temporaries.extend(self.many(1, size / spread, size));
            self.many(results, kept / spread, kept);
            self.free(scratch);
        }
        self.free(temporaries);
        let large = self.between(256 * MIB, GIB);
        while self.live + large < self.peak_live / 10 * 9 {
            self.alloc(large);
        }
    }

    /// A loop that keeps a little from each step, such as its loss.
    fn history(&mut self) {
        let (kept, largest) = (self.between(4, 8 * KIB), self.between(256 * KIB, 8 * MIB));
        for _ in 0..200 {
            let count = self.rng.u64(100..400);
            let blocks = self.many(count, largest / 16, largest);
            self.alloc(kept);
            self.free(blocks.into_iter().rev());
            let large = self.many(1, 100 * largest, 130 * largest);
            self.free(large);
        }
    }

    /// Requests that each take the next stream of a pool.
    fn streams_in_turn(&mut self) {
        let (streams, largest) = (self.between(4, 512) as u32, self.between(MIB, 64 * MIB));
        for request in 0..2000 {
            self.stream = request % streams;
            let blocks = self.many(8, 4 * KIB, largest);
            self.free(blocks);
        }
    }

    /// Many small blocks, then a few large ones, in turn.
    fn phases(&mut self) {
        let total = self.between(256 * MIB, 4 * GIB);
        let (small, large) = (self.between(128 * KIB, 8 * MIB), self.between(32 * MIB, 256 * MIB));
        for size in [small, large, small, large] {
            let blocks = self.many(total / size, size, size);
            self.free(blocks);
        }
    }

    /// A key and value cache that grows by concatenation.
    fn growing_cache(&mut self) {
        let (layers, token) = (self.between(12, 80), self.between(8 * KIB, 256 * KIB));
        let mut cache = self.many(layers, token, token);
        for length in 2..300 {
            for layer in &mut cache {
                let longer = self.alloc(length * token);
                self.free([std::mem::replace(layer, longer)]);
            }
        }
    }

    /// Forward and backward passes over batches of varying length.
    fn training(&mut self) {
        let (layers, width) = (self.between(6, 48), self.between(256, 4096));
        let (weight, longest) = (4 * width * width, self.between(512, 16384));
        for _ in 0..layers {
            // A weight and a bias, each with an optimiser's two moments.
            (0..3).for_each(|_| _ = [weight, 4 * width].map(|bytes| self.alloc(bytes)));
        }
        for _ in 0..30 {
            let hidden = 4 * width * self.between(longest / 4, longest);
            let (mut saved, mut gradients) = (Vec::new(), Vec::new());
            for _ in 0..layers {
                let temporary = self.alloc(4 * hidden);
                saved.push([hidden, 4 * hidden, hidden / width].map(|bytes| self.alloc(bytes)));
                self.free([temporary]);
            }
            while let Some(activations) = saved.pop() {
                let temporaries = [4 * hidden, hidden].map(|bytes| self.alloc(bytes));
                gradients.extend([weight, 4 * width].map(|bytes| self.alloc(bytes)));
                self.free(activations.into_iter().chain(temporaries));
            }
            self.free(gradients);
        }
    }

    /// Requests whose state lives for many steps, beside each step's temporaries.
    fn serving(&mut self) {
        let (token, batch) = (self.between(4 * KIB, 128 * KIB), self.between(8, 128) as usize);
        let weight = self.between(4 * MIB, 64 * MIB);
        self.many(24, weight, weight);
        let mut requests = Vec::new();
        for _ in 0..1500 {
            let length = self.between(16, 2048);
            let temporaries = self.many(4, length * token / 2, length * token * 4);
            requests.push([length * token, length * 8].map(|bytes| self.alloc(bytes)));
            self.free(temporaries);
            if requests.len() > batch {
                let finished = requests.swap_remove(self.rng.usize(..batch));
                self.free(finished);
            }
        }
    }

    /// Tables of several columns, each made from the last and dropped in any order.
    fn dataframes(&mut self) {
        let (most_rows, kept) = (self.between(MIB, 32 * MIB), self.between(3, 16) as usize);
        let mut tables = Vec::new();
        for _ in 0..400 {
            let rows = self.between(most_rows / 256, most_rows);
            let scratch = self.many(2, rows, 16 * rows);
            let column = |_| {
                let bytes = rows << self.rng.u32(0..4);
                self.alloc(bytes)
            };
            tables.push((0..6).map(column).collect::<Vec<_>>());
            self.free(scratch);
            if tables.len() > kept {
                let dropped = tables.swap_remove(self.rng.usize(..kept));
                self.free(dropped);
            }
        }
    }
}
