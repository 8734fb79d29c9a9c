//! Regions coming and going: reservations for pages, and slabs.

use std::ops::Range;

use super::nodes::{Node, NodeId, RangeState};
use super::quarantine::Cause;
use super::ranges::Region;
use super::search::{LOOKS, Scope};
use super::{Area, Role, SpaceId, Spaces};
use crate::base::{DevicePtr, DriverErrorKind, DriverResult};
use crate::order::Fences;
use crate::store::ExtentId;

/// A run of addresses with memory behind it.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Its addresses.
    pub range: Range<usize>,
    /// Whether it is for small blocks.
    pub small: bool,
    pub(crate) space: SpaceId,
}

/// An idle slab that the ranges have forgotten, and that still counts against the limit.
pub(crate) struct Detached {
    pub slab: ExtentId,
    pub(super) area: Area,
    /// Why it must never be reused, if it must not.
    pub(super) quarantined: Option<Cause>,
}

impl Spaces {
    fn add_region(&mut self, range: Range<usize>, area: Area, slab: Option<ExtentId>) -> Region {
        let state = if slab.is_some() { RangeState::Clean } else { RangeState::Gap };
        let first = self.ranges.nodes.insert(Node::new(range.clone(), area, state));
        let region = Region { start: range.start, end: range.end, first, slab };
        self.ranges.regions.insert(range.start, region);
        self.ranges.file(first, &Fences::default());
        let space = self.ranges.spaces.get_mut(area.space);
        space.regions.insert(range.start);
        space.addresses[area.zone as usize] += range.len();
        self.addresses += range.len();
        self.count_backed(area.space, if slab.is_some() { range.len() as isize } else { 0 });
        self.listing.add(range);
        region
    }

    /// Removes a region that is one node, and no block.
    fn remove_region(&mut self, Region { start, end, first, slab }: Region) -> Area {
        self.ranges.regions.remove(&start);
        self.ranges.unfile(first);
        let area = self.ranges.nodes.remove(first).area;
        let space = self.ranges.spaces.get_mut(area.space);
        space.regions.remove(&start);
        space.addresses[area.zone as usize] -= end - start;
        self.addresses -= end - start;
        self.count_backed(area.space, if slab.is_some() { -((end - start) as isize) } else { 0 });
        self.listing.remove(start..end);
        area
    }

    /// Adds a region of `size` addresses with nothing mapped, and returns its start.
    pub fn reserve(&mut self, area: Area, size: usize) -> DriverResult<usize> {
        let base = self.store.pages().reserve(size);
        self.out_of_addresses =
            base.as_ref().is_err_and(|it| it.kind == DriverErrorKind::OutOfMemory);
        let base = base?.addr();
        Ok(self.add_region(base..base + size, area, None).start)
    }

    /// Gives back the reservations that have no page: the main space's likeliest few, or those of
    /// all public spaces.
    pub fn unreserve_empty(&mut self, scope: Scope) -> DriverResult<()> {
        let (ranges, nodes) = (&self.ranges, &self.ranges.nodes);
        let spaces = ranges.spaces.public().take(scope.up_to(1));
        let gaps = spaces.flat_map(|space| &ranges.space(space).gaps);
        let largest = gaps.flat_map(|it| it.below(nodes, usize::MAX).take(scope.up_to(LOOKS)));
        let whole = largest.filter(|&id| ranges[id].prev.get().or(ranges[id].next.get()).is_none());
        let starts: Vec<_> = whole.map(|id| ranges[id].addr).collect();
        starts.into_iter().try_for_each(|start| self.unreserve(start).map(drop))
    }

    /// Gives back the reservation at `start`, unless it has a page, an alias that is in use, or a
    /// growable block. Says whether it did.
    pub(super) fn unreserve(&mut self, start: usize) -> DriverResult<bool> {
        let region = self.ranges.regions[&start];
        let (first, size) = (&self.ranges[region.first], region.end - start);
        let aliases = || self.mappings.within(start..region.end);
        if !(first.is_gap() && first.size == size)
            || self.growable_lane(start.next_multiple_of(self.unit)).is_some()
            || aliases().any(|(_, alias)| self.is_busy(alias))
        {
            return Ok(false);
        }
        for at in aliases().map(|(at, _)| at).collect::<Vec<_>>() {
            self.mappings.unmap(&mut self.store, at)?;
        }
        // SAFETY: it is one whole reservation, with no mapping.
        unsafe { self.store.pages().unreserve(DevicePtr::new(start), size) }?;
        self.remove_region(region);
        self.growables.ended.remove(&start);
        Ok(true)
    }

