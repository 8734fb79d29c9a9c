//! Serving a miss with memory from elsewhere: moved pages, new pages or a new slab.

use rustix::process::{Resource, getrlimit};

use super::movable::FreePage;
use super::plan::{Plan, Planner, Terms};
use super::tuning::Tuning;
use super::{Heap, Served};
use crate::base::{DriverResult, Error, Result};
use crate::space::{
    Area, Fill, RangeState, Reach, Role, Scope, SpaceId, Spaces, Taken, Wanted, Zone,
};

/// How hard a miss tries to save memory rather than time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Large pages or slabs, and slack.
    Normal,
    /// The least new memory.
    Frugal,
    /// No new memory.
    MoveOnly,
}

/// What the heap needs to know of its pool's use, as of one miss.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    /// [`Heap::demand`], were the request served.
    pub demand: usize,
    /// Allocations so far.
    pub allocs: u64,
    /// The size of slab that this request should get, if that is more than it needs.
    pub least_slab: usize,
}

type Supplied = Option<(Taken, Served)>;

impl Heap {
    /// Makes a range for `wanted` and takes it. `None`, if there is no room, changes nothing.
    pub fn supply(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        effort: Effort,
        load: Load,
    ) -> Result<Supplied> {
        let peak = self.tuning.peak_live;
        self.tuning.peak_live = peak.max(load.demand);
        self.spaces.out_of_addresses = false;
        let supplied = match self.spaces.store.provider() {
            Some(_) if self.spaces.is_paged(wanted.area.space) => {
                self.supply_pages(wanted, reach, effort, load).map_err(Error::from)
            }
            Some(_) if effort != Effort::MoveOnly => self.supply_slab(wanted, reach, effort, load),
            _ => Ok(None),
        };
        if !matches!(supplied, Ok(Some(_))) {
            self.tuning.peak_live = peak;
        }
        self.tuning.size_tiny_zone();
        self.spaces.unless_refused(supplied)
    }

    /// Whether `bytes` more would take the heap past its slack, with this `demand`.
    pub fn is_tight(&self, demand: usize, bytes: usize) -> bool {
        self.reserved() + bytes > self.tuning.tight_above(demand)
    }

    /// Takes a pool's initial size. Says if there was room.
    pub fn prefill(&mut self, bytes: usize) -> Result<bool> {
        let (store, unit) = (&self.spaces.store, self.spaces.unit);
        let (size, effort) = if store.is_paged() {
            let most = store.budget.limit.map_or(usize::MAX, |it| it & !(store.granularity - 1));
            (bytes.next_multiple_of(store.granularity).min(most), Effort::Normal)
        } else {
            (bytes & !(unit - 1), Effort::Frugal)
        };
        if size == 0 || store.provider().is_none() {
            return Ok(true);
        }
        self.tuning.initial = size;
        // A slab cannot lend pages to small blocks, so they lie in it too.
        self.one_zone = effort == Effort::Frugal;
        let (timelines, wanted) =
            (self.spaces.timelines.clone(), Wanted::new(size, unit, Area::default()));
        let taken = self.supply(
            wanted,
            Reach::ready(&timelines.completed_view()),
            effort,
            Load::default(),
        )?;
        Ok(taken.map(|(taken, _)| self.spaces.ranges.put(taken.node, RangeState::Clean)).is_some())
    }

