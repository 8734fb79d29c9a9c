//! A page or slab for one block alone.

use std::ops::Range;

use super::nodes::NodeId;
use super::quarantine::Cause;
use super::search::{Scope, Wanted};
use super::{Area, Spaces};
use crate::base::{DriverErrorKind, DriverResult, Error, Result};
use crate::order::Fences;
use crate::store::ExtentId;

/// Drivers round slabs to this anyway.
pub(crate) const SLAB_STEP: usize = 2 << 20;

/// Drivers pack small allocations, whatever they did for earlier ones. This is CUDA's figure.
const SMALL_SLAB_ALIGNMENT: usize = 512;

impl Spaces {
    /// Makes a page or slab that holds `wanted`, and takes it from there to its end. `None`, if
    /// there is no room, changes nothing.
    pub fn isolate(&mut self, wanted: Wanted) -> Result<Option<NodeId>> {
        let Wanted { size, align, area, .. } = wanted;
        if self.store.provider().is_none() {
            let why = "a pool over the user's memory cannot isolate a block";
            return Err(Error::Unsupported(why.to_owned()));
        }
        if self.is_paged(area.space) {
            let size = size.next_multiple_of(self.store.granularity.max(self.unit));
            return self.lone(size, |spaces| spaces.lone_page(Wanted { size, ..wanted }).map(Some));
        }
        let size = (size + self.slab_padding(align)).next_multiple_of(SLAB_STEP);
        self.lone(size, |spaces| {
            let slab = spaces.store.create_slab(size, true)?;
            spaces.lone_slab(slab, align, area)
        })
    }

    /// As [`Self::isolate`] on slabs, but asks the driver for exactly the size unless the alignment
    /// needs more. The slab is counted up to the next unit, where none of this pool's can lie.
    pub fn pass_through(
        &mut self,
        Wanted { size, align, area, .. }: Wanted,
    ) -> Result<Option<NodeId>> {
        let unit = self.unit;
        let real = size + self.slab_padding(align).max(align.saturating_sub(SMALL_SLAB_ALIGNMENT));
        // A slab that starts between two units is counted up to a later one.
        let most = real.next_multiple_of(unit) + unit.saturating_sub(SMALL_SLAB_ALIGNMENT);
        self.lone(most, |spaces| {
            let slab = spaces.store.create_slab(real, false)?;
            let Range { start, end } = spaces.store[slab].addresses();
            // Rounding must not hide that the provider aligned worse than was allowed for.
            if start.next_multiple_of(align) + size <= end {
                spaces.store.count_as(slab, end.next_multiple_of(unit) - start);
            }
            spaces.lone_slab(slab, align, area)
        })
    }

    /// Whether `addr` lies in a region, but past what was really allocated for it. That memory may
    /// be another pool's.
    pub fn is_only_counted(&self, addr: usize) -> bool {
        let slab = self.ranges.region_of(addr).and_then(|region| region.slab);
        slab.is_some_and(|slab| addr >= self.store[slab].addresses().end)
    }

    /// Takes the range that `make` adds, if there is room for `size` bytes.
    fn lone(
        &mut self,
        size: usize,
        make: impl FnOnce(&mut Self) -> DriverResult<Option<Range<usize>>>,
    ) -> Result<Option<NodeId>> {
        let largest = self.store.max_extent_for(size);
        if size > largest {
            let why = format!("a block on its own is one allocation, of at most {largest} bytes");
            return Err(Error::Unsupported(why));
        }
        if self.store.room(size)? < size {
            return Ok(None);
        }
        let made = make(self).map_err(Error::from);
        Ok(self.unless_refused(made)?.map(|range| self.ranges.carve_at(range).node))
    }

    /// Takes there to be room for `size` bytes, if only the driver's free figure denies it, and
    /// says whether it did.
    pub fn assume_room(&mut self, size: usize) -> Result<bool> {
        let Self { store, mappings, .. } = self;
        let size = size.next_multiple_of(store.granularity.max(SLAB_STEP));
        if !store.doubts_free_figure(size) {
            return Ok(false);
        }
        // One page of the whole size is refused at once. Many small ones would first fill the device.
        if store.is_paged() {
            let trial = store.create_page(size.min(1 << store.max_extent().ilog2()), false);
            let tried = trial.and_then(|page| mappings.release(store, page));
            if self.unless_refused(tried.map(Some).map_err(Error::from))?.is_none() {
                return Ok(false);
            }
        }
        self.store.budget.assumed_free = size;
        Ok(true)
    }

    /// Takes the driver's refusal of memory for a lack of room.
    pub fn unless_refused<T>(&mut self, made: Result<Option<T>>) -> Result<Option<T>> {
        match made {
            Err(Error::Driver(error)) if error.kind == DriverErrorKind::OutOfMemory => {
                self.store.budget.look_again();
                Ok(None)
            }
            other => other,
        }
    }

    /// Maps a new page in a reservation of its own.
    fn lone_page(
        &mut self,
        Wanted { size, align, area, .. }: Wanted,
    ) -> DriverResult<Range<usize>> {
        let padding = align.saturating_sub(self.store.granularity);
        let at = self.reserve(area, size + padding)?.next_multiple_of(align);
        let Self { store, mappings, link, .. } = self;
        let placed = store.create_page(size, true).and_then(|page| {
            let mapped =
                mappings.map(store, page, at).and_then(|()| mappings.grant(store, at..at + size));
            mapped.inspect_err(|_| _ = link.note(mappings.release(store, page)))
        });
        if let Err(error) = placed {
            let unreserved = self.unreserve_empty(Scope::Exhaustive);
            self.link.note(unreserved);
            return Err(error);
        }
        self.mappings.activate(at);
        self.count_backed(area.space, size as isize);
        Ok(at..at + size)
    }

    /// Enters a new slab, and quarantines what comes before its first aligned byte.
    fn lone_slab(
        &mut self,
        slab: ExtentId,
        align: usize,
        area: Area,
    ) -> DriverResult<Option<Range<usize>>> {
        let Some(region) = self.add_slab(slab, area)? else { return Ok(None) };
        let at = region.start.next_multiple_of(align).min(region.end - self.unit);
        if at > region.start {
            let head = self.ranges.carve_at(region.start..at).node;
            self.quarantine(head, Fences::default(), Cause::Isolated);
        }
        Ok(Some(at..region.end))
    }
}
