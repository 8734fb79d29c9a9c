//! Memory that comes with its address: device, pinned, registered and managed.

use std::ffi::c_uint;

use streampool_pool::backend::Extent;
use streampool_pool::{DevicePtr, MemoryKind};

use super::allocations::Details;
use super::captures::forbid_by_mode;
use super::contexts::{Context, current};
use super::hints::host_pages;
use super::sharing::Shared;
use super::state::*;

const ATTACH_GLOBAL: c_uint = 1;

/// Where memory is taken from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    /// The GPU with this number, whatever its ordinal is.
    Gpu(usize),
    Host,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    /// Another process's device memory.
    Opened,
    Pinned,
    Registered,
    Managed,
}

pub struct Slab {
    pub size: usize,
    pub kind: Kind,
    pub context: Context,
    /// Its address in the simulator, which differs only for registered memory.
    pub simulated: DevicePtr,
    pub shared: Option<Shared>,
    pub details: Details,
}

impl Slab {
    /// Managed memory that migrates takes no room until it is touched, and can always be evicted.
    pub fn place(kind: Kind, context: Context) -> Option<Place> {
        match kind {
            Kind::Pinned | Kind::Registered => Some(Place::Host),
            Kind::Managed if !SWITCHES.no_migration => None,
            Kind::Device | Kind::Managed => Some(Place::Gpu(GPUS[context.device])),
            Kind::Opened => None,
        }
    }
}

impl Tables {
    fn room(&self, place: Place) -> usize {
        let total = if place == Place::Host { SWITCHES.host_memory } else { SWITCHES.memory };
        total - self.held.get(&place).unwrap_or(&0)
    }

    /// Counts `size` bytes against a place, if it has room and `make` succeeds.
    pub fn take<T>(
        &mut self,
        place: Option<Place>,
        size: usize,
        make: impl FnOnce() -> Outcome<T>,
    ) -> Outcome<T> {
        let Some(place) = place else { return make() };
        if size > self.room(place) {
            return Err(status(CUDA_ERROR_OUT_OF_MEMORY));
        }
        make().inspect(|_| *self.held.entry(place).or_default() += size)
    }

    pub fn give_back(&mut self, place: Option<Place>, size: usize) {
        if let Some(held) = place.and_then(|place| self.held.get_mut(&place)) {
            *held -= size;
        }
    }

    /// The slab that holds an address, and its start.
    pub fn slab_at(&self, addr: usize) -> Option<(usize, &Slab)> {
        let (&base, slab) = self.slabs.range(..=addr).next_back()?;
        (addr - base < slab.size).then_some((base, slab))
    }

    /// Adds a slab of the current context, at the caller's address or a new one.
    pub fn add_slab(
        &mut self,
        context: Context,
        kind: Kind,
        size: usize,
        at: Option<usize>,
    ) -> Outcome<usize> {
        require(size > 0, "the size is 0")?;
        let provider = MACHINE.provider(
            context.device,
            match kind {
                Kind::Pinned => MemoryKind::Host,
                Kind::Managed => MemoryKind::Shared,
                _ => MemoryKind::Device,
            },
        );
        let simulated =
            self.take(Slab::place(kind, context), size, || Ok(provider.alloc(size)?))?;
        let base = at.unwrap_or(simulated.addr());
        let details = Details::new(self.new_handle());
        self.slabs.insert(base, Slab { size, kind, context, simulated, shared: None, details });
        Ok(base)
    }
}

pub fn alloc(kind: Kind, size: usize) -> Outcome<usize> {
    let context = current()?;
    forbid_by_mode()?;
    tables().add_slab(context, kind, size, None)
}

/// Frees a slab of one of these kinds, after waiting for all work on its device.
pub unsafe fn free(base: usize, kinds: &[Kind], otherwise: CUresult) -> Outcome {
    current()?;
    forbid_by_mode()?;
    let device =
        tables().slabs.get(&base).filter(|it| kinds.contains(&it.kind)).map(|it| it.context.device);
    let device = device.ok_or(refusal(otherwise, "not the start of such an allocation"))?;
    sim().drain(device)?;
    let mut tables = tables();
    let slab = tables.slabs.remove(&base).ok_or(Failure::Finding("two threads freed it"))?;
    tables.give_back(Slab::place(slab.kind, slab.context), slab.size);
    if slab.kind == Kind::Managed {
        tables.hints.extract_if(host_pages(base, slab.size), |_, _| true).for_each(drop);
    }
    Ok(MACHINE.provider(device, MemoryKind::Device).free(slab.simulated, slab.size)?)
}

api! {
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        let place = Place::Gpu(GPUS[current()?.device]);
        // An integrated GPU's room is mostly in the page cache, which gives way when asked.
        *free = tables().room(place) / if SWITCHES.integrated { 8 } else { 1 };
        *total = SWITCHES.memory;
    }

    fn cuMemAlloc_v2(ptr: *mut usize, size: usize) {
        *ptr = alloc(Kind::Device, size)?
    }

    fn cuMemAllocManaged(ptr: *mut usize, size: usize, flags: c_uint) {
        require(flags == ATTACH_GLOBAL, "the rig attaches memory only to all streams")?;
        *ptr = alloc(Kind::Managed, size)?;
    }

    fn cuMemFree_v2(ptr: usize) {
        if ptr != 0 {
            free(ptr, &[Kind::Device, Kind::Managed], CUDA_ERROR_INVALID_VALUE)?;
        }
    }

    // With unified addressing it is portable and mapped, whatever the flags say.
    fn cuMemHostAlloc(ptr: *mut usize, size: usize, flags: c_uint) {
        require(flags < 8, "unknown flags")?;
        *ptr = alloc(Kind::Pinned, size)?;
        tables().slabs.entry(*ptr).and_modify(|slab| slab.details.host_flags = flags);
    }

    fn cuMemFreeHost(ptr: usize) {
        free(ptr, &[Kind::Pinned], CUDA_ERROR_INVALID_VALUE)?
    }

    fn cuMemHostRegister_v2(ptr: *mut u8, size: usize, flags: c_uint) {
        let (context, base) = (current()?, ptr.addr());
        require(base != 0 && flags < 4, "a null pointer, or flags that the rig lacks")?;
        require_or(!SWITCHES.no_register, CUDA_ERROR_NOT_SUPPORTED, "the device cannot do that")?;
        forbid_by_mode()?;
        if SWITCHES.register_fails {
            return Err(status(CUDA_ERROR_OPERATING_SYSTEM));
        }
        let mut tables = tables();
        let before = tables.slabs.range(..base + size).next_back();
        let vacant = before.is_none_or(|(start, slab)| start + slab.size <= base);
        require_or(vacant, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "it overlaps known memory")?;
        tables.add_slab(context, Kind::Registered, size, Some(base))?;
        sim().keep_in(Extent::Slab(tables.slabs[&base].simulated), ptr);
    }

    fn cuMemHostUnregister(ptr: usize) {
        free(ptr, &[Kind::Registered], CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)?;
    }
}
