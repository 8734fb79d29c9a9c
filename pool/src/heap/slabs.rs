//! Plain driver allocations, each a region of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use hashbrown::HashMap;

use super::budget::Budget;
use super::nodes::{Node, State};
use super::ranges::Ranges;
use super::search::Wanted;
use super::{Heap, Supply, Zone};
use crate::backend::{Provider, count_call};
use crate::base::{DevicePtr, DriverResult, Error, Result, host_page};
use crate::sync::Arc;

/// Drivers round slabs to this anyway.
pub(crate) const SLAB_STEP: usize = 2 << 20;

pub(crate) struct SlabStore {
    pub provider: Arc<dyn Provider>,
    /// By the start of its region, which is aligned: each slab as the provider gave it.
    slabs: BTreeMap<usize, Range<usize>>,
    /// By address: what was really allocated for each slab that is counted as a little more.
    pub(super) real_sizes: HashMap<usize, usize>,
    /// The alignment that the provider has kept to so far.
    alignment: usize,
    small_bytes: usize,
}

/// An idle slab that the ranges have forgotten, and that still counts against the limit.
pub(crate) struct Leaving {
    provider: Arc<dyn Provider>,
    slab: Range<usize>,
    real_size: Option<usize>,
    zone: Zone,
    /// Whether it must never be reused, and if so whether an importer abandoned it.
    condemned: Option<bool>,
}

impl Leaving {
    pub fn condemned(self, abandoned: bool) -> Self {
        Self { condemned: Some(abandoned), ..self }
    }

    /// Frees the slab, which may wait for the device. [`Heap::see_off`] must follow.
    pub fn free(&self) -> DriverResult<()> {
        let size = self.real_size.unwrap_or(self.slab.len());
        count_call();
        // SAFETY: the slab is whole and has no work left on it, and nobody can be given it.
        unsafe { self.provider.free(DevicePtr::new(self.slab.start), size) }
    }
}

impl Heap {
    /// Takes out the slab of the region at `start`, if it is still idle.
    pub fn detach_slab(&mut self, start: usize) -> Option<Leaving> {
        let zone = self.idle_slab(start)?.zone;
        let Supply::Slabs(store) = &mut self.supply else { return None };
        let slab = store.forget(&mut self.ranges, start);
        let real_size = store.real_sizes.remove(&slab.start);
        Some(Leaving { provider: store.provider.clone(), slab, real_size, zone, condemned: None })
    }

    /// Accounts for a detached slab, which is taken back unless it was `freed`. Returns its size.
    pub fn see_off(&mut self, leaving: Leaving, freed: bool, unit: usize) -> DriverResult<usize> {
        let Leaving { slab, real_size, zone, condemned, .. } = leaving;
        self.budget.reserved -= slab.len();
        if let Supply::Slabs(store) = &mut self.supply
            && !freed
        {
            store.real_sizes.extend(real_size.map(|size| (slab.start, size)));
            let (ranges, budget) = (&mut self.ranges, &mut self.budget);
            let region = store.adopt(ranges, budget, slab.start, slab.len(), zone, unit)?;
            if let (Some(region), Some(abandoned)) = (region, condemned) {
                let node = self.ranges.carve_at(region).node;
                self.condemn(node, Default::default(), abandoned);
            }
        }
        Ok(slab.len())
    }

    fn idle_slab(&self, start: usize) -> Option<&Node> {
        let &(end, first) = self.ranges.regions.get(&start)?;
        let node = &self.ranges[first];
        (node.state == State::Clean && node.end() == end && !self.pins.contains_key(&start))
            .then_some(node)
    }

    /// The regions of the slabs that could be released: large blocks' first, and short ones first.
    pub fn idle_slabs(&self) -> Vec<Range<usize>> {
        let starts = self.ranges.regions.keys();
        let mut idle: Vec<_> = starts.filter_map(|&start| self.idle_slab(start)).collect();
        idle.sort_by_key(|node| (node.zone == Zone::Small, node.size));
        idle.into_iter().map(|node| node.addr..node.end()).collect()
    }
}

