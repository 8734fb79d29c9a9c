//! Planning a miss on pages: where the block goes, and which pages fill the gaps there.
//!
//! Nothing here calls the driver or changes anything.

use std::ops::Range;

use super::pages::{Mapping, PageId, PageStore};
use super::ranges::Ranges;
use super::search::{Piece, Reach, Wanted, cheapest_window, span};
use super::{Served, Zone};

/// The price of a byte that needs a page mapped, far above that of any wait.
const UNMAPPED: u64 = 1 << 32;

/// A wholly free page that could move.
#[derive(Clone, Copy)]
pub(crate) struct Donor {
    pub page: PageId,
    pub at: usize,
    pub size: usize,
    rank: Rank,
}

impl Donor {
    /// Whether it is among the large blocks' pages, and at most half as large as new ones are.
    pub fn is_undersized(&self, terms: Terms) -> bool {
        !self.rank.small_zone && self.size <= terms.smallest_donor / 2
    }
}

/// The lowest moves first. Taking pages from beside a gap, and from short runs, keeps what is
/// mapped in few long stretches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    wait: u64,
    small_zone: bool,
    /// How many ends of its run are not at a gap.
    closed_ends: u8,
    run: usize,
    /// Counts from the run's open end.
    place: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fill {
    /// A donor that is still mapped there.
    Revived(PageId),
    Moved(PageId),
    New,
}

pub(crate) struct Step {
    pub at: usize,
    pub size: usize,
    pub fill: Fill,
}

pub(crate) struct Plan {
    /// Where the block starts.
    pub start: usize,
    pub steps: Vec<Step>,
    /// Bytes of new pages.
    pub growth: usize,
    /// Donors that were not needed, or did not fit.
    pub spare: Vec<Donor>,
}

impl Plan {
    pub fn served(&self) -> Served {
        match () {
            () if self.steps.is_empty() => Served::InPlace,
            () if self.steps.iter().all(|step| step.fill == Fill::New) => Served::Grown,
            () => Served::Moved,
        }
    }
}

/// What bounds a plan.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// New bytes that are preferred to moves.
    pub slack: usize,
    /// New bytes that are allowed at all.
    pub room: usize,
    pub page_size: usize,
    /// Count every byte that is not in use, even where an alias would save calls.
    pub frugal: bool,
    /// Use up the remnants of partly used pages, even if pages must move to join them.
    pub packing: bool,
    /// The sizes of page that may move, though a smaller one may fill the end of a gap.
    pub smallest_donor: usize,
    pub largest_donor: usize,
}

pub(crate) struct Planner<'a> {
    pub ranges: &'a Ranges,
    pub store: &'a PageStore,
    pub wanted: Wanted,
    pub reach: Reach<'a>,
    pub terms: Terms,
}

