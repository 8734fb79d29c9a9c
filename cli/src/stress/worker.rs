//! One thread's random steps. Each keeps the promises that the raw interface asks of its callers.

use std::sync::atomic::Ordering;

use fastrand::Rng;
use streampool::{Error, Event, On, Queue, Request, Result};

use super::lane::{Block, Lane};
use super::{Outcome, Shared, lock};

const MAX_LIVE_BLOCKS: usize = 48;
const MAX_PARCELS: usize = 16;

/// A block that has been checked on `queue`, for another thread to take over or free.
pub(super) struct Parcel {
    block: Block,
    queue: Queue,
    checked: Event,
}

pub(super) struct Worker<'a> {
    shared: &'a Shared<'a>,
    rng: Rng,
    /// Those on the pool's device, then one for each peer.
    lanes: Vec<Lane>,
    /// Each block with its *home*: the lane that is ordered after all work on it.
    live: Vec<(Block, usize)>,
    outcome: Outcome,
}

impl<'a> Worker<'a> {
    pub(super) fn new(shared: &'a Shared<'a>, rng: Rng) -> Result<Self> {
        let device = shared.pool.device().clone();
        let devices = std::iter::repeat_n(&device, shared.options.queues);
        let lanes = devices.chain(&shared.options.peers).map(|device| Lane::new(shared, device));
        let lanes = lanes.collect::<Result<_>>()?;
        Ok(Self { shared, rng, lanes, live: Vec::new(), outcome: Outcome::default() })
    }

    pub(super) fn run(mut self) -> Result<Outcome> {
        self.outcome.kernels = self.lanes[0].has_kernels();
        if !self.lanes[0].proves_its_check(self.shared, &mut self.rng)? {
            self.outcome.report("a check did not tell a right block from a wrong one".into());
        }
        while !self.shared.stop.load(Ordering::Relaxed) {
            self.step()?;
            self.outcome.operations += 1;
        }
        while self.receive()? {}
        while !self.live.is_empty() {
            self.free()?;
        }
        for lane in self.lanes {
            lane.close(self.shared, &mut self.outcome)?;
        }
        Ok(self.outcome)
    }

    fn step(&mut self) -> Result<()> {
        let (lane, other) = (self.pick_lane(), self.pick_lane());
        match self.rng.u32(..1000) {
            // The fewer blocks are live, the likelier an allocation.
            0..850 if self.rng.usize(..MAX_LIVE_BLOCKS) >= self.live.len() => self.alloc(lane),
            0..800 => self.free(),
            800..850 => self.send(),
            850..900 => self.receive().map(drop),
            900..950 => self.rewrite(lane),
            950..965 => self.order(lane, other),
            965..996 => self.lanes[lane].stall(&mut self.rng),
            996..998 => self.replace_queue(lane),
            _ => {
                let keep = self.rng.usize(..=self.shared.pool.stats().reserved);
                self.shared.pool.trim(keep).map(drop)
            }
        }
    }

    fn pick_lane(&mut self) -> usize {
        self.rng.usize(..self.shared.options.queues)
    }

    /// Makes one lane wait for the work already on another.
    fn order(&self, later: usize, earlier: usize) -> Result<()> {
        if later == earlier {
            return Ok(());
        }
        self.lanes[later].queue.wait(&self.lanes[earlier].queue.record()?)
    }

    fn alloc(&mut self, home: usize) -> Result<()> {
        let max_size = self.shared.options.max_size.max(1);
        let len = ((max_size as f64).powf(self.rng.f64()) as usize).clamp(1, max_size);
        let zeroed = self.rng.u8(..10) == 0;
        let alignment = if self.rng.u8(..10) == 0 { 1 << self.rng.u32(..=22) } else { 1 };
        let request =
            if alignment > 1 { Request::new(len).alignment(alignment) } else { len.into() };
        let request = if zeroed { request.zeroed() } else { request };

        let pool = self.shared.pool;
        let (first, second) = (self.pick_lane(), self.pick_lane());
        let queue = &self.lanes[home].queue;
        let synchronous = self.rng.u8(..32) == 0;
        let allocated = match self.rng.u8(..20) {
            _ if synchronous => pool.alloc_raw(On::no_queue(), request),
            0 => {
                let after = [self.lanes[first].queue.record()?];
                pool.alloc_raw_after(On::queue(&self.lanes[second].queue), request, &after)
                    .and_then(|(ptr, ready)| queue.wait(&ready).map(|()| ptr))
            }
            _ => with_on(queue, &mut self.rng, |on| pool.alloc_raw(on, request)),
        };
        let ptr = match allocated {
            Err(Error::OutOfMemory(_)) => {
                self.outcome.refusals += 1;
                return self.free();
            }
            allocated => allocated?,
        };

        self.shared.allocated((!synchronous).then_some(queue), ptr, len);
        self.outcome.blocks += 1;
        if !ptr.addr().is_multiple_of(alignment) {
            self.outcome.report(format!("{ptr} is not aligned to {alignment} bytes"));
        }
        let found = pool.find(ptr.offset(len - 1)).map(|info| (info.base, info.size));
        if found != Some((ptr, len)) {
            self.outcome.report(format!("the block of {len} bytes at {ptr} is found as {found:?}"));
        }
        let block = Block { ptr, len, tag: 0 };
        if zeroed {
            self.check(block, home)?;
        }
        self.write(block, home)
    }

