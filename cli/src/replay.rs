//! Plays a trace on a pool, and times it.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use streampool::internal::{PrivateId, PrivatePools};
use streampool::sim::Sim;
use streampool::{DevicePtr, Event, On, Pool, Queue, QueueOptions, Result, Stats};

use crate::trace::{Operation, StreamName, Trace};

/// The passes of a replay: one from an empty pool, then the warm ones.
pub(crate) const PASSES: usize = 4;

/// Progress is told after this many operations, with the clock stopped.
const CHUNK: usize = 1 << 16;

/// Limits that the command works out are multiples of this, the smallest page of a GPU.
const STEP: usize = 2 << 20;

/// A replay touches no memory, so the host can stand in for a device far larger than itself.
pub const HOST_MEMORY: usize = 256 << 30;

/// Runs a trace's operations through the raw interface, with a registered queue for each stream.
pub(crate) struct Player<'a> {
    pool: &'a Pool,
    /// A simulator that lags needs a tick for each operation: a replay has no work to move it.
    lagging: Option<&'a Sim>,
    queues: Vec<Queue>,
    /// Null or a live block, which nothing else sees and no work uses.
    blocks: Vec<DevicePtr>,
    events: Vec<Option<Event>>,
    stream_names: Vec<StreamName>,
    /// Made when the trace first needs them.
    private_pools: Option<Arc<PrivatePools>>,
}

impl<'a> Player<'a> {
    /// Makes the queues and the tables, so that playing allocates nothing on the host.
    pub fn new(pool: &'a Pool, lagging: Option<&'a Sim>, trace: &Trace) -> Result<Self> {
        // The PyTorch layer registers its streams so.
        let options = QueueOptions::new().undeclared_uses(trace.job().is_some());
        let queues = (0..trace.streams()).map(|_| pool.device().create_queue_with(options));
        let (queues, stream_names) =
            (queues.collect::<Result<_>>()?, trace.stream_names().to_vec());
        let (blocks, events) = (vec![DevicePtr::NULL; trace.slots()], vec![None; trace.events()]);
        Ok(Self { pool, lagging, queues, blocks, events, stream_names, private_pools: None })
    }

    pub fn block(&self, slot: u32) -> DevicePtr {
        self.blocks[slot as usize]
    }

