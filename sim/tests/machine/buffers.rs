//! Hints, and what only a buffer can do.

use streampool_pool::{Advice, Destination, Error, MemoryKind, Misuse, Ownership};

use crate::blocks::Home;
use crate::machine::{Machine, wrap};

const ADVICE: [Advice; 5] = [
    Advice::SET_READ_MOSTLY,
    Advice::SET_PREFERRED_LOCATION,
    Advice::SET_ACCESSED_BY_DEVICE.union(Advice::SET_PREFERRED_LOCATION_HOST),
    Advice::CLEAR_READ_MOSTLY,
    Advice::DEFAULT,
];

impl Machine<'_> {
    /// One of the blocks that have bytes and suit.
    fn block_where(&self, index: usize, suits: impl Fn(usize) -> bool) -> Option<usize> {
        let suitable = (0..self.blocks.len()).filter(|&it| self.blocks[it].len > 0 && suits(it));
        let suitable: Vec<_> = suitable.collect();
        wrap(&suitable, index).map(|index| suitable[index])
    }

    pub fn hint(&mut self, index: usize, lane: usize, which: usize) {
        let is_shared =
            |it: usize| self.pools[self.blocks[it].pool].spec.kind == MemoryKind::Shared;
        let shared = self.block_where(index, is_shared);
        let Some(index) = shared.or_else(|| self.block_where(index, |_| true)) else { return };
        let lane = self.lane(lane);
        let block = &mut self.blocks[index];
        let (ptr, len, device) = (block.ptr, block.len, &lane.device);
        block.advised = true;
        self.crossed |= *device != self.pools[block.pool].device;
        let hinted = self.faults.insist(|| match ADVICE.get(which % 8) {
            // SAFETY: the block is live, and a pool's.
            Some(&advice) => unsafe { device.advise(lane.on(), ptr, len, advice, &[]) },
            // SAFETY: as above.
            None => unsafe { device.prefetch(lane.on(), ptr, len, Destination::Device, &[]) },
        });
        assert!(shared.is_some() || hinted.warning.is_some(), "a hint was ignored in silence");
    }

    pub fn read(&mut self, index: usize) {
        let Some(index) = self.block_where(index, |it| self.blocks[it].buffer.is_some()) else {
            return;
        };
        let block = &self.blocks[index];
        let buffer = block.buffer.as_ref().unwrap();
        let mut last = [0];
        if buffer.kind() == MemoryKind::Device {
            assert!(matches!(buffer.bytes(), Err(Error::Misuse(Misuse::NoHostAccess(_)))));
            // A copy that cannot be waited for would outlive `last`.
            let percent = std::mem::take(&mut self.faults.plan().percent);
            self.faults.insist(|| buffer.read(block.len - 1, &mut last));
            self.faults.plan().percent = percent;
        } else {
            last[0] = self.faults.insist(|| buffer.bytes())[block.len - 1];
            self.sim.host_access(block.ptr, block.len);
        }
        assert_eq!(last, [block.tag], "the last byte of {buffer:?}");
    }

    pub fn copy(&mut self, to: usize, from: usize) {
        let at_home = |it: usize| {
            self.blocks[it].buffer.is_some() && matches!(self.blocks[it].home, Home::Lane(_))
        };
        let Some(to) = self.block_where(to, at_home) else { return };
        let member = |it: usize| &self.pools[self.blocks[it].pool];
        // Host memory is real, and a long copy of it would take most of a run's time.
        let fits = |it: usize| self.blocks[it].len <= self.blocks[to].len.min(1 << 16);
        let near = |it: usize| member(it).device == member(to).device;
        let suits = |it| it != to && at_home(it) && fits(it) && near(it);
        let Some(from) = self.block_where(from, suits) else { return };
        let [target, source] = self.blocks.get_disjoint_mut([to, from]).unwrap();
        let (buffer, origin) = (target.buffer.as_mut().unwrap(), source.buffer.as_ref().unwrap());
        self.faults.insist(|| buffer.copy_from(origin));
        source.tied = true;
        let Home::Lane(lane) = &target.home else { unreachable!("it is at home") };
        lane.barrier();
        self.probes.extend(lane.probe(target.ptr, source.len, source.tag));
        lane.barrier();
        lane.tag(target.ptr, target.len, target.tag);
    }

    pub fn rewrap(&mut self, index: usize) {
        let Some(index) = self.block_where(index, |_| true) else { return };
        let block = &mut self.blocks[index];
        match (block.buffer.take(), &block.home) {
            (Some(buffer), _) => assert_eq!(buffer.into_raw(), block.ptr),
            (None, Home::Lane(lane)) if lane.queue.is_some() => {
                let (device, queue) = (&lane.device, lane.queue.as_ref());
                // SAFETY: the block's work is on its home, or declared, and nobody else frees it.
                let wrap = || unsafe { device.wrap_buffer(block.ptr, Ownership::Owned, queue) };
                block.buffer = Some(self.faults.insist(wrap));
                block.wrappers.push(lane.id);
            }
            _ => {}
        }
    }
}
