//! Whole pages and slabs: giving them back, pinning them, and opening them to peers.

use std::ops::Range;

use super::nodes::{NodeId, State};
use super::pages::{Mapping, PageId};
use super::{Heap, Supply, Zone};
use crate::backend::{Provider, count_call};
use crate::base::{DevicePtr, DriverError, DriverResult};

impl Heap {
    pub fn provider(&self) -> Option<&crate::sync::Arc<dyn Provider>> {
        match &self.supply {
            Supply::Pages(store) => Some(&store.provider),
            Supply::Slabs(store) => Some(&store.provider),
            Supply::Fixed => None,
        }
    }

    /// Whether giving memory back waits for the device.
    pub fn release_waits(&self) -> bool {
        matches!(&self.supply, Supply::Slabs(slabs) if slabs.provider.free_waits())
    }

    /// The pages or slabs that overlap `range`, which has memory behind all of it.
    pub fn extents(&self, range: Range<usize>) -> Vec<Range<usize>> {
        if let Supply::Pages(store) = &self.supply {
            return store.overlapping(range).map(|(at, mapping)| at..at + mapping.size).collect();
        }
        let region = self.ranges.regions.range(..=range.start).next_back();
        region.map(|(&start, &(end, _))| start..end).into_iter().collect()
    }

    /// Keeps the pages or slab under `range` where they are, until [`Self::unpin`].
    pub fn pin(&mut self, range: Range<usize>) {
        for extent in self.extents(range) {
            self.pins.entry(extent.start).or_insert((extent.len(), 0)).1 += 1;
        }
    }

    pub fn unpin(&mut self, range: Range<usize>) {
        for extent in self.extents(range) {
            let (_, count) = self.pins.get_mut(&extent.start).expect("pinned memory stays put");
            *count -= 1;
            if *count == 0 {
                self.pins.remove(&extent.start);
            }
        }
    }

    pub fn pinned(&self) -> usize {
        self.pins.values().map(|(size, _)| size).sum()
    }

    pub fn allow_peer(&mut self, peer: usize) -> DriverResult<()> {
        match &mut self.supply {
            Supply::Pages(store) => store.allow_peer(peer),
            Supply::Slabs(slabs) => {
                count_call();
                slabs.provider.allow_peer(peer)
            }
            Supply::Fixed => {
                Err(DriverError::unsupported("allow_peer", "the pool's memory is the user's own"))
            }
        }
    }

    /// The clean pages that are not pinned, from short ranges first.
    fn idle_pages(&self, least: usize) -> Vec<Range<usize>> {
        let mut idle = Vec::new();
        for zone in Zone::ALL.into_iter().rev() {
            for id in self.ranges.clean[zone as usize].from(&self.ranges.nodes, least) {
                let range = self.ranges[id].addr..self.ranges[id].end();
                let whole = |extent: &Range<usize>| {
                    extent.start >= range.start
                        && extent.end <= range.end
                        && !self.pins.contains_key(&extent.start)
                };
                idle.extend(self.extents(range.clone()).into_iter().rev().filter(whole));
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
        let firsts = Zone::ALL.into_iter().flat_map(|zone| ranges.free_from(zone, 0));
        let mut firsts = firsts.filter(|&id| is_free(id) && !is_free(ranges[id].prev));
        let is_pending = |fence| !timelines.is_complete(fence);
        let has_busy_alias = self.alias_fences().iter().any(is_pending);
        self.has_condemned()
            || firsts.any(|first| {
                let run: Vec<_> = ranges.onward(first).take_while(|&id| is_free(id)).collect();
                let span = ranges[first].addr..ranges[run[run.len() - 1]].end();
                let is_whole = |it: &Range<usize>| it.start >= span.start && it.end <= span.end;
                (has_busy_alias || run.iter().flat_map(|&id| ranges.fences(id)).any(is_pending))
                    && self.extents(span.clone()).iter().any(is_whole)
            })
    }

    /// Releases clean pages or slabs until at most `keep` bytes are held.
    pub fn trim(&mut self, keep: usize) -> DriverResult<()> {
        self.release_condemned()?;
        let idle = match &self.supply {
            Supply::Pages(store) => self.idle_pages(store.granularity),
            Supply::Slabs(_) => self.idle_slabs(),
            Supply::Fixed => return Ok(()),
        };
        for extent in idle {
            if self.budget.reserved <= keep {
                break;
            }
            self.release_extent(extent)?;
        }
        if let Supply::Pages(store) = &mut self.supply {
            while let Some(page) = store.strays.pop() {
                self.budget.reserved -= store.release(page)?;
            }
            self.unreserve_empty()?;
        }
        Ok(())
    }

    fn is_idle(&self, alias: &Mapping) -> bool {
        alias.fences.iter().all(|fence| self.timelines.poll(fence, false))
    }

    /// Whether no work can reach `page` through an old address.
    pub fn has_idle_aliases(&self, page: PageId) -> bool {
        let Supply::Pages(store) = &self.supply else { return true };
        store.page(page).addresses.iter().all(|at| self.is_idle(&store.mappings[at]))
    }

    /// Releases an idle page, whose range `node` has been taken.
    pub fn release_page(&mut self, page: PageId, node: NodeId) -> DriverResult<()> {
        self.ranges.put(node, State::Gap);
        self.store().deactivate(page, Default::default(), 0);
        self.budget.reserved -= self.store().release(page)?;
        Ok(())
    }

    /// Unmaps idle aliases, oldest first, until at most `keep` mappings are left.
    pub fn unmap_aliases(&mut self, keep: usize) -> DriverResult<()> {
        let Supply::Pages(store) = &self.supply else { return Ok(()) };
        let known_idle =
            |alias: &Mapping| alias.fences.iter().all(|f| self.timelines.is_complete(f));
        let idle = store.aliases().filter(|(_, alias)| known_idle(alias));
        let mut idle: Vec<_> = idle.map(|(at, alias)| (alias.left_at, at)).collect();
        idle.sort_unstable();
        idle.truncate(store.mappings.len().saturating_sub(keep));
        idle.into_iter().try_for_each(|(_, at)| self.store().unmap(at))
    }

    /// Gives back the reservations that nothing is mapped in.
    pub fn unreserve_empty(&mut self) -> DriverResult<()> {
        let Supply::Pages(store) = &self.supply else { return Ok(()) };
        let regions = self.ranges.regions.iter().map(|(&base, &(end, _))| base..end);
        let empty = |region: &Range<usize>| store.mappings.range(region.clone()).next().is_none();
        for region in regions.filter(empty).collect::<Vec<_>>() {
            // SAFETY: it is one whole reservation, with no mapping.
            unsafe { store.driver().unreserve(DevicePtr::new(region.start), region.len()) }?;
            self.ranges.remove_region(region.start);
        }
        Ok(())
    }

    /// Whether the heap holds nothing of the driver's.
    pub fn is_empty(&self) -> bool {
        matches!(self.supply, Supply::Fixed)
            || self.ranges.regions.is_empty() && self.budget.reserved == 0
    }
}
