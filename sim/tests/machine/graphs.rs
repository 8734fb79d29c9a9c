//! Captures, replays and releases.

use streampool_pool::backend::RawQueue;
use streampool_pool::{Device, Event, GraphMemory, On};
use streampool_sim::{CaptureMode, Graph};

use crate::blocks::Taken;
use crate::lanes::Lane;
use crate::machine::{Machine, wrap};
use crate::program::{Sort, Step, Without};

/// Graphs that share memory, and so never run at once.
pub struct Family {
    device: Device,
    /// `None` if the capture was not announced.
    memory: Option<GraphMemory>,
    graphs: Vec<Graph>,
    /// Blocks that outlived their capture.
    outputs: Vec<Taken>,
    last_replay: Option<Event>,
}

impl Machine<'_> {
    pub fn capture(
        &mut self,
        lane: usize,
        announce: bool,
        share: bool,
        mode: CaptureMode,
        body: &[Step],
    ) {
        let device = self.pool(lane).device().clone();
        // With no device-wide events the pool synchronises on a thread, which must be told to stop.
        let announce = announce || self.lacks(Without::DeviceEvents);
        // Under pressure it fences the legacy stream, which ends a blocking stream's capture, and a
        // request on another queue may synchronise the device, which ends any. So does the driver's
        // free of a block that was passed through.
        let passes_through = self.pools.iter().any(|it| it.spec.passthrough);
        let protected = announce || self.is_plentiful() && !passes_through;
        // A stream that may be captured with no announcement must be bare.
        let capturable = |lane: &Lane| {
            let unfit = lane.is_legacy()
                || lane.sort == Sort::OutOfOrder
                || lane.is_blocking() && !protected;
            lane.device == device && !unfit && (announce || lane.queue.is_none())
        };
        let sort = if announce { Sort::Created } else { Sort::Bare };
        let origin = self
            .lane_where(lane, &device, sort, |it| capturable(it) && it.queue.is_some() == announce);
        let sibling = |it: &Family| announce && share && it.memory.is_some() && it.device == device;
        let mut family = match self.families.iter().position(sibling) {
            Some(index) => self.families.remove(index),
            None => Family {
                device: device.clone(),
                memory: announce.then(|| GraphMemory::new(&device)),
                graphs: Vec::new(),
                outputs: Vec::new(),
                last_replay: None,
            },
        };

        let mut inputs = Vec::new();
        for step in body {
            if let Step::Input { pool, size, .. } = *step {
                inputs.insert(0, self.take(pool, &origin, size));
            }
        }
        self.capturing = true;
        let allocated = (!inputs.is_empty()).then(|| {
            let allocated = origin.record();
            // Work from before the capture, which only the pool can make another queue's free await.
            for block in inputs.iter().flatten() {
                self.sim.kernel(origin.stream(), block.ptr, 1);
            }
            family.last_replay.take().inspect(|event| origin.wait(event));
            family.last_replay = Some(origin.record());
            allocated
        });

        let announcement = (family.memory.as_ref())
            .map(|it| self.faults.insist(|| it.announce(origin.queue.as_ref().unwrap())));
        // SAFETY: it is announced, or only bare streams take part.
        unsafe { self.sim.begin_capture(origin.stream(), mode) };
        if !announce && self.has_owners {
            // Until the pool has met the capture, any miss may fence the device for an owner's free.
            self.faults.dispose(origin.record());
        }
        let (mut live, mut joined) = (Vec::new(), vec![origin.raw]);
        for &step in body {
            match step {
                Step::Take { pool, size } => {
                    live.extend(self.take(pool, &origin, size));
                }
                Step::Give(index) => {
                    if let Some(block) = wrap(&live, index).map(|index| live.remove(index)) {
                        self.give(block, &origin);
                    }
                }
                Step::Fork { lane, pool, size } => {
                    let other = self.lane_where(lane, &device, Sort::Bare, capturable);
                    joined.push(other.raw);
                    origin.link(&other);
                    self.use_once(pool, &other, size);
                    other.link(&origin);
                }
                Step::Beside { .. } if !protected => {}
                Step::Beside { lane, pool, size } => {
                    let other = self.lane_outside(lane, &device, &joined);
                    self.use_once(pool, &other, size);
                }
                Step::Input { pool, size, freed_on } => {
                    let Some(block) = inputs.pop().flatten() else { continue };
                    let (pool, mut lane) = (self.pool(pool), origin.clone());
                    self.sim.kernel(origin.stream(), block.ptr, size);
                    if let Some(other) = freed_on {
                        self.faults.insist(|| pool.record_use(origin.on(), block.ptr));
                        lane = self.lane_outside(other, &device, &joined);
                        lane.wait(allocated.as_ref().unwrap());
                    }
                    self.give(block, &lane);
                }
                // A trim may free a slab or fence the device, unless an announcement stops it.
                Step::Shrink(pool) if announce => self.trim(pool, 0),
                Step::Shrink(_) => {}
                Step::Advance(steps) => drop(self.sim.step_random(steps)),
            }
            self.sim.check().unwrap();
        }
        family.graphs.extend(self.sim.end_capture(origin.stream()));
        self.capturing = false;
        self.faults.dispose(announcement);
        family.outputs.extend(live);
        self.families.push(family);
    }

    /// Nobody tells the pool when an unannounced capture ends, so it counts until its graph is gone.
    pub fn may_be_capturing(&self, device: &Device) -> bool {
        let is_near = |it: &Family| it.device == *device || self.crossed;
        let kept: usize = self.families.iter().map(|it| it.graphs.len()).sum();
        let is_still_replaying = self.sim.usage().graphs > kept;
        self.capturing
            || is_still_replaying
            || self.families.iter().any(|it| is_near(it) && it.memory.is_none())
    }

    /// A lane that can work while `joined` are capturing.
    fn lane_outside(&mut self, index: usize, device: &Device, joined: &[RawQueue]) -> Lane {
        let blocking = self.lanes.iter().any(|it| joined.contains(&it.raw) && it.is_blocking());
        self.lane_where(index, device, Sort::Bare, |it| {
            it.device == *device && !joined.contains(&it.raw) && !(blocking && it.is_legacy())
        })
    }

    pub fn replay(&mut self, index: usize, lane: usize) {
        let Some(family) = wrap(&self.families, index) else { return };
        let lane = self.lane_on(lane, &self.families[family].device.clone(), false);
        let family = &mut self.families[family];
        family.last_replay.as_ref().inspect(|event| lane.wait(event));
        // SAFETY: its graphs have only kernels.
        unsafe { family.graphs[index % family.graphs.len()].replay(lane.stream()) };
        family.last_replay = Some(lane.record());
        // Later replays still touch an output that is freed now.
        if let Some(block) = family.outputs.pop_if(|_| index.is_multiple_of(2)) {
            self.give(block, &lane);
        }
    }

    pub fn release(&mut self, index: usize, lane: Option<usize>) {
        let Some(index) = wrap(&self.families, index) else { return };
        let Family { device, memory, graphs, outputs, last_replay } = self.families.remove(index);
        // Not ordered after the replays: the graph still owns what is freed here.
        let anywhere = self.lane_on(0, &device, false);
        for block in outputs {
            self.give(block, &anywhere);
        }
        drop(graphs);
        if let (Some(memory), Some(lane)) = (&memory, lane) {
            let lane = self.lane_on(lane, &device, false);
            last_replay.inspect(|event| lane.wait(event));
            self.faults.insist(|| memory.release(lane.on()));
        }
        self.faults.dispose(memory);
    }

    /// As [`Self::release`], where any call may fail for good.
    pub fn abandon_family(&mut self, Family { memory, graphs, outputs, .. }: Family) {
        for Taken { pool, ptr } in outputs {
            self.sim.freed(ptr);
            let pool = self.pools[pool].view().unwrap();
            // SAFETY: only the graph uses the block.
            self.freeing(false, || unsafe { pool.free_raw(On::no_queue(), ptr) });
        }
        drop(graphs);
        self.faults.dispose(memory);
    }
}
