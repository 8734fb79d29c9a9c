//! What happens when neither a bucket nor a ready range serves a request.
//!
//! The steps, in order: frees that are complete or already ordered before this queue; frees
//! pending on other queues, if they are past the budget; and moving pages or growing. After that
//! the request is [under pressure](super::pressure), and at last it may [spill](super::spill).

use std::ops::Range;

use super::core::Core;
use super::pressure::Attempt;
use crate::base::{DevicePtr, Error, Result};
use crate::cache::{Lane, Shape};
use crate::order::{Site, View};
use crate::placement::{Effort, Heap, Load, Served, Tuning};
use crate::space::{
    Area, Label, MOST_TRANSFERRED, NodeId, Reach, Role, Scope, SpaceId, Taken, Wanted, Zone,
};

pub(super) struct Miss<'a> {
    core: &'a Core,
    site: &'a Site<'a>,
    view: View<'a>,
    wanted: Wanted,
    /// The space whose free ranges are likeliest to serve the queue's next requests.
    ordinary: SpaceId,
    load: Load,
    /// The pool's live bytes when it began.
    used: usize,
    spares_clean: bool,
}

impl Core {
    /// Serves a request by whatever it takes. Called with no lock held.
    pub fn miss(
        &self,
        site: &Site,
        shape: Shape,
        align: usize,
        space: SpaceId,
    ) -> Result<DevicePtr> {
        let mut heap = self.heap();
        if heap.is_compaction_due() && space == SpaceId::MAIN && align == self.unit() {
            heap.compact();
            drop(heap);
            if let Some(ptr) = self.take_ready(self.lane(site.home()).open(), shape) {
                return Ok(ptr);
            }
            heap = self.heap();
        }
        heap.tuning.note_miss(site.home().slot);
        let wanted = Wanted::new(shape.size, align, heap.area_for(space, shape.requested));
        drop(heap);
        let node = Miss::new(self, site, wanted).serve(shape.requested)?;
        let (lane, heap) = (&mut self.lane(site.home()).open(), &mut *self.heap());
        Ok(match heap.spaces.ranges[node].area.space {
            SpaceId::MAIN => DevicePtr::new(self.admit(lane, heap, shape, wanted.area, node)),
            _ => self.admit_beside_main(lane, heap, shape, node),
        })
    }
}

type Found = Result<Option<NodeId>>;
type Offer = Result<Option<(Taken, Served)>>;

fn in_place(taken: Taken) -> (Taken, Served) {
    (taken, Served::InPlace)
}

impl<'a> Miss<'a> {
    pub fn new(core: &'a Core, site: &'a Site<'a>, wanted: Wanted) -> Self {
        core.park_idle_lanes();
        let (view, mut heap) = (site.view(), core.heap());
        for space in heap.spaces.sources(wanted.area.space) {
            heap.spaces.pass_turn(space, site.home().slot);
        }
        let is_ordinary = heap.spaces.label(wanted.area.space).role == Role::Ordinary;
        let ordinary = if is_ordinary { wanted.area.space } else { SpaceId::MAIN };
        let (used, allocs) = core.lanes.sum();
        let load = Load { demand: heap.demand(used) + wanted.size, allocs, least_slab: 0 };
        Self {
            core,
            site,
            view,
            wanted,
            ordinary,
            load,
            used,
            spares_clean: heap.tuning.spares_clean(site.home()),
        }
    }

    /// Takes a range for the site's lane.
    pub fn serve(&self, requested: usize) -> Result<NodeId> {
        let attempt = |attempt| match attempt {
            Attempt::WithoutWait => self
                .squeeze(Scope::Bounded)?
                .map_or_else(|| self.squeeze(Scope::Exhaustive), |node| Ok(Some(node))),
            Attempt::WithWait => self.wait_for_pending(),
        };
        let climb = || self.core.under_pressure(self.site, requested, self.wanted.size, attempt);
        match self.with_room()?.map_or_else(climb, Ok) {
            Err(Error::OutOfMemory(mut figures)) => self.spill()?.ok_or_else(|| {
                figures.host_is_full = self.core.is_host_short_of(self.wanted.size);
                Error::OutOfMemory(figures)
            }),
            served => served,
        }
    }

    /// Takes host pages, unless the block is a graph's, which would be slow for good.
    fn spill(&self) -> Found {
        let (core, site, mut wanted) = (self.core, self.site, self.wanted);
        let Label { tag, role } = core.heap().spaces.label(wanted.area.space);
        if core.spilling.is_none() || role == Role::Private || site.is_capturing() {
            return Ok(None);
        }
        if role == Role::Ordinary {
            wanted.area.space = core.heap().spaces.space_for(Label { tag, role: Role::Spill })?;
        }
        core.spill_with(wanted.size, |free| {
            let heap = &mut *core.heap();
            let reach = self.last_resort(site.can_wait(), Scope::Exhaustive);
            heap.poll(wanted.area.space, Some(site.home()), reach.scope);
            let taken = heap.supply_spilled(wanted, reach, free)?;
            self.claim(heap, taken)
        })
    }

