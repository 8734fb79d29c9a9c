//! Choosing a range for a block with no search: the best fit, but for a few exceptions.

use super::Heap;
use super::tuning::Tuning;
use crate::order::{Slot, Timeline};
use crate::space::{Area, LOOKS, NodeId, RangeState, Zone};

impl Heap {
    /// Takes a block for `timeline` from its own ranges or the clean ones, and counts the hit.
    #[inline(always)]
    pub fn take_ready(&mut self, area: Area, size: usize, timeline: &Timeline) -> Option<NodeId> {
        let (ranges, slot) = (&self.spaces.ranges, timeline.slot);
        let [own, clean] = ranges.best_fits(area, size, slot);
        let own_first = self.tuning.spares_clean(timeline) && area.zone == Zone::Large;
        let has_enough = || ranges.shelf(area.space, slot).is_some_and(|shelf| shelf.bytes >= size);
        let (mut id, mut is_clean) = match (own, clean) {
            // Clean ranges serve only what its own could not, even taken together.
            _ if own_first && has_enough() => (own?.0, false),
            (Some(own), Some(clean)) if clean.1 < own.1 => (clean.0, true),
            (Some(own), _) => (own.0, false),
            (None, clean) => (clean?.0, true),
        };
        if area.zone == Zone::Large && self.would_strand(id, size) && !own_first {
            id = self.fit_beside_others(area, size, slot).unwrap_or(id);
            is_clean = ranges[id].state == RangeState::Clean;
        }
        *if is_clean {
            &mut self.counts.completed_hits
        } else {
            &mut self.counts.own_range_hits
        } += 1;
        Some(self.spaces.ranges.take(area, id, size, slot))
    }

    /// Whether a free range is whole pages with no neighbour, all free to move.
    #[inline]
    fn stands_alone(&self, id: NodeId) -> bool {
        let ranges = &self.spaces.ranges;
        ranges[ranges[id].next].is_gap()
            && ranges[id].prev.get().is_none_or(|it| ranges[it].is_gap())
    }

    /// Whether a block of `size` would hold such pages in place, and leave a part of them unused.
    /// Best fit alone scatters blocks over the pages that moves leave behind.
    #[inline]
    fn would_strand(&self, id: NodeId, size: usize) -> bool {
        // The rarer first, as the other is hard to predict.
        self.stands_alone(id) && Tuning::strands(size, self.spaces.ranges[id].size)
    }

    /// The best fit that does not stand alone, or else the largest, which later blocks then share.
    #[inline(never)]
    fn fit_beside_others(&self, area: Area, size: usize, slot: Slot) -> Option<NodeId> {
        let ranges = &self.spaces.ranges;
        (ranges.fits(area, size, slot, 2 * LOOKS)).min_by_key(|&id| {
            if self.stands_alone(id) { !ranges[id].size } else { ranges[id].size }
        })
    }
}