    fn supply_pages(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        effort: Effort,
        load: Load,
    ) -> DriverResult<Supplied> {
        let room =
            if effort == Effort::MoveOnly { 0 } else { self.spaces.store.room(wanted.size)? };
        let reserved = self.reserved();
        let capacity = reserved.saturating_add(room);
        if wanted.size > capacity {
            return Ok(None);
        }
        let (mut terms, target) =
            (self.terms(wanted, effort, room, load), self.tuning.target(capacity));
        self.spaces.poll_aliases();

        let mut plan = self.plan(wanted, reach, terms)?;
        // Free pages of an awkward size pay for new ones if they are idle, or else move after all.
        let paid = plan.as_mut().is_some_and(|plan| {
            let owed = plan.growth.saturating_sub(terms.slack);
            let had_spare = plan.spare.values().any(|pages| !pages.is_empty());
            if reserved > self.tuning.initial {
                self.exchange(plan, owed, terms);
            }
            let tolerated = Tuning::tolerated(wanted.area, target).saturating_sub(reserved);
            !had_spare || self.reserved() + owed <= reserved + tolerated
        });
        if !paid && !terms.frugal {
            (terms.smallest_moved, terms.largest_moved) = (0, usize::MAX);
            terms.slack =
                if wanted.at.is_some() { 0 } else { target.saturating_sub(self.reserved()) };
            plan = self.plan(wanted, reach, terms)?;
        }
        let Some(plan) = plan else { return Ok(None) };
        if wanted.area == Area::default() && !terms.frugal {
            match self
                .tuning
                .compacts_up_to(target, self.reserved() + plan.growth)
                .filter(|_| self.spaces.store.can_alias())
            {
                Some(most) => {
                    let allowance = most.saturating_sub(self.reserved() + plan.growth);
                    self.keep_compacting(terms.page_size, allowance);
                }
                None => self.stop_compacting(),
            }
        }
        self.note_steps(wanted.area, &plan.steps);
        self.spaces.fill_gaps(&plan.steps)?;
        let moved = plan.steps.iter().filter(|step| matches!(step.fill, Fill::Moved(_))).count();
        self.tuning.note_moves(moved, self.spaces.store.len(), load.allocs);
        if self.compaction.is_some() {
            self.tuning.judge_compaction(moved, self.spaces.store.len(), load.allocs);
        }
        if plan.steps.iter().any(|step| matches!(step.fill, Fill::Returned(_))) {
            self.tuning.note_sign_of_thrashing(true, load.allocs);
        }
        let most = Tuning::most_mappings(self.spaces.store.len());
        if self.spaces.mappings.len() > most {
            let unmapped = self.spaces.unmap_aliases(most - most / 8);
            self.spaces.link.note(unmapped);
        }
        let taken = self.spaces.ranges.carve_at(plan.start..plan.start + wanted.size);
        self.spaces.file_moved(&plan.steps, plan.start..plan.start + wanted.size);
        if plan.growth > 0 && self.tuning.is_wasteful(self.reserved()) {
            let is_ordinary = self.spaces.label(wanted.area.space).role == Role::Ordinary;
            let space = if is_ordinary { wanted.area.space } else { SpaceId::MAIN };
            let reach = Reach { scope: Scope::Bounded, ..reach };
            self.survivors.find_stranded(&self.spaces.ranges, space, reach);
        }
        Ok(Some((taken, plan.served())))
    }

    /// What a plan for `wanted` may spend, when the heap can grow by `room`.
    fn terms(&mut self, wanted: Wanted, effort: Effort, room: usize, load: Load) -> Terms {
        let (granularity, largest) =
            (self.spaces.store.granularity, self.spaces.store.largest_page());
        let (space, in_small_blocks) = (wanted.area.space, self.in_small_blocks());
        let (role, backed) =
            (self.spaces.label(space).role, self.spaces.ranges.space(space).backed);
        let compaction = self.compaction.as_ref().filter(|_| wanted.area == Area::default());
        let least_page = compaction.map_or(0, |it| it.page_size);
        let (reserved, tuning) = (self.reserved(), &mut self.tuning);
        let capacity = reserved.saturating_add(room);
        let (frugal, small) = (effort != Effort::Normal, wanted.area.zone.is_small());
        if !frugal {
            tuning.note_load(load, capacity, granularity);
            tuning.peak_small = tuning.peak_small.max(in_small_blocks);
            if wanted.area == (Area { space: SpaceId::MAIN, zone: Zone::Small }) {
                tuning.note_small_miss(wanted.size);
            }
        }
        let page_size = match frugal || small {
            true => granularity,
            false => tuning.page_size(wanted.size, capacity, granularity).max(least_page),
        };
        let page_size =
            page_size.min(tuning.page_limit(wanted.size, reserved, capacity).max(granularity));
        let is_small_tag =
            space != SpaceId::MAIN && Tuning::cannot_afford_remnant(backed, page_size);
        let takes_any_page = frugal || role == Role::Growable;
        Terms {
            slack: if takes_any_page {
                0
            } else {
                tuning.target(capacity).saturating_sub(reserved)
            },
            room,
            page_size: page_size.min(largest),
            frugal,
            avoids_returns: tuning.thrashes,
            exact: (role != Role::Ordinary || is_small_tag) && !frugal,
            smallest_moved: if takes_any_page || small {
                0
            } else if least_page > 0 {
                Tuning::smallest_compacted(least_page)
            } else {
                tuning.smallest_moved(page_size)
            },
            // A few small blocks would hold a large page for ever, so it moves only if it must.
            largest_moved: if small && !frugal { granularity } else { usize::MAX },
            packing: self.packs(wanted.area, wanted.size),
        }
    }

