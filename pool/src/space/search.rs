//! Searches that look past single ranges: at *runs* of neighbours, and the cheapest window in one.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::bins::Bins;
use super::lists::SHELVES_PER_MISS;
use super::nodes::{Node, NodeId, RangeState};
use super::ranges::{Ranges, Taken};
use super::{Area, SpaceId};
use crate::order::{Fence, Slot, View};

/// How many entries of one list a bounded search looks at.
pub(crate) const LOOKS: usize = 32;

/// How much a search or a walk looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The likeliest few of each list, so that its cost does not grow with the pool.
    Bounded,
    /// Everything, as before a request fails.
    Exhaustive,
}

impl Scope {
    pub fn up_to(self, most: usize) -> usize {
        if self == Self::Bounded { most } else { usize::MAX }
    }
}

/// A request, rounded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub size: usize,
    pub align: usize,
    pub area: Area,
    /// Its address, if it extends a growable block.
    pub at: Option<usize>,
}

impl Wanted {
    pub fn new(size: usize, align: usize, area: Area) -> Self {
        Self { size, align, area, at: None }
    }
}

/// The free ranges that a search may use.
#[derive(Clone, Copy)]
pub(crate) struct Reach<'a> {
    pub view: &'a View<'a>,
    /// Also those that the queue would have to wait for.
    pub waits: bool,
    /// Memory has run out, so look at small ranges too, and wait even for the whole device.
    pub last_resort: bool,
    pub scope: Scope,
    /// Prefer ranges that are still pending for everyone else.
    pub spares_clean: bool,
}

impl<'a> Reach<'a> {
    /// What needs no wait, and is easy to find.
    pub fn ready(view: &'a View<'a>) -> Self {
        Self { view, waits: false, last_resort: false, scope: Scope::Bounded, spares_clean: false }
    }
}

/// Part of a run, and what each of its bytes costs to use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub start: usize,
    pub end: usize,
    pub price: u64,
}

impl Ranges {
    /// What a range costs to use, mostly in waiting, or `None` if it is out of reach.
    pub fn price(&self, id: NodeId, reach: Reach) -> Option<u64> {
        if !self[id].is_free() {
            return None;
        }
        if self[id].state == RangeState::Clean {
            return Some(reach.spares_clean.into());
        }
        let mut pending = self.fences(id).filter(|&fence| !reach.view.is_after(fence));
        pending.try_fold(0, |price: u64, fence| {
            let distance =
                reach.waits.then(|| reach.view.distance(fence, reach.last_resort)).flatten()?;
            Some(price.max(distance.clamp(1, 1 << 16) + u64::from(reach.spares_clean)))
        })
    }

    /// The lists of an area that may have ranges in reach.
    fn lists(&self, area: Area, reach: Reach) -> SmallVec<[&Bins; 8]> {
        let space = self.space(area.space);
        let in_turn = space.shelves.stocked(reach.scope).map(|(slot, _)| slot);
        let mut slots: SmallVec<[Slot; 8]> = in_turn.collect();
        if space.shelves.len() > SHELVES_PER_MISS {
            slots.extend(reach.view.slots().take(SHELVES_PER_MISS));
            slots.sort_unstable();
            slots.dedup();
        }
        let shelves = slots.into_iter().filter_map(|slot| {
            let shelf = space.shelves.get(slot)?;
            let oldest = Fence { slot, epoch: shelf.oldest };
            (reach.waits || reach.view.is_after(oldest)).then_some(&shelf.bins)
        });
        let waiting = (!space.waiting.is_empty()).then_some(&space.waiting.bins);
        shelves.chain([&space.clean]).chain(waiting).map(|bins| &bins[area.zone as usize]).collect()
    }

    /// Adds up to `looks` of each sort from a list: the next above `size`, the next below it down
    /// to `least`, and the largest.
    fn sample(
        &self,
        bins: &Bins,
        least: usize,
        size: usize,
        looks: usize,
        seeds: &mut Vec<NodeId>,
    ) {
        let (nodes, before) = (&self.nodes, seeds.len());
        bins.from(nodes, size).take(looks).for_each(|id| seeds.push(id));
        if seeds.len() - before == looks {
            bins.below(nodes, usize::MAX).take(looks).for_each(|id| seeds.push(id));
        }
        let is_block = |id: NodeId| nodes[id].is_block();
        let smaller = bins.below(nodes, size).take(looks).take_while(|&id| nodes[id].size >= least);
        // One that lies between two blocks is in no run.
        let in_runs = smaller.filter(|&id| !(is_block(nodes[id].prev) && is_block(nodes[id].next)));
        in_runs.for_each(|id| seeds.push(id));
    }

