//! Whole pages and slabs: finding them, pinning them and giving them back.

use std::ops::Range;

use super::search::Scope;
use super::{Role, Spaces};
use crate::base::DriverResult;
use crate::order::Fences;
use crate::store::{ExtentId, Store};

impl Spaces {
    /// The pages or the slab that overlap `range`, which has memory behind all of it.
    pub fn extents(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, ExtentId)> {
        let region = self.ranges.region_of(range.start);
        let slab = region.and_then(|region| Some((region.start..region.end, region.slab?)));
        let pages = self.mappings.overlapping(range).map(|(at, it)| (at..at + it.size, it.page));
        slab.into_iter().chain(pages)
    }

    /// Pins or unpins each extent under `range`.
    pub fn for_extents(&mut self, range: Range<usize>, change: fn(&mut Store, ExtentId)) {
        let extents: Vec<_> = self.extents(range).collect();
        extents.into_iter().for_each(|(_, id)| change(&mut self.store, id));
    }

    /// The extents that lie wholly inside `range`, and are neither pinned nor spilled.
    fn loose_extents(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let loose = self.extents(range.clone()).filter(|&(_, id)| self.store[id].is_loose());
        let is_inside = move |it: &Range<usize>| it.start >= range.start && it.end <= range.end;
        loose.map(|(extent, _)| extent).filter(is_inside)
    }

    /// The public spaces' clean extents: large blocks' first, and from short ranges first.
    pub fn idle_extents(&self) -> Vec<Range<usize>> {
        let (ranges, mut idle) = (&self.ranges, Vec::new());
        for space in ranges.spaces.public() {
            let lists = ranges.space(space).clean.iter().rev();
            for id in lists.flat_map(|it| it.from(&ranges.nodes, self.least_extent(space))) {
                let before = idle.len();
                idle.extend(self.loose_extents(ranges[id].range()));
                idle[before..].reverse();
            }
        }
        idle
    }

    /// Whether some page or slab is free, but cannot be released until work has finished.
    pub fn has_pending_extent(&self) -> bool {
        let (ranges, timelines) = (&self.ranges, &self.timelines);
        let is_free = |id| {
            ranges[id].is_free()
                && !ranges.fences(id).any(|fence| timelines.is_held_by_graph(fence))
        };
        let firsts = ranges.spaces.public().flat_map(|space| ranges.free_ranges(space));
        let mut firsts = firsts.filter(|&id| is_free(id) && !is_free(ranges[id].prev));
        let is_pending = |fence| !timelines.is_complete(fence);
        let has_busy_alias = self.mappings.alias_fences.iter().any(is_pending);
        self.has_quarantined()
            || firsts.any(|first| {
                let run = || ranges.onward(first).take_while(|&id| is_free(id));
                let span = ranges[first].addr..ranges[run().last().unwrap_or(first)].end();
                span.len() >= self.least_extent(ranges[first].area.space)
                    && (has_busy_alias || run().flat_map(|id| ranges.fences(id)).any(is_pending))
                    && self.loose_extents(span).next().is_some()
            })
    }

    /// Whether a private space has free ranges that wait for work other than its graphs'.
    pub fn has_pending_private(&self) -> bool {
        let timelines = &self.timelines;
        let is_pending =
            |fence| !timelines.is_held_by_graph(fence) && !timelines.poll(fence, false);
        let private = self.ranges.spaces.ids().filter(|&id| self.label(id).role == Role::Private);
        private.flat_map(|id| self.awaited(id, Scope::Exhaustive)).any(is_pending)
    }

    /// Releases clean pages or slabs until at most `keep` bytes are held.
    pub fn trim(&mut self, keep: usize) -> DriverResult<()> {
        if self.store.provider().is_none() {
            return Ok(());
        }
        self.review_sleepers();
        self.release_quarantined()?;
        for extent in self.idle_extents() {
            if self.reserved() <= keep {
                break;
            }
            self.release_extent(extent)?;
        }
        while let Some(page) = self.mappings.strays.pop() {
            self.mappings.release(&mut self.store, page)?;
        }
        self.unreserve_empty(Scope::Exhaustive)
    }

    /// Releases a free page or a clean slab, unless work or another process can still reach it.
    /// Says whether it did. Slabs whose release waits are left to the caller, who must unlock first.
    pub fn release_extent(&mut self, extent: Range<usize>) -> DriverResult<bool> {
        let is_slab = || self.ranges.region_of(extent.start).is_some_and(|it| it.slab.is_some());
        if self.store.slabs > 0 && is_slab() {
            if self.store.release_waits() {
                return Ok(false);
            }
            let Some(detached) = self.detach_slab(extent.start) else { return Ok(false) };
            // SAFETY: the slab was clean, and the ranges have forgotten it.
            let release = unsafe { self.store.releaser(detached.slab) };
            return self.finish_release(detached, release()).map(|()| true);
        }
        let (page, nodes) =
            (self.mappings.at(extent.start).page, self.ranges.across(extent.clone()));
        let aliases = self.mappings.addresses(page).iter().map(|&at| self.mappings.at(at));
        let mut fences = Fences::default();
        fences.extend(nodes.into_iter().flat_map(|id| self.ranges.fences(id)));
        fences.extend(aliases.flat_map(|alias| alias.fences.iter()));
        if !fences.iter().all(|fence| self.timelines.poll(fence, false)) || self.store.recall(page)
        {
            return Ok(false);
        }
        self.vacate(extent);
        self.mappings.release(&mut self.store, page).map(|()| true)
    }

    /// Whether nothing of the driver's is held.
    pub fn is_empty(&self) -> bool {
        self.store.provider().is_none() || self.ranges.regions.is_empty() && self.reserved() == 0
    }
}
