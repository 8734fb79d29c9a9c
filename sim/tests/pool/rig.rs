//! A pool on the simulator, and the steps that most cases take.

use streampool_pool::backend::RawQueue;
use streampool_pool::internal::PoolInternals;
use streampool_pool::{
    Device, DevicePtr, Error, On, OutOfMemory, Pool, PoolBuilder, Queue, Result,
};
use streampool_sim::{Graph, Pace, Sim, SimBuilder, Stream};

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// A pool on device 0 whose blocks are all told to the checker. Its verdict is taken on drop.
pub struct Rig {
    pub sim: Sim,
    pub device: Device,
    pub pool: Pool,
}

/// Devices that run nothing until they must.
pub fn stalled() -> SimBuilder {
    Sim::builder().pace(Pace::Manual)
}

/// A registered queue or a bare handle.
pub trait Target: Copy + Into<Stream> {
    fn on<'a>(self, device: &'a Device) -> On<'a>
    where
        Self: 'a;
}

impl Target for &Queue {
    fn on<'a>(self, _: &'a Device) -> On<'a>
    where
        Self: 'a,
    {
        self.into()
    }
}

impl Target for RawQueue {
    fn on<'a>(self, device: &'a Device) -> On<'a>
    where
        Self: 'a,
    {
        // SAFETY: the simulator checks the handle.
        unsafe { On::bare(device, self) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub ptr: DevicePtr,
    pub len: usize,
}

impl Block {
    pub fn overlaps(self, other: Self) -> bool {
        self.ptr < other.ptr.offset(other.len) && other.ptr < self.ptr.offset(self.len)
    }
}

impl Rig {
    pub fn new(sim: SimBuilder, pool: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Self {
        let sim = sim.build();
        let device = sim.platform().device(0).unwrap();
        let pool = pool(Pool::builder(&device)).build().unwrap();
        Self { sim, device, pool }
    }

    pub fn queues<const N: usize>(&self) -> [Queue; N] {
        [(); N].map(|()| self.device.create_queue().unwrap())
    }

    /// Allocates a block and puts a kernel on it.
    #[track_caller]
    pub fn try_alloc(&self, queue: impl Target, len: usize) -> Result<Block> {
        let ptr = self.pool.alloc_raw(queue.on(&self.device), len)?;
        self.sim.allocated(queue, ptr, len);
        self.sim.kernel(queue, ptr, len);
        Ok(Block { ptr, len })
    }

    #[track_caller]
    pub fn alloc(&self, queue: impl Target, len: usize) -> Block {
        self.try_alloc(queue, len).unwrap()
    }

    #[track_caller]
    pub fn refusal(&self, queue: impl Target, len: usize) -> Box<OutOfMemory> {
        match self.try_alloc(queue, len) {
            Err(Error::OutOfMemory(figures)) => figures,
            other => panic!("expected to run out of memory: {other:?}"),
        }
    }

    /// Puts a last kernel on a block and frees it.
    #[track_caller]
    pub fn free(&self, queue: impl Target, block: Block) {
        self.sim.kernel(queue, block.ptr, block.len);
        self.sim.freed(block.ptr);
        // SAFETY: the checker verifies that the free is ordered after all uses.
        unsafe { self.pool.free_raw(queue.on(&self.device), block.ptr).unwrap() };
    }

    #[track_caller]
    pub fn cycle(&self, queue: impl Target, len: usize) -> Block {
        let block = self.alloc(queue, len);
        self.free(queue, block);
        block
    }

    pub fn alloc_filled(&self, queue: &Queue, len: usize, byte: u8) -> Block {
        let block = self.alloc(queue, len);
        // SAFETY: the block was just allocated on this queue.
        unsafe { queue.fill(block.ptr, byte, len).unwrap() };
        block
    }

    /// Checks a byte of each mebibyte, and the last.
    #[track_caller]
    pub fn assert_filled(&self, queue: &Queue, block: Block, byte: u8) {
        for offset in (0..block.len).step_by(MIB).chain([block.len - 1]) {
            let mut found = [!byte];
            // SAFETY: callers have ordered the queue after the block's writes.
            unsafe { queue.read(block.ptr.offset(offset), &mut found).unwrap() };
            assert_eq!(found, [byte], "at offset {offset} of {block:?}");
        }
    }

    /// Allocates `count` blocks round the queues, frees every second one, and returns the rest,
    /// each filled with its index.
    pub fn checkerboard(&self, queues: &[Queue], count: usize, len: usize) -> Vec<(usize, Block)> {
        let queue = |index: usize| &queues[index / 2 % queues.len()];
        let blocks =
            (0..count).map(|index| (index, self.alloc_filled(queue(index), len, index as u8)));
        let (freed, kept): (Vec<_>, _) = blocks.partition(|(index, _)| index % 2 == 0);
        freed.into_iter().for_each(|(index, block)| self.free(queue(index), block));
        kept
    }

    pub fn assert_intact(&self, queue: &Queue, kept: &[(usize, Block)]) {
        self.device.synchronize().unwrap();
        kept.iter().for_each(|&(index, block)| self.assert_filled(queue, block, index as u8));
    }

    pub fn drain_and_trim(&self) -> usize {
        self.device.synchronize().unwrap();
        self.pool.trim(0).unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.sim.check().unwrap();
            self.pool.validate().unwrap();
        }
    }
}

#[track_caller]
pub fn replay(graph: &Graph, queue: impl Into<Stream>) {
    // SAFETY: these tests' graphs fill and copy only device memory.
    unsafe { graph.replay(queue) }
}

/// A size whose logarithm is uniform.
pub fn log_uniform(rng: &mut fastrand::Rng, low: usize, high: usize) -> usize {
    (low as f64 * (high as f64 / low as f64).powf(rng.f64())) as usize
}