    /// Runs `step` for each space that may have memory for the request.
    fn in_sources(&self, heap: &mut Heap, mut step: impl FnMut(&mut Heap, SpaceId)) {
        heap.spaces.sources(self.wanted.area.space).into_iter().for_each(|space| step(heap, space));
    }

    fn ready(&self) -> Reach<'_> {
        Reach { spares_clean: self.spares_clean, ..Reach::ready(&self.view) }
    }

    fn last_resort(&self, waits: bool, scope: Scope) -> Reach<'_> {
        Reach { waits, last_resort: true, scope, ..self.ready() }
    }

    /// The steps that suffice while memory is plentiful.
    fn with_room(&self) -> Found {
        let (core, home, size) = (self.core, self.site.home(), self.wanted.size);
        core.flush_recent();
        let mut heap = core.heap();
        let clean_idle =
            |heap: &mut Heap, space| heap.spaces.ranges.clean_all_idle(space, Some(home.slot));
        self.in_sources(&mut heap, clean_idle);
        if let Some(node) = self.reuse_single_range(&mut heap)? {
            return Ok(Some(node));
        }
        if let Some(node) = self.poll_and_reuse(&mut heap)? {
            return Ok(Some(node));
        }
        let (behind_waits, over_budget) =
            (Reach { waits: true, ..self.ready() }, self.is_over_budget(&mut heap));
        if over_budget && let Some(taken) = self.take_run(&mut heap, behind_waits) {
            return self.claim_batch(&mut heap, taken);
        }
        if over_budget || heap.is_tight(self.load.demand, size) {
            drop(heap);
            core.flush_for(Some(home.slot));
            heap = core.heap();
            self.in_sources(&mut heap, clean_idle);
            self.in_sources(&mut heap, |heap, space| match over_budget {
                true => heap.poll(space, Some(home), Scope::Bounded),
                false => self.poll_lightly(heap, space),
            });
            if let Some(node) = self.reuse_ready(&mut heap, self.ready())? {
                heap.tuning.note_sign_of_thrashing(false, self.load.allocs);
                return Ok(Some(node));
            }
            if self.is_over_budget(&mut heap) {
                let taken = self.take_or_supply(&mut heap, Effort::MoveOnly, behind_waits)?;
                if let Some(node) = self.claim(&mut heap, taken)? {
                    return Ok(Some(node));
                }
            }
        }
        let (slabs, mut load) = (heap.slabs_to_replace(self.wanted, self.load), self.load);
        if !slabs.is_empty() && !self.site.is_capturing() {
            drop(heap);
            let largest = slabs.iter().map(Range::len).max().unwrap_or(0);
            load.least_slab = match core.release_without_waiting(slabs) {
                0 => Tuning::slab_after_outgrowing(largest, size),
                // What the released slabs served must still fit, or the pool would never settle.
                released => released,
            };
            heap = core.heap();
        }
        let supplied = heap.supply(self.wanted, self.ready(), Effort::Normal, load)?;
        self.claim(&mut heap, supplied)
    }

    /// Asks the queues whose turn it is how far they are. A large request gives more of them a turn.
    fn poll_and_reuse(&self, heap: &mut Heap) -> Found {
        let size = self.wanted.size;
        for turn in 0..=heap.spaces.turns_unseen(self.ordinary, Tuning::extra_turns(size)) {
            self.in_sources(heap, |heap, space| {
                if turn > 0 {
                    heap.spaces.pass_turn(space, self.site.home().slot);
                }
                self.poll_lightly(heap, space);
            });
            if let Some(node) = self.reuse_ready(heap, self.ready())? {
                return Ok(Some(node));
            }
        }
        Ok(None)
    }

    fn poll_lightly(&self, heap: &mut Heap, space: SpaceId) {
        heap.poll_lightly(space, &self.view, self.wanted.size, |slot| {
            let own = self.core.lanes.get(slot).map_or(0, Lane::used);
            (own, self.used.saturating_sub(own))
        });
    }

    fn is_over_budget(&self, heap: &mut Heap) -> bool {
        let budget = self.core.pending_budget.unwrap_or(heap.tuning.default_pending_budget());
        let mut behind_waits = 0;
        if self.site.can_wait() {
            self.in_sources(heap, |heap, space| {
                behind_waits += heap.spaces.behind_waits(space, &self.view)
            });
        }
        behind_waits > budget
    }

    /// Tries all that needs no host wait and releases nothing, at the least cost in memory.
    fn squeeze(&self, scope: Scope) -> Found {
        let (heap, ready) = (&mut *self.core.heap(), self.last_resort(false, scope));
        let mut spaces = heap.spaces.sources(self.wanted.area.space);
        if !spaces.contains(&self.wanted.area.space) {
            spaces.push(self.wanted.area.space);
        }
        spaces.iter().for_each(|&space| heap.poll(space, Some(self.site.home()), scope));
        let mut taken = self.take_or_supply(heap, Effort::Frugal, ready)?;
        let has_pending = |space| {
            heap.spaces.awaited(space, scope).iter().any(|&fence| !self.view.is_after(fence))
        };
        if taken.is_none() && self.site.can_wait() && spaces.into_iter().any(has_pending) {
            taken = self.take_or_supply(heap, Effort::Frugal, Reach { waits: true, ..ready })?;
        }
        self.claim(heap, taken)
    }

    /// Single ranges that the fast path cannot see: aligned ones, and those of queues that this one
    /// has waited for. Such requests miss every time, so they must not each search the heap.
    fn reuse_single_range(&self, heap: &mut Heap) -> Found {
        let (Wanted { size, align, area, at }, unit) = (self.wanted, self.core.unit());
        if align == unit && !self.view.follows_others() || at.is_some() || heap.packs(area, size) {
            return Ok(None);
        }
        let taken = heap.spaces.ranges.take_one(self.wanted, unit, &self.view);
        self.claim(heap, taken.map(in_place))
    }

    /// Frees that are complete, or that this queue is already ordered after.
    fn reuse_ready(&self, heap: &mut Heap, reach: Reach) -> Found {
        if heap.packs(self.wanted.area, self.wanted.size) {
            // Planning a move looks at the ranges in place too.
            return Ok(None);
        }
        let taken = self.take_run(heap, reach);
        self.claim(heap, taken.map(in_place))
    }

    /// Pending frees behind a host wait, for a request that has no queue to wait on.
    fn wait_for_pending(&self) -> Found {
        if self.site.raw.is_some() {
            return Ok(None);
        }
        let (core, reach) = (self.core, self.last_resort(true, Scope::Exhaustive));
        let taken = self.take_or_supply(&mut core.heap(), Effort::Frugal, reach)?;
        let Some((Taken { node, fences }, served)) = taken else { return Ok(None) };
        let mut others = fences.iter().filter(|&fence| !self.view.is_after(fence));
        let done = others.try_fold(true, |done, it| Ok(core.timelines.block_on(it)? && done));
        drop(others);
        let heap = &mut *core.heap();
        heap.counts.host_waits += 1;
        if matches!(done, Ok(true)) {
            return self.claim(heap, Some((Taken { node, fences }, served)));
        }
        heap.spaces.put_back(node, fences);
        done.map(|_| None)
    }

    /// A run in place, or else one that moved or new pages complete.
    fn take_or_supply(&self, heap: &mut Heap, effort: Effort, reach: Reach) -> Offer {
        match self.take_run(heap, reach) {
            None => heap.supply(self.wanted, reach, effort, self.load),
            taken => Ok(taken.map(in_place)),
        }
    }

    fn take_run(&self, heap: &mut Heap, reach: Reach) -> Option<Taken> {
        let (own, ranges) = (self.wanted.area, &mut heap.spaces.ranges);
        if let Some(range) = self.wanted.at.map(|at| at..at + self.wanted.size) {
            return ranges.can_take(range.clone(), reach, false).then(|| ranges.carve_at(range));
        }
        // Short of memory, a block may as well lie in another zone.
        let others = Zone::ALL.into_iter().filter(|&zone| zone != own.zone && reach.last_resort);
        let mut areas = std::iter::once(own).chain(others.map(|zone| Area { zone, ..own }));
        areas.find_map(|area| ranges.take_run(Wanted { area, ..self.wanted }, reach))
    }

    /// As [`Self::claim`]. The rest of what that wait covers becomes the queue's own, so that a
    /// producer misses once for each batch that its consumer hands back.
    fn claim_batch(&self, heap: &mut Heap, taken: Taken) -> Found {
        let awaited = taken.fences.clone();
        let node = self.claim(heap, Some(in_place(taken)))?;
        if let ([from], Some(to)) = (awaited.as_slice(), self.site.late_stamp())
            && from.slot != to.slot
        {
            heap.spaces.transfer(self.ordinary, *from, to);
        }
        Ok(node)
    }

    /// Orders the queue after a range's fences, and makes the range its block.
    fn claim(&self, heap: &mut Heap, taken: Option<(Taken, Served)>) -> Found {
        let Some((Taken { node, fences }, served)) = taken else { return Ok(None) };
        let before = heap.counts.inserted_waits;
        for fence in fences.as_slice().iter().filter(|&&fence| !self.view.is_after(fence)) {
            match self.site.wait_for(*fence) {
                Ok(waits) => heap.counts.inserted_waits += waits,
                Err(error) => {
                    heap.spaces.put_back(node, fences);
                    return Err(error.into());
                }
            }
        }
        if heap.counts.inserted_waits > before
            || heap.spaces.waiting(self.ordinary) > MOST_TRANSFERRED
        {
            // The view comes first, since the stamp does not cover a wait that is added after it.
            let view = self.site.view();
            self.site
                .late_stamp()
                .inspect(|&to| heap.spaces.transfer_waiting(self.ordinary, &view, to));
        }
        heap.counts.note(served);
        heap.spaces.ranges.assign(node, self.site.home().slot);
        Ok(Some(node))
    }
}
