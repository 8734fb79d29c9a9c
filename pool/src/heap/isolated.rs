//! A page or slab for one block alone.

use std::ops::Range;

use super::nodes::{NodeId, State};
use super::slabs::{SLAB_STEP, SlabStore};
use super::{Heap, Supply, Zone};
use crate::backend::{Link, Provider, count_call};
use crate::base::{DriverErrorKind, DriverResult, Error, Result};
use crate::order::Fences;

/// Drivers pack small allocations, whatever they did for earlier ones. This is CUDA's figure.
const SMALL_SLAB_ALIGNMENT: usize = 512;

impl Heap {
    /// Makes a page or slab that holds `size` bytes at `align`, and takes it from there to its
    /// end. `None`, if there is no room, changes nothing.
    pub fn isolate(
        &mut self,
        size: usize,
        align: usize,
        unit: usize,
        link: &Link,
    ) -> Result<Option<NodeId>> {
        let (provider, size) = match &self.supply {
            Supply::Pages(store) => {
                (store.provider.clone(), size.next_multiple_of(store.granularity.max(unit)))
            }
            Supply::Slabs(slabs) => {
                let least = size + slabs.padding(align);
                (slabs.provider.clone(), least.next_multiple_of(SLAB_STEP))
            }
            Supply::Fixed => {
                let why = "a pool over the user's memory cannot isolate a block";
                return Err(Error::Unsupported(why.to_owned()));
            }
        };
        self.lone(&*provider, size, |heap| match heap.supply {
            Supply::Pages(_) => heap.lone_page(&*provider, size, align, link),
            _ => {
                count_call();
                let apart = provider.sharing().map_or(Ok(None), |it| it.alloc_apart(size))?;
                let base = apart.map_or_else(|| provider.alloc(size), Ok)?;
                heap.lone_slab(base.addr(), size, align, unit)
            }
        })
    }

    /// As [`Self::isolate`] on slabs, but asks the driver for exactly `size` bytes unless `align`
    /// needs more. The slab is counted up to the next `unit`, where none of this heap's can lie.
    pub fn pass_through(
        &mut self,
        size: usize,
        align: usize,
        unit: usize,
    ) -> Result<Option<NodeId>> {
        let slabs = self.slabs();
        let padding = slabs.padding(align).max(align.saturating_sub(SMALL_SLAB_ALIGNMENT));
        let (provider, real) = (slabs.provider.clone(), size + padding);
        // A slab that starts between two units is counted up to a later one.
        let most = real.next_multiple_of(unit) + unit.saturating_sub(SMALL_SLAB_ALIGNMENT);
        self.lone(&*provider, most, |heap| {
            count_call();
            let base = provider.alloc(real)?.addr();
            heap.slabs().real_sizes.insert(base, real);
            // Rounding must not hide that the provider aligned worse than was allowed for.
            let fits = base.next_multiple_of(align) + size <= base + real;
            let counted = if fits { (base + real).next_multiple_of(unit) - base } else { real };
            heap.lone_slab(base, counted, align, unit)
        })
    }

    /// Whether `addr`, which is in a region, lies past what was really allocated for it. That memory
    /// may be another pool's.
    pub fn is_only_counted(&self, addr: usize) -> bool {
        let Supply::Slabs(slabs) = &self.supply else { return false };
        let is_past = |(&start, _)| {
            let base = slabs.slab(start).start;
            slabs.real_sizes.get(&base).is_some_and(|real| addr >= base + real)
        };
        !slabs.real_sizes.is_empty()
            && self.ranges.regions.range(..=addr).next_back().is_some_and(is_past)
    }

    fn slabs(&mut self) -> &mut SlabStore {
        let Supply::Slabs(slabs) = &mut self.supply else { unreachable!("the heap is on slabs") };
        slabs
    }

    /// Takes the range that `make` adds, if there is room for `size` bytes.
    fn lone(
        &mut self,
        provider: &dyn Provider,
        size: usize,
        make: impl FnOnce(&mut Self) -> DriverResult<Option<Range<usize>>>,
    ) -> Result<Option<NodeId>> {
        let largest = provider.max_alloc();
        if size > largest {
            let why = format!("a block on its own is one allocation, of at most {largest} bytes");
            return Err(Error::Unsupported(why));
        }
        if self.budget.room(provider, size)? < size {
            return Ok(None);
        }
        match make(self) {
            Ok(range) => Ok(range.map(|range| self.ranges.carve_at(range).node)),
            Err(error) if error.kind == DriverErrorKind::OutOfMemory => {
                self.budget.forget();
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Maps a new page in a reservation of its own.
    fn lone_page(
        &mut self,
        provider: &dyn Provider,
        size: usize,
        align: usize,
        link: &Link,
    ) -> DriverResult<Option<Range<usize>>> {
        let padded = size + align.saturating_sub(self.store().granularity);
        let base = self.store().driver().reserve(padded)?.addr();
        self.ranges.add_region(base..base + padded, Zone::Large, State::Gap);
        let at = base.next_multiple_of(align);
        let mut place = || {
            let apart = provider.sharing().map_or(Ok(None), |it| it.create_apart(size))?;
            let store = self.store();
            let page = apart.map(|raw| store.adopt(raw, size));
            let page = page.map_or_else(|| store.create(size), Ok)?;
            let mapped = store.map(page, at).and_then(|()| store.grant(at..at + size));
            self.budget.add(size);
            match mapped {
                Ok(()) => self.store().activate(page, at),
                Err(_) => {
                    self.budget.reserved -= link.note(self.store().release(page)).unwrap_or(0)
                }
            }
            mapped
        };
        let placed = place();
        if placed.is_err() {
            link.note(self.unreserve_empty());
        }
        placed.map(|()| Some(at..at + size))
    }

    /// Enters a new slab, and condemns what comes before its first aligned byte.
    fn lone_slab(
        &mut self,
        base: usize,
        size: usize,
        align: usize,
        unit: usize,
    ) -> DriverResult<Option<Range<usize>>> {
        let Self { supply: Supply::Slabs(slabs), ranges, budget, .. } = self else {
            unreachable!()
        };
        let Some(region) = slabs.adopt(ranges, budget, base, size, Zone::Large, unit)? else {
            return Ok(None);
        };
        let at = region.start.next_multiple_of(align).min(region.end - unit);
        if at > region.start {
            let head = self.ranges.carve_at(region.start..at).node;
            self.condemn(head, Fences::default(), false);
        }
        Ok(Some(at..region.end))
    }
}