    /// Whether a block is placed to use up the remnants of pages, rather than by best fit.
    #[inline]
    pub fn packs(&self, area: Area, size: usize) -> bool {
        let handed_out = || self.spaces.ranges.space(SpaceId::MAIN).handed_out.iter().sum();
        self.tuning.packs(size, handed_out) && area.space == SpaceId::MAIN && !area.zone.is_small()
    }

    /// Plans a miss, reserving more addresses if no window is wide enough.
    fn plan(&mut self, wanted: Wanted, reach: Reach, terms: Terms) -> DriverResult<Option<Plan>> {
        let Spaces { store, mappings, timelines, link, .. } = &self.spaces;
        // Aliases that nothing will complete must not pile up while the heap can still grow.
        let stuck =
            mappings.len() > Tuning::most_mappings(store.len()) && timelines.withholds_fences(link);
        let may_move = store.can_alias() && (terms.frugal || !stuck);
        let free_pages = if may_move { self.spaces.free_pages(wanted, reach) } else { Vec::new() };
        self.plan_with(free_pages, wanted, reach, terms)
    }

    pub(super) fn plan_with(
        &mut self,
        free_pages: Vec<FreePage>,
        wanted: Wanted,
        reach: Reach,
        terms: Terms,
    ) -> DriverResult<Option<Plan>> {
        let start = loop {
            if let Some(at) = wanted.at {
                if !self.spaces.ranges.can_take(at..at + wanted.size, reach, true) {
                    return Ok(None);
                }
                break at;
            }
            let planner = Planner { spaces: &self.spaces, wanted, reach, terms };
            match planner.window(&free_pages, self.compaction.as_ref()) {
                Some(start) => break start,
                None => self.reserve(wanted, self.reserved().saturating_add(terms.room))?,
            }
        };
        let nodes = self.spaces.ranges.across(start..start + wanted.size);
        Ok(Planner { spaces: &self.spaces, wanted, reach, terms }.plan(start, &nodes, free_pages))
    }

    fn reserve(
        &mut self,
        Wanted { size, align, area, .. }: Wanted,
        capacity: usize,
    ) -> DriverResult<()> {
        let spaces = &mut self.spaces;
        let unreserved = spaces.unreserve_empty(Scope::Bounded);
        spaces.link.note(unreserved);
        let granularity = spaces.store.granularity;
        let least = (size + align.saturating_sub(granularity)).next_multiple_of(granularity);
        let so_far =
            [spaces.ranges.space(area.space).addresses[area.zone as usize], spaces.addresses];
        let limit = getrlimit(Resource::As).current.map(|bytes| bytes as usize);
        let role = spaces.label(area.space).role;
        let mut size = Tuning::reservation(role, area.zone, least, so_far, capacity, limit)
            .next_multiple_of(granularity);
        loop {
            match spaces.reserve(area, size) {
                Err(_) if spaces.out_of_addresses && size > least => {
                    size = least.max((size / 4).next_multiple_of(granularity));
                }
                reserved => return reserved.map(drop),
            }
        }
    }

    /// Releases idle spare pages: all that are undersized, so that their replacement is paid for
    /// once rather than at every miss, and then others until `owed` bytes have gone.
    fn exchange(&mut self, plan: &mut Plan, owed: usize, terms: Terms) {
        let goal = self.reserved().saturating_sub(owed);
        // Compaction replaces them itself, side by side.
        let undersized = if self.compaction.is_some() { 0 } else { terms.smallest_moved / 2 };
        let is_undersized = |it: &FreePage| !it.rank.for_small_blocks && it.size <= undersized;
        let mut spare: Vec<_> = std::mem::take(&mut plan.spare).into_values().flatten().collect();
        spare.retain(|free| owed > 0 || is_undersized(free));
        spare.sort_unstable_by_key(|free| (!is_undersized(free), free.rank));
        for free in spare {
            if self.reserved() <= goal && !is_undersized(&free) {
                break;
            }
            let released = self.spaces.release_extent(free.at..free.at + free.size);
            if self.spaces.link.note(released) == Some(false) {
                break;
            }
        }
    }
}
