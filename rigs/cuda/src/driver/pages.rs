//! Virtual memory: reservations, pages on a GPU or on the host, mappings, and access to them.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint};

use streampool_pool::backend::{Pages, RawPage};
use streampool_pool::{DevicePtr, MemoryKind};

use super::devices::{can_reach, ordinal};
use super::sharing::{POSIX_FD, Shared};
use super::slabs::Place;
use super::state::*;

const GRANULARITY: usize = 2 << 20;
const PINNED: c_uint = 1;
pub const READ: c_uint = 1;
pub const READ_WRITE: c_uint = 3;

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location(c_uint, c_int);

impl Location {
    /// The ordinal of its device, or none for the host, which has one NUMA node.
    pub fn device(self) -> Outcome<Option<usize>> {
        match self {
            Self(1, id) => ordinal(id).map(Some),
            Self(2, _) | Self(3, 0) => Ok(None),
            _ => Err(Failure::Finding("no such location")),
        }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
    win32_metadata: usize,
    compression: u8,
    rdma_capable: u8,
    usage: u16,
}

impl Properties {
    fn place(&self) -> Outcome<Place> {
        require(self.kind == PINNED && self.win32_metadata == 0, "not pinned, or for Windows")?;
        require((self.compression, self.usage) == (0, 0), "the rig lacks those flags")?;
        require_or(self.handle_types <= POSIX_FD, CUDA_ERROR_NOT_SUPPORTED, "unknown handle type")?;
        require(self.location.0 != 2 || self.handle_types == 0, "host pages need a node for that")?;
        Ok(self.location.device()?.map_or(Place::Host, |device| Place::Gpu(GPUS[device])))
    }
}

pub struct Page {
    pub size: usize,
    pub place: Place,
    pub rdma_capable: bool,
    pub exportable: bool,
    pub imported: bool,
    pub shared: Option<Shared>,
    released: bool,
    mappings: usize,
}

impl Page {
    pub fn new(size: usize, place: Place) -> Self {
        let (rdma_capable, exportable, imported, released) = Default::default();
        Self {
            size,
            place,
            rdma_capable,
            exportable,
            imported,
            shared: None,
            released,
            mappings: 0,
        }
    }

    /// An imported page takes up the exporter's room.
    fn charged_to(&self) -> Option<Place> {
        (!self.imported).then_some(self.place)
    }
}

pub struct Mapping {
    pub size: usize,
    pub page: usize,
    /// By ordinal. A new mapping has none, even for the page's own device.
    pub access: HashMap<usize, c_uint>,
}

fn pages() -> Outcome<&'static dyn Pages> {
    require_or(!SWITCHES.no_pages, CUDA_ERROR_NOT_SUPPORTED, "the device has no pages")?;
    Ok(MACHINE.provider(0, MemoryKind::Device).pages().expect("the simulator has pages"))
}

fn require_granular(at: usize, size: usize) -> Outcome {
    require(
        size > 0 && (at | size).is_multiple_of(GRANULARITY),
        "not a multiple of the granularity",
    )
}

impl Tables {
    pub fn add_page(&mut self, page: Page) -> Outcome<usize> {
        require_granular(0, page.size)?;
        let handle = self.take(page.charged_to(), page.size, || Ok(pages()?.create(page.size)?))?.0;
        self.pages.insert(handle, page);
        Ok(handle)
    }

    pub fn page(&mut self, handle: usize) -> Outcome<&mut Page> {
        let found = self.pages.get_mut(&handle).filter(|page| !page.released);
        found.ok_or(Failure::Finding("no such page"))
    }

    /// The mapping that holds an address, and its start.
    pub fn mapping_at(&self, addr: usize) -> Option<(usize, &Mapping)> {
        let (&base, mapping) = self.mappings.range(..=addr).next_back()?;
        (addr - base < mapping.size).then_some((base, mapping))
    }

    /// The starts of the mappings that make up a range exactly.
    fn whole_mappings(&self, at: usize, size: usize) -> Outcome<Vec<usize>> {
        let (mut starts, mut next) = (Vec::new(), at);
        while let Some(mapping) = self.mappings.get(&next).filter(|_| next - at < size) {
            starts.push(next);
            next += mapping.size;
        }
        require(size > 0 && next - at == size, "not whole mappings").map(|()| starts)
    }

    /// A page lasts until it has been released and has no mapping, in either order.
    unsafe fn drop_if_unused(&mut self, handle: usize) -> Outcome {
        if self.pages[&handle].released && self.pages[&handle].mappings == 0 {
            let page = self.pages.remove(&handle).expect("it was just read");
            self.give_back(page.charged_to(), page.size);
            pages()?.release(RawPage(handle), page.size)?;
        }
        Ok(())
    }
}