    /// Ranges in reach round which runs of about `size` may be found.
    pub fn free_seeds(&self, area: Area, size: usize, looks: usize, reach: Reach) -> Vec<NodeId> {
        let (mut seeds, looks) = (Vec::new(), reach.scope.up_to(looks));
        // Mostly, a run is worth a look only if it has a sizeable member.
        let least = if reach.last_resort { 0 } else { size / 16 };
        for bins in self.lists(area, reach) {
            self.sample(bins, least, size, looks, &mut seeds);
        }
        // Lists by size have the latest frees first, but the earliest need the least waiting.
        let waiting = &self.space(area.space).waiting;
        for latest in waiting.latest(Scope::Bounded) {
            let oldest = waiting.on(latest.slot).take(LOOKS).map(|(_, id)| id);
            seeds.extend(oldest.filter(|&id| self[id].area == area && self[id].size >= least));
        }
        seeds.retain(|&id| self.price(id, reach).is_some());
        seeds
    }

    /// Gaps round which `size` addresses may be found.
    pub fn gap_seeds(&self, area: Area, size: usize, scope: Scope) -> Vec<NodeId> {
        let (mut seeds, gaps) = (Vec::new(), &self.space(area.space).gaps[area.zone as usize]);
        self.sample(gaps, 0, size, scope.up_to(LOOKS), &mut seeds);
        seeds
    }

    /// Calls `visit` once on the run of `member`s round each seed. In a bounded search a long run
    /// is cut short, once it reaches `size` bytes past the seed.
    pub fn for_each_run(
        &self,
        seeds: Vec<NodeId>,
        size: usize,
        scope: Scope,
        member: impl Fn(NodeId) -> bool,
        mut visit: impl FnMut(&[NodeId]),
    ) {
        let (size, most) = (scope.up_to(size), scope.up_to(4 * LOOKS + (size >> 20)));
        let extend = |run: &mut Vec<NodeId>, seed, step: fn(&Node) -> NodeId| {
            let (mut id, mut bytes, before) = (step(&self[seed]), 0, run.len());
            while run.len() - before < if bytes < size { most } else { 3 } && member(id) {
                run.push(id);
                (id, bytes) = (step(&self[id]), bytes + self[id].size);
            }
        };
        let (mut run, mut seen) = (Vec::new(), BTreeMap::new());
        for seed in seeds {
            let addr = self[seed].addr;
            if seen.range(..=addr).next_back().is_some_and(|(_, &end)| addr < end) {
                continue;
            }
            run.clear();
            extend(&mut run, seed, |node| node.prev);
            run.reverse();
            run.push(seed);
            extend(&mut run, seed, |node| node.next);
            seen.insert(self[run[0]].addr, self[run[run.len() - 1]].end());
            visit(&run);
        }
    }

    /// Makes `pieces` those of a run whose ranges are all in reach.
    pub fn price_run(&self, run: &[NodeId], reach: Reach, pieces: &mut Vec<Piece>) {
        pieces.clear();
        pieces.extend(run.iter().map_while(|&id| {
            Some(Piece { start: self[id].addr, end: self[id].end(), price: self.price(id, reach)? })
        }));
    }

