//! What happens when neither a bucket nor a ready range serves a request.
//!
//! The steps, in order: frees that are complete or already ordered before this queue; frees
//! pending on other queues, if they are past the budget; moving pages or growing; the same at the
//! least cost in memory; frees pending on other queues; idle memory of this and other pools; the
//! user's callback; a host wait; and then the error.

use super::core::Core;
use super::lane::Keep;
use super::request::Shape;
use crate::base::{DevicePtr, Error, Result};
use crate::heap::{Effort, Heap, Reach, Served, Supplied, Taken, Wanted, Zone};
use crate::order::{Site, View};

/// How often a request waits and trims while other threads take the room that this makes. Frees
/// that have an event are taken before any wait for them, so they cannot be lost in this way.
const LAST_ATTEMPTS: usize = 8;

struct Miss<'a> {
    core: &'a Core,
    site: &'a Site<'a>,
    view: View<'a>,
    wanted: Wanted,
    pool: Supplied<'a>,
    /// Live bytes, were the request served.
    demand: usize,
    spares_clean: bool,
}

impl Core {
    /// Serves a request by whatever it takes. Called with no lock held.
    pub fn miss(&self, site: &Site, shape: Shape, align: usize) -> Result<DevicePtr> {
        let mut heap = self.heap.lock();
        heap.tuning.note_miss(site.home().slot);
        let (zone, spares_clean) =
            (heap.zone_for(shape.zone()), heap.tuning.spares_clean(site.home()));
        drop(heap);
        let miss = Miss {
            core: self,
            site,
            view: site.view(),
            wanted: Wanted { size: shape.size, align, zone },
            pool: Supplied { link: &self.link, unit: self.unit(), allocs: self.allocs() },
            demand: self.used() + shape.size,
            spares_clean,
        };
        let node = match miss.at_ease()? {
            Some(node) => node,
            None => {
                let _bypass = self.bypass_buckets();
                miss.under_pressure(shape.requested)?
            }
        };
        let mut lane = self.lane(site.home()).open();
        let mut heap = self.heap.lock();
        let addr = heap.ranges[node].addr;
        lane.admit(shape, addr, node);
        self.note_admission(&mut lane, &mut heap);
        Ok(DevicePtr::new(addr))
    }
}

type Found = Result<Option<crate::heap::NodeId>>;
type Offer = Result<Option<(Taken, Served)>>;

fn in_place(taken: Taken) -> (Taken, Served) {
    (taken, Served::InPlace)
}

