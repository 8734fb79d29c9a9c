//! Pages through CUDA's virtual memory calls.

use std::ffi::c_uint;
use std::mem::offset_of;
use std::ptr::from_ref;

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationProp,
    CUmemAllocationType, CUmemGenericAllocationHandle,
};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverResult, Pages, RawPage};

use crate::driver::{Attribute, CudaDriver, address};
use crate::library::Location;
use crate::status::cu;

/// `CUmemAllocationProp`, with our [`Location`].
#[repr(C)]
struct Properties {
    kind: CUmemAllocationType,
    handle_types: c_uint,
    location: Location,
    win32_metadata: usize,
    compression: u8,
    rdma_capable: u8,
    usage: u16,
    reserved: [u8; 4],
}

/// `CUmemAccessDesc`, with our [`Location`].
#[repr(C)]
struct Access(Location, CUmemAccess_flags);

const _: () = {
    assert!(size_of::<Properties>() == size_of::<CUmemAllocationProp>());
    assert!(offset_of!(Properties, location) == offset_of!(CUmemAllocationProp, location));
    assert!(offset_of!(Properties, compression) == offset_of!(CUmemAllocationProp, allocFlags));
    assert!(size_of::<Access>() == size_of::<CUmemAccessDesc>());
};

pub(crate) struct CudaPages {
    driver: CudaDriver,
    properties: Properties,
    /// Where pinned host pages live, which must be granted access like any device.
    host: Option<Location>,
    granularity: usize,
}

impl CudaPages {
    pub(crate) fn on_device(driver: CudaDriver) -> DriverResult<Option<Self>> {
        let rdma = driver.attribute(Attribute::RdmaWithVirtualMemory)? != 0;
        let supported = driver.attribute(Attribute::VirtualMemory)? != 0;
        supported.then(|| Self::new(driver, None, rdma)).transpose()
    }

    /// Pinned pages on the NUMA node nearest to the device.
    pub(crate) fn on_host(driver: CudaDriver) -> DriverResult<Option<Self>> {
        // The id is -1 on a machine without NUMA, where the driver wants 0.
        let node = Location::numa_node(driver.attribute(Attribute::HostNumaId)?.max(0));
        let supported = driver.attribute(Attribute::HostNumaVirtualMemory)? != 0;
        supported.then(|| Self::new(driver, Some(node), false)).transpose()
    }

    fn new(driver: CudaDriver, host: Option<Location>, rdma: bool) -> DriverResult<Self> {
        let properties = Properties {
            kind: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: 0,
            location: host.unwrap_or(Location::device(driver.context.ordinal)),
            win32_metadata: 0,
            compression: 0,
            rdma_capable: rdma.into(),
            usage: 0,
            reserved: [0; 4],
        };
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut granularity = 0;
        // SAFETY: the properties have the driver's layout.
        driver.context.enter(|| unsafe {
            let properties = from_ref(&properties).cast();
            cu!(cuMemGetAllocationGranularity(&mut granularity, properties, minimum))
        })?;
        Ok(Self { driver, properties, host, granularity })
    }

    fn call(&self, call: impl FnOnce() -> DriverResult<()>) -> DriverResult<()> {
        self.driver.context.enter_relaxed(call)
    }
}

fn handle(page: RawPage) -> CUmemGenericAllocationHandle {
    page.0 as CUmemGenericAllocationHandle
}

// SAFETY: each method is one driver call with the same rules.
unsafe impl Pages for CudaPages {
    fn granularity(&self) -> usize {
        self.granularity
    }

    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        let mut base = 0;
        // SAFETY: the driver writes only to `base`.
        self.call(|| unsafe { cu!(cuMemAddressReserve(&mut base, size, self.granularity, 0, 0)) })?;
        Ok(DevicePtr::new(base as usize))
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the range is a whole reservation, with nothing mapped.
        self.call(|| unsafe { cu!(cuMemAddressFree(address(base), size)) })
    }

    fn create(&self, size: usize) -> DriverResult<RawPage> {
        let (mut page, properties) = (0, from_ref(&self.properties).cast());
        // SAFETY: the properties have the driver's layout.
        self.call(|| unsafe { cu!(cuMemCreate(&mut page, size, properties, 0)) })?;
        Ok(RawPage(page as usize))
    }

    unsafe fn release(&self, page: RawPage, _size: usize) -> DriverResult<()> {
        // SAFETY: the page is live.
        self.call(|| unsafe { cu!(cuMemRelease(handle(page))) })
    }

    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()> {
        // SAFETY: the page is live, and the range is reserved with nothing mapped.
        self.call(|| unsafe { cu!(cuMemMap(address(at), size, 0, handle(page), 0)) })
    }

    unsafe fn grant(&self, at: DevicePtr, size: usize, peers: &[usize]) -> DriverResult<()> {
        let own = self.driver.context.ordinal;
        let devices = peers.iter().copied().filter(|&peer| peer != own).chain([own]);
        let access: Vec<_> = (devices.map(Location::device).chain(self.host))
            .map(|who| Access(who, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE))
            .collect();
        let (list, count) = (access.as_ptr().cast(), access.len());
        // SAFETY: the range is wholly mapped, and the list has the driver's layout.
        self.call(|| unsafe { cu!(cuMemSetAccess(address(at), size, list, count)) })
    }

    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the range is one mapping, which no work can still touch.
        self.call(|| unsafe { cu!(cuMemUnmap(address(at), size)) })
    }
}