impl SlabStore {
    pub fn new(provider: Arc<dyn Provider>) -> Self {
        Self {
            provider,
            slabs: BTreeMap::new(),
            real_sizes: HashMap::new(),
            alignment: host_page(),
            small_bytes: 0,
        }
    }

    /// Adds a slab for `wanted`, whose region is a multiple of `unit`. Says if there was room.
    ///
    /// Slabs grow with the pool unless `frugal`, since a slab can serve only what fits inside it.
    pub fn grow(
        &mut self,
        ranges: &mut Ranges,
        budget: &mut Budget,
        wanted: Wanted,
        unit: usize,
        frugal: bool,
    ) -> Result<bool> {
        // Two units hold a whole one, even if the slab is aligned worse than any before it.
        let least =
            (wanted.size + self.padding(wanted.align)).max(if unit > 256 { 2 * unit } else { 0 });
        let largest = self.provider.max_alloc();
        if least > largest {
            return Err(Error::Unsupported(format!(
                "{least} bytes is more than the device allows in one allocation ({largest}); \
                 a pool on pages can build it from pieces"
            )));
        }
        let ahead = match wanted.zone {
            _ if frugal => 0,
            Zone::Small => (self.small_bytes / 8).min(32 << 20),
            Zone::Large => (budget.reserved / 8).clamp(16 << 20, 1 << 30),
        };
        let room = budget.room(&*self.provider, least.max(ahead))?;
        if least > room {
            return Ok(false);
        }
        let size = least.max(ahead.min(room / 8)).next_multiple_of(SLAB_STEP);
        let size = if size <= room.min(largest) { size } else { least };

        count_call();
        let base = self.provider.alloc(size)?.addr();
        self.adopt(ranges, budget, base, size, wanted.zone, unit)?;
        Ok(true)
    }

    /// What a new slab may lose before its first byte at `align`.
    pub fn padding(&self, align: usize) -> usize {
        align.saturating_sub(self.alignment)
    }

    /// Enters a slab that the provider has just made, and returns its region if it has one.
    pub fn adopt(
        &mut self,
        ranges: &mut Ranges,
        budget: &mut Budget,
        base: usize,
        size: usize,
        zone: Zone,
        unit: usize,
    ) -> DriverResult<Option<Range<usize>>> {
        budget.add(size);
        self.alignment = self.alignment.min(1 << base.trailing_zeros());
        let start = base.next_multiple_of(unit);
        let end = (base + size) & !(unit - 1);
        if start >= end {
            budget.reserved -= size;
            let size = self.real_sizes.remove(&base).unwrap_or(size);
            count_call();
            // SAFETY: it was just allocated, and nobody has seen it.
            unsafe { self.provider.free(DevicePtr::new(base), size) }?;
            return Ok(None);
        }
        self.slabs.insert(start, base..base + size);
        self.small_bytes += if zone == Zone::Small { size } else { 0 };
        ranges.add_region(start..end, zone, State::Clean);
        Ok(Some(start..end))
    }

    /// The slab of the region at `start`, as the provider gave it.
    pub fn slab(&self, start: usize) -> Range<usize> {
        self.slabs[&start].clone()
    }

    /// Frees the slab of the region at `start`, which is one clean range.
    pub fn release(
        &mut self,
        ranges: &mut Ranges,
        budget: &mut Budget,
        start: usize,
    ) -> DriverResult<()> {
        let slab = self.slab(start);
        let size = self.real_sizes.get(&slab.start).map_or(slab.len(), |&size| size);
        count_call();
        // SAFETY: the slab is whole, and a clean range has no work left on it.
        unsafe { self.provider.free(DevicePtr::new(slab.start), size) }?;
        self.real_sizes.remove(&slab.start);
        budget.reserved -= self.forget(ranges, start).len();
        Ok(())
    }

    fn forget(&mut self, ranges: &mut Ranges, start: usize) -> Range<usize> {
        let slab = self.slabs.remove(&start).expect("a region has a slab");
        if ranges[ranges.regions[&start].1].zone == Zone::Small {
            self.small_bytes -= slab.len();
        }
        ranges.remove_region(start);
        slab
    }

    pub fn bytes(&self) -> usize {
        self.slabs.values().map(Range::len).sum()
    }
}