impl Miss<'_> {
    fn reach(&self, waits: bool, thorough: bool) -> Reach<'_> {
        Reach { view: &self.view, waits, thorough, spares_clean: self.spares_clean }
    }

    /// The steps that suffice while memory is plentiful.
    fn at_ease(&self) -> Found {
        self.core.flush_recent();
        let mut heap = self.core.heap.lock();
        if let Some(node) = self.reuse_at_a_glance(&mut heap)? {
            return Ok(Some(node));
        }
        heap.poll_lightly(&self.view, self.wanted.size);
        if let Some(node) = self.reuse_ready(&mut heap, false)? {
            return Ok(Some(node));
        }
        let over_budget = self.is_over_budget(&heap);
        if over_budget && let Some(taken) = self.take_run(&mut heap, self.reach(true, false)) {
            return self.claim_batch(&mut heap, taken);
        }
        if over_budget || heap.is_tight(self.demand, self.wanted.size) {
            drop(heap);
            self.core.flush_all_but(Keep::Little);
            heap = self.core.heap.lock();
            match over_budget {
                true => heap.poll(Some(self.site.home())),
                false => heap.poll_lightly(&self.view, self.wanted.size),
            }
            if let Some(node) = self.reuse_ready(&mut heap, false)? {
                return Ok(Some(node));
            }
        }
        if self.is_over_budget(&heap)
            && let Some(node) = self.reuse_pending(&mut heap, Effort::MoveOnly, false)?
        {
            return Ok(Some(node));
        }
        self.move_or_grow(&mut heap, self.reach(false, false), Effort::Normal)
    }

    fn is_over_budget(&self, heap: &Heap) -> bool {
        let budget = self.core.pending_budget.unwrap_or(heap.tuning.default_pending_budget());
        self.site.can_wait() && heap.behind_waits(&self.view) > budget
    }

    /// The steps once the limit or the device's end is reached. No bucket holds anything.
    fn under_pressure(&self, requested: usize) -> Result<crate::heap::NodeId> {
        let core = self.core;
        if let Some(node) = self.squeeze()? {
            return Ok(node);
        }
        if !self.is_hopeless()
            && core.reclaim(self.site, false)?
            && let Some(node) = self.squeeze()?
        {
            return Ok(node);
        }
        if let Some(node) = core.ask_handler(requested, || self.squeeze())? {
            return Ok(node);
        }
        for _ in 0..LAST_ATTEMPTS {
            if self.is_hopeless() {
                break;
            }
            if self.site.raw.is_none()
                && let Some(node) = self.wait_for_pending()?
            {
                return Ok(node);
            }
            if !core.reclaim(self.site, true)? {
                break;
            }
            if let Some(node) = self.squeeze()? {
                return Ok(node);
            }
        }
        // Another thread's free or reclaim may have made room since the last look.
        self.squeeze()?.ok_or_else(|| Error::OutOfMemory(Box::new(core.out_of_memory(requested))))
    }

    /// Whether the live blocks alone leave no room, so that neither trimming nor waiting could help.
    fn is_hopeless(&self) -> bool {
        let heap = self.core.heap.lock();
        self.core.used() + self.wanted.size > heap.budget.ceiling()
    }

    /// Tries all that needs no host wait and releases nothing.
    fn squeeze(&self) -> Found {
        self.core.flush();
        let heap = &mut *self.core.heap.lock();
        // Others may have given memory back since the driver was last asked.
        heap.budget.forget();
        heap.poll(Some(self.site.home()));
        if let Some(node) = self.reuse_ready(heap, true)? {
            return Ok(Some(node));
        }
        if let Some(node) = self.move_or_grow(heap, self.reach(false, true), Effort::Frugal)? {
            return Ok(Some(node));
        }
        if !self.site.can_wait() {
            return Ok(None);
        }
        self.reuse_pending(heap, Effort::Frugal, true)
    }

    /// Single ranges that the fast path cannot see: aligned ones, and those of queues that this one
    /// has waited for. Such requests miss every time, so they must not each search the heap.
    fn reuse_at_a_glance(&self, heap: &mut Heap) -> Found {
        let Wanted { size, align, zone } = self.wanted;
        if align == self.pool.unit && !self.view.follows_others() || heap.packs(zone, size) {
            return Ok(None);
        }
        let taken = heap.ranges.take_one(self.wanted, self.pool.unit, &self.view);
        self.claim(heap, taken.map(in_place))
    }

    /// Frees that are complete, or that this queue is already ordered after.
    fn reuse_ready(&self, heap: &mut Heap, thorough: bool) -> Found {
        heap.gather(self.site.home(), self.wanted.zone);
        if heap.packs(self.wanted.zone, self.wanted.size) && !thorough {
            // Planning a move looks at the ranges in place too.
            return Ok(None);
        }
        let taken = self.take_run(heap, self.reach(false, thorough));
        self.claim(heap, taken.map(in_place))
    }

    /// Frees that are pending on other queues, behind a device-side wait.
    fn reuse_pending(&self, heap: &mut Heap, effort: Effort, thorough: bool) -> Found {
        let taken = self.take_pending(heap, effort, thorough)?;
        self.claim(heap, taken)
    }

    /// The same behind a host wait, for a request with no queue. The range is taken first, or a
    /// busy queue could reuse it during each wait.
    fn wait_for_pending(&self) -> Found {
        let Core { heap, timelines, .. } = self.core;
        let taken = self.take_pending(&mut heap.lock(), Effort::Frugal, true)?;
        let Some((Taken { node, fences }, served)) = taken else { return Ok(None) };
        let done =
            fences.iter().try_fold(true, |done, fence| Ok(timelines.block_on(fence)? && done));
        let heap = &mut *heap.lock();
        heap.counts.host_waits += 1;
        if matches!(done, Ok(true)) {
            return self.claim(heap, Some((Taken { node, fences }, served)));
        }
        heap.give_back_after(node, fences);
        done.map(|_| None)
    }

    fn take_pending(&self, heap: &mut Heap, effort: Effort, thorough: bool) -> Offer {
        let reach = self.reach(true, thorough);
        match self.take_run(heap, reach) {
            None => self.supply(heap, reach, effort),
            taken => Ok(taken.map(in_place)),
        }
    }

    fn take_run(&self, heap: &mut Heap, reach: Reach) -> Option<Taken> {
        heap.ranges.take_run(self.wanted, reach).or_else(|| {
            // Short of memory, a block may as well lie in the other zone.
            let zone = if self.wanted.zone == Zone::Small { Zone::Large } else { Zone::Small };
            reach.thorough.then(|| heap.ranges.take_run(Wanted { zone, ..self.wanted }, reach))?
        })
    }

    fn move_or_grow(&self, heap: &mut Heap, reach: Reach, effort: Effort) -> Found {
        let supplied = self.supply(heap, reach, effort)?;
        self.claim(heap, supplied)
    }

    fn supply(&self, heap: &mut Heap, reach: Reach, effort: Effort) -> Offer {
        let peak = heap.tuning.peak_live;
        heap.tuning.peak_live = peak.max(self.demand);
        let supplied = heap.supply(self.wanted, reach, effort, &self.pool);
        if !matches!(supplied, Ok(Some(_))) {
            heap.tuning.peak_live = peak;
        }
        supplied
    }

    /// As [`Self::claim`]. The rest of what that wait covers becomes the queue's own, so that a
    /// producer misses once for each batch that its consumer hands back.
    fn claim_batch(&self, heap: &mut Heap, taken: Taken) -> Found {
        let awaited = taken.fences.clone();
        let node = self.claim(heap, Some(in_place(taken)))?;
        if let ([from], Some(to)) = (awaited.as_slice(), self.site.late_stamp())
            && from.slot != to.slot
        {
            heap.ranges.transfer(*from, to);
        }
        Ok(node)
    }

    /// Orders the queue after a range's fences, and makes the range its block.
    fn claim(&self, heap: &mut Heap, taken: Option<(Taken, Served)>) -> Found {
        let Some((Taken { node, fences }, served)) = taken else { return Ok(None) };
        for fence in fences.as_slice().iter().filter(|&&fence| !self.view.is_after(fence)) {
            match self.site.wait_for(*fence) {
                Ok(waits) => heap.counts.inserted_waits += waits,
                Err(error) => {
                    heap.give_back_after(node, fences);
                    return Err(error.into());
                }
            }
        }
        heap.counts.note(served);
        heap.ranges.assign(node, self.site.home().slot);
        Ok(Some(node))
    }
}
