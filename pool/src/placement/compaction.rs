//! Keeping a wide pool's large pages side by side.
//!
//! Each move leaves a gap, which shortens a free range and so causes the next move. A pool that
//! keeps moving pages therefore gathers them into one *run* as they come free, and replaces the small
//! ones. A page that a block takes out of the run later returns to its alias there, at no driver call.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Heap;
use super::tuning::{COMPACTION_CALLS, Tuning};
use crate::base::{DriverErrorKind, DriverResult};
use crate::space::{Area, Fill, LOOKS, Scope, Spaces, Step};
use crate::store::ExtentId;

/// It covers the main space's large zone, which is the default [`Area`].
pub(super) struct Compaction {
    run: Range<usize>,
    /// The aliases in the run whose pages are away.
    vacated: BTreeSet<usize>,
    /// Where pages have been put that are not yet in the run, and where the next look starts.
    outside: BTreeSet<usize>,
    cursor: usize,
    pub page_size: usize,
    /// The bytes of new pages that it may add to the run.
    allowance: usize,
    /// The large blocks between the last try and the next.
    interval: usize,
}

impl Compaction {
    /// `None` if no gap is wide enough. Blocks extend the run at both ends, so it starts amid one.
    fn new(spaces: &Spaces) -> Option<Self> {
        let gaps = spaces.ranges.gap_seeds(Area::default(), usize::MAX, Scope::Bounded).into_iter();
        let widest = gaps.map(|id| spaces.ranges[id].range()).max_by_key(Range::len);
        let gap = widest.filter(|gap| gap.len() > 2 * spaces.reserved())?;
        let start = (gap.start + gap.len() / 4).next_multiple_of(spaces.store.granularity);
        let mapped = spaces.mappings.within(0..usize::MAX).map(|(at, _)| at);
        let outside = mapped.filter(|&at| large_page_at(spaces, at).is_some()).collect();
        let (vacated, cursor, page_size, allowance, interval) = Default::default();
        Some(Self { run: start..start, vacated, outside, cursor, page_size, allowance, interval })
    }

    /// Whether the alias at `at` is one that its page should return to.
    pub fn awaits(&self, at: usize) -> bool {
        self.vacated.contains(&at)
    }

    /// Whether the run can still grow. A trim may have given up its addresses.
    fn has_addresses(&self, spaces: &Spaces) -> bool {
        spaces.ranges.area_at(self.run.end) == Some(Area::default())
    }

    /// Says whether any page moved.
    fn advance(&mut self, spaces: &mut Spaces) -> DriverResult<bool> {
        let most_calls = spaces.store.page_calls + COMPACTION_CALLS;
        let mut has_moved = self.bring_back(spaces)?;
        let in_turn = self.outside.range(self.cursor..).chain(self.outside.range(..self.cursor));
        for at in in_turn.copied().take(4 * LOOKS).collect::<Vec<_>>() {
            if spaces.store.page_calls < most_calls {
                self.cursor = at + 1;
                has_moved |= self.gather(spaces, at)?;
            }
        }
        let size = self.page_size;
        while self.allowance >= size
            && spaces.store.page_calls < most_calls + COMPACTION_CALLS
            && spaces.store.room(size)? >= size
        {
            // Spent first, so that a refusal is not repeated at each try.
            let allowance = std::mem::take(&mut self.allowance);
            match self.add(spaces, size, Fill::New) {
                Ok(true) => (self.allowance, has_moved) = (allowance - size, true),
                Err(error) if error.kind != DriverErrorKind::OutOfMemory => return Err(error),
                _ => {}
            }
        }
        Ok(has_moved)
    }

    fn bring_back(&mut self, spaces: &mut Spaces) -> DriverResult<bool> {
        let mut steps = Vec::new();
        self.vacated.retain(|&home| {
            let alias = spaces.mappings.starting_at(home).filter(|alias| alias.granted);
            let active = alias.and_then(|alias| spaces.mappings.active(alias.page));
            let Some(at) = active.filter(|&at| at != home) else { return false };
            let Some((page, size)) = large_page_at(spaces, at) else { return false };
            let can_move = spaces.can_move(page, at..at + size);
            steps.extend(can_move.then_some(Step { at: home, size, fill: Fill::Returned(page) }));
            !can_move
        });
        spaces.move_free_pages(&steps).map(|()| !steps.is_empty())
    }

