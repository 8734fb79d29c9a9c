//! Growable blocks, resized on any lane. The checker sees each page of one as a block.

use streampool_pool::{Backing, DevicePtr, Error, Event, On};

use crate::lanes::Lane;
use crate::machine::{Machine, wrap};
use crate::program::MIB;
use crate::promises::Asked;

const PAGE: usize = 2 * MIB;

pub struct Growable {
    pub pool: usize,
    pub ptr: DevicePtr,
    capacity: usize,
    pages: usize,
    /// What the ends of each page hold, unless a sleep has lost that.
    pub byte: Option<u8>,
    /// After its last resize.
    pub done: Event,
    /// Whether pending memory may lie just past its end.
    has_changed: bool,
}

impl Growable {
    pub fn pages(&self) -> impl Iterator<Item = DevicePtr> {
        (0..self.pages).map(|page| self.ptr.offset(page * PAGE))
    }
}

impl Machine<'_> {
    pub fn new_growable(&mut self, index: usize, lane: usize, capacity: usize) {
        let (id, pool) = (self.member(index), self.pool(index));
        let lane = self.lane_on(lane, pool.device(), false);
        let ptr = match self.faults.attempt(|| pool.alloc_growable_raw(lane.on(), capacity)) {
            Err(Error::Unsupported(_)) if pool.backing() == Backing::Slabs => return,
            made => made.unwrap(),
        };
        self.hear_of_freed_spares(id);
        let Some(ptr) = ptr else { return };
        self.pools[id].enter(ptr, 0, 0, self.tag);
        if self.faults.is_lost() {
            self.pools[id].dismiss(ptr, None, false);
            // SAFETY: it has no memory.
            self.freeing(true, || unsafe { pool.free_idle(ptr) });
            return;
        }
        let (byte, done) = (Some((self.next_id() % 100 + 1) as u8), lane.record());
        self.growables.push(Growable {
            pool: id,
            ptr,
            capacity,
            pages: 0,
            byte,
            done,
            has_changed: false,
        });
    }

    /// Orders `lane` after a block's last resize, and has it check and use all the pages.
    fn visit(&mut self, growable: &Growable, lane: &Lane) {
        lane.wait(&growable.done);
        for page in growable.pages() {
            self.probes
                .extend(growable.byte.into_iter().flat_map(|byte| lane.probe(page, PAGE, byte)));
            self.sim.kernel(lane.stream(), page, PAGE);
        }
    }

    pub fn resize(&mut self, index: usize, lane: usize, part: usize, shared: Option<usize>) {
        let Some(index) = wrap(&self.growables, index) else { return };
        let Some(pool) = self.pools[self.growables[index].pool].pool.clone() else { return };
        self.faults.plan().may_lose = false;
        let (lane, mut it) =
            (self.lane_on(lane, pool.device(), false), self.growables.remove(index));
        self.visit(&it, &lane);
        let (ptr, len) = (it.ptr, it.capacity * part / 255);
        let pages = len.div_ceil(PAGE);
        // SAFETY: the lane is after all of the block's work that is not declared.
        let resize = || unsafe { pool.resize_raw(lane.on(), ptr, len) };
        let resized = if pages > it.pages {
            self.await_uses(&lane);
            // Its own old end may be pending, and there is nowhere else that it could grow.
            let (more, may_wait) = ((pages - it.pages) * PAGE, it.has_changed);
            let asked = Asked {
                len: more,
                lane: self.in_order(&lane),
                may_order: may_wait,
                may_block: may_wait,
                over_own_end: may_wait,
                ..Asked::default()
            };
            self.taking_memory(it.pool, asked, || resize().map(|()| (ptr, ()))).is_some()
        } else {
            it.pages().skip(pages).for_each(|page| self.sim.freed(page));
            if !self.freeing(false, resize) {
                self.faults.insist(resize);
            }
            true
        };
        if resized {
            let before = std::mem::replace(&mut it.pages, pages);
            for page in it.pages().skip(before) {
                self.sim.allocated(lane.stream(), page, PAGE);
                lane.tag(page, PAGE, it.byte.unwrap_or(0));
            }
            it.has_changed |= pages != before;
            assert_eq!(pool.find(ptr).map(|info| (info.base, info.size)), Some((ptr, len)));
            self.pools[it.pool].enter(ptr, len, pages * PAGE, "");
        }
        it.done = lane.record();
        if let Some(other) = shared {
            let other = self.lane_on(other, pool.device(), false);
            other.wait(&it.done);
            it.pages().for_each(|page| self.sim.kernel(other.stream(), page, PAGE));
            self.faults.insist(|| pool.record_use(other.on(), ptr));
        }
        self.growables.insert(index, it);
    }

    pub fn free_growable(&mut self, index: usize, lane: usize) {
        let Some(it) = wrap(&self.growables, index).map(|it| self.growables.remove(it)) else {
            return;
        };
        self.faults.plan().may_lose = false;
        let pool = self.pools[it.pool].view().unwrap().clone();
        let lane = self.lane_on(lane, pool.device(), false);
        self.visit(&it, &lane);
        it.pages().for_each(|page| self.sim.freed(page));
        // SAFETY: as for a resize.
        self.faults.insist(|| unsafe { pool.free_raw(lane.on(), it.ptr) });
        self.pools[it.pool].dismiss(it.ptr, None, false);
        self.faults.dispose(it);
    }

    /// Frees them all, on a platform that has lost a device.
    pub fn drop_growables(&mut self) {
        for it in std::mem::take(&mut self.growables) {
            it.pages().for_each(|page| self.sim.freed(page));
            self.pools[it.pool].dismiss(it.ptr, None, false);
            let pool = self.pools[it.pool].view().unwrap();
            // SAFETY: its work is all on its own device.
            self.freeing(true, || unsafe { pool.free_raw(On::no_queue(), it.ptr) });
        }
    }
}
