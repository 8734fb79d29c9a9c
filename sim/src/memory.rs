//! Slabs, pages and the addresses that lead to them.
//!
//! Every slab and page has a range of physical addresses that is never reused. Contents and the
//! checker's records are kept by those, so they follow a page wherever it is mapped.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use rangemap::{RangeMap, RangeSet};
use smallvec::SmallVec;
use streampool_pool::backend::{DriverErrorKind, DriverResult, RawPage};
use streampool_pool::{Advice, DevicePtr, MemoryKind};

use crate::ViolationKind::{BadAccess, BadCall, DeadHandle, EarlyRelease, Overcommit};
use crate::checker::Uses;
use crate::world::World;

/// Device addresses, which are clear of the host's.
const ADDRESSES: Range<usize> = 1 << 56..1 << 57;
pub(crate) const SLAB_ALIGNMENT: usize = 512;

/// A set of devices, one bit each.
pub(crate) type Devices = Arc<AtomicU64>;

/// A slab, or one mapping of a page.
pub(crate) struct Region {
    pub size: usize,
    pub physical: usize,
    pub device: usize,
    pub kind: MemoryKind,
    pub page: Option<RawPage>,
    pub granted: Devices,
    pub host: Option<Arc<MmapRaw>>,
    /// Whether it leads to memory that another platform exported.
    pub imported: bool,
    /// The work that went through these addresses.
    pub uses: Uses,
}

pub(crate) struct Page {
    pub size: usize,
    pub physical: usize,
    pub device: usize,
    /// Whose memory it takes. The host cannot touch it either way.
    kind: MemoryKind,
    mappings: usize,
    /// Who may reach its newest mapping, while that exists.
    newest: std::sync::Weak<AtomicU64>,
    imported: bool,
}

/// Addresses that are contiguous both virtually and physically.
#[derive(Clone)]
pub(crate) struct Span {
    pub addr: usize,
    pub physical: Range<usize>,
    /// Keeps real memory alive for work that was left running over a freed slab.
    pub host: Option<Arc<MmapRaw>>,
    pub imported: bool,
}

impl Span {
    /// The same for two spans only if they reach each byte through the same address.
    pub fn shift(&self) -> usize {
        self.addr.wrapping_sub(self.physical.start)
    }
}

pub(crate) type Spans = SmallVec<[Span; 1]>;

#[derive(Default)]
pub(crate) struct Memory {
    pub regions: BTreeMap<usize, Region>,
    pub pages: BTreeMap<usize, Page>,
    /// The size and device of each reservation, by its base.
    pub reservations: BTreeMap<usize, (usize, usize)>,
    pub held: HashMap<(usize, MemoryKind), usize>,
    pub peak_held: usize,
    pub advice: RangeMap<usize, Advice>,
    pub exports: crate::sharing::Exports,
    unused: RangeSet<usize>,
    next_physical: usize,
}

impl Memory {
    pub fn new() -> Self {
        Self { unused: RangeSet::from_iter([ADDRESSES]), ..Self::default() }
    }

    pub fn region_at(&self, addr: usize) -> Option<(usize, &Region)> {
        let (&base, region) = self.regions.range(..=addr).next_back()?;
        (addr - base < region.size).then_some((base, region))
    }

    pub fn held_of(&self, device: usize, kind: MemoryKind) -> usize {
        self.held.get(&(device, kind)).copied().unwrap_or(0)
    }

    /// Takes the lowest addresses that fit, so that freed ones soon come back.
    pub fn take_addresses(&mut self, size: usize, alignment: usize) -> Option<usize> {
        let range = self.unused.iter().find_map(|gap| {
            let base = gap.start.next_multiple_of(alignment);
            Some(base..base.checked_add(size)?).filter(|range| range.end <= gap.end)
        })?;
        self.unused.remove(range.clone());
        Some(range.start)
    }

    fn take_physical(&mut self, device: usize, kind: MemoryKind, size: usize) -> usize {
        *self.held.entry((device, kind)).or_default() += size;
        self.peak_held = self.peak_held.max(self.held.values().sum());
        self.next_physical += size;
        self.next_physical - size
    }
}

