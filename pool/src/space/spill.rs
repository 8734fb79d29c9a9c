//! Giving back the host pages that a pool has spilled to.

use std::ops::Range;

use super::Spaces;
use crate::base::DriverResult;

impl Spaces {
    /// Whether any of `range`, which has memory behind it, is on host pages.
    pub fn is_spilled(&self, range: Range<usize>) -> bool {
        self.store.spilled.bytes > 0
            && self.extents(range).any(|(_, id)| self.store[id].is_spilled())
    }

    /// Releases the host pages that are free. Says whether some are left only until work finishes.
    pub fn release_spilled(&mut self) -> DriverResult<bool> {
        let mut is_pending = false;
        for page in self.store.spilled.pages.clone() {
            let active = self.mappings.active(page).filter(|_| !self.store[page].is_pinned());
            let Some(range) = active.map(|at| at..at + self.store[page].size) else { continue };
            let nodes = self.ranges.across(range.clone());
            let is_free = |&id| {
                self.ranges[id].is_free()
                    && !self.ranges.fences(id).any(|fence| self.timelines.is_held_by_graph(fence))
            };
            if nodes.iter().all(is_free) {
                is_pending |= !self.release_extent(range)?;
            }
        }
        Ok(is_pending)
    }
}
