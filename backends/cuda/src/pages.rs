//! Pages through CUDA's virtual memory calls.

use std::ffi::c_uint;
use std::mem::offset_of;
use std::ptr::from_ref;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
};
use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationProp,
    CUmemAllocationType, CUmemGenericAllocationHandle,
};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverResult, Pages, RawPage};

use crate::driver::{CudaDriver, address};
use crate::functions::Location;
use crate::sharing::POSIX_FD;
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
    granularity: usize,
}

impl CudaPages {
    /// Pages of device memory, if the device can map them, and export them if they are `shareable`.
    pub(crate) fn new(driver: CudaDriver, shareable: bool) -> DriverResult<Option<Self>> {
        if !driver.has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)?
            || shareable
                && !driver.has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?
        {
            return Ok(None);
        }
        let rdma = driver.has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        let properties = Properties {
            kind: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: if shareable { POSIX_FD } else { 0 },
            location: Location::device(driver.context.ordinal),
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
        Ok(Some(Self { driver, properties, granularity }))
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
        let access: Vec<_> = devices
            .map(Location::device)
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
