//! Searches that look past single ranges: runs of neighbours, and the cheapest window in them.

use std::ops::Range;

use super::Zone;
use super::nodes::{NodeId, State};
use super::ranges::{Ranges, Taken};
use crate::order::{Slot, View};

/// Larger blocks are few, and leave remnants that are small beside them.
const LARGEST_SPOILER: usize = 32 << 20;

/// These keep searches past the best fit within constant time.
const ISLAND_LOOKS: usize = 64;
const HIDDEN_LOOKS: usize = 8;

/// A request, rounded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub size: usize,
    pub align: usize,
    pub zone: Zone,
}

/// The free ranges that a search may use.
#[derive(Clone, Copy)]
pub(crate) struct Reach<'a> {
    pub view: &'a View<'a>,
    /// Also those that the queue would have to wait for.
    pub waits: bool,
    /// Memory has run out, so look at every range, however small, and wait even for the device.
    pub thorough: bool,
    /// Prefer ranges that are still pending for everyone else.
    pub spares_clean: bool,
}

/// Part of a stretch of addresses, and what each of its bytes costs to use.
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
        if self[id].state == State::Clean {
            return Some(reach.spares_clean.into());
        }
        let mut pending = self.fences(id).filter(|&fence| !reach.view.is_after(fence));
        pending.try_fold(0, |price: u64, fence| {
            let distance =
                reach.waits.then(|| reach.view.distance(fence, reach.thorough)).flatten()?;
            Some(price.max(distance.clamp(1, 1 << 16) + u64::from(reach.spares_clean)))
        })
    }

    /// Every free range of `zone` with at least `size` bytes.
    pub fn free_from(&self, zone: Zone, size: usize) -> impl Iterator<Item = NodeId> {
        let shelves = self.stocked().map(|(_, shelf)| &shelf.bins);
        let waiting = self.waiting.iter().map(|(_, (id, _))| *id);
        (shelves.chain([&*self.clean]))
            .flat_map(move |bins| bins[zone as usize].from(&self.nodes, size))
            .chain(waiting.filter(move |&id| self[id].zone == zone && self[id].size >= size))
    }

    /// The first node of the run of `member`s round `seed`, unless an earlier seed is in it.
    pub fn run_start(
        &self,
        seed: NodeId,
        member: impl Fn(NodeId) -> bool,
        is_seed: impl Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        let mut first = seed;
        while let Some(prev) = self[first].prev.get().filter(|&prev| member(prev)) {
            if is_seed(prev) {
                return None;
            }
            first = prev;
        }
        Some(first)
    }

    /// `first` and the nodes after it.
    pub fn onward(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(first), |&id| self[id].next.get())
    }

    /// Calls `visit` on runs of ranges in reach that may add up to `size`, with their first node.
    pub fn for_each_run(
        &self,
        zone: Zone,
        size: usize,
        reach: Reach,
        mut visit: impl FnMut(NodeId, &[Piece]),
    ) {
        // A quick search finds only the runs that have a sizeable member.
        let least = match (self.seams[zone as usize], reach.thorough) {
            (false, _) => size,
            (true, false) => size / 16,
            (true, true) => 0,
        };
        let member = |id| self.price(id, reach).is_some();
        let mut pieces = Vec::new();
        for seed in self.free_from(zone, least).filter(|&id| member(id)) {
            let Some(first) = self.run_start(seed, member, |id| self[id].size >= least) else {
                continue;
            };
            pieces.clear();
            pieces.extend(self.onward(first).map_while(|id| {
                let price = self.price(id, reach)?;
                Some(Piece { start: self[id].addr, end: self[id].end(), price })
            }));
            if span(&pieces).len() >= size {
                visit(first, &pieces);
            }
        }
    }

    /// Takes `wanted` from one range that `view` is ordered after, with a look at each shelf rather
    /// than at each range. Every range is aligned to `unit`.
    pub fn take_one(&mut self, wanted: Wanted, unit: usize, view: &View) -> Option<Taken> {
        let Wanted { size, align, zone } = wanted;
        let start = |id: NodeId| self[id].addr.next_multiple_of(align);
        let serves = |&(id, _): &(NodeId, usize)| {
            start(id) + size <= self[id].end() && self.fences(id).all(|fence| view.is_after(fence))
        };
        let all = self.stocked().map(|(_, shelf)| &shelf.bins).chain([&*self.clean]);
        let fits = all.filter_map(|bins| {
            let bins = &bins[zone as usize];
            let fit = |size| bins.best_fit(&self.nodes, size).filter(serves);
            // A busy queue's latest frees may hide those that were waited for.
            let others = || bins.from(&self.nodes, size).take(HIDDEN_LOOKS);
            (fit(size).or_else(|| fit(size + align - unit)))
                .or_else(|| others().map(|id| (id, self[id].size)).find(serves))
        });
        let (id, _) = fits.min_by_key(|&(_, size)| size)?;
        let start = start(id);
        Some(self.carve(id, start..start + size))
    }

    /// Takes `wanted` from the run that needs the least waiting, and of those the shortest.
    pub fn take_run(&mut self, wanted: Wanted, reach: Reach) -> Option<Taken> {
        let mut best = None;
        self.for_each_run(wanted.zone, wanted.size, reach, |first, pieces| {
            if let Some((cost, start)) = cheapest_window(pieces, wanted) {
                let key = (cost, span(pieces).len(), start);
                if best.is_none_or(|(least, _)| key < least) {
                    best = Some((key, first));
                }
            }
        });
        let ((_, _, start), first) = best?;
        let from = self.onward(first).find(|&id| self[id].end() > start)?;
        Some(self.carve(from, start..start + wanted.size))
    }

    /// Whether a free range is an *island*: whole pages with no neighbour, all free to move.
    #[inline]
    fn is_island(&self, id: NodeId) -> bool {
        self.is_gap(self[id].next) && self[id].prev.get().is_none_or(|prev| self.is_gap(prev))
    }

    /// Whether a block of `size` in this range would take an island and leave a remnant. Best fit
    /// alone scatters such blocks over the islands that moves leave, and strands a part of each.
    #[inline]
    pub fn would_spoil(&self, id: NodeId, size: usize) -> bool {
        // The rarest first, as the others are hard to predict.
        self.is_island(id)
            && size <= LARGEST_SPOILER
            && self[id].zone == Zone::Large
            && self[id].size - size > size / 8
    }

    /// The best fit that is no island, or else the largest island, which later blocks then share.
    #[inline(never)]
    pub fn rather_than_island(&self, size: usize, slot: Slot) -> NodeId {
        let own = self.shelf(slot).map(|shelf| &shelf.bins);
        (own.into_iter().chain([&*self.clean]))
            .flat_map(|bins| bins[Zone::Large as usize].from(&self.nodes, size).take(ISLAND_LOOKS))
            .min_by_key(|&id| if self.is_island(id) { !self[id].size } else { self[id].size })
            .expect("the island itself fits")
    }

    /// Whether `id` is a gap.
    #[inline]
    pub fn is_gap(&self, id: NodeId) -> bool {
        matches!(self[id].state, State::Gap)
    }
}

/// The addresses that adjacent pieces cover.
pub fn span(pieces: &[Piece]) -> Range<usize> {
    match pieces {
        [] => 0..0,
        [first, ..] => first.start..pieces[pieces.len() - 1].end,
    }
}

/// The cost and start of the cheapest window for `wanted` in adjacent pieces; the lowest on a tie.
///
/// Cost changes evenly between the pieces' edges, so the best window touches one.
pub fn cheapest_window(pieces: &[Piece], wanted: Wanted) -> Option<(u128, usize)> {
    let Wanted { size, align, .. } = wanted;
    let all = span(pieces);
    if all.len() < size {
        return None;
    }
    let cost = |piece: &Piece, end: usize| u128::from(piece.price) * (end - piece.start) as u128;
    let before: smallvec::SmallVec<[u128; 16]> = (pieces.iter())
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
