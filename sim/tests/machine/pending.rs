//! The frees that may still be pending, against which promise 3 is judged.

use std::ops::Range;

use rangemap::RangeMap;
use streampool_pool::DevicePtr;

use crate::machine::Machine;

/// Freed addresses that have not been allocated again, nor waited for by the host. Each has the
/// lane whose work alone it waits for, if that is one in-order queue.
#[derive(Default)]
pub struct Pending(RangeMap<usize, Option<usize>>);

impl Pending {
    pub fn freed(&mut self, block: Range<usize>, lane: Option<usize>) {
        self.0.insert(block, lane);
    }

    pub fn reused(&mut self, block: Range<usize>) {
        self.0.remove(block);
    }

    pub fn all_finished(&mut self) {
        self.0.clear();
    }

    /// The frees that `lane` is not known to be ordered after.
    pub fn elsewhere(&self, lane: Option<usize>) -> impl Iterator<Item = (DevicePtr, usize)> {
        let others = self.0.iter().filter(move |&(_, &on)| on.is_none() || on != lane);
        others.map(|(block, _)| (DevicePtr::new(block.start), block.len()))
    }
}

impl Machine<'_> {
    pub fn synchronize(&mut self, device: usize) {
        let device = self.device(device);
        self.faults.attempt(|| device.synchronize()).unwrap();
        // A block that the other device used may still be in use.
        let finished = self.pools.iter_mut().filter(|it| it.device == device && !self.crossed);
        finished.for_each(|member| member.pending.all_finished());
    }
}
