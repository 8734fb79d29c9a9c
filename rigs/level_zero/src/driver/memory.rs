//! Allocations, and where they are resident.

use std::collections::BTreeSet;
use std::sync::Arc;

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::{Extent, MemorySpec, Provider, Sharing};
use streampool_pool::{DevicePtr, MemoryKind};

use super::devices::handle;
use super::sharing::External;
use super::{Failure, Outcome, Rig, State, plain};

/// An allocation, or a mapping of a page.
pub(super) struct Region {
    pub context: ze_context_handle_t,
    pub size: usize,
    pub page: Option<ze_physical_mem_handle_t>,
    device: usize,
    kind: MemoryKind,
    /// One each, because the simulator opens all of a provider's slabs to a peer at once.
    provider: Arc<dyn Provider>,
    resident: BTreeSet<usize>,
    external: External,
    read_mostly: bool,
    prefers_device: bool,
}

impl State {
    fn region_at(&mut self, addr: usize) -> Option<(usize, &mut Region)> {
        let (&base, region) = self.regions.range_mut(..=addr).next_back()?;
        (addr - base < region.size).then_some((base, region))
    }

    /// The region that is exactly this range.
    pub(super) fn whole(&mut self, ptr: *const void, size: usize) -> Outcome<&mut Region> {
        let region = self.regions.get_mut(&ptr.addr()).filter(|region| region.size == size);
        Ok(region.ok_or("the range is not one whole allocation or mapping")?)
    }

    /// The kind of memory in a range, or `None` for ordinary host memory.
    pub(super) fn reach(
        &self,
        context: ze_context_handle_t,
        device: usize,
        addr: usize,
        size: usize,
    ) -> Outcome<Option<MemoryKind>> {
        let mut kind = None;
        let below = self.regions.range(..addr + size).rev();
        for (_, region) in below.take_while(|(base, region)| *base + region.size > addr) {
            require!(region.context == context, "the memory is of another context");
            let resident = region.kind != MemoryKind::Device || region.resident.contains(&device);
            require!(resident, "the memory is not resident on the device");
            kind = Some(region.kind);
        }
        Ok(kind)
    }

    /// Applies advice to a whole allocation, as Intel's driver does.
    pub(super) fn advise(&mut self, addr: usize, advice: u32) -> Outcome {
        let (_, region) = self.region_at(addr).ok_or("no such allocation")?;
        match advice {
            ZE_MEMORY_ADVICE_SET_READ_MOSTLY => region.read_mostly = true,
            ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY => region.read_mostly = false,
            ZE_MEMORY_ADVICE_SET_PREFERRED_LOCATION => region.prefers_device = true,
            ZE_MEMORY_ADVICE_CLEAR_PREFERRED_LOCATION => region.prefers_device = false,
            _ => {}
        }
        require!(!(region.read_mostly && region.prefers_device), "the host would read stale bytes");
        Ok(())
    }
}

impl Rig {
    /// A region with no memory yet.
    pub(super) fn region(
        &self,
        context: ze_context_handle_t,
        device: usize,
        kind: MemoryKind,
        size: usize,
    ) -> Outcome<Region> {
        Ok(Region {
            context,
            size,
            page: None,
            device,
            kind,
            provider: self.device(device).provider(MemorySpec::new(kind))?,
            resident: BTreeSet::new(),
            external: External::Private,
            read_mostly: false,
            prefers_device: false,
        })
    }

    unsafe fn allocate(
        &self,
        mut region: Region,
        relaxed: bool,
        flags: &[u32],
        align: usize,
        out: *mut *mut void,
    ) -> Outcome {
        let mut state = self.enter(region.context)?;
        require!(!relaxed || self.config.intel, "the driver has no relaxed limits");
        let unlimited = relaxed || region.external.parcel().is_some();
        require!(
            unlimited || region.size <= self.config.max_alloc,
            "past the largest single allocation"
        );
        let ptr = match region.external.parcel() {
            Some(parcel) => self.sim.driver(region.device).import_slab(parcel, region.size)?,
            None => region.provider.alloc(region.size)?,
        };
        if self.config.closes_imports {
            drop(region.external.take_descriptor());
        }
        require!(ptr.addr().is_multiple_of(align.max(1)), "the test driver cannot align so far");
        state.log.allocation_flags.extend(flags);
        state.regions.insert(ptr.addr(), region);
        *out = ptr.as_ptr();
        Ok(())
    }
}

/// Takes the extension for relaxed limits off the front of a chain, and says whether it was there.
unsafe fn take_relaxed(next: &mut *mut void) -> bool {
    let first = next.cast::<ze_relaxed_allocation_limits_exp_desc_t>().as_ref().filter(|it| {
        it.stype == ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC
            && it.flags == ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE
    });
    first.inspect(|it| *next = it.pNext).is_some()
}

fn device_flags(desc: ze_device_mem_alloc_desc_t) -> Outcome<u32> {
    plain(desc.stype, desc.pNext, ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC)?;
    require!(desc.ordinal == 0, "no such memory");
    Ok(desc.flags)
}

