//! Idle memory that has merged into a shelf's pending ranges.
//!
//! A queue finds its best fit among whole runs of free memory, so its frees take in their idle
//! neighbours. The shelf remembers those parts, and gives them up when anyone else wants memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::SpaceId;
use super::nodes::RangeState;
use super::ranges::Ranges;
use crate::order::Slot;

/// The end of each idle part, by its start.
#[derive(Default)]
pub(crate) struct IdleParts {
    parts: BTreeMap<usize, usize>,
    pub bytes: usize,
    /// Its shelf is in the space's list of those with idle parts.
    is_listed: bool,
}

impl IdleParts {
    /// Adds a part to the shelf of `slot`, and that to `list`.
    #[inline(never)]
    pub(super) fn insert(&mut self, range: Range<usize>, slot: Slot, list: &mut BTreeSet<Slot>) {
        if !std::mem::replace(&mut self.is_listed, true) {
            list.insert(slot);
        }
        self.bytes += range.len();
        self.parts.insert(range.start, range.end);
    }

    /// Forgets what lies in `range`, and returns where the next part starts.
    #[inline(never)]
    pub(super) fn remove(&mut self, range: Range<usize>) -> usize {
        while let Some((&start, end)) = self.parts.range_mut(..range.end).next_back()
            && *end > range.start
        {
            let end = std::mem::replace(end, range.start);
            self.bytes -= end.min(range.end) - start.max(range.start);
            if start >= range.start {
                self.parts.remove(&start);
            }
            if end > range.end {
                self.parts.insert(range.end, end);
            }
        }
        self.parts.range(range.end..).next().map_or(usize::MAX, |(&start, _)| start)
    }

    /// The last part that overlaps `range`.
    fn last_in(&self, range: Range<usize>) -> Option<Range<usize>> {
        let (&start, &end) = self.parts.range(..range.end).next_back()?;
        (end > range.start).then_some(start..end)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.parts.iter().map(|(&start, &end)| start..end)
    }
}

impl Ranges {
    /// Makes the idle parts of a shelf clean again, where they lie in `range`.
    pub(super) fn clean_idle(&mut self, space: SpaceId, slot: Slot, range: Range<usize>) {
        while let Some(part) = self.shelf(space, slot).and_then(|it| it.idle.last_in(range.clone()))
        {
            let node = self.carve_at(part.start.max(range.start)..part.end.min(range.end)).node;
            self.put(node, RangeState::Clean);
        }
    }

    /// The same for all of the shelves of a space but the `asker`'s.
    pub fn clean_all_idle(&mut self, space: SpaceId, asker: Option<Slot>) {
        let listed = &mut self.spaces.get_mut(space).with_idle;
        for slot in listed.extract_if(.., |&slot| Some(slot) != asker).collect::<Vec<_>>() {
            self.clean_idle(space, slot, 0..usize::MAX);
            if let Some(shelf) = self.shelf_mut(space, slot) {
                shelf.idle.is_listed = false;
            }
        }
    }
}
