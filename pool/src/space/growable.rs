//! The reservations of growable blocks. Each block starts its own, and grows into the rest.

use std::collections::BTreeSet;

use hashbrown::HashMap;

use super::{Area, Spaces};
use crate::base::DriverResult;
use crate::order::Slot;

#[derive(Default)]
pub(super) struct Growables {
    /// The lane of each, by its address. An empty one has no range that could say.
    lanes: HashMap<usize, Slot>,
    /// The regions of those that have been freed, which go once their pages have moved away.
    pub ended: BTreeSet<usize>,
    last_visited: usize,
}

impl Spaces {
    /// What a growable block's memory is a multiple of.
    pub fn growth_step(&self) -> usize {
        self.store.granularity.max(self.unit)
    }

    /// Reserves addresses for a growable block of `slot`'s lane, and returns the first.
    pub fn reserve_growable(
        &mut self,
        area: Area,
        capacity: usize,
        slot: Slot,
    ) -> DriverResult<usize> {
        // Two looks for each new region drain the list faster than it can fill.
        for _ in 0..2 {
            let Growables { ended, last_visited, .. } = &mut self.growables;
            let Some(&start) = ended.range(*last_visited + 1..).next().or(ended.first()) else {
                break;
            };
            *last_visited = start;
            let unreserved = self.unreserve(start);
            self.link.note(unreserved);
        }
        let padding = self.growth_step() - self.store.granularity;
        let size = capacity.max(1).next_multiple_of(self.growth_step()) + padding;
        let base = self.reserve(area, size)?.next_multiple_of(self.unit);
        self.growables.lanes.insert(base, slot);
        Ok(base)
    }

    /// The lane of the growable block at `base`, if there is one.
    pub fn growable_lane(&self, base: usize) -> Option<Slot> {
        self.growables.lanes.get(&base).copied()
    }

    /// Whether `addr` is in the region of a growable block that has been freed.
    pub fn is_of_freed_growable(&self, addr: usize) -> bool {
        self.ranges.region_of(addr).is_some_and(|it| self.growables.ended.contains(&it.start))
    }

    /// Notes the free of the block at `base`, in case it is growable.
    #[inline]
    pub fn end_growable(&mut self, base: usize) {
        if !self.growables.lanes.is_empty() && self.growables.lanes.remove(&base).is_some() {
            self.growables.ended.extend(self.ranges.region_of(base).map(|region| region.start));
        }
    }
}
