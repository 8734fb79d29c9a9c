//! Slabs of device, pinned host and managed memory.

use std::ffi::c_uint;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY,
};
use cudarc::driver::sys::CUmemAttach_flags;
use streampool_pool::backend::{
    DriverError, DriverResult, MemoryInfo, MemorySpec, Pages, Provider, Sharing,
};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::driver::{CudaDriver, address};
use crate::pages::CudaPages;
use crate::status::cu;

pub(crate) struct CudaProvider {
    driver: CudaDriver,
    kind: MemoryKind,
    /// Whether the device has no memory but the host's.
    integrated: bool,
    /// Whether this is managed memory that the driver evicts to the host when the device is full.
    evictable: bool,
    shareable: bool,
    pages: Option<CudaPages>,
}

impl CudaProvider {
    pub(crate) fn new(driver: CudaDriver, spec: MemorySpec) -> DriverResult<Self> {
        let (kind, shareable) = (spec.kind, spec.shareable && spec.kind == MemoryKind::Device);
        let pages = match kind {
            MemoryKind::Device => CudaPages::new(driver, shareable)?,
            // The driver can map pinned pages too, but refuses a fill that spans two which the
            // host can reach.
            MemoryKind::Host => None,
            MemoryKind::Shared if driver.has(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)? => None,
            _ => {
                let why = format!("this device has no {kind} memory");
                return Err(DriverError::unsupported("cuDeviceGetAttribute", why));
            }
        };
        let integrated = driver.has(CU_DEVICE_ATTRIBUTE_INTEGRATED)?;
        let evictable = kind == MemoryKind::Shared && driver.has_concurrent_managed_access();
        Ok(Self { driver, kind, integrated, evictable, shareable, pages })
    }
}

impl CudaDriver {
    /// # Safety
    ///
    /// `ptr` starts an allocation of this kind, which no work can still touch.
    pub(crate) unsafe fn free_slab(&self, ptr: DevicePtr, kind: MemoryKind) -> DriverResult<()> {
        // SAFETY: as the caller promises.
        unsafe {
            match kind {
                MemoryKind::Host => self.free_pinned(ptr),
                _ => self.context.enter_relaxed(|| cu!(cuMemFree_v2(address(ptr)))),
            }
        }
    }
}

// SAFETY: slabs are fresh allocations, aligned to 256 bytes or more.
unsafe impl Provider for CudaProvider {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        if self.kind == MemoryKind::Host {
            return self.driver.alloc_pinned(size);
        }
        let (mut base, everywhere) = (0, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as c_uint);
        // SAFETY: the driver writes only to `base`.
        self.driver.context.enter_relaxed(|| unsafe {
            match self.kind {
                MemoryKind::Shared => cu!(cuMemAllocManaged(&mut base, size, everywhere)),
                _ => cu!(cuMemAlloc_v2(&mut base, size)),
            }
        })?;
        Ok(DevicePtr::new(base as usize))
    }

    fn alloc_unpinned(&self, size: usize) -> DriverResult<Option<DevicePtr>> {
        if self.kind == MemoryKind::Host { self.driver.alloc_unpinned(size) } else { Ok(None) }
    }

    unsafe fn pin(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the slab came from `alloc_unpinned`.
        unsafe { self.driver.register(ptr, size) }
    }

    unsafe fn free(&self, ptr: DevicePtr, _size: usize) -> DriverResult<()> {
        // SAFETY: the slab came from `alloc`, and is no longer used.
        unsafe { self.driver.free_slab(ptr, self.kind) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        if self.kind == MemoryKind::Host {
            return MemoryInfo::of_host();
        }
        let (mut free, mut total) = (0, 0);
        // SAFETY: the driver writes only to the two locals.
        let query = || unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) };
        self.driver.context.enter_relaxed(query)?;
        if self.integrated {
            // The driver's figure leaves out the page cache, which gives way when it allocates.
            free = free.max(MemoryInfo::of_host()?.free.min(total));
        } else if self.evictable {
            let host = MemoryInfo::of_host()?;
            (free, total) = (free + host.free, total + host.total);
        }
        Ok(MemoryInfo::new(free, total))
    }

    fn used_by_process(&self) -> Option<usize> {
        let uuid = self.driver.context.info.uuid.filter(|_| self.kind == MemoryKind::Device);
        uuid.and_then(crate::nvml::used_by_process)
    }

    /// Memory that migrates on demand takes no room until it is touched.
    fn overcommits(&self) -> bool {
        self.evictable
    }

    /// That of `cuMemAlloc`, on which programs count for textures.
    fn alignment(&self) -> usize {
        512
    }

    fn free_waits(&self) -> bool {
        true
    }

    fn host_accessible(&self) -> bool {
        match self.kind {
            MemoryKind::Host => true,
            MemoryKind::Shared => self.driver.has_concurrent_managed_access(),
            _ => false,
        }
    }

    fn is_peer(&self, other: usize) -> DriverResult<Option<bool>> {
        let Some(peer) = self.driver.library.contexts.get(other) else { return Ok(Some(false)) };
        let mut can = 0;
        // SAFETY: the driver writes only to `can`.
        unsafe { cu!(cuDeviceCanAccessPeer(&mut can, peer.device, self.driver.context.device)) }?;
        Ok(Some(can != 0))
    }

    fn allow_peer(&self, peer: usize) -> DriverResult<()> {
        // Every device reaches portable and managed memory already.
        if self.kind != MemoryKind::Device || peer == self.driver.context.ordinal {
            return Ok(());
        }
        let peer = self.driver.library.contexts.get(peer).ok_or_else(|| {
            DriverError::unsupported("cuCtxEnablePeerAccess", "there is no such device")
        })?;
        let owner = self.driver.context.primary()?;
        // SAFETY: primary contexts are never released.
        let enable = || unsafe {
            cu!(cuCtxEnablePeerAccess(owner, 0) unless CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        };
        peer.enter_relaxed(enable).map(drop)
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.shareable.then_some(&self.driver)
    }
}