impl Planner<'_> {
    /// Every wholly free page in reach that `may_move`, best first.
    pub fn donors(&self, may_move: impl Fn(usize) -> bool) -> Vec<Donor> {
        let Self { ranges, store, reach, .. } = *self;
        let mut donors = Vec::new();
        for zone in Zone::ALL {
            ranges.for_each_run(zone, store.granularity, reach, |first, pieces| {
                let run = span(pieces);
                let last = ranges.onward(first).nth(pieces.len() - 1).expect("a node a piece");
                let [closed_below, closed_above] = [ranges[first].prev, ranges[last].next]
                    .map(|beside| beside.get().is_some_and(|id| !ranges.is_gap(id)));
                for (&at, &Mapping { page, size, .. }) in store.mappings.range(run.clone()) {
                    if at + size <= run.end && may_move(at) {
                        let from = pieces.partition_point(|piece| piece.end <= at);
                        let under = pieces[from..].iter().take_while(|p| p.start < at + size);
                        let rank = Rank {
                            wait: under.map(|piece| piece.price).max().unwrap_or(0),
                            small_zone: zone == Zone::Small,
                            closed_ends: u8::from(closed_below) + u8::from(closed_above),
                            run: run.len(),
                            place: if closed_above && !closed_below { at } else { !at },
                        };
                        donors.push(Donor { page, at, size, rank });
                    }
                }
            });
        }
        donors.sort_unstable_by_key(|donor| donor.rank);
        donors
    }

    /// Whether work may still reach memory through this alias.
    fn is_busy(&self, alias: &Mapping) -> bool {
        alias.fences.iter().any(|fence| !self.reach.view.timelines.is_complete(fence))
    }

    /// Adds a free range. When packing, its whole pages cost nearly what a gap does.
    fn add_free(&self, pieces: &mut Vec<Piece>, free: Piece) {
        let page = self.store.granularity;
        let (start, end) = (free.start.next_multiple_of(page), free.end & !(page - 1));
        if !self.terms.packing || start >= end {
            return pieces.push(free);
        }
        let whole = Piece { start, end, price: free.price + UNMAPPED - UNMAPPED / 1024 };
        let parts = [Piece { end: start, ..free }, whole, Piece { start: end, ..free }];
        pieces.extend(parts.into_iter().filter(|part| part.start < part.end));
    }

    /// The start of the window that needs the fewest bytes mapped.
    pub fn window(&self, donors: &[Donor]) -> Option<usize> {
        let Self { ranges, store, reach, wanted, .. } = *self;
        let mut revivable: Vec<_> =
            (donors.iter().filter(|_| !self.terms.frugal && !self.terms.packing))
                .flat_map(|donor| store.page(donor.page).addresses.iter().copied())
                .collect();
        revivable.sort_unstable();

        let member = |id| ranges.is_gap(id) || ranges.price(id, reach).is_some();
        let mut best: Option<(u128, usize)> = None;
        let mut pieces = Vec::new();
        let mut end_stretch = |pieces: &mut Vec<Piece>| {
            best = best.into_iter().chain(cheapest_window(pieces, wanted)).min();
            pieces.clear();
        };
        let packing = self.terms.packing;
        let gaps = ranges.gaps.values().copied().filter(|&gap| ranges[gap].zone == wanted.zone);
        let free = packing.then(|| ranges.free_from(wanted.zone, 0)).into_iter().flatten();
        for seed in gaps.chain(free.filter(|&id| member(id))) {
            let Some(first) = ranges.run_start(seed, member, |id| packing || ranges.is_gap(id))
            else {
                continue;
            };
            for id in ranges.onward(first).take_while(|&id| member(id)) {
                let (mut start, end) = (ranges[id].addr, ranges[id].end());
                if let Some(price) = ranges.price(id, reach) {
                    self.add_free(&mut pieces, Piece { start, end, price });
                    continue;
                }
                for (&at, alias) in store.mappings.range(start..end) {
                    let busy = self.is_busy(alias);
                    if busy || (alias.granted && revivable.binary_search(&at).is_ok()) {
                        pieces.extend((start < at).then_some(Piece {
                            start,
                            end: at,
                            price: UNMAPPED,
                        }));
                        start = at + alias.size;
                        if busy {
                            end_stretch(&mut pieces);
                        } else {
                            // Not nothing, so that free ranges in place are used first.
                            pieces.push(Piece { start: at, end: start, price: UNMAPPED / 4 });
                        }
                    }
                }
                pieces.extend((start < end).then_some(Piece { start, end, price: UNMAPPED }));
            }
            end_stretch(&mut pieces);
        }
        best.map(|(_, start)| start)
    }

    /// Fills the gaps in the window at `start`, or returns `None` if there is no room.
    pub fn plan(&self, start: usize, mut donors: Vec<Donor>) -> Option<Plan> {
        let granularity = self.store.granularity;
        let end = start + self.wanted.size;
        let window = start & !(granularity - 1)..end.next_multiple_of(granularity);
        donors.retain(|donor| donor.at >= end || donor.at + donor.size <= start);
        let mut plan = Plan { start, steps: Vec::new(), growth: 0, spare: donors };

        let gaps = self.ranges.gaps.range(..window.end).rev().map(|(_, &gap)| &self.ranges[gap]);
        let mut holes = Vec::new();
        for gap in gaps.take_while(|gap| gap.end() > window.start) {
            let mut from = gap.addr;
            for (&at, alias) in self.store.mappings.range(gap.addr..gap.end()) {
                let inside = at < window.end && at + alias.size > window.start;
                let donor = (inside && alias.granted && !self.terms.frugal)
                    .then(|| plan.spare.iter().position(|donor| donor.page == alias.page))
                    .flatten();
                if let Some(index) = donor {
                    plan.spare.remove(index);
                    plan.steps.push(Step { at, size: alias.size, fill: Fill::Revived(alias.page) });
                }
                if donor.is_some() || self.is_busy(alias) {
                    holes.push(from..at);
                    from = at + alias.size;
                }
            }
            holes.push(from..gap.end());
        }
        for hole in holes {
            let needed = hole.start.max(window.start)..hole.end.min(window.end);
            if needed.start < needed.end {
                self.fill(&mut plan, needed, hole)?;
            }
        }
        plan.steps.sort_by_key(|step| step.at);
        Some(plan)
    }

    /// Covers `needed` with pages. The last may stick out, into the rest of `hole`.
    fn fill(&self, plan: &mut Plan, mut needed: Range<usize>, hole: Range<usize>) -> Option<()> {
        let upward = needed.end < hole.end || needed.start == hole.start;
        let overhang = if upward { hole.end - needed.end } else { needed.start - hole.start };
        while !needed.is_empty() {
            let (size, fill) = self.next_page(plan, needed.len(), needed.len() + overhang)?;
            let at = if upward { needed.start } else { needed.end - size };
            needed = if upward { at + size..needed.end } else { needed.start..at };
            plan.steps.push(Step { at, size, fill });
        }
        Some(())
    }

    /// The next page for `needed` bytes, where up to `space` would fit.
    fn next_page(&self, plan: &mut Plan, needed: usize, space: usize) -> Option<(usize, Fill)> {
        let Terms { slack, room, page_size, smallest_donor, largest_donor, .. } = self.terms;
        let power_within = |bytes: usize| bytes.checked_ilog2().map_or(0, |log| 1 << log);
        let ideal = page_size.min(power_within(space));
        let new = |plan: &mut Plan, size: usize| {
            plan.growth += size;
            Some((size, Fill::New))
        };
        if plan.growth + ideal <= slack.min(room) {
            return new(plan, ideal);
        }

        let sizes = smallest_donor.min(needed)..=largest_donor.min(space);
        let fits = |donor: &Donor| sizes.contains(&donor.size);
        let largest = plan.spare.iter().filter(|d| fits(d)).map(|donor| donor.size).max();
        if let Some(largest) = largest {
            // Each page costs the same to move, so take one that does most of the job.
            let enough = largest.min(needed);
            let index = plan.spare.iter().position(|d| fits(d) && d.size >= enough)?;
            let donor = plan.spare.remove(index);
            return Some((donor.size, Fill::Moved(donor.page)));
        }
        let size = ideal.min(power_within(room - plan.growth));
        if size < self.store.granularity { None } else { new(plan, size) }
    }
}
