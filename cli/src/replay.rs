//! Times a trace on any allocator.

use std::mem;
use std::time::{Duration, Instant};

use serde::Serialize;
use streampool::{DevicePtr, On, Pool, Queue, Result};

use crate::trace::{Operation, Trace};

/// The passes of a replay: one from an empty pool, then the warm ones.
pub const PASSES: usize = 4;

/// A replay touches no memory, so the host can stand in for a device far larger than itself.
pub const HOST_MEMORY: usize = 256 << 30;

/// A queue-ordered allocator that can be timed.
pub trait Allocator: Sync {
    /// What allocations and frees are ordered on.
    type Queue;

    /// Makes a queue.
    fn create_queue(&self) -> Result<Self::Queue>;

    /// Allocates `bytes` on `queue`. Zero bytes may give the null pointer.
    fn alloc(&self, queue: &Self::Queue, bytes: usize) -> Result<DevicePtr>;

    /// Frees a block on `queue`.
    ///
    /// # Safety
    ///
    /// `ptr` is null, or a live block of this allocator that no work has used.
    unsafe fn free(&self, queue: &Self::Queue, ptr: DevicePtr) -> Result<()>;

    /// Waits for the device.
    fn synchronize(&self) -> Result<()>;

    /// The totals since the allocator was made.
    fn counters(&self) -> Result<Counters>;
}

/// What an allocator has taken from its driver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// The most bytes that it has held.
    pub peak_reserved: usize,
    /// All driver calls, or 0 if it does not count them.
    pub driver_calls: u64,
    /// Page creates, maps, unmaps and releases, or 0 if it does not count them.
    pub page_calls: u64,
}

/// The raw interface, on registered queues.
impl Allocator for Pool {
    type Queue = Queue;

    fn create_queue(&self) -> Result<Queue> {
        self.device().create_queue()
    }

    #[inline]
    fn alloc(&self, queue: &Queue, bytes: usize) -> Result<DevicePtr> {
        self.alloc_raw(On::queue(queue), bytes)
    }

    #[inline]
    unsafe fn free(&self, queue: &Queue, ptr: DevicePtr) -> Result<()> {
        // SAFETY: the block is live, and there is no work on it for the free to come after.
        unsafe { self.free_raw(On::queue(queue), ptr) }
    }

    fn synchronize(&self) -> Result<()> {
        self.device().synchronize()
    }

    fn counters(&self) -> Result<Counters> {
        let stats = self.stats();
        Ok(Counters {
            peak_reserved: stats.peak_reserved,
            driver_calls: stats.driver_calls,
            page_calls: stats.page_calls,
        })
    }
}

/// Runs operations on an allocator, with a queue for each stream and a pointer for each slot.
pub struct Player<'a, A: Allocator> {
    allocator: &'a A,
    queues: Vec<A::Queue>,
    blocks: Vec<DevicePtr>,
}

impl<'a, A: Allocator> Player<'a, A> {
    /// Makes the queues and the table, so that playing allocates nothing on the host.
    pub fn new(allocator: &'a A, streams: usize, slots: usize) -> Result<Self> {
        let queues = (0..streams).map(|_| allocator.create_queue()).collect::<Result<_>>()?;
        Ok(Self { allocator, queues, blocks: vec![DevicePtr::NULL; slots] })
    }

    /// Times `operations`, then waits for the device. Panics on a stream or slot out of range.
    #[inline(never)]
    pub fn play(&mut self, operations: &[Operation]) -> Result<Duration> {
        let (allocator, queues, blocks) = (self.allocator, &self.queues[..], &mut self.blocks[..]);
        let start = Instant::now();
        for &operation in operations {
            match operation {
                Operation::Alloc { slot, stream, bytes } => {
                    blocks[slot as usize] = allocator.alloc(&queues[usize::from(stream)], bytes)?;
                }
                Operation::Free { slot, stream } => {
                    let ptr = mem::take(&mut blocks[slot as usize]);
                    // SAFETY: a slot holds null or a live block, and nothing else sees it.
                    unsafe { allocator.free(&queues[usize::from(stream)], ptr)? };
                }
            }
        }
        let elapsed = start.elapsed();
        allocator.synchronize()?;
        Ok(elapsed)
    }
}

/// What a replay measured. The names are the command's JSON keys.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Allocations and frees in one pass.
    pub operations: usize,
    /// The most bytes live at once, as asked for.
    pub peak_live_bytes: usize,
    /// The most bytes held from the back end, in any pass.
    pub peak_reserved_bytes: usize,
    /// The time of the pass from an empty pool.
    pub first_pass_ms: f64,
    /// Driver calls in that pass.
    pub first_pass_driver_calls: u64,
    /// The median of the warm passes.
    pub warm_ns_per_op: f64,
    /// Driver calls in the last pass.
    pub warm_driver_calls: u64,
    /// Page creates, maps, unmaps and releases in the last pass.
    pub warm_page_calls: u64,
}

impl Summary {
    /// Sums up the passes, given each one's time and the counters after it.
    pub fn new(trace: &Trace, passes: [(Duration, Counters); PASSES]) -> Self {
        let [(first_time, first), .., (_, before_last), (_, last)] = passes;
        let [_, mut warm @ ..] = passes.map(|(time, _)| time);
        warm.sort_unstable();
        let operations = trace.operations().len();
        Self {
            operations,
            peak_live_bytes: trace.peak_live_bytes(),
            peak_reserved_bytes: last.peak_reserved,
            first_pass_ms: first_time.as_secs_f64() * 1e3,
            first_pass_driver_calls: first.driver_calls,
            warm_ns_per_op: warm[warm.len() / 2].as_secs_f64() * 1e9 / operations as f64,
            warm_driver_calls: last.driver_calls - before_last.driver_calls,
            warm_page_calls: last.page_calls - before_last.page_calls,
        }
    }

    /// Peak reserved bytes as a multiple of peak live bytes.
    pub fn overhead(&self) -> f64 {
        self.peak_reserved_bytes as f64 / self.peak_live_bytes.max(1) as f64
    }
}

/// Replays `trace` on a fresh allocator, and calls `after_pass` between the timed parts.
///
/// Blocks that a pass leaves live are freed outside its time, but inside its counts.
pub fn replay(
    allocator: &impl Allocator,
    trace: &Trace,
    mut after_pass: impl FnMut(),
) -> Result<Summary> {
    let mut player = Player::new(allocator, trace.streams(), trace.slots())?;
    let mut passes = [Default::default(); PASSES];
    for pass in &mut passes {
        let time = player.play(trace.operations())?;
        player.play(trace.cleanup())?;
        *pass = (time, allocator.counters()?);
        after_pass();
    }
    Ok(Summary::new(trace, passes))
}

/// `factor` times the trace's peak live bytes, rounded up to 2 MiB.
pub fn relative_limit(trace: &Trace, factor: f64) -> usize {
    const STEP: usize = 2 << 20;
    let steps = (trace.peak_live_bytes() as f64 * factor / STEP as f64).ceil();
    (steps as usize).saturating_mul(STEP)
}