api! {
    fn cuMemGetAllocationGranularity(size: *mut usize, of: *const Properties, which: c_uint) {
        require(which <= 1, "unknown option")?;
        *size = pages().and((*of).place()).map(|_| GRANULARITY)?;
    }

    // A driver is free to ignore the hint.
    fn cuMemAddressReserve(ptr: *mut usize, size: usize, align: usize, _hint: usize, flags: u64) {
        require(flags == 0 && (align == 0 || align.is_power_of_two()), "bad flags or alignment")?;
        require(align <= GRANULARITY, "the rig aligns only to the granularity")?;
        require_granular(0, size)?;
        *ptr = pages()?.reserve(size)?.addr();
        tables().reservations.insert(*ptr, size);
    }

    fn cuMemAddressFree(ptr: DevicePtr, size: usize) {
        let mut tables = tables();
        pages()?.unreserve(ptr, size)?;
        tables.reservations.remove(&ptr.addr());
    }

    fn cuMemCreate(handle: *mut usize, size: usize, with: *const Properties, flags: u64) {
        require(flags == 0, "flags must be 0")?;
        let (rdma_capable, exportable) = ((*with).rdma_capable != 0, (*with).handle_types != 0);
        let page = Page { rdma_capable, exportable, ..Page::new(size, (*with).place()?) };
        *handle = tables().add_page(page)?;
    }

    fn cuMemRelease(handle: usize) {
        let mut tables = tables();
        tables.page(handle)?.released = true;
        tables.drop_if_unused(handle)?;
    }

    fn cuMemMap(ptr: DevicePtr, size: usize, offset: usize, page: usize, flags: u64) {
        require(flags == 0, "flags must be 0")?;
        require_granular(ptr.addr(), size)?;
        let mut tables = tables();
        let whole = (offset, size) == (0, tables.page(page)?.size);
        require_or(whole, CUDA_ERROR_NOT_SUPPORTED, "a page maps whole or not at all")?;
        pages()?.map(ptr, RawPage(page), size)?;
        tables.page(page)?.mappings += 1;
        tables.mappings.insert(ptr.addr(), Mapping { size, page, access: HashMap::new() });
    }

    fn cuMemUnmap(ptr: usize, size: usize) {
        let mut tables = tables();
        for start in tables.whole_mappings(ptr, size)? {
            let Mapping { size, page, .. } = tables.mappings.remove(&start).expect("it was found");
            tables.pages.entry(page).and_modify(|page| page.mappings -= 1);
            pages()?.unmap(DevicePtr::new(start), size)?;
            tables.drop_if_unused(page)?;
        }
    }

    // Devices that are not in the list keep the access that they had.
    fn cuMemSetAccess(ptr: usize, size: usize, list: *const Access, count: usize) {
        require(count > 0, "the list is empty")?;
        let (mut tables, mut changes) = (tables(), Vec::new());
        let starts = tables.whole_mappings(ptr, size)?;
        let mapped = || starts.iter().map(|start| &tables.pages[&tables.mappings[start].page]);
        for &Access(who, flags) in std::slice::from_raw_parts(list, count) {
            require([0, READ, READ_WRITE].contains(&flags), "unknown flags")?;
            let lack = refusal(CUDA_ERROR_NOT_SUPPORTED, "the rig cannot open pages to the host");
            let device = who.device()?.ok_or(lack)?;
            if mapped().any(|page| matches!(page.place, Place::Gpu(gpu) if !can_reach(device, gpu)))
            {
                return Err(status(CUDA_ERROR_INVALID_DEVICE));
            }
            changes.push((device, flags));
        }
        if SWITCHES.access_fails || SWITCHES.rdma_fails && mapped().any(|page| page.rdma_capable) {
            return Err(status(CUDA_ERROR_UNKNOWN));
        }
        pages()?.grant(DevicePtr::new(ptr), size, &Vec::from_iter(0..GPUS.len()))?;
        for (_, mapping) in tables.mappings.range_mut(ptr..ptr + size) {
            mapping.access.extend(changes.iter().copied());
        }
    }

    fn cuMemGetAccess(flags: *mut u64, who: *const Location, ptr: usize) {
        let (tables, device) = (tables(), (*who).device()?);
        let (_, mapping) = tables.mapping_at(ptr).ok_or(status(CUDA_ERROR_INVALID_VALUE))?;
        *flags = device.and_then(|device| mapping.access.get(&device)).map_or(0, |&has| has.into());
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access(Location, c_uint);