    #[inline(never)]
    pub fn play(&mut self, operations: &[Operation]) -> Result<()> {
        let pool = self.pool;
        for &operation in operations {
            self.lagging.inspect(|sim| sim.tick());
            match operation {
                Operation::Alloc { slot, stream, bytes } => {
                    self.blocks[slot as usize] = pool.alloc_raw(self.queue(stream), bytes)?;
                }
                Operation::Free { slot, stream } => {
                    let ptr = mem::take(&mut self.blocks[slot as usize]);
                    // SAFETY: see `blocks`.
                    unsafe { pool.free_raw(self.queue(stream), ptr)? };
                }
                rare => self.play_rare(rare)?,
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn play_rare(&mut self, operation: Operation) -> Result<()> {
        let pool = self.pool;
        let mut take = |slot: u32| mem::take(&mut self.blocks[slot as usize]);
        match operation {
            Operation::AllocSync { slot, bytes } => {
                self.blocks[slot as usize] = pool.alloc_raw(On::no_queue(), bytes)?;
            }
            // SAFETY: see `blocks`.
            Operation::FreeSync { slot } => unsafe { pool.free_raw(On::no_queue(), take(slot))? },
            // SAFETY: see `blocks`. The rest of the promise matters only to work on the block.
            Operation::FreeIdle { slot } => unsafe { pool.free_idle(take(slot))? },
            Operation::Use { slot, stream } => {
                let on = stream.map_or(On::no_queue(), |stream| self.queue(stream).into());
                pool.record_use(on, self.block(slot))?;
            }
            Operation::Record { event, stream } => {
                self.events[event as usize] = Some(self.queue(stream).record()?);
            }
            Operation::Wait { event, stream } => {
                let event = self.events[event as usize].as_ref();
                self.queue(stream).wait(event.expect("the reader saw it recorded"))?;
            }
            Operation::AllocPrivate { slot, stream, bytes } => {
                let raw = self.queue(stream).raw();
                let (pools, id) = self.private_pool(stream);
                if pools.users(id) == 0 {
                    pools.retain(id, None)?;
                }
                self.blocks[slot as usize] = DevicePtr::new(pools.alloc(id, raw, bytes)?.start);
            }
            Operation::FreePrivate { slot, stream } => {
                let ptr = take(slot);
                let (pools, id) = self.private_pool(stream);
                // SAFETY: see `blocks`. The reader frees a block to the pool that it came from.
                unsafe { pools.free(id, ptr)? };
            }
            Operation::Release { stream } => {
                let (pools, id) = self.private_pool(stream);
                if pools.users(id) > 0 {
                    pools.release(id)?;
                }
            }
            Operation::Alloc { .. } | Operation::Free { .. } => unreachable!("`play` does those"),
        }
        Ok(())
    }

    fn private_pool(&mut self, stream: u16) -> (&PrivatePools, PrivateId) {
        let id = self.stream_names[usize::from(stream)].1.expect("the stream is a private pool's");
        (self.private_pools.get_or_insert_with(|| PrivatePools::new(self.pool, || false)), id)
    }

    fn queue(&self, stream: u16) -> &Queue {
        &self.queues[usize::from(stream)]
    }
}

/// A replay that fails leaves its memory for the next.
impl Drop for Player<'_> {
    fn drop(&mut self) {
        self.private_pools = None;
        for &ptr in &self.blocks {
            // SAFETY: see `blocks`. The replay's own error is the one to report.
            _ = unsafe { self.pool.free_idle(ptr) };
        }
    }
}

/// What a replay measured. The names are the command's JSON keys.
#[derive(Serialize)]
pub(crate) struct Summary {
    /// In one pass.
    pub operations: usize,
    /// The most bytes live at once, as asked for.
    pub peak_live_bytes: usize,
    /// The most bytes held from the back end, in any pass. A forecast from a snapshot is of the first
    /// pass alone, since the job ran once.
    pub peak_reserved_bytes: usize,
    /// The time of the pass from an empty pool.
    pub first_pass_ms: f64,
    pub first_pass_driver_calls: u64,
    /// The median of the warm passes.
    pub warm_ns_per_op: f64,
    /// Driver calls in the last pass.
    pub warm_driver_calls: u64,
    /// Page creates, maps, unmaps and releases in the last pass.
    pub warm_page_calls: u64,
    pub inserted_waits: u64,
    pub host_waits: u64,
}

impl Summary {
    /// Sums up the passes, given each one's time and the figures after it.
    fn new(trace: &Trace, passes: [(Duration, Stats); PASSES]) -> Self {
        let [(first_time, first), .., (_, before_last), (_, last)] = passes;
        let [_, mut warm @ ..] = passes.map(|(time, _)| time);
        warm.sort_unstable();
        let operations = trace.operations().len();
        Self {
            operations,
            peak_live_bytes: trace.peak_live_bytes(),
            peak_reserved_bytes: if trace.job().is_some() { first } else { last }.peak_reserved,
            first_pass_ms: first_time.as_secs_f64() * 1e3,
            first_pass_driver_calls: first.driver_calls,
            warm_ns_per_op: warm[warm.len() / 2].as_secs_f64() * 1e9 / operations as f64,
            warm_driver_calls: last.driver_calls - before_last.driver_calls,
            warm_page_calls: last.page_calls - before_last.page_calls,
            inserted_waits: last.inserted_waits,
            host_waits: last.host_waits,
        }
    }

    /// Peak reserved bytes as a multiple of peak live bytes.
    pub fn overhead(&self) -> f64 {
        self.peak_reserved_bytes as f64 / self.peak_live_bytes.max(1) as f64
    }
}

/// Replays `trace` on a fresh pool, telling `played` how many more operations are done.
///
/// Blocks that a pass leaves live are freed outside its time, but inside its counts.
pub(crate) fn replay(mut player: Player, trace: &Trace, played: impl Fn(u64)) -> Result<Summary> {
    let (pool, mut passes) = (player.pool, [(Duration::ZERO, Stats::default()); PASSES]);
    for (time, stats) in &mut passes {
        for chunk in trace.operations().chunks(CHUNK) {
            let start = Instant::now();
            player.play(chunk)?;
            *time += start.elapsed();
            played(chunk.len() as u64);
        }
        pool.device().synchronize()?;
        player.play(trace.cleanup())?;
        pool.device().synchronize()?;
        *stats = pool.stats();
    }
    Ok(Summary::new(trace, passes))
}

/// `factor` times the trace's peak live bytes, rounded up to 2 MiB.
pub fn relative_limit(trace: &Trace, factor: f64) -> usize {
    let steps = (trace.peak_live_bytes() as f64 * factor / STEP as f64).ceil();
    (steps as usize).saturating_mul(STEP)
}

/// One pass, untimed.
pub(crate) fn play_once(mut player: Player, trace: &Trace, played: impl Fn(u64)) -> Result<()> {
    let mut play = |chunk: &[_]| player.play(chunk).map(|()| played(chunk.len() as u64));
    trace.operations().chunks(CHUNK).try_for_each(&mut play)
}

/// A limit from `least` to `most` that `fits` while one step less does not. The first try is
/// `margin` above `least`.
pub(crate) fn smallest_limit<E>(
    (least, most): (usize, usize),
    margin: usize,
    mut fits: impl FnMut(usize) -> Result<bool, E>,
) -> Result<Option<usize>, E> {
    let (mut fails, most) = (least.div_ceil(STEP).saturating_sub(1), most / STEP);
    let mut stride = margin / STEP + 1;
    let mut enough = loop {
        if fails >= most {
            return Ok(None);
        }
        let steps = most.min(fails + stride);
        if fits(steps * STEP)? {
            break steps;
        }
        (fails, stride) = (steps, 2 * stride);
    };
    while enough - fails > 1 {
        let steps = fails.midpoint(enough);
        *(if fits(steps * STEP)? { &mut enough } else { &mut fails }) = steps;
    }
    Ok(Some(enough * STEP))
}