    /// Gives the block new contents, on its home, and keeps it.
    fn write(&mut self, mut block: Block, home: usize) -> Result<()> {
        block.tag = self.rng.u64(..) << 8 | self.rng.u64(1..256);
        self.live.push((block, home));
        // SAFETY: the block is live, and its home is ordered after all other work on it.
        unsafe { self.lanes[home].write(block) }
    }

    fn check(&mut self, block: Block, lane: usize) -> Result<()> {
        // SAFETY: the lane is the block's home, or has waited for it and declares the use.
        unsafe { self.lanes[lane].check(block, &mut self.rng, &mut self.outcome) }
    }

    /// Takes a random block out of `live`, and checks it on its home.
    fn take(&mut self) -> Result<Option<(Block, usize)>> {
        let Some(index) = self.rng.choice(0..self.live.len()) else { return Ok(None) };
        let (block, home) = self.live.swap_remove(index);
        self.check(block, home)?;
        Ok(Some((block, home)))
    }

    fn rewrite(&mut self, lane: usize) -> Result<()> {
        let Some((block, home)) = self.take()? else { return Ok(()) };
        let lane = if self.rng.u8(..4) == 0 { lane } else { home };
        self.order(lane, home)?;
        self.write(block, lane)
    }

    fn free(&mut self) -> Result<()> {
        let Some((block, home)) = self.take()? else { return Ok(()) };
        let (pool, ptr) = (self.shared.pool, block.ptr);
        while self.rng.u8(..12) == 0 {
            let user = self.rng.usize(..self.lanes.len());
            self.order(user, home)?;
            if self.rng.bool() {
                self.lanes[user].stall(&mut self.rng)?;
            }
            self.check(block, user)?;
            with_on(&self.lanes[user].queue, &mut self.rng, |on| pool.record_use(on, ptr))?;
        }

        self.shared.freeing(ptr);
        let other = self.pick_lane();
        let (home_queue, other_queue) = (&self.lanes[home].queue, &self.lanes[other].queue);
        // SAFETY: the block is live, each way of freeing it comes after its home, and uses
        // elsewhere are declared.
        unsafe {
            match self.rng.u8(..200) {
                0 => pool.free_raw(On::no_queue(), ptr),
                1..10 => {
                    let after = [home_queue.record()?];
                    pool.free_raw_after(On::queue(other_queue), ptr, &after).map(drop)
                }
                10..20 => {
                    self.order(other, home)?;
                    pool.free_raw(On::queue(other_queue), ptr)
                }
                _ => with_on(home_queue, &mut self.rng, |on| pool.free_raw(on, ptr)),
            }
        }
    }

    fn send(&mut self) -> Result<()> {
        if lock(&self.shared.parcels).len() >= MAX_PARCELS {
            return self.free();
        }
        let Some((block, home)) = self.take()? else { return Ok(()) };
        let queue = self.lanes[home].queue.clone();
        let checked = queue.record()?;
        lock(&self.shared.parcels).insert(0, Parcel { block, queue, checked });
        Ok(())
    }

    /// Takes the oldest parcel, if there is one.
    fn receive(&mut self) -> Result<bool> {
        let parcel = lock(&self.shared.parcels).pop();
        let Some(Parcel { block, queue, checked }) = parcel else { return Ok(false) };
        if self.rng.bool() {
            let home = self.pick_lane();
            self.lanes[home].queue.wait(&checked)?;
            self.live.push((block, home));
        } else {
            self.shared.freeing(block.ptr);
            // SAFETY: the block is live, and the sender's queue is its home.
            unsafe { self.shared.pool.free_raw(On::queue(&queue), block.ptr)? };
        }
        Ok(true)
    }

    /// Destroys a queue that still has work and pending frees, and goes on with a new one.
    fn replace_queue(&mut self, lane: usize) -> Result<()> {
        let new = self.shared.pool.device().create_queue()?;
        new.wait(&self.lanes[lane].queue.record()?)?;
        self.lanes[lane].queue = new;
        Ok(())
    }
}

/// Names `queue` to the pool: as itself, or now and then by its bare handle.
fn with_on<T>(queue: &Queue, rng: &mut Rng, call: impl FnOnce(On) -> T) -> T {
    if rng.u8(..16) != 0 {
        return call(On::queue(queue));
    }
    let device = queue.device().clone();
    // SAFETY: the handle is of that device, and `queue` keeps it alive.
    call(unsafe { On::bare(&device, queue.raw()) })
}