impl World {
    /// The memory behind a range, which `device` must be able to reach if one is given.
    pub fn translate(
        &mut self,
        ptr: DevicePtr,
        len: usize,
        device: Option<usize>,
    ) -> DriverResult<Spans> {
        let mut spans = Spans::new();
        let (mut addr, mut left) = (ptr.addr(), len);
        while left > 0 {
            let Some((base, region)) = self.memory.region_at(addr) else {
                return self.refuse(BadAccess, format!("{addr:#x} is not mapped"));
            };
            if let Some(device) = device
                && region.granted.load(Relaxed) & (1 << device) == 0
            {
                return self
                    .refuse(BadAccess, format!("device {device} has no access to {addr:#x}"));
            }
            let (start, len) =
                (region.physical + (addr - base), left.min(base + region.size - addr));
            match spans.last_mut() {
                Some(last) if last.physical.end == start && region.host.is_none() => {
                    last.physical.end += len;
                }
                _ => spans.push(Span {
                    addr,
                    physical: start..start + len,
                    host: region.host.clone(),
                    imported: region.imported,
                }),
            }
            (addr, left) = (addr + len, left - len);
        }
        Ok(spans)
    }

    fn out_of_memory<T>(&self, why: &str) -> DriverResult<T> {
        Err(self.error(DriverErrorKind::OutOfMemory, why))
    }

    fn check_room(&mut self, device: usize, kind: MemoryKind, size: usize) -> DriverResult<()> {
        if size == 0 || size > self.config.max_alloc {
            return self
                .refuse(BadCall, format!("the driver does not allocate {size} bytes at once"));
        }
        let free = self.config.memory.saturating_sub(self.memory.held_of(device, kind));
        if size > free {
            if !self.config.overcommits || size > ADDRESSES.len() {
                return self.out_of_memory("out of memory");
            }
            self.report(Overcommit, format_args!("{size} bytes were taken with {free} free"));
        }
        Ok(())
    }

    fn drop_physical(&mut self, device: usize, kind: MemoryKind, range: Range<usize>) {
        if self.memory.exports.leave(range.start) {
            return;
        }
        *self.memory.held.entry((device, kind)).or_default() -= range.len();
        self.contents.forget(range.clone());
        self.memory.advice.remove(range.clone());
        self.checker.forget(range);
    }

    pub fn alloc_slab(
        &mut self,
        device: usize,
        kind: MemoryKind,
        size: usize,
        granted: Devices,
    ) -> DriverResult<DevicePtr> {
        self.check_room(device, kind, size)?;
        let (base, host) = if kind == MemoryKind::Device {
            let Some(base) = self.memory.take_addresses(size, SLAB_ALIGNMENT) else {
                return self.out_of_memory("out of addresses");
            };
            (base, None)
        } else {
            let map = match MmapOptions::new().len(size).no_reserve_swap().map_anon() {
                Ok(map) => MmapRaw::from(map),
                Err(error) => return self.out_of_memory(&error.to_string()),
            };
            (map.as_mut_ptr().expose_provenance(), Some(Arc::new(map)))
        };
        let (physical, uses) = (self.memory.take_physical(device, kind, size), Uses::default());
        let region = Region {
            size,
            physical,
            device,
            kind,
            page: None,
            granted,
            host,
            imported: false,
            uses,
        };
        self.memory.regions.insert(base, region);
        Ok(DevicePtr::new(base))
    }

    /// Removes exactly one slab or mapping, and reports whatever could still touch it.
    fn remove_region(&mut self, ptr: DevicePtr, size: usize, mapped: bool) -> DriverResult<Region> {
        let region = self.memory.regions.get(&ptr.addr());
        if !region.is_some_and(|region| region.size == size && region.page.is_some() == mapped) {
            let what = if mapped { "mapping" } else { "slab" };
            return self.refuse(DeadHandle, format!("there is no {what} of {size} bytes at {ptr}"));
        }
        let region = self.memory.regions.remove(&ptr.addr()).expect("it was just found");
        self.check_unused(ptr, &region);
        Ok(region)
    }

    pub fn free_slab(&mut self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        let slab = self.remove_region(ptr, size, false)?;
        if slab.host.is_none() {
            self.memory.unused.insert(ptr.addr()..ptr.addr() + size);
        }
        self.drop_physical(slab.device, slab.kind, slab.physical..slab.physical + size);
        Ok(())
    }

    fn check_granular(&mut self, at: usize, size: usize) -> DriverResult<()> {
        if size == 0 || !(at | size).is_multiple_of(self.config.granularity) {
            return self.refuse(BadCall, format!("{size} bytes at {at:#x} are not whole pages"));
        }
        Ok(())
    }

    pub fn reserve(&mut self, device: usize, size: usize) -> DriverResult<DevicePtr> {
        self.check_granular(0, size)?;
        let Some(base) = self.memory.take_addresses(size, self.config.granularity) else {
            return self.out_of_memory("out of addresses");
        };
        self.memory.reservations.insert(base, (size, device));
        Ok(DevicePtr::new(base))
    }

