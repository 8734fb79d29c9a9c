//! Exports, opened in the same process so that a run stays repeatable.

use std::collections::BTreeMap;

use streampool_pool::{DevicePtr, Error, Ownership, ShareError};

use crate::blocks::{Block, Home};
use crate::lanes::Lane;
use crate::machine::{Machine, wrap};

/// One open of a block.
pub struct Opening {
    pub pool: usize,
    pub ptr: DevicePtr,
    len: usize,
    /// As rounded.
    pub size: usize,
    pub lane: Lane,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Exported {
    No,
    WithHandle,
    Withdrawn,
}

impl Machine<'_> {
    pub fn share(&mut self, index: usize, lane: usize, withdraw: bool) {
        let Some(index) = wrap(&self.blocks, index) else { return };
        let (id, ptr) = (self.blocks[index].pool, self.blocks[index].ptr);
        let member = &self.pools[id];
        let Some(&(len, size)) = member.live.get(&ptr).filter(|_| member.spec.shareable) else {
            return;
        };
        let pool = member.view().unwrap().clone();
        if pool.stats().spilled > 0 {
            return;
        }
        let lane = self.lane_on(lane, pool.device(), false);
        let block = &mut self.blocks[index];
        let Home::Lane(home) = &block.home else { return };
        let handle = self.faults.insist(|| match &mut block.buffer {
            Some(buffer) => buffer.export(),
            // SAFETY: no buffer owns the block, and its home is ordered after the allocation.
            None => unsafe { pool.export_raw(home.on(), ptr) },
        });
        if block.exported != Exported::WithHandle {
            block.exported = if withdraw { Exported::Withdrawn } else { Exported::WithHandle };
        }
        // SAFETY: the machine's kernels change no bytes, so they cannot race with each other.
        let open = || unsafe { pool.device().open_raw(lane.on(), &handle) };
        assert_eq!(self.faults.insist(open), ptr);
        self.sim.kernel(lane.stream(), ptr, len);
        assert!(pool.is_open(&handle).unwrap());
        if withdraw {
            pool.withdraw(&handle).unwrap();
            assert!(matches!(pool.is_open(&handle), Err(Error::Share(ShareError::Stale))));
        }
        self.openings.push(Opening { pool: id, ptr, len, size, lane });
    }

    pub fn close(&mut self, index: usize) {
        let Some(index) = wrap(&self.openings, index) else { return };
        let Opening { pool, ptr, len, size, lane } = self.openings.remove(index);
        self.sim.kernel(lane.stream(), ptr, len);
        if !self.pools[pool].live.contains_key(&ptr) {
            self.let_go(ptr);
            self.pools[pool].pending.freed(ptr.addr()..ptr.addr() + size, None);
        }
        // SAFETY: this open is the machine's, and its work is on this lane.
        let close = || unsafe { lane.device.close_raw(lane.on(), ptr) };
        match self.faults.is_lost() {
            true => drop(self.faults.attempt(close).unwrap()),
            false => self.faults.insist(close),
        }
    }

    /// To the checker, a block lasts until it is both freed and closed.
    pub fn let_go(&self, ptr: DevicePtr) {
        if self.openings.iter().all(|opening| opening.ptr != ptr) {
            self.sim.freed(ptr);
        }
    }

    /// A block can sleep once nobody has it open or could open it, and is then no longer exported.
    /// One that stays awake has kept its export if its importers' work had not finished.
    pub fn end_exports_after_sleep(&mut self, pool: usize) {
        let is_closed = |ptr| self.openings.iter().all(|it| it.ptr != ptr);
        let may_end =
            |it: &Block| it.pool == pool && it.exported == Exported::Withdrawn && is_closed(it.ptr);
        let device = &self.pools[pool].device;
        for block in self.blocks.iter_mut().filter(|it| may_end(it)) {
            // SAFETY: nothing touches the bytes through this buffer.
            let view = unsafe { device.wrap_buffer(block.ptr, Ownership::Borrowed, None) };
            if !view.unwrap().is_exported() {
                block.exported = Exported::No;
            }
        }
        for block in &mut self.asleep {
            assert!(block.exported == Exported::No || may_end(block), "an export is asleep");
            block.exported = Exported::No;
        }
    }

    /// The bytes of a pool's exported blocks that are live or open.
    pub fn exported(&self, pool: usize) -> usize {
        let live = self.blocks.iter().filter(|it| it.pool == pool && it.exported != Exported::No);
        let live = live.map(|block| (block.ptr, self.pools[pool].live[&block.ptr].1));
        let open = self.openings.iter().filter(|it| it.pool == pool).map(|it| (it.ptr, it.size));
        live.chain(open).collect::<BTreeMap<_, _>>().values().sum()
    }
}
