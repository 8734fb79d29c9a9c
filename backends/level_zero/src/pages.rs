//! Pages of device memory behind reserved addresses.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use streampool_pool::backend::{DriverResult, Pages, RawPage};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::driver::LevelZero;
use crate::sharing::exportable;
use crate::status::{output, present};
use crate::sys::*;

pub(crate) struct Virtual {
    api: &'static Api,
    context: ze_context_handle_t,
    device: LevelZero,
    granularity: usize,
    shareable: bool,
    /// The size of each mapping, since residency is asked for one mapping at a time.
    mappings: Mutex<BTreeMap<DevicePtr, usize>>,
}

impl Virtual {
    /// `None` if the driver has no virtual memory.
    pub fn new(device: LevelZero, shareable: bool) -> DriverResult<Option<Self>> {
        let (api, context, hardware) =
            (device.context.api, device.context.handle, device.hardware());
        // The page size grows with the allocation, so that of the largest suits them all.
        let (mut granularity, largest) = (0, hardware.max_alloc);
        // SAFETY: the device is one of the context's.
        let supported = present(unsafe {
            api.zeVirtualMemQueryPageSize(context, hardware.handle, largest, &raw mut granularity)
        })?;
        Ok(supported.then(|| Self {
            api,
            context,
            device,
            granularity,
            shareable,
            mappings: Mutex::default(),
        }))
    }

    /// Makes a page whose descriptor has the extension `next`.
    pub fn create_with(&self, size: usize, next: *mut void) -> DriverResult<RawPage> {
        const CALL: &str = "zePhysicalMemCreate";
        let hardware = self.device.hardware();
        hardware.check_size(CALL, size)?;
        let mut desc = ze_physical_mem_desc_t { size, pNext: next, ..Default::default() };
        let page = hardware.within_budget(CALL, size, || {
            // SAFETY: the device is one of the context's.
            output(|out| unsafe {
                self.api.zePhysicalMemCreate(self.context, hardware.handle, &raw mut desc, out)
            })
        })?;
        Ok(RawPage(page.0))
    }
}

// SAFETY: each method is the driver's call of the same meaning, and none of those waits.
unsafe impl Pages for Virtual {
    fn granularity(&self) -> usize {
        self.granularity
    }

    /// The specification does not say whether a page may be mapped twice.
    fn by_default(&self) -> bool {
        false
    }

    fn aliases(&self) -> bool {
        self.device.hardware().maps_twice
    }

    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        // SAFETY: the context is live.
        output(|out| unsafe {
            self.api.zeVirtualMemReserve(self.context, std::ptr::null(), size, out)
        })
        .map(|base| DevicePtr::from_ptr(base))
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller gives up a whole, empty reservation.
        unsafe { self.api.zeVirtualMemFree(self.context, base.as_ptr(), size) }
    }

    fn create(&self, size: usize) -> DriverResult<RawPage> {
        exportable(self.shareable, |next| self.create_with(size, next))
    }

    unsafe fn release(&self, page: RawPage, size: usize) -> DriverResult<()> {
        // SAFETY: the caller gives up a page with no mapping.
        unsafe { self.api.zePhysicalMemDestroy(self.context, ze_physical_mem_handle_t(page.0))? };
        self.device.hardware().refund(size);
        Ok(())
    }

    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()> {
        let (handle, access) =
            (ze_physical_mem_handle_t(page.0), ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE);
        // SAFETY: the caller's page is live, and the addresses are reserved and vacant.
        unsafe { self.api.zeVirtualMemMap(self.context, at.as_ptr(), size, handle, 0, access)? };
        self.mappings.lock().insert(at, size);
        Ok(())
    }

    unsafe fn grant(&self, at: DevicePtr, size: usize, peers: &[usize]) -> DriverResult<()> {
        for &peer in peers {
            self.device.peer(peer, MemoryKind::Device)?;
        }
        for (&mapping, &size) in self.mappings.lock().range(at..at.offset(size)) {
            for &on in std::iter::once(&self.device.ordinal).chain(peers) {
                // SAFETY: the caller's mappings are live, and each device can reach them.
                unsafe { self.device.make_resident(on, mapping, size)? };
            }
        }
        Ok(())
    }

    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()> {
        let mut mappings = self.mappings.lock();
        // SAFETY: the caller gives up one idle mapping.
        unsafe { self.api.zeVirtualMemUnmap(self.context, at.as_ptr(), size)? };
        mappings.remove(&at);
        Ok(())
    }
}
