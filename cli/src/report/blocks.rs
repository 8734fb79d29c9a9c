//! What the trace alone says: the blocks alive at one moment, and the sizes asked for.

use std::cmp::Reverse;

use hashbrown::HashMap;
use serde::Serialize;

use super::{Change, Groups};
use crate::trace::Trace;

/// Blocks under this part of the live bytes would be thinner than a pixel, so they share a band.
const FINEST_BAND: usize = 400;
/// The sizes that hold the most bytes are listed, up to this many.
const MOST_SIZES: usize = 12;

/// The blocks that are alive after one operation.
#[derive(Serialize)]
pub(super) struct Peak {
    blocks: usize,
    /// In the order of their allocation.
    bands: Vec<Band>,
    /// Blocks of one size, by the bytes that they hold.
    top_sizes: Vec<Band>,
    #[serde(skip)]
    alive: Vec<Band>,
}

/// One block, or several taken together.
#[derive(Clone, Copy, Serialize)]
struct Band {
    blocks: usize,
    bytes: usize,
    /// The first allocation and the last free. There is none if a block outlives the trace.
    from: usize,
    to: Option<usize>,
    /// There is none if the blocks' groups differ.
    group: Option<usize>,
}

impl Band {
    fn add(&mut self, other: &Self) {
        self.blocks += other.blocks;
        self.bytes += other.bytes;
        self.from = self.from.min(other.from);
        self.to = self.to.zip(other.to).map(|(ours, theirs)| ours.max(theirs));
        self.group = self.group.filter(|_| self.group == other.group);
    }
}

impl Peak {
    pub fn at(trace: &Trace, moment: usize, groups: &Groups) -> Self {
        let mut slots = vec![None::<Band>; trace.slots()];
        for (at, change) in Change::all(trace) {
            match (change, at <= moment) {
                (Change::Alloc { slot, stream, bytes }, true) => {
                    let group = Some(groups.group(stream));
                    slots[slot] = Some(Band { blocks: 1, bytes, from: at, to: None, group });
                }
                (Change::Free { slot, .. }, true) => slots[slot] = None,
                (Change::Free { slot, .. }, false) => {
                    slots[slot].iter_mut().for_each(|block| _ = block.to.get_or_insert(at));
                }
                (Change::Alloc { .. }, false) => {}
            }
        }
        let mut alive: Vec<_> = slots.into_iter().flatten().collect();
        alive.sort_unstable_by_key(|block| block.from);
        Self { blocks: alive.len(), bands: bands(&alive), top_sizes: top_sizes(&alive), alive }
    }
}

fn bands(alive: &[Band]) -> Vec<Band> {
    let thin = alive.iter().map(|block| block.bytes).sum::<usize>() / FINEST_BAND + 1;
    let mut bands: Vec<Band> = Vec::new();
    for block in alive {
        match bands.last_mut().filter(|band| band.bytes < thin && block.bytes < thin) {
            Some(band) => band.add(block),
            None => bands.push(*block),
        }
    }
    bands
}

fn top_sizes(alive: &[Band]) -> Vec<Band> {
    let mut by_size = HashMap::<usize, Band>::new();
    for block in alive {
        by_size.entry(block.bytes).and_modify(|band| band.add(block)).or_insert(*block);
    }
    let mut sizes: Vec<_> = by_size.into_values().collect();
    sizes.sort_unstable_by_key(|band| (Reverse(band.bytes), band.from));
    sizes.truncate(MOST_SIZES);
    sizes
}

/// The allocations of up to `most` bytes that are too large for the class before.
#[derive(Serialize)]
pub(super) struct SizeClass {
    most: usize,
    allocs: usize,
    peak_bytes: usize,
}

/// Classes four times apart, from the smallest that the trace uses to the largest.
pub(super) fn sizes(trace: &Trace, peak: &Peak) -> Vec<SizeClass> {
    const SMALLEST: usize = 256;
    let class = |bytes: usize| bytes.div_ceil(SMALLEST).next_power_of_two().ilog2().div_ceil(2);
    let empty = |class| SizeClass { most: SMALLEST << (2 * class), allocs: 0, peak_bytes: 0 };
    let mut classes: Vec<_> = (0..=class(trace.peak_live_bytes())).map(empty).collect();
    for (_, change) in Change::all(trace) {
        if let Change::Alloc { bytes, .. } = change {
            classes[class(bytes) as usize].allocs += 1;
        }
    }
    for block in &peak.alive {
        classes[class(block.bytes) as usize].peak_bytes += block.bytes;
    }
    classes.truncate(classes.iter().rposition(|it| it.allocs > 0).map_or(0, |last| last + 1));
    classes.into_iter().skip_while(|it| it.allocs == 0).collect()
}