    /// What a new slab may lose before its first byte at `align`.
    pub fn slab_padding(&self, align: usize) -> usize {
        align.saturating_sub(self.slab_alignment)
    }

    /// Makes a clean region of a slab that is new in the store. One with no aligned part is released.
    pub fn add_slab(&mut self, slab: ExtentId, area: Area) -> DriverResult<Option<Region>> {
        let (base, size) = (self.store[slab].addresses().start, self.store[slab].counted);
        self.slab_alignment = self.slab_alignment.min(1 << base.trailing_zeros());
        let aligned = base.next_multiple_of(self.unit)..(base + size) & !(self.unit - 1);
        if aligned.is_empty() {
            // SAFETY: nobody has seen it.
            return unsafe { self.store.release(slab) }.map(|()| None);
        }
        Ok(Some(self.add_region(aligned, area, Some(slab))))
    }

    /// The slab that is all of a clean range of a public space, unless it is pinned.
    pub fn idle_slab(&self, id: NodeId) -> Option<Region> {
        let node = &self.ranges[id];
        let is_whole = node.prev.get().or(node.next.get()).is_none();
        let is_idle =
            is_whole && node.state == RangeState::Clean && self.label_of(id).role != Role::Private;
        let region = is_idle.then(|| self.ranges.regions[&node.addr])?;
        (!self.store[region.slab?].is_pinned()).then_some(region)
    }

    /// The idle slabs of an area that are smaller than `size`, from the largest down.
    pub fn idle_slabs_below(&self, area: Area, size: usize) -> impl Iterator<Item = Region> {
        let clean = &self.ranges.space(area.space).clean[area.zone as usize];
        let near = clean.from(&self.ranges.nodes, size).take(LOOKS);
        let smaller = clean.below(&self.ranges.nodes, size).take(4 * LOOKS);
        (near.filter(move |&id| self.ranges[id].size < size).chain(smaller))
            .filter_map(|id| self.idle_slab(id))
    }

    /// Takes out the slab of the region at `start`, if it is still idle. [`Self::finish_release`]
    /// must follow.
    pub fn detach_slab(&mut self, start: usize) -> Option<Detached> {
        let region = self.idle_slab(self.ranges.regions.get(&start)?.first)?;
        let slab = region.slab.filter(|&slab| !self.store.recall(slab))?;
        Some(Detached { slab, area: self.remove_region(region), quarantined: None })
    }

    /// Accounts for a detached slab, which is taken back unless it was `released`.
    pub fn finish_release(
        &mut self,
        detached: Detached,
        released: DriverResult<()>,
    ) -> DriverResult<()> {
        let Detached { slab, area, quarantined } = detached;
        if released.is_ok() {
            self.store.forget(slab);
        } else if let (Some(region), Some(cause)) = (self.add_slab(slab, area)?, quarantined) {
            let node = self.ranges.carve(region.first, region.start..region.end).node;
            self.quarantine(node, Fences::default(), cause);
        }
        released
    }

    /// Forgets the idle slabs, which were the user's, and returns their addresses.
    pub fn take_idle_slabs(&mut self) -> Vec<Range<usize>> {
        let idle = self.idle_extents().into_iter();
        let take = |region: Range<usize>| {
            let slab = self.detach_slab(region.start)?.slab;
            let addresses = self.store[slab].addresses();
            self.store.forget(slab);
            Some(addresses)
        };
        idle.filter_map(take).collect()
    }

    /// Each run of addresses with memory behind it, in order.
    pub fn segments(&self) -> Vec<Segment> {
        let ranges = &self.ranges;
        let lists = ranges.spaces.ids().flat_map(|space| &ranges.space(space).gaps);
        let mut gaps: Vec<_> =
            lists.flat_map(|it| it.from(&ranges.nodes, 0)).map(|id| ranges[id].range()).collect();
        gaps.sort_unstable_by_key(|gap| gap.start);
        let (mut gaps, mut segments) = (gaps.into_iter().peekable(), Vec::new());
        for region in ranges.regions.values() {
            let (Area { space, zone }, mut start) = (ranges[region.first].area, region.start);
            let inside = std::iter::from_fn(|| gaps.next_if(|gap| gap.start < region.end));
            for gap in inside.chain(std::iter::once(region.end..region.end)) {
                let (range, small) = (start..gap.start, zone.is_small());
                segments.extend((!range.is_empty()).then_some(Segment { range, small, space }));
                start = gap.end;
            }
        }
        segments
    }
}

impl Drop for Spaces {
    fn drop(&mut self) {
        if !self.link.is_forked() {
            self.ranges.regions.values().for_each(|it| self.listing.remove(it.start..it.end));
        }
    }
}
