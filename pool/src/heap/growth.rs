//! Serving a miss with memory from elsewhere: moved pages, new pages or a new slab.

use super::nodes::State;
use super::pages::{PageId, PageStore};
use super::plan::{Fill, Plan, Planner, Terms};
use super::ranges::Taken;
use super::search::{Reach, Wanted};
use super::{Heap, Served, Supply, Zone};
use crate::backend::Link;
use crate::base::{DriverError, DriverErrorKind, DriverResult, Error, Result};
use crate::order::Fences;

/// A reservation is this many times the most that the pool could hold, to leave room for gaps.
const ADDRESS_FACTOR: usize = 4;
const SMALL_ZONE_ADDRESSES: usize = 4 << 30;

/// Aliases that are kept for each page, on average.
const ALIASES_PER_PAGE: usize = 2;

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

/// What [`Heap::supply`] needs to know of its pool.
pub(crate) struct Supplied<'a> {
    pub link: &'a Link,
    /// The pool's alignment.
    pub unit: usize,
    /// Allocations so far.
    pub allocs: u64,
}

impl Heap {
    /// Makes a range for `wanted` and takes it. `None`, if there is no room, changes nothing.
    pub fn supply(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        effort: Effort,
        pool: &Supplied,
    ) -> Result<Option<(Taken, Served)>> {
        let supplied = match &mut self.supply {
            Supply::Pages(_) => self.supply_pages(wanted, reach, effort, pool).map_err(Error::from),
            Supply::Slabs(_) if effort != Effort::MoveOnly => {
                self.supply_slab(wanted, reach, effort, pool.unit)
            }
            _ => Ok(None),
        };
        match supplied {
            Err(Error::Driver(error)) if error.kind == DriverErrorKind::OutOfMemory => {
                self.budget.forget();
                Ok(None)
            }
            other => other,
        }
    }

    fn supply_slab(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        effort: Effort,
        unit: usize,
    ) -> Result<Option<(Taken, Served)>> {
        let Supply::Slabs(slabs) = &mut self.supply else { unreachable!("the caller matched") };
        // Only a provider that turns out to align worse than it did needs another try.
        while slabs.grow(
            &mut self.ranges,
            &mut self.budget,
            wanted,
            unit,
            effort != Effort::Normal,
        )? {
            if let Some(taken) = self.ranges.take_run(wanted, reach) {
                return Ok(Some((taken, Served::Grown)));
            }
        }
        Ok(None)
    }

    pub fn store(&mut self) -> &mut PageStore {
        let Supply::Pages(store) = &mut self.supply else { unreachable!("the caller matched") };
        store
    }

    /// Whether `bytes` more would take the heap past its slack, with `demand` bytes live.
    pub fn is_tight(&self, demand: usize, bytes: usize) -> bool {
        self.budget.reserved + bytes > self.tuning.target(usize::MAX).max(demand + demand / 32)
    }

    /// Takes a pool's initial size. Says if there was room.
    pub fn prefill(&mut self, bytes: usize, unit: usize, link: &Link) -> Result<bool> {
        let (size, effort) = match &self.supply {
            Supply::Pages(store) => {
                let most = self.budget.limit.map_or(usize::MAX, |l| l & !(store.granularity - 1));
                (bytes.next_multiple_of(store.granularity).min(most), Effort::Normal)
            }
            Supply::Slabs(_) => (bytes & !(unit - 1), Effort::Frugal),
            Supply::Fixed => (0, Effort::MoveOnly),
        };
        if size == 0 {
            return Ok(true);
        }
        let timelines = self.timelines.clone();
        let reach = Reach {
            view: &timelines.completed_view(),
            waits: false,
            thorough: false,
            spares_clean: false,
        };
        let wanted = Wanted { size, align: unit, zone: Zone::Large };
        self.tuning.initial = size;
        // A slab cannot lend pages to small blocks, so they lie in it too.
        self.one_zone = effort == Effort::Frugal;
        let taken = self.supply(wanted, reach, effort, &Supplied { link, unit, allocs: 0 })?;
        Ok(taken.map(|(taken, _)| self.ranges.put(taken.node, State::Clean)).is_some())
    }