    /// Takes `wanted` from one range that `view` is ordered after, with a look at each list rather
    /// than at each range. Every range is aligned to `unit`.
    pub fn take_one(&mut self, wanted: Wanted, unit: usize, view: &View) -> Option<Taken> {
        let Wanted { size, align, area, .. } = wanted;
        let start = |id: NodeId| self[id].addr.next_multiple_of(align);
        let serves = |&(id, _): &(NodeId, usize)| {
            start(id) + size <= self[id].end() && self.fences(id).all(|fence| view.is_after(fence))
        };
        let fits = self.lists(area, Reach::ready(view)).into_iter().filter_map(|bins| {
            let fit = |size| bins.best_fit(&self.nodes, size).filter(serves);
            // A busy queue's latest frees may hide those that were waited for.
            let others = || bins.from(&self.nodes, size).take(LOOKS / 4);
            (fit(size).or_else(|| fit(size + align - unit)))
                .or_else(|| others().map(|id| (id, self[id].size)).find(serves))
        });
        // The same goes for ranges that wait, of which the oldest are the likeliest.
        let waiting = &self.space(area.space).waiting;
        let oldest =
            view.slots().take(SHELVES_PER_MISS).flat_map(|slot| waiting.on(slot).take(LOOKS / 4));
        let mut oldest =
            oldest.map(|(_, id)| (id, self[id].size)).filter(|&(id, _)| self[id].area == area);
        let (id, _) = fits.min_by_key(|&(_, size)| size).or_else(|| oldest.find(serves))?;
        drop(oldest);
        let start = start(id);
        Some(self.carve(id, start..start + size))
    }

    /// Takes `wanted` from the run that needs the least waiting, and of those the shortest.
    pub fn take_run(&mut self, wanted: Wanted, reach: Reach) -> Option<Taken> {
        let (mut best, mut pieces) = (None, Vec::new());
        let seeds = self.free_seeds(wanted.area, wanted.size, LOOKS, reach);
        let member = |id| self.price(id, reach).is_some();
        self.for_each_run(seeds, wanted.size + wanted.align, reach.scope, member, |run| {
            self.price_run(run, reach, &mut pieces);
            if let Some((cost, start)) = cheapest_window(&pieces, wanted) {
                let key = (cost, span(&pieces).len(), start);
                if best.is_none_or(|(least, _)| key < least) {
                    best = Some((key, run[0]));
                }
            }
        });
        let ((_, _, start), first) = best?;
        let from = self.onward(first).find(|&id| self[id].end() > start)?;
        Some(self.carve(from, start..start + wanted.size))
    }

    /// Whether all of `range` is in reach, or else in gaps if those are allowed.
    pub fn can_take(&mut self, range: Range<usize>, reach: Reach, gaps: bool) -> bool {
        let mut nodes = self.across(range).into_iter();
        nodes.all(|id| gaps && self[id].is_gap() || self.price(id, reach).is_some())
    }

    /// Every free range of a space, for the walks that must see them all.
    pub fn free_ranges(&self, space: SpaceId) -> impl Iterator<Item = NodeId> {
        let space = self.space(space);
        let shelves = space.shelves.stocked(Scope::Exhaustive).map(|(_, shelf)| &shelf.bins);
        let lists = shelves.chain([&space.clean, &space.waiting.bins]).flatten();
        lists.flat_map(|bins| bins.from(&self.nodes, 0))
    }
}

/// The addresses that adjacent pieces cover.
pub(crate) fn span(pieces: &[Piece]) -> Range<usize> {
    match pieces {
        [] => 0..0,
        [first, ..] => first.start..pieces[pieces.len() - 1].end,
    }
}

/// The cost and start of the cheapest window for `wanted` in adjacent pieces; the lowest on a tie.
///
/// Cost changes evenly between the pieces' edges, so the best window touches one.
pub(crate) fn cheapest_window(pieces: &[Piece], wanted: Wanted) -> Option<(u128, usize)> {
    let Wanted { size, align, .. } = wanted;
    let all = span(pieces);
    if all.len() < size {
        return None;
    }
    let cost = |piece: &Piece, end: usize| u128::from(piece.price) * (end - piece.start) as u128;
    let before: SmallVec<[u128; 16]> = (pieces.iter())
        .scan(0, |sum, piece| Some(std::mem::replace(sum, *sum + cost(piece, piece.end))))
        .collect();
    let cost_up_to = |addr: usize| {
        let index = pieces.partition_point(|piece| piece.end < addr);
        before[index] + cost(&pieces[index], addr)
    };
    let starts = pieces.iter().flat_map(|piece| {
        let ending_here = piece.end.checked_sub(size).map(|start| start & !(align - 1));
        [piece.start.checked_next_multiple_of(align), ending_here]
    });
    (starts.flatten())
        .filter(|&start| start >= all.start && start <= all.end - size)
        .map(|start| (cost_up_to(start + size) - cost_up_to(start), start))
        .min()
}
