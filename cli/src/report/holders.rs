//! The source lines and tags that hold the most at one moment.

use std::cmp::Reverse;

use hashbrown::HashMap;
use serde::Serialize;

use super::Change;
use crate::trace::{Label, Trace};

/// Lines and tags are each listed up to this many.
const MOST_HOLDERS: usize = 20;

/// A list is empty if none of the blocks has such a name.
#[derive(Serialize)]
pub(crate) struct Holders {
    pub lines: Vec<Holder>,
    pub tags: Vec<Holder>,
}

#[derive(Serialize)]
pub(crate) struct Holder {
    /// There is none for the blocks that the trace does not attribute.
    pub name: Option<String>,
    pub bytes: usize,
    pub blocks: usize,
}

impl Holders {
    /// When live bytes are first at their peak.
    pub fn at_peak(trace: &Trace) -> Self {
        Self::when(trace, |_, live| live == trace.peak_live_bytes())
    }

    /// After so many operations.
    pub(super) fn at(trace: &Trace, moment: usize) -> Self {
        Self::when(trace, |next, _| next > moment)
    }

    /// `stops` is given the number of the next operation, and the bytes that are live before it.
    fn when(trace: &Trace, stops: impl Fn(usize, usize) -> bool) -> Self {
        let (mut slots, mut live) = (vec![None; trace.slots()], 0);
        for (at, change) in Change::all(trace).take_while(|_| trace.has_labels()) {
            match change {
                _ if stops(at, live) => break,
                Change::Alloc { slot, bytes, .. } => {
                    (slots[slot], live) = (Some((bytes, trace.label(at - 1))), live + bytes);
                }
                Change::Free { slot, .. } => live -= slots[slot].take().map_or(0, |it| it.0),
            }
        }
        let largest = |key: fn(Label) -> u16| {
            let mut sums = HashMap::<u16, (usize, usize)>::new();
            for &(bytes, label) in slots.iter().flatten() {
                let sum = sums.entry(key(label)).or_default();
                *sum = (sum.0 + bytes, sum.1 + 1);
            }
            let mut sums: Vec<_> = sums.into_iter().collect();
            sums.sort_unstable_by_key(|&(index, (bytes, _))| (Reverse(bytes), index));
            let any_named = sums.iter().any(|&(index, _)| trace.name(index).is_some());
            let holder = |(index, (bytes, blocks))| Holder {
                name: trace.name(index).map(String::from),
                bytes,
                blocks,
            };
            sums.into_iter().take(if any_named { MOST_HOLDERS } else { 0 }).map(holder).collect()
        };
        Self { lines: largest(|label| label.line), tags: largest(|label| label.tag) }
    }
}
