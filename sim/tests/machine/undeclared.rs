//! Clients that obey only PyTorch's rule. They use a block on other queues and declare nothing, and
//! the queue that frees it waits for those uses only just before it next allocates.

use std::sync::Arc;

use streampool_pool::MemoryKind;
use streampool_pool::backend::{Driver, RawEvent, RawQueue};
use streampool_pool::internal::Guest;
use streampool_sim::SimDriver;

use crate::blocks::Home;
use crate::lanes::Lane;
use crate::machine::{Machine, wrap};
use crate::program::Sort;

/// Who may have a freed block at once.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Queue(usize),
    /// A library on a bare stream, which PyTorch and CuPy know by its device and handle.
    Guest(usize, RawQueue, Guest),
}

/// An event after an undeclared use, of which the pool knows nothing.
pub struct Use(Arc<SimDriver>, RawEvent);

impl Use {
    pub fn precede(&self, lane: &Lane) {
        // SAFETY: both handles are alive.
        unsafe { lane.driver.wait(lane.raw, self.1).unwrap() };
        lane.barrier();
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The call fails only on a device that has been lost.
        _ = unsafe { self.0.destroy_event(self.1) };
    }
}

impl Machine<'_> {
    /// Uses one of the owners' blocks on another queue, which may be a peer's.
    pub fn use_undeclared(&mut self, index: usize, lane: usize) {
        let is_owners = |home: &Home| matches!(home, Home::Lane(home) if home.owner.is_some());
        let owned: Vec<_> =
            (0..self.blocks.len()).filter(|&it| is_owners(&self.blocks[it].home)).collect();
        let Some(index) = wrap(&owned, index).map(|it| owned[it]) else { return };
        let member = &self.pools[self.blocks[index].pool];
        let device = member.device.clone();
        let has_peer = member.reachable && member.spec.kind == MemoryKind::Device;
        let lane =
            self.lane_where(lane, &device, Sort::Created, |it| has_peer || it.device == device);
        let block = &self.blocks[index];
        block.home.precede(&lane, self);
        self.sim.kernel(lane.stream(), block.ptr, block.len);
        let event = lane.driver.create_event().unwrap();
        // SAFETY: both handles are alive.
        unsafe { lane.driver.record(event, lane.raw).unwrap() };
        self.crossed |= lane.device != device;
        self.blocks[index].undeclared.push(Use(lane.driver.clone(), event));
    }

    /// Makes a lane that is about to allocate wait for the uses of what its owner has freed.
    pub fn await_uses(&mut self, lane: &Lane) {
        let is_owed = |(owner, _): &(Owner, Use)| Some(*owner) == lane.owner;
        // SAFETY: the lane is alive.
        let capture =
            |driver: &SimDriver| unsafe { driver.captures()?.capture_id(lane.raw).unwrap() };
        // A capture cannot wait for work outside it, so it must get no such memory.
        if self.unawaited.iter().any(is_owed) && capture(&lane.driver).is_none() {
            self.unawaited.iter().filter(|it| is_owed(it)).for_each(|(_, it)| it.precede(lane));
            self.unawaited.retain(|it| !is_owed(it));
        }
    }
}
