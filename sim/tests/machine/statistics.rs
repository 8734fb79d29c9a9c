//! The pool's books, against the machine's own and the driver's.

use streampool_pool::internal::PoolInternals;
use streampool_pool::{DevicePtr, MemoryKind, Stats};
use streampool_sim::Call;

use crate::machine::Machine;
use crate::pools::Member;

impl Member {
    pub fn admit(&mut self, ptr: DevicePtr, len: usize, tag: &'static str) {
        assert_eq!(ptr.is_null(), len == 0);
        let Some(last) = len.checked_sub(1) else { return };
        let pool = self.pool.as_ref().unwrap();
        let info = pool.find(ptr.offset(last)).unwrap();
        assert_eq!((info.base, info.size, info.pool), (ptr, len, pool.id()));
        assert!(info.usable_size >= len);
        self.enter(ptr, len, info.usable_size, tag);
    }

    /// Enters a block, or its new size.
    pub fn enter(&mut self, ptr: DevicePtr, len: usize, size: usize, tag: &'static str) {
        let before = self.live.insert(ptr, (len, size)).map_or(0, |(_, size)| size);
        self.tags.entry(ptr).or_insert(if self.spec.kind == MemoryKind::Device { tag } else { "" });
        if size > before {
            self.pending.reused(ptr.addr()..ptr.addr() + size);
        } else if size < before {
            self.pending.freed(ptr.addr() + size..ptr.addr() + before, None);
        }
        self.used = self.used + size - before;
        self.peak_used = self.peak_used.max(self.used);
        if self.window.is_none() {
            self.window = self.device.pool_of(ptr).unwrap();
        }
    }

    /// `lane` is the one whose work alone the free waits for, if any. An owner's free never counts
    /// against the budget for pending frees.
    pub fn dismiss(&mut self, ptr: DevicePtr, lane: Option<usize>, by_owner: bool) {
        if let Some((_, size)) = self.live.remove(&ptr) {
            self.tags.remove(&ptr);
            self.lost.remove(&ptr);
            if !by_owner && size > 0 {
                self.pending.freed(ptr.addr()..ptr.addr() + size, lane);
            }
            self.used -= size;
            self.last_freed = Some(ptr);
        }
    }
}

impl Machine<'_> {
    pub fn audit(&self) {
        self.sim.check().unwrap();
        self.faults.check();
        for pin in &self.pins {
            assert_eq!(self.physical_ends(pin.ptr, pin.len), pin.physical, "a pinned page moved");
        }
        let (mut reserved, mut peak, mut page_calls) = (0, 0, 0);
        for (id, member) in self.pools.iter().enumerate() {
            let Some(pool) = member.view() else { continue };
            pool.validate().unwrap();
            member.framework.iter().filter(|_| self.sleeps == 0).for_each(|it| it.check(&self.sim));
            let stats = pool.stats();
            self.audit_pool(id, stats);
            self.audit_tags(id, stats);
            reserved += stats.reserved + stats.spilled + stats.backup;
            peak += stats.peak_reserved;
            page_calls += stats.page_calls;
        }
        let usage = self.sim.usage();
        // What is passed through is counted as a little more than it is.
        assert!(reserved <= usage.held || self.program.diverted, "{reserved} bytes: {usage:?}");
        if !self.unseen {
            assert_eq!(reserved, usage.held, "reserved bytes against the driver's count");
            assert!(
                self.pools.len() > 1 || self.used_host || peak == usage.peak_held,
                "a peak of {peak}: {usage:?}"
            );
            let calls = [Call::Create, Call::Map, Call::Unmap, Call::Release];
            let made: u64 = calls.map(|call| self.sim.calls(call)).iter().sum();
            assert_eq!(page_calls, made);
        }
    }

    fn audit_pool(&self, id: usize, stats: Stats) {
        let member = &self.pools[id];
        let requested = member.live.values().map(|&(len, _)| len).sum();
        let live = (stats.used, stats.requested, (stats.allocs - stats.frees) as usize);
        // A debugging mode tells nobody how a block was rounded.
        let rounded = !member.spec.check && !member.spec.passthrough;
        let used = if rounded { member.used } else { stats.used };
        assert_eq!(live, (used, requested, member.live.len()), "{stats:?}");
        let all = stats.reserved + stats.asleep + stats.spilled;
        assert!(stats.spilled <= member.spec.spill_mib << 20, "{stats:?}");
        assert_eq!(all, stats.used + stats.pending + stats.cached, "{stats:?}");
        let hits = stats.bucket_hits + stats.own_range_hits + stats.completed_hits;
        assert_eq!(hits + stats.moves + stats.growths, stats.allocs, "{stats:?}");
        assert!(
            member.limit.is_none_or(|limit| stats.reserved <= limit),
            "past the limit: {stats:?}"
        );
        assert!(
            stats.used <= stats.peak_used && stats.reserved <= stats.peak_reserved,
            "{stats:?}"
        );
        if !rounded {
            return;
        }
        // An allocation that a fault undid was live for a moment.
        assert!(stats.peak_used <= member.peak_used || self.sim.failed_calls() > 0, "{stats:?}");
        assert!(stats.graph_owned.max(stats.exported) <= stats.used + stats.pending, "{stats:?}");

        let pins = self.pins.iter().filter(|it| it.pool == id).map(|it| (it.ptr, it.len));
        // A slab may have a few bytes that its alignment wastes.
        let (pinned, footprint) = (stats.pinned, self.sim.footprint(pins));
        let may_be_less = member.spec.alignment.is_some() || stats.spilled > 0;
        assert!(pinned == footprint || may_be_less && pinned < footprint);
        assert_eq!(stats.exported, self.exported(id), "{stats:?}");
    }

    fn has_blocks(&self) -> bool {
        !(self.blocks.is_empty()
            && self.growables.is_empty()
            && self.pins.is_empty()
            && self.openings.is_empty())
    }

    pub fn reset_peaks(&mut self, index: usize) {
        let (id, pool) = (self.member(index), self.pool(index));
        pool.reset_peaks();
        self.sim.reset_peaks();
        self.pools[id].peak_used = self.pools[id].used;
    }

    /// With all work finished nothing is pending, and a trim leaves only what is held down.
    pub fn quiesce(&mut self) {
        (0..self.pools.len()).for_each(|id| self.end_framework(id));
        self.sim.run_all();
        let failed = self.sim.failed_calls();
        // A free on one device may wait for the other.
        for device in (0..2 * self.program.devices).map(|index| self.device(index)) {
            self.faults.insist(|| device.synchronize());
        }
        self.pools.iter_mut().for_each(|member| member.pending.all_finished());
        if !self.families.is_empty() || self.sim.failed_calls() > failed {
            return;
        }
        for (id, member) in self.pools.iter().enumerate() {
            let Some(pool) = member.view() else { continue };
            if (member.spec.check || member.spec.passthrough) && self.has_blocks() {
                continue;
            }
            let (stats, held_down) = (pool.stats(), self.held_down(id));
            let keeps = match (&member.pool, member.spec) {
                (None, spec) if !spec.default => 0,
                (_, spec) => spec.threshold_mib.map_or(usize::MAX, |mib| mib << 20),
            };
            assert!(stats.reserved <= held_down.max(keeps), "{held_down} held down: {stats:?}");
            pool.trim(0).unwrap();
            let stats = pool.stats();
            assert_eq!(
                (stats.reserved + stats.spilled, stats.graph_owned),
                (held_down, 0),
                "{stats:?}"
            );
            assert!(stats.pending <= stats.exported + stats.pinned, "{stats:?}");
        }
    }
}
