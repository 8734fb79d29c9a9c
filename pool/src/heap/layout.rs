//! Listing a heap's addresses, for tools that draw them.

use std::ops::Range;

use super::nodes::State;
use super::{Heap, Zone};

impl Heap {
    /// How many free ranges there are.
    pub fn free_ranges(&self) -> usize {
        Zone::ALL.into_iter().map(|zone| self.ranges.free_from(zone, 0).count()).sum()
    }

    /// Each run of addresses with memory behind it, in order, and whether it is for small blocks.
    pub fn segments(&self) -> Vec<(Range<usize>, bool)> {
        let mut segments = Vec::new();
        for &(_, first) in self.ranges.regions.values() {
            let mut run = None;
            for node in self.ranges.onward(first).map(|id| &self.ranges[id]) {
                match &mut run {
                    _ if node.state == State::Gap => segments.extend(run.take()),
                    None => run = Some((node.addr..node.end(), node.zone == Zone::Small)),
                    Some((run, _)) => run.end = node.end(),
                }
            }
            segments.extend(run);
        }
        segments
    }
}