    pub fn unreserve(&mut self, base: DevicePtr, size: usize) -> DriverResult<()> {
        if self.memory.reservations.get(&base.addr()).is_none_or(|found| found.0 != size) {
            return self.refuse(DeadHandle, format!("{size} bytes at {base} are no reservation"));
        }
        let range = base.addr()..base.addr() + size;
        if let Some((at, _)) = self.memory.regions.range(range.clone()).next() {
            return self.refuse(EarlyRelease, format!("a page is still mapped at {at:#x}"));
        }
        self.memory.reservations.remove(&range.start);
        self.memory.unused.insert(range);
        Ok(())
    }

    pub fn create_page(
        &mut self,
        device: usize,
        kind: MemoryKind,
        size: usize,
    ) -> DriverResult<RawPage> {
        self.check_granular(0, size)?;
        self.check_room(device, kind, size)?;
        let physical = self.memory.take_physical(device, kind, size);
        let page = self.add_page(device, physical, size, false);
        self.page(page, size)?.kind = kind;
        Ok(page)
    }

    pub fn add_page(
        &mut self,
        device: usize,
        physical: usize,
        size: usize,
        imported: bool,
    ) -> RawPage {
        let handle = 0x2000_0000_0000 + 16 * self.next_id() as usize;
        self.memory.pages.insert(
            handle,
            Page {
                size,
                physical,
                device,
                kind: MemoryKind::Device,
                mappings: 0,
                newest: Default::default(),
                imported,
            },
        );
        RawPage(handle)
    }

    fn page(&mut self, handle: RawPage, size: usize) -> DriverResult<&mut Page> {
        match self.memory.pages.get(&handle.0).map(|page| page.size) {
            None => self.refuse(DeadHandle, format!("there is no page {:#x}", handle.0)),
            Some(own) if own != size => {
                self.refuse(BadCall, format!("the page has {own} bytes, not {size}"))
            }
            Some(_) => Ok(self.memory.pages.get_mut(&handle.0).expect("it was just found")),
        }
    }

    pub fn release_page(&mut self, handle: RawPage, size: usize) -> DriverResult<()> {
        let &mut Page { physical, device, kind, mappings, .. } = self.page(handle, size)?;
        if mappings > 0 {
            return self.refuse(EarlyRelease, format!("page {:#x} is still mapped", handle.0));
        }
        self.memory.pages.remove(&handle.0);
        self.drop_physical(device, kind, physical..physical + size);
        Ok(())
    }

    pub fn map(&mut self, at: DevicePtr, handle: RawPage, size: usize) -> DriverResult<()> {
        self.check_granular(at.addr(), size)?;
        let &mut Page { physical, device, imported, .. } = self.page(handle, size)?;
        let end = at.addr().saturating_add(size);
        let reservation = self.memory.reservations.range(..=at.addr()).next_back();
        if reservation.is_none_or(|(base, (size, _))| base + size < end) {
            return self
                .refuse(BadCall, format!("{size} bytes at {at} are not in one reservation"));
        }
        let before = self.memory.regions.range(..end).next_back();
        if before.is_some_and(|(base, region)| base + region.size > at.addr()) {
            return self.refuse(BadCall, format!("{size} bytes at {at} are already mapped"));
        }
        let (page, granted) = (self.page(handle, size)?, Devices::default());
        (page.mappings, page.newest) = (page.mappings + 1, Arc::downgrade(&granted));
        let region = Region {
            size,
            physical,
            device,
            kind: MemoryKind::Device,
            page: Some(handle),
            granted,
            host: None,
            imported,
            uses: Uses::default(),
        };
        self.memory.regions.insert(at.addr(), region);
        Ok(())
    }

    pub fn grant(&mut self, at: DevicePtr, size: usize, devices: u64) -> DriverResult<()> {
        let range = at.addr()..at.addr().saturating_add(size);
        let end = self.memory.regions.range(range.clone()).try_fold(
            range.start,
            |next, (&base, region)| {
                (base == next && region.page.is_some()).then_some(base + region.size)
            },
        );
        if size == 0 || end != Some(range.end) {
            return self.refuse(BadCall, format!("{size} bytes at {at} are not whole mappings"));
        }
        for (_, region) in self.memory.regions.range(range) {
            region.granted.fetch_or(devices, Relaxed);
        }
        Ok(())
    }

    pub fn unmap(&mut self, at: DevicePtr, size: usize) -> DriverResult<()> {
        let page = self.remove_region(at, size, true)?.page.expect("a mapping has a page");
        let page = self.page(page, size)?;
        page.mappings -= 1;
        // CUDA 13.0 allows this, and then fails every later map of the page.
        if page.newest.upgrade().is_some_and(|granted| granted.load(Relaxed) == 0) {
            return self.refuse(BadCall, format!("{at} is unmapped while its page awaits a grant"));
        }
        Ok(())
    }
}