    fn supply_pages(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        effort: Effort,
        pool: &Supplied,
    ) -> DriverResult<Option<(Taken, Served)>> {
        let provider = self.store().provider.clone();
        let room = match effort {
            Effort::MoveOnly => 0,
            _ => self.budget.room(&*provider, wanted.size)?,
        };
        let reserved = self.budget.reserved;
        let capacity = reserved.saturating_add(room);
        if wanted.size > capacity {
            return Ok(None);
        }
        let mut terms = self.terms(wanted, effort, room);
        let (target, small) = (self.tuning.target(capacity), wanted.zone == Zone::Small);
        self.poll_aliases();

        // Aliases that nothing will complete must not pile up while the heap can still grow.
        let stuck = self.store().mappings.len() > self.most_mappings()
            && self.timelines.withholds_fences(pool.link);
        let may_move = terms.frugal || !stuck;
        let mut plan = self.plan(wanted, reach, terms, capacity, may_move)?;
        // Free pages of an awkward size pay for new ones if they are idle, or else move after all.
        let paid = plan.as_mut().is_some_and(|plan| {
            let owed = plan.growth.saturating_sub(terms.slack);
            let had_spare = !plan.spare.is_empty();
            if reserved > self.tuning.initial {
                self.exchange(plan, owed, terms, pool.link);
            }
            let tolerated =
                if small { (target + target / 128).saturating_sub(reserved) } else { 0 };
            !had_spare || self.budget.reserved + owed <= reserved + tolerated
        });
        if !paid && !terms.frugal {
            (terms.smallest_donor, terms.largest_donor) = (0, usize::MAX);
            terms.slack = target.saturating_sub(self.budget.reserved);
            plan = self.plan(wanted, reach, terms, capacity, may_move)?;
        }
        let Some(plan) = plan else { return Ok(None) };
        let pages = self.map_planned(&plan, pool.link)?;
        self.commit(&plan, &pages, pool);
        let taken = self.ranges.carve_at(plan.start..plan.start + wanted.size);
        self.settle();
        Ok(Some((taken, plan.served())))
    }

    /// What a plan for `wanted` may spend, when the heap can grow by `room`.
    fn terms(&mut self, wanted: Wanted, effort: Effort, room: usize) -> Terms {
        let (granularity, max_alloc) =
            (self.store().granularity, self.store().provider.max_alloc());
        let reserved = self.budget.reserved;
        let capacity = reserved.saturating_add(room);
        let (frugal, small) = (effort != Effort::Normal, wanted.zone == Zone::Small);
        if !frugal {
            self.packed_up_to = self.tuning.packed_up_to(capacity, granularity);
        }
        let page_size = match frugal || small {
            true => granularity,
            false => self.tuning.page_size(wanted.size, capacity, granularity),
        };
        Terms {
            slack: if frugal { 0 } else { self.tuning.target(capacity).saturating_sub(reserved) },
            room,
            page_size: page_size.min(1 << max_alloc.max(granularity).ilog2()),
            frugal,
            packing: self.packs(wanted.zone, wanted.size),
            smallest_donor: if frugal || small { 0 } else { self.tuning.smallest_mover(page_size) },
            // A few small blocks would hold a large page for ever, so it moves only if it must.
            largest_donor: if small && !frugal { granularity } else { usize::MAX },
        }
    }

    /// Plans a miss, reserving more addresses if no window is wide enough.
    fn plan(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        terms: Terms,
        capacity: usize,
        may_move: bool,
    ) -> DriverResult<Option<Plan>> {
        loop {
            let Supply::Pages(store) = &self.supply else { unreachable!("the caller matched") };
            let planner = Planner { ranges: &self.ranges, store, wanted, reach, terms };
            let movable = may_move && store.provider.pages().is_some_and(|pages| pages.aliases());
            let donors = planner.donors(|at| movable && !self.pins.contains_key(&at));
            if let Some(start) = planner.window(&donors) {
                return Ok(planner.plan(start, donors));
            }
            self.reserve(wanted, capacity)?;
        }
    }

