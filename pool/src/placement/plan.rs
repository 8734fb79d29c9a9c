//! Planning a miss on pages: where the block goes, and which pages fill the gaps there.
//!
//! Nothing here calls the driver or changes anything.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use hashbrown::HashSet;

use super::Served;
use super::compaction::Compaction;
use super::movable::FreePage;
use crate::space::{
    Fill, LOOKS, Mapping, NodeId, Piece, Reach, Spaces, Step, Wanted, cheapest_window,
};
use crate::store::ExtentId;

/// The price of a byte that needs a page mapped, far above that of any wait.
const UNMAPPED: u64 = 1 << 32;
/// That of a byte that a page returns to. It is not 0, so that free ranges in place are used first.
const RETURNED: u64 = UNMAPPED / 4;
/// In a pool that compacts, that of a byte whose alias must be unmapped first.
const REPLACED: u64 = UNMAPPED / 4 * 7;
/// And that of one that its page should return to later, which is a last resort.
const AWAITING: u64 = UNMAPPED << 10;

pub(super) struct Plan {
    /// Where the block starts.
    pub start: usize,
    pub steps: Vec<Step>,
    /// Bytes of new pages.
    pub growth: usize,
    /// The free pages that it does not use, by size and then best first.
    pub spare: BTreeMap<usize, VecDeque<FreePage>>,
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
pub(super) struct Terms {
    /// New bytes that are preferred to moves.
    pub slack: usize,
    /// New bytes that are allowed at all.
    pub room: usize,
    pub page_size: usize,
    /// Count every byte that is not in use, even where an alias would save calls.
    pub frugal: bool,
    /// Spend slack before a page returns to an alias, since it may be wanted back at once.
    pub avoids_returns: bool,
    /// Use up the remnants of partly used pages, even if pages must move to join them.
    pub packing: bool,
    /// No page may stick out of the block, since nobody else could have that part.
    pub exact: bool,
    /// The sizes of page that may move, though a smaller one may fill the end of a gap.
    pub smallest_moved: usize,
    pub largest_moved: usize,
}

pub(super) struct Planner<'a> {
    pub spaces: &'a Spaces,
    pub wanted: Wanted,
    pub reach: Reach<'a>,
    pub terms: Terms,
}

