//! Taking memory back: from buckets, from the heap, and from other pools.

use super::core::Core;
use super::lane::{Keep, Lane};
use crate::backend::counting_calls;
use crate::base::{DevicePtr, Error, Misuse, Result};
use crate::heap::Leaving;
use crate::order::{Fences, Site};
use crate::sync::{Arc, Ordering};

/// While this lives, its lanes cache nothing.
pub(crate) struct Bypass(Vec<Arc<Lane>>);

impl Drop for Bypass {
    fn drop(&mut self) {
        self.0.iter().for_each(|lane| lane.open().books.bypass -= 1);
    }
}

impl Core {
    pub fn bypass_buckets(&self) -> Bypass {
        let lanes: Vec<_> = self.lanes.iter().cloned().collect();
        lanes.iter().for_each(|lane| lane.open().books.bypass += 1);
        Bypass(lanes)
    }

    /// Gives the heap every lane's cached large block.
    pub fn flush_recent(&self) {
        for lane in self.lanes.iter() {
            let mut lane = lane.open();
            if lane.has_recent() {
                lane.flush_recent(&mut self.heap.lock());
            }
        }
    }

    /// Gives the heap every lane's cached blocks.
    pub fn flush(&self) {
        self.flush_all_but(Keep::Nothing);
    }

    pub fn flush_all_but(&self, keep: Keep) {
        self.lanes.iter().for_each(|lane| lane.open().flush(&mut self.heap.lock(), keep));
    }

    /// Learns which frees have finished. Its driver calls are not counted, so that looking at the
    /// figures does not change them.
    pub fn poll(&self) {
        counting_calls(|| {
            for lane in self.lanes.iter() {
                let newest = lane.open().bucketed().map(|(_, it)| it).max_by_key(|it| it.epoch);
                newest.map(|fence| self.timelines.poll(fence, false));
            }
            self.heap.lock().poll(None);
        });
    }

    /// Releases what has finished above the release threshold, or above a limit that a guest set
    /// below what the pool held. It waits for nothing.
    pub fn release_excess(&self) -> Result<()> {
        let heap = self.heap.lock();
        let keep = self.release_threshold.min(heap.budget.limit.unwrap_or(usize::MAX));
        let exceeds = heap.budget.reserved > keep;
        drop(heap);
        if exceeds { self.trim(keep, false).map(drop) } else { Ok(()) }
    }

    /// Releases completed frees until at most `keep` bytes are held. Returns the bytes released.
    /// Slabs whose release waits for the device stay unless `may_wait`, and during a capture.
    pub fn trim(&self, keep: usize, may_wait: bool) -> Result<usize> {
        self.enter(|| {
            self.flush();
            let mut heap = self.heap.lock();
            let calm =
                (may_wait && heap.release_waits()).then(|| self.link.forbid_captures()).flatten();
            if heap.budget.reserved <= keep && keep > 0 || heap.release_waits() && calm.is_none() {
                return Ok(0);
            }
            heap.poll(None);
            if heap.release_waits() {
                drop(heap);
                return self.trim_slabs(keep);
            }
            let before = heap.budget.reserved;
            heap.trim(keep)?;
            Ok(before - heap.budget.reserved)
        })
    }

    /// Frees slabs with the heap unlocked, so that other threads do not wait for the device too.
    /// Condemned ones go whatever `keep` is.
    pub fn trim_slabs(&self, keep: usize) -> Result<usize> {
        let (_turn, mut released) = (self.freeing_slabs.lock(), 0);
        let condemned = || self.heap.lock().detach_condemned();
        while let Some(leaving) = condemned()? {
            released += self.free_slab(leaving)?;
        }
        let idle = self.heap.lock().idle_slabs();
        for region in idle {
            let mut heap = self.heap.lock();
            if heap.budget.reserved <= keep {
                break;
            }
            let Some(leaving) = heap.detach_slab(region.start) else { continue };
            drop(heap);
            released += self.free_slab(leaving)?;
        }
        Ok(released)
    }

    fn free_slab(&self, leaving: Leaving) -> Result<usize> {
        let freed = leaving.free();
        let size = self.heap.lock().see_off(leaving, freed.is_ok(), self.unit())?;
        Ok(freed.map(|()| size)?)
    }