    /// Takes the page at `at` into the run, or releases it if it is small. Says whether it went.
    fn gather(&mut self, spaces: &mut Spaces, at: usize) -> DriverResult<bool> {
        let Some((page, size)) = large_page_at(spaces, at) else {
            self.outside.remove(&at);
            return Ok(false);
        };
        let is_small = size < Tuning::smallest_compacted(self.page_size);
        if spaces.mappings.addresses(page).iter().any(|&alias| self.awaits(alias)) {
            Ok(false)
        } else if !is_small && (self.run.start..=self.run.end).contains(&at) {
            self.run.end = self.run.end.max(at + size);
            self.outside.remove(&at);
            Ok(false)
        } else if !spaces.can_move(page, at..at + size) {
            Ok(false)
        } else if is_small {
            let released = spaces.release_extent(at..at + size)?;
            self.allowance += if released { size } else { 0 };
            Ok(released)
        } else {
            self.add(spaces, size, Fill::Moved(page))
        }
    }

    /// Puts a page in the run's lowest gap that awaits none, or else at its end, if that is clear.
    fn add(&mut self, spaces: &mut Spaces, size: usize, fill: Fill) -> DriverResult<bool> {
        let gaps = spaces.ranges.gap_seeds(Area::default(), size, Scope::Bounded).into_iter();
        let holes = gaps.map(|id| spaces.ranges[id].addr).filter(|at| self.run.contains(at));
        let places: BTreeSet<_> = holes.chain([self.run.end]).collect();
        let is_clear = |&at: &usize| {
            self.vacated.range(at..at + size).next().is_none() && spaces.can_map(at..at + size)
        };
        let Some(at) = places.into_iter().find(is_clear) else { return Ok(false) };
        spaces.move_free_pages(&[Step { at, size, fill }])?;
        self.run.end = self.run.end.max(at + size);
        self.outside.remove(&at);
        Ok(true)
    }
}

/// The page that is in use at `at`, and its size, if that is in the zone that is compacted.
fn large_page_at(spaces: &Spaces, at: usize) -> Option<(ExtentId, usize)> {
    let mapping = spaces.mappings.starting_at(at)?;
    let area = spaces.ranges.area_at(at)?;
    (spaces.mappings.active(mapping.page) == Some(at) && area == Area::default())
        .then_some((mapping.page, mapping.size))
}

impl Heap {
    #[inline(always)]
    pub fn is_compaction_due(&self) -> bool {
        self.until_compaction == 1
    }

    /// Starts to compact, or goes on. New pages have `page_size`, and `allowance` bytes in all.
    pub(super) fn keep_compacting(&mut self, page_size: usize, allowance: usize) {
        self.compaction = self.compaction.take().or_else(|| Compaction::new(&self.spaces));
        if let Some(it) = &mut self.compaction {
            (it.page_size, it.allowance) = (it.page_size.max(page_size), allowance);
        }
    }

    /// For tests, whose programs are too short to come to this by themselves.
    pub fn hasten_compaction(&mut self) {
        self.tuning.wide = true;
        self.until_compaction = self.until_compaction.min(1);
    }

    pub fn stop_compacting(&mut self) {
        (self.compaction, self.until_compaction) = (None, 0);
    }

    /// Notes which pages `steps` will take out of the run, and which they will put in `area`.
    pub(super) fn note_steps(&mut self, area: Area, steps: &[Step]) {
        let Some(it) = &mut self.compaction else { return };
        for step in steps {
            if let Fill::Moved(page) | Fill::Returned(page) = step.fill
                && let Some(from) = self.spaces.mappings.active(page)
                && !it.outside.remove(&from)
                && it.run.contains(&from)
            {
                it.vacated.insert(from);
            }
            let is_back = it.vacated.remove(&step.at) && matches!(step.fill, Fill::Returned(_));
            it.outside.extend((area == Area::default() && !is_back).then_some(step.at));
        }
        if area == Area::default() {
            self.schedule_compaction(true);
        }
    }

    /// Moves to the run some of the pages that are free now.
    pub fn compact(&mut self) {
        let spaces = &mut self.spaces;
        let Some(it) = self.compaction.as_mut().filter(|it| it.has_addresses(spaces)) else {
            return self.stop_compacting();
        };
        let has_moved = it.advance(spaces);
        self.schedule_compaction(self.spaces.link.note(has_moved) == Some(true));
    }

    fn schedule_compaction(&mut self, soon: bool) {
        let Some(it) = &mut self.compaction else { return };
        it.interval = Tuning::compaction_interval((!soon).then_some(it.interval), it.vacated.len());
        let has_work = !it.vacated.is_empty() || !it.outside.is_empty();
        // Frequent misses must not keep putting it off.
        let running = Some(self.until_compaction).filter(|&left| left > 1);
        self.until_compaction =
            if has_work { running.unwrap_or(usize::MAX).min(it.interval + 1) } else { 0 };
    }
}