impl Planner<'_> {
    /// Adds a free range. When packing, its whole pages cost nearly what a gap does.
    fn add_free(&self, pieces: &mut Vec<Piece>, free: Piece) {
        let page = self.spaces.store.granularity;
        let (start, end) = (free.start.next_multiple_of(page), free.end & !(page - 1));
        if !self.terms.packing || start >= end {
            return pieces.push(free);
        }
        let whole = Piece { start, end, price: free.price + UNMAPPED - UNMAPPED / 1024 };
        let parts = [Piece { end: start, ..free }, whole, Piece { start: end, ..free }];
        pieces.extend(parts.into_iter().filter(|part| part.start < part.end));
    }

    /// The aliases in a gap that have a price of their own, or none if no block may cover them. The
    /// middle of a crowded gap has none either.
    fn aliases_in(
        &self,
        gap: Range<usize>,
        free: &HashSet<ExtentId>,
        compaction: Option<&Compaction>,
    ) -> Vec<(Range<usize>, Option<u64>)> {
        let most =
            self.reach.scope.up_to(LOOKS + 2 * self.wanted.size / self.spaces.store.granularity);
        let describe = |(at, alias): (usize, &Mapping)| {
            let price = match () {
                () if self.spaces.is_busy(alias) => None,
                () if alias.granted && free.contains(&alias.page) => Some(RETURNED),
                () => Some(if compaction?.awaits(at) { AWAITING } else { REPLACED }),
            };
            Some((at..at + alias.size, price))
        };
        let mut all = self.spaces.mappings.within(gap);
        let mut found: Vec<_> = all.by_ref().take(most).filter_map(describe).collect();
        let last: Vec<_> = all.by_ref().rev().take(most).filter_map(describe).collect();
        if let Some(first @ (start, _)) = all.next() {
            let (at, alias) = all.next_back().unwrap_or(first);
            found.push((start..at + alias.size, None));
        }
        found.extend(last.into_iter().rev());
        found
    }

    /// The start of the window that needs the fewest bytes mapped.
    pub fn window(
        &self,
        free_pages: &[FreePage],
        compaction: Option<&Compaction>,
    ) -> Option<usize> {
        let Self { spaces: Spaces { ranges, .. }, reach, wanted, terms } = *self;
        let may_return = free_pages.iter().filter(|_| !terms.frugal && !terms.packing);
        let may_return: HashSet<_> = may_return.map(|free| free.page).collect();

        let mut seeds = ranges.gap_seeds(wanted.area, wanted.size, reach.scope);
        if terms.packing || seeds.len() >= LOOKS {
            let looks = if terms.packing { 8 * LOOKS } else { LOOKS };
            let reach = Reach { last_resort: reach.last_resort || terms.packing, ..reach };
            seeds.extend(ranges.free_seeds(wanted.area, wanted.size, looks, reach));
        }
        let member = |id| ranges[id].is_gap() || ranges.price(id, reach).is_some();
        seeds.retain(|&id| member(id));
        let (mut best, mut pieces) = (None::<(u128, usize)>, Vec::new());
        let mut end_stretch = |pieces: &mut Vec<Piece>| {
            best = best.into_iter().chain(cheapest_window(pieces, wanted)).min();
            pieces.clear();
        };
        let unmapped = |start, end| (start < end).then_some(Piece { start, end, price: UNMAPPED });
        ranges.for_each_run(seeds, 2 * wanted.size + wanted.align, reach.scope, member, |run| {
            for &id in run {
                let Range { mut start, end } = ranges[id].range();
                if !ranges[id].is_gap() {
                    match ranges.price(id, reach) {
                        Some(price) => self.add_free(&mut pieces, Piece { start, end, price }),
                        None => end_stretch(&mut pieces),
                    }
                    continue;
                }
                for (alias, price) in self.aliases_in(start..end, &may_return, compaction) {
                    pieces.extend(unmapped(start, alias.start));
                    start = alias.end;
                    match price {
                        Some(price) => pieces.push(Piece { start: alias.start, end: start, price }),
                        None => end_stretch(&mut pieces),
                    }
                }
                pieces.extend(unmapped(start, end));
            }
            end_stretch(&mut pieces);
        });
        best.map(|(_, start)| start)
    }

    /// The whole pages round a block at `start`.
    pub fn pages_round(&self, start: usize) -> Range<usize> {
        let granularity = self.spaces.store.granularity;
        start & !(granularity - 1)..(start + self.wanted.size).next_multiple_of(granularity)
    }

    /// Fills the gaps among the `nodes` under a block at `start`, unless there is no room.
    pub fn plan(
        &self,
        start: usize,
        nodes: &[NodeId],
        mut free_pages: Vec<FreePage>,
    ) -> Option<Plan> {
        let (window, end) = (self.pages_round(start), start + self.wanted.size);
        free_pages.retain(|free| free.at >= end || free.at + free.size <= start);
        let mut unused: HashSet<_> = free_pages.iter().map(|free| free.page).collect();
        let mut plan = Plan { start, steps: Vec::new(), growth: 0, spare: BTreeMap::new() };

        // No page sticks out of the window further than this.
        let margin = free_pages.iter().map(|free| free.size).fold(self.terms.page_size, usize::max);
        let near = window.start.saturating_sub(margin)..window.end + margin;
        let Terms { slack, room, avoids_returns, .. } = self.terms;
        let (mut holes, mut slack) = (Vec::new(), if avoids_returns { slack.min(room) } else { 0 });
        for gap in nodes.iter().rev().map(|&id| &self.spaces.ranges[id]).filter(|it| it.is_gap()) {
            let (mut from, to) = (gap.addr.max(near.start), gap.end().min(near.end));
            for (at, alias) in self.spaces.mappings.overlapping(from..to) {
                let inside = at < window.end && at + alias.size > window.start;
                let (is_busy, new) =
                    (self.spaces.is_busy(alias), alias.size.max(self.terms.page_size));
                let grows = inside && !is_busy && new <= slack;
                slack -= if grows { new } else { 0 };
                let may_return = inside && !grows && alias.granted && !self.terms.frugal;
                let returns = may_return && unused.remove(&alias.page);
                if returns {
                    plan.steps.push(Step {
                        at,
                        size: alias.size,
                        fill: Fill::Returned(alias.page),
                    });
                }
                if returns || is_busy {
                    holes.push(from..at);
                    from = at + alias.size;
                }
            }
            holes.push(from..to);
        }
        for free in free_pages.into_iter().filter(|free| unused.contains(&free.page)) {
            plan.spare.entry(free.size).or_default().push_back(free);
        }
        for hole in holes {
            let needed = hole.start.max(window.start)..hole.end.min(window.end);
            if needed.start < needed.end {
                self.fill(&mut plan, needed.clone(), if self.terms.exact { needed } else { hole })?;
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
        let Terms { slack, room, page_size, smallest_moved, largest_moved, .. } = self.terms;
        let power_within = |bytes: usize| bytes.checked_ilog2().map_or(0, |log| 1 << log);
        let ideal = page_size.min(power_within(space));
        let new = |plan: &mut Plan, size: usize| {
            plan.growth += size;
            Some((size, Fill::New))
        };
        if plan.growth + ideal <= slack.min(room) {
            return new(plan, ideal);
        }

        let sizes = smallest_moved.min(needed)..=largest_moved.min(space);
        let fitting = || {
            plan.spare.values().filter_map(VecDeque::front).filter(|it| sizes.contains(&it.size))
        };
        // Each page costs the same to move, so take one that does most of the job.
        let enough = fitting().map(|free| free.size).max().unwrap_or(0).min(needed);
        if let Some(&free) = fitting().filter(|it| it.size >= enough).min_by_key(|it| it.rank) {
            plan.spare.get_mut(&free.size).and_then(VecDeque::pop_front);
            return Some((free.size, Fill::Moved(free.page)));
        }
        let size = ideal.min(power_within(room - plan.growth));
        if size < self.spaces.store.granularity { None } else { new(plan, size) }
    }
}
