//! The frees that may still be pending, against which promise 3 is judged.

use std::ops::Range;

use rangemap::RangeMap;
use streampool_pool::DevicePtr;
use streampool_sim::Sim;

use crate::machine::Machine;
use crate::promises::PAGE;

/// Freed memory that has not been allocated again, nor waited for by the host. Each range has the
/// lane whose work alone it waits for, if that is one in-order queue.
pub struct Pending {
    sim: Sim,
    /// By physical address, since a page takes its pending frees along when it moves.
    frees: RangeMap<usize, Option<usize>>,
}

impl Pending {
    pub fn new(sim: &Sim) -> Self {
        Self { sim: sim.clone(), frees: RangeMap::new() }
    }

    /// The memory under a block. One that is asleep has none, and goes by its own addresses.
    fn under(&self, block: Range<usize>) -> Vec<Range<usize>> {
        let pages = (block.start / PAGE * PAGE..block.end).step_by(PAGE);
        let parts = pages.map(|page| page.max(block.start)..block.end.min(page + PAGE));
        let physical = |part: Range<usize>| {
            let start = self.sim.physical(DevicePtr::new(part.start)).unwrap_or(part.start);
            start..start + part.len()
        };
        parts.map(physical).collect()
    }

    pub fn freed(&mut self, block: Range<usize>, lane: Option<usize>) {
        self.under(block).into_iter().for_each(|part| self.frees.insert(part, lane));
    }

    pub fn reused(&mut self, block: Range<usize>) {
        self.under(block).into_iter().for_each(|part| self.frees.remove(part));
    }

    pub fn all_finished(&mut self) {
        self.frees.clear();
    }

    /// The bytes of the frees that `lane` is not known to be ordered after.
    pub fn elsewhere(&self, lane: Option<usize>) -> usize {
        let others = self.frees.iter().filter(|&(_, &on)| on.is_none() || on != lane);
        others.map(|(part, _)| part.len()).sum()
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
