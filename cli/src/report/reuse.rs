//! Which stream last freed the addresses that each stream is given.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

/// The bytes that one group of streams allocated. Sums can pass 2^64, and the page has only floats.
#[derive(Clone, Serialize)]
pub(super) struct Reuse {
    /// By the group that had freed them.
    from: Vec<f64>,
    /// At addresses that no block had had.
    fresh: f64,
}

pub(super) struct Owners {
    pub totals: Vec<Reuse>,
    live: Vec<Range<usize>>,
    /// By start: the end of each freed range, and the group that freed it.
    freed: BTreeMap<usize, (usize, usize)>,
}

impl Owners {
    pub fn new(groups: usize, slots: usize) -> Self {
        let totals = vec![Reuse { from: vec![0.0; groups], fresh: 0.0 }; groups];
        Self { totals, live: vec![0..0; slots], freed: BTreeMap::new() }
    }

    pub fn alloc(&mut self, slot: usize, block: Range<usize>, group: usize) {
        let (totals, mut fresh) = (&mut self.totals[group], block.len());
        while let Some((&start, &(end, owner))) = self.freed.range(..block.end).next_back()
            && end > block.start
        {
            let shared = end.min(block.end) - start.max(block.start);
            totals.from[owner] += shared as f64;
            fresh -= shared;
            if end > block.end {
                self.freed.insert(block.end, (end, owner));
            }
            match start < block.start {
                true => self.freed.insert(start, (block.start, owner)),
                false => self.freed.remove(&start),
            };
        }
        totals.fresh += fresh as f64;
        self.live[slot] = block;
    }

    pub fn free(&mut self, slot: usize, group: usize) {
        let block = std::mem::take(&mut self.live[slot]);
        if !block.is_empty() {
            self.freed.insert(block.start, (block.end, group));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_credited_to_each_range_that_it_overlaps() {
        let mut owners = Owners::new(3, 2);
        owners.alloc(0, 100..200, 0);
        owners.alloc(1, 250..400, 1);
        owners.free(0, 0);
        owners.free(1, 1);
        owners.alloc(0, 180..260, 2);
        assert_eq!(
            (&owners.totals[2].from[..], owners.totals[2].fresh),
            (&[20., 10., 0.][..], 50.)
        );
        owners.free(0, 2);
        owners.alloc(1, 100..400, 0);
        assert_eq!(owners.totals[0].from, [80., 140., 80.]);
        assert!(owners.freed.is_empty());
    }
}