fn host_flags(desc: ze_host_mem_alloc_desc_t) -> Outcome<u32> {
    plain(desc.stype, desc.pNext, ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC).map(|()| desc.flags)
}

entry_points! {
    rig;

    fn zeMemAllocDevice(
        context: ze_context_handle_t, desc: *const ze_device_mem_alloc_desc_t, size: usize,
        align: usize, device: ze_device_handle_t, out: *mut *mut void,
    ) {
        let mut region = rig.region(context, rig.ordinal(device)?, MemoryKind::Device, size)?;
        let mut desc = *desc;
        let relaxed = take_relaxed(&mut desc.pNext);
        region.external = External::requested(std::mem::take(&mut desc.pNext))?;
        rig.allocate(region, relaxed, &[device_flags(desc)?], align, out)
    }

    fn zeMemAllocHost(
        context: ze_context_handle_t, desc: *const ze_host_mem_alloc_desc_t, size: usize,
        align: usize, out: *mut *mut void,
    ) {
        let (region, mut desc) = (rig.region(context, 0, MemoryKind::Host, size)?, *desc);
        rig.allocate(region, take_relaxed(&mut desc.pNext), &[host_flags(desc)?], align, out)
    }

    fn zeMemAllocShared(
        context: ze_context_handle_t, on_device: *const ze_device_mem_alloc_desc_t,
        on_host: *const ze_host_mem_alloc_desc_t, size: usize, align: usize,
        device: ze_device_handle_t, out: *mut *mut void,
    ) {
        require!(rig.config.shared, "the device has no shared memory");
        let region = rig.region(context, rig.ordinal(device)?, MemoryKind::Shared, size)?;
        let mut on_device = *on_device;
        let relaxed = take_relaxed(&mut on_device.pNext);
        let flags = [device_flags(on_device)?, host_flags(*on_host)?];
        rig.allocate(region, relaxed, &flags, align, out)
    }

    fn zeMemFree(context: ze_context_handle_t, ptr: *mut void) {
        let mut state = rig.enter(context)?;
        let region = state.regions.get(&ptr.addr()).ok_or("no such allocation")?;
        require!(region.context == context && region.page.is_none(), "not the context's to free");
        region.provider.free(DevicePtr::from_ptr(ptr), region.size)?;
        state.regions.remove(&ptr.addr());
        Ok(())
    }

    fn zeMemGetAllocProperties(
        context: ze_context_handle_t, ptr: *const void,
        out: *mut ze_memory_allocation_properties_t, device: *mut ze_device_handle_t,
    ) {
        require!((*out).stype == ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES, "the wrong stype");
        let mut state = rig.enter(context)?;
        if !(*out).pNext.is_null() {
            let slab = state.regions.get_mut(&ptr.addr()).filter(|slab| slab.context == context);
            let (slab, extent) = (slab.ok_or("no such allocation")?, DevicePtr::from_ptr(ptr));
            let driver = rig.sim.driver(slab.device);
            return slab.external.export(&*driver, Extent::Slab(extent), (*out).pNext);
        }
        let region = state.region_at(ptr.addr()).filter(|(_, region)| region.context == context);
        ((*out).r#type, *device) = match region.map(|(_, region)| (region.kind, region.device)) {
            Some((MemoryKind::Host, _)) => (ZE_MEMORY_TYPE_HOST, ze_device_handle_t(0)),
            Some((MemoryKind::Shared, device)) => (ZE_MEMORY_TYPE_SHARED, handle(device)),
            Some((_, device)) => (ZE_MEMORY_TYPE_DEVICE, handle(device)),
            None => (ZE_MEMORY_TYPE_UNKNOWN, ze_device_handle_t(0)),
        };
        Ok(())
    }

    fn zeMemGetAddressRange(
        context: ze_context_handle_t, ptr: *const void, base: *mut usize, size: *mut usize,
    ) {
        let found = rig.enter(context)?.region_at(ptr.addr()).map(|(base, it)| (base, it.size));
        (*base, *size) = found.ok_or(Failure::Status(ZE_RESULT_ERROR_ADDRESS_NOT_FOUND))?;
        Ok(())
    }

    fn zeContextMakeMemoryResident(
        context: ze_context_handle_t, device: ze_device_handle_t, ptr: *mut void, size: usize,
    ) {
        let (mut state, device) = (rig.enter(context)?, rig.ordinal(device)?);
        let region = state.whole(ptr, size)?;
        require!(rig.config.peers || device == region.device, "the device is not a peer");
        match region.provider.pages().filter(|_| region.page.is_some()) {
            Some(pages) => {
                let devices: Vec<_> = region.resident.iter().copied().chain([device]).collect();
                pages.grant(DevicePtr::from_ptr(ptr), size, &devices)?;
            }
            None => region.provider.allow_peer(device)?,
        }
        region.resident.insert(device);
        Ok(())
    }

    fn zeContextEvictMemory(
        context: ze_context_handle_t, device: ze_device_handle_t, ptr: *mut void, size: usize,
    ) {
        let evicted = rig.enter(context)?.whole(ptr, size)?.resident.remove(&rig.ordinal(device)?);
        require!(evicted, "the memory was not resident");
        Ok(())
    }
}
