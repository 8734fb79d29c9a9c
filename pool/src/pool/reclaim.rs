//! Taking memory back from the buckets, and giving it back to the driver.

use std::ops::Range;

use super::core::Core;
use crate::backend::counting_calls;
use crate::base::{Error, Misuse, Result};
use crate::cache::Keep;
use crate::order::{Fence, Fences, Slot};
use crate::space::{Detached, Scope};

impl Core {
    /// Gives the heap every lane's cached large block.
    pub(super) fn flush_recent(&self) {
        for lane in self.lanes.active() {
            let mut lane = lane.open();
            if lane.has_recent() {
                lane.flush_recent(&mut self.heap());
            }
        }
    }

    /// Gives the heap every lane's cached blocks.
    pub fn flush(&self) {
        self.flush_for(None);
    }

    /// The same, but the lane of a queue that is allocating keeps a few.
    pub(super) fn flush_for(&self, asker: Option<Slot>) {
        for lane in self.lanes.active() {
            let (mut lane, mut heap) = (lane.open(), self.heap());
            let keeps = Some(lane.lane.timeline.slot) == asker
                && !heap.has_fewer_small_blocks(lane.cached_bytes());
            lane.flush(&mut heap, if keeps { Keep::Little } else { Keep::Nothing });
        }
    }

    /// Learns which frees have finished. Its driver calls are not counted, so that looking at the
    /// figures does not change them.
    pub fn poll(&self) {
        counting_calls(|| {
            for lane in self.lanes.active() {
                let newest = self.open_for_count(lane).bucketed().map(|(_, it)| it).max();
                newest.map(|fence| self.timelines.poll(fence, false));
            }
            self.heap().poll_all();
        });
    }

    /// Releases what has finished above the release threshold, or above a limit that a guest set
    /// below what the pool held. It waits for nothing.
    pub fn release_excess(&self) -> Result<()> {
        let heap = self.heap();
        let keep = self.release_threshold.min(heap.spaces.store.budget.limit.unwrap_or(usize::MAX));
        let exceeds = heap.reserved() > keep;
        drop(heap);
        if exceeds { self.trim(keep, false).map(drop) } else { Ok(()) }
    }

    /// Releases the host memory that has served its turn: spilled pages, and backups.
    pub fn release_host_memory(&self, may_wait: bool) -> Result<()> {
        self.unspill()?;
        self.heap().spaces.review_sleepers();
        let no_capture = may_wait.then(|| self.link.forbid_captures()).flatten();
        Ok(self.backups.release_idle(&self.timelines, no_capture.is_some())?)
    }

    /// A trim that the user has asked for, after which the pool starts afresh.
    pub fn trim_and_restart(&self, keep: usize) -> Result<usize> {
        let (extents, may_wait) = (self.heap().spaces.store.len(), !self.link.is_capturing());
        self.release_host_memory(may_wait && !self.timelines.may_be_capturing(&self.link))?;
        let released = self.trim(keep, may_wait)?;
        if released > 0 {
            self.restart_tuning(extents);
        }
        Ok(released)
    }

    /// Forgets the peaks that placement goes by, once some of so many `extents` have been released.
    pub(super) fn restart_tuning(&self, extents: usize) {
        let (mut heap, (used, allocs)) = (self.heap(), self.lanes.sum());
        let (demand, gone) = (heap.demand(used), extents.saturating_sub(heap.spaces.store.len()));
        heap.restart(demand, gone, allocs);
    }

    /// Releases completed frees until at most `keep` bytes are held. Returns the bytes released.
    /// Slabs whose release waits for the device stay unless `may_wait`, and during a capture.
    pub fn trim(&self, keep: usize, may_wait: bool) -> Result<usize> {
        let has_excess = self.enter(|| Ok(self.heap().reserved() > keep || keep == 0))?;
        let release = || self.release(keep, may_wait);
        if has_excess { self.with_recalls(may_wait, release) } else { Ok(0) }
    }

    /// A trim, after which no empty extent with a quarantined range is left, whatever `keep` is.
    fn release(&self, keep: usize, may_wait: bool) -> Result<usize> {
        self.enter(|| {
            self.flush();
            let mut heap = self.heap();
            let (before, release_waits) = (heap.reserved(), heap.spaces.store.release_waits());
            let no_capture =
                (may_wait && release_waits).then(|| self.link.forbid_captures()).flatten();
            let has_quick_releases = !release_waits || heap.spaces.store.is_paged();
            if has_quick_releases || no_capture.is_some() {
                heap.poll_all();
            }
            if has_quick_releases {
                heap.spaces.trim(keep)?;
            }
            let mut released = before - heap.reserved();
            if released > 0 {
                heap.stop_compacting();
            }
            if no_capture.is_none() {
                return Ok(released);
            }
            drop(heap);
            let _turn = self.freeing_slabs.lock();
            let quarantined = || self.heap().spaces.detach_quarantined();
            while let Some(slab) = quarantined()? {
                released += self.release_slab(slab)?;
            }
            let idle = if before > keep { self.heap().spaces.idle_extents() } else { Vec::new() };
            Ok(released + self.release_slabs(idle, keep)?)
        })
    }

