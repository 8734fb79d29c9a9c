//! Virtual memory. The simulator checks sizes, alignment and the order of calls.

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::{DriverResult, MemorySpec, Pages, RawPage, Sharing};
use streampool_pool::{DevicePtr, MemoryKind};

use super::sharing::External;
use super::{Failure, Outcome, Rig, plain};

pub(super) struct Page {
    pub context: ze_context_handle_t,
    pub device: usize,
    pub external: External,
    size: usize,
    mappings: usize,
}

impl Rig {
    fn pages<T>(
        &self,
        device: usize,
        call: impl FnOnce(&dyn Pages) -> DriverResult<T>,
    ) -> Outcome<T> {
        let provider = self.device(device).provider(MemorySpec::default())?;
        Ok(call(provider.pages().expect("the simulator has pages"))?)
    }
}

entry_points! {
    rig;

    fn zeVirtualMemQueryPageSize(
        context: ze_context_handle_t, device: ze_device_handle_t, size: usize, out: *mut usize,
    ) {
        let _state = rig.enter(context)?;
        let large = rig.pages(rig.ordinal(device)?, |pages| Ok(pages.granularity()))?;
        // As on Intel's driver, the answer for a small size does not suit a large one.
        *out = if size < large { 64 << 10 } else { large };
        Ok(())
    }

    fn zeVirtualMemReserve(
        context: ze_context_handle_t, _start: *const void, size: usize, out: *mut *mut void,
    ) {
        let _state = rig.enter(context)?;
        *out = rig.pages(0, |pages| pages.reserve(size))?.as_ptr();
        Ok(())
    }

    fn zeVirtualMemFree(context: ze_context_handle_t, ptr: *const void, size: usize) {
        let _state = rig.enter(context)?;
        rig.pages(0, |pages| pages.unreserve(DevicePtr::from_ptr(ptr), size))
    }

    fn zePhysicalMemCreate(
        context: ze_context_handle_t, device: ze_device_handle_t,
        desc: *mut ze_physical_mem_desc_t, out: *mut ze_physical_mem_handle_t,
    ) {
        let (mut state, device, size) = (rig.enter(context)?, rig.ordinal(device)?, (*desc).size);
        let mut external = match rig.config.closes_imports {
            true => External::requested((*desc).pNext)?,
            false => External::Private,
        };
        plain((*desc).stype, std::ptr::null_mut(), ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC)?;
        require!(size <= rig.config.max_alloc, "past the largest single allocation");
        *out = ze_physical_mem_handle_t(match external.parcel() {
            Some(parcel) => rig.sim.driver(device).import_page(parcel, size)?.0,
            None => rig.pages(device, |pages| pages.create(size))?.0,
        });
        if let Some(_fd) = external.take_descriptor() {
            external = External::Keeping { _fd };
        }
        state.pages.insert(*out, Page { context, device, external, size, mappings: 0 });
        Ok(())
    }

    fn zePhysicalMemDestroy(context: ze_context_handle_t, handle: ze_physical_mem_handle_t) {
        let mut state = rig.enter(context)?;
        let page = state.pages.get(&handle).ok_or("no such page")?;
        rig.pages(page.device, |pages| pages.release(RawPage(handle.0), page.size))?;
        state.pages.remove(&handle);
        Ok(())
    }

    fn zeVirtualMemMap(
        context: ze_context_handle_t, ptr: *const void, size: usize,
        handle: ze_physical_mem_handle_t, offset: usize, access: u32,
    ) {
        let mut state = rig.enter(context)?;
        let page = state.pages.get_mut(&handle).ok_or("no such page")?;
        require!(page.context == context, "the page is of another context");
        require!(offset == 0, "the test driver maps whole pages");
        require!(access == ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE, "the mapping is not writable");
        require!(page.mappings == 0 || !rig.config.intel, "the page is mapped already");
        let mut region = rig.region(context, page.device, MemoryKind::Device, size)?;
        rig.pages(page.device, |pages| pages.map(DevicePtr::from_ptr(ptr), RawPage(handle.0), size))?;
        page.mappings += 1;
        region.page = Some(handle);
        state.regions.insert(ptr.addr(), region);
        Ok(())
    }

    fn zeVirtualMemUnmap(context: ze_context_handle_t, ptr: *const void, size: usize) {
        let mut state = rig.enter(context)?;
        let page = state.whole(ptr, size)?.page.ok_or("not a mapping")?;
        let page = state.pages.get_mut(&page).ok_or("no such page")?;
        rig.pages(page.device, |pages| pages.unmap(DevicePtr::from_ptr(ptr), size))?;
        page.mappings -= 1;
        state.regions.remove(&ptr.addr());
        Ok(())
    }
}