    fn reserve(&mut self, wanted: Wanted, capacity: usize) -> DriverResult<()> {
        let store = self.store();
        let granularity = store.granularity;
        let padding = wanted.align.saturating_sub(granularity);
        let least = (wanted.size + padding).next_multiple_of(granularity);
        let ample = match wanted.zone {
            Zone::Small => capacity.min(SMALL_ZONE_ADDRESSES),
            Zone::Large => capacity.min(1 << 40) * ADDRESS_FACTOR,
        };
        let mut size = least.max(ample.next_multiple_of(granularity));
        loop {
            match store.driver().reserve(size) {
                Ok(base) => {
                    self.ranges.add_region(
                        base.addr()..base.addr() + size,
                        wanted.zone,
                        State::Gap,
                    );
                    return Ok(());
                }
                Err(DriverError { kind: DriverErrorKind::OutOfMemory, .. }) if size > least => {
                    size = least.max((size / 4).next_multiple_of(granularity));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Learns which aliases no work uses any more.
    fn poll_aliases(&mut self) {
        for fence in self.alias_fences().iter() {
            self.timelines.poll(fence, false);
        }
    }

    /// The latest fence of each timeline that an alias waits for.
    pub fn alias_fences(&self) -> Fences {
        let mut fences = Fences::default();
        if let Supply::Pages(store) = &self.supply
            && store.mappings.len() + store.strays.len() > store.pages.len()
        {
            fences.extend(store.aliases().flat_map(|(_, alias)| alias.fences.iter()));
        }
        fences
    }

    /// Releases idle spare donors: all that are undersized, so that their replacement is paid for
    /// once rather than at every miss, and then others until `owed` bytes have gone.
    fn exchange(&mut self, plan: &mut Plan, owed: usize, terms: Terms, link: &Link) {
        let goal = self.budget.reserved.saturating_sub(owed);
        plan.spare.sort_by_key(|donor| !donor.is_undersized(terms));
        for donor in std::mem::take(&mut plan.spare) {
            if self.budget.reserved <= goal && !donor.is_undersized(terms) {
                break;
            }
            let Taken { node, fences } = self.ranges.carve_at(donor.at..donor.at + donor.size);
            let idle = fences.iter().all(|fence| self.timelines.poll(fence, false));
            if !(idle && self.has_idle_aliases(donor.page)) {
                self.ranges.park(node, fences);
                break;
            }
            link.note(self.release_page(donor.page, node));
        }
    }

    /// Makes the plan's driver calls, and returns the page of each step. A failure undoes them.
    fn map_planned(&mut self, plan: &Plan, link: &Link) -> DriverResult<Vec<PageId>> {
        let Self { supply: Supply::Pages(store), budget, .. } = self else { unreachable!() };
        // All unmaps come first, since one would take a page's new, ungranted mapping with it.
        for step in plan.steps.iter().filter(|step| !matches!(step.fill, Fill::Revived(_))) {
            let aliases = store.overlapping(step.at..step.at + step.size).map(|(at, _)| at);
            aliases.collect::<Vec<_>>().into_iter().try_for_each(|at| store.unmap(at))?;
        }
        let mut pages = Vec::with_capacity(plan.steps.len());
        let mut run = || {
            let mut ungranted: Option<std::ops::Range<usize>> = None;
            for step in &plan.steps {
                let range = step.at..step.at + step.size;
                let page = match step.fill {
                    Fill::Revived(page) | Fill::Moved(page) => page,
                    Fill::New => store.create(step.size).inspect(|_| budget.add(step.size))?,
                };
                pages.push(page);
                if matches!(step.fill, Fill::Revived(_)) {
                    continue;
                }
                store.map(page, step.at)?;
                ungranted = Some(match ungranted {
                    Some(run) if run.end == range.start => run.start..range.end,
                    Some(run) => store.grant(run).map(|()| range)?,
                    None => range,
                });
            }
            ungranted.map_or(Ok(()), |run| store.grant(run))
        };
        let Err(error) = run() else { return Ok(pages) };
        for (step, page) in plan.steps.iter().zip(pages) {
            match step.fill {
                Fill::New => budget.reserved -= link.note(store.release(page)).unwrap_or(0),
                Fill::Moved(_) if store.page(page).addresses.contains(&step.at) => {
                    link.note(store.unmap(step.at));
                }
                _ => {}
            }
        }
        Err(error)
    }

    /// Tells the ranges of the pages that are now mapped. Each page takes its fences along.
    fn commit(&mut self, plan: &Plan, pages: &[PageId], pool: &Supplied) {
        let now = self.counts.moves;
        for (step, &page) in plan.steps.iter().zip(pages) {
            let mut fences = Fences::default();
            if let Some(from) = self.store().page(page).active {
                let taken = self.ranges.carve_at(from..from + step.size);
                self.ranges.put(taken.node, State::Gap);
                fences = taken.fences;
                self.store().deactivate(page, fences.clone(), now);
            }
            self.store().activate(page, step.at);
            let node = self.ranges.carve_at(step.at..step.at + step.size).node;
            // A merge now could give the block a later fence than the plan counted on.
            match fences.as_slice() {
                [] => self.ranges.put(node, State::Clean),
                _ => self.ranges.park(node, fences),
            }
        }
        let moved = plan.steps.iter().filter(|step| matches!(step.fill, Fill::Moved(_))).count();
        let all = self.store().pages.len();
        self.tuning.note_moves(moved, all, pool.allocs);

        let most = self.most_mappings();
        if self.store().mappings.len() > most {
            pool.link.note(self.unmap_aliases(most - most / 8));
        }
    }

    fn most_mappings(&mut self) -> usize {
        self.store().pages.len() * (1 + ALIASES_PER_PAGE) + 64
    }
}