    /// Releases those of `slabs` that are still idle, until at most `keep` bytes are held.
    fn release_slabs(&self, slabs: Vec<Range<usize>>, keep: usize) -> Result<usize> {
        let detach = |slab: Range<usize>| {
            let mut heap = self.heap();
            (heap.reserved() > keep).then(|| heap.spaces.detach_slab(slab.start))?
        };
        slabs.into_iter().filter_map(detach).map(|slab| self.release_slab(slab)).sum()
    }

    /// Releases a slab with the heap unlocked, so that other threads do not wait for the device too.
    fn release_slab(&self, detached: Detached) -> Result<usize> {
        let mut heap = self.heap();
        let size = heap.spaces.store[detached.slab].counted;
        // SAFETY: the slab was clean, and the ranges have forgotten it.
        let release = unsafe { heap.spaces.store.releaser(detached.slab) };
        drop(heap);
        let released = release();
        Ok(self.heap().spaces.finish_release(detached, released).map(|()| size)?)
    }

    /// Releases idle slabs for an allocation, which may not wait: so only while the device is idle,
    /// where the driver would wait for it. Returns the bytes released.
    pub(super) fn release_without_waiting(&self, slabs: Vec<Range<usize>>) -> usize {
        let release_waits = self.heap().spaces.store.release_waits();
        let no_capture = self.link.forbid_captures();
        if release_waits && (no_capture.is_none() || !self.timelines.is_device_idle(&self.link)) {
            return 0;
        }
        let _turn = self.freeing_slabs.lock();
        self.release_slabs(slabs, 0).map_err(|error| self.link.reports.keep(error)).unwrap_or(0)
    }

    /// Releases the pages or slabs of quarantined ranges, where they are empty.
    pub fn release_quarantined(&self, may_wait: bool) -> Result<()> {
        let has_any = self.heap().spaces.has_quarantined();
        if has_any { self.release(usize::MAX, may_wait).map(drop) } else { Ok(()) }
    }

    /// Blocks until the pending frees are complete, but for graphs'. Sets `waited` if it blocks.
    pub fn wait_for_frees(&self, may_synchronize: bool, waited: &mut bool) -> Result<()> {
        self.wait_for_closes();
        self.flush();
        let heap = self.heap();
        let awaited = |space| heap.spaces.awaited(space, Scope::Exhaustive);
        let mut fences: Vec<_> = heap.spaces.public().into_iter().flat_map(awaited).collect();
        let mut others = heap.spaces.mappings.alias_fences.clone();
        others.extend(heap.spaces.quarantine_fences());
        fences.extend(others.iter());
        drop(heap);
        let timelines = &self.timelines;
        fences.retain(|&fence| !timelines.poll(fence, true) && !timelines.is_held_by_graph(fence));
        fences.iter_mut().for_each(|fence| *fence = timelines.followed(*fence));
        // An owner's fence has no event of its own, and may follow several devices.
        let mut leaders = Fences::default();
        fences.retain(|&fence| {
            let followed = timelines.leaders(timelines.get(fence.slot), fence.epoch);
            followed.map(|(_, followed)| leaders.extend(followed.iter())).is_none()
        });
        let mut wait = |fence: Fence| -> Result<()> {
            let link = &timelines.get(fence.slot).link;
            // An owner's own allocator would wait for the device here, whatever may be capturing.
            let is_safe = leaders.covers(fence) || !timelines.may_be_capturing(link);
            if timelines.block_on(fence)? {
                *waited = true;
            } else if may_synchronize && is_safe {
                match timelines.synchronize(link) {
                    // One is announced.
                    Err(Error::Misuse(Misuse::Capturing(_))) => {}
                    done => done.map(|()| *waited = true)?,
                }
            }
            Ok(())
        };
        // A lost peer must not keep the other devices' frees from being waited for.
        let mut failures = leaders.iter().chain(fences).filter_map(|fence| wait(fence).err());
        let first = failures.next();
        failures.for_each(|error| self.link.reports.keep(error));
        first.map_or(Ok(()), Err)
    }
}