    /// Frees idle memory here and in the device's other pools, for a request on `site`. With
    /// `wait`, first waits for pending frees. Says whether that may have made room.
    pub fn reclaim(&self, site: &Site, wait: bool) -> Result<bool> {
        // Neither a device-wide event nor a free that waits may happen during a capture.
        let calm = !site.is_capturing() && !self.link.is_capturing();
        if calm && wait {
            self.timelines.resume_device_fence(&self.link);
        }
        let (mut progress, mut waited) = (false, false);
        let mut relieve = |pool: &Core| {
            if wait {
                pool.wait_for_frees(calm, &mut waited)?;
            }
            let (may_wait, before) = (wait && calm, pool.heap.lock().budget.reserved);
            let trimmed = pool.trim(0, may_wait);
            // A trim that fails part of the way may have waited already.
            let heap = pool.heap.lock();
            waited |= may_wait && heap.release_waits() && heap.budget.reserved < before;
            progress |= trimmed? > 0;
            Ok::<_, Error>(())
        };
        let relieved = relieve(self).and_then(|()| {
            // Others' memory is no help where our own limit is what binds.
            if !self.heap.lock().budget.is_device_bound() {
                return Ok(());
            }
            let pools = self.registry.upgrade().map(|registry| registry.all()).unwrap_or_default();
            pools.iter().filter(|pool| pool.id != self.id).try_for_each(|pool| relieve(pool))
        });
        self.heap.lock().counts.host_waits += u64::from(waited);
        relieved.map(|()| progress || waited)
    }

    /// Asks the user's handler to make room for `requested` bytes. Calls `retry` for as long as the
    /// handler says to, and each of its calls frees something.
    pub fn ask_handler<T>(
        &self,
        requested: usize,
        retry: impl Fn() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let Some(handler) = &self.on_out_of_memory else { return Ok(None) };
        let mut used = usize::MAX;
        while std::mem::replace(&mut used, self.used()) > used
            && handler(&self.out_of_memory(requested))
        {
            if let Some(found) = retry()? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Blocks until the pending frees are complete, but for graphs'. Sets `waited` if it blocks.
    pub fn wait_for_frees(&self, may_synchronize: bool, waited: &mut bool) -> Result<()> {
        self.flush();
        let mut fences = {
            let heap = self.heap.lock();
            let mut fences = heap.awaited();
            fences.extend(heap.alias_fences().iter().chain(heap.condemned_fences()));
            fences
        };
        let timelines = &self.timelines;
        fences.retain(|fence| !timelines.poll(fence, true) && !timelines.is_held_by_graph(fence));
        // An owner's fence has no event of its own, and may follow several devices.
        let mut leaders = Fences::default();
        fences.retain(|fence| {
            let followed = timelines.leaders(timelines.get(fence.slot), fence.epoch);
            followed.map(|(_, followed)| leaders.extend(followed.iter())).is_none()
        });
        for fence in leaders.iter().chain(fences.iter()) {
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
        }
        Ok(())
    }

    /// Makes the pool give back whatever is freed from now on.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.lanes.iter().for_each(|lane| lane.open().books.bypass += 1);
    }

    /// Gives back what a closed pool can, and forgets the pool once it holds nothing.
    pub fn reap(&self, may_wait: bool) -> Result<()> {
        self.trim(0, may_wait)?;
        if self.used() == 0
            && self.heap.lock().is_empty()
            && let Some(registry) = self.registry.upgrade()
        {
            registry.remove(self.id);
            self.end_watch(may_wait)?;
        }
        Ok(())
    }

    pub fn end_watch(&self, may_wait: bool) -> Result<()> {
        self.watcher.iter().try_for_each(|watcher| watcher.end(self, may_wait))
    }

    /// Gives back all but the live blocks, at the end of the platform.
    pub fn tear_down(&self) -> Result<()> {
        self.stop_trimmer();
        // Memory that a lost peer used is stuck, and the rest is not.
        self.link.reports.note(self.wait_for_frees(true, &mut false));
        self.end_watch(true)?;
        self.trim(0, true).map(drop)
    }

    /// Whether the live block at `ptr` has ever been exported.
    pub fn is_exported(&self, ptr: DevicePtr) -> bool {
        self.shareable && self.heap.lock().loans.is_exported(ptr.addr())
    }

    /// Releases the pages or slabs of condemned ranges, where they are empty.
    pub fn release_condemned(&self, may_wait: bool) -> Result<()> {
        let heap = self.heap.lock();
        if !heap.has_condemned() || heap.release_waits() && !may_wait {
            return Ok(());
        }
        drop(heap);
        self.enter(|| {
            self.flush();
            let mut heap = self.heap.lock();
            let calm = self.link.forbid_captures();
            if heap.release_waits() && calm.is_none() {
                return Ok(());
            }
            heap.poll(None);
            if heap.release_waits() {
                drop(heap);
                return self.trim_slabs(usize::MAX).map(drop);
            }
            Ok(heap.release_condemned()?)
        })
    }
}
