//! Pages through CUDA's virtual memory calls.

use std::ffi::c_uint;
use std::mem::offset_of;
use std::ptr::from_ref;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
};
use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationProp,
    CUmemAllocationType, CUmemGenericAllocationHandle,
};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverErrorKind, DriverResult, Pages, RawPage};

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

/// Whether pages are marked as fit for GPUDirect RDMA.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mark {
    Rdma,
    Plain,
}

/// The best sort of page that works on a device, or how the driver refused the plainest.
pub(crate) type Probed = DriverResult<Mark>;

pub(crate) struct CudaPages {
    driver: CudaDriver,
    shareable: bool,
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
        let mut pages = Self { driver, shareable, granularity: 0 };
        let properties = pages.properties(Mark::Plain);
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the properties have the driver's layout.
        driver.context.enter(|| unsafe {
            let properties = from_ref(&properties).cast();
            cu!(cuMemGetAllocationGranularity(&mut pages.granularity, properties, minimum))
        })?;
        match pages.working_mark() {
            Ok(Err(_)) => Ok(None),
            // A full device cannot be tried, so that waits for the first page.
            Err(error) if error.kind != DriverErrorKind::OutOfMemory => Err(error),
            _ => Ok(Some(pages)),
        }
    }

    fn properties(&self, mark: Mark) -> Properties {
        Properties {
            kind: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: if self.shareable { POSIX_FD } else { 0 },
            location: Location::device(self.driver.context.ordinal),
            win32_metadata: 0,
            compression: 0,
            rdma_capable: (mark == Mark::Rdma).into(),
            usage: 0,
            reserved: [0; 4],
        }
    }

    fn create_with(&self, size: usize, properties: Properties) -> DriverResult<RawPage> {
        let mut page = 0;
        // SAFETY: the properties have the driver's layout.
        self.call(|| unsafe {
            cu!(cuMemCreate(&mut page, size, from_ref(&properties).cast(), 0))
        })?;
        Ok(RawPage(page as usize))
    }

    fn create_marked(&self, size: usize, mark: Mark) -> DriverResult<RawPage> {
        self.create_with(size, self.properties(mark))
    }

    /// A device's attributes cannot be trusted: some drivers for WSL2 say that they have RDMA, and
    /// then refuse access to pages that are marked for it. So one page is tried, once.
    fn working_mark(&self) -> DriverResult<&'static Probed> {
        let known = &self.driver.context.probed[usize::from(self.shareable)];
        if let Some(probed) = known.get() {
            return Ok(probed);
        }
        let rdma = self.driver.has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        let mut probed = self.probe(if rdma { Mark::Rdma } else { Mark::Plain })?;
        if let (true, Err(refusal)) = (rdma, &probed) {
            log::info!("pages are not marked for RDMA, since {refusal}");
            probed = self.probe(Mark::Plain)?;
        }
        if let Err(refusal) = &probed {
            log::warn!("this GPU's pools cannot use pages, since {refusal}");
        }
        Ok(known.get_or_init(|| probed))
    }

    /// Makes, maps and opens one page, and undoes that. An error says nothing about such pages.
    fn probe(&self, mark: Mark) -> DriverResult<Probed> {
        let size = self.granularity;
        // SAFETY: the page and its addresses are ours alone, and each step taken is undone.
        let tried = self.create_marked(size, mark).and_then(|page| unsafe {
            let tried = self.reserve(size).and_then(|at| {
                let mapped = self.map(at, page, size);
                mapped
                    .and_then(|()| self.grant(at, size, &[]).and(self.unmap(at, size)))
                    .and(self.unreserve(at, size))
            });
            tried.and(self.release(page, size))
        });
        match tried {
            Ok(()) => Ok(Ok(mark)),
            Err(refusal) => match refusal.kind {
                DriverErrorKind::Other | DriverErrorKind::Unsupported => Ok(Err(refusal)),
                _ => Err(refusal),
            },
        }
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
        self.create_marked(size, self.working_mark()?.clone()?)
    }

    /// An integrated GPU's memory is the host's already.
    fn has_host_pages(&self) -> bool {
        self.driver.has(CU_DEVICE_ATTRIBUTE_INTEGRATED) == Ok(false)
    }

    fn create_on_host(&self, size: usize) -> DriverResult<RawPage> {
        // `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`, which is -1 on a machine that has only one node.
        const NEAREST_NODE: c_uint = 134;
        let location = Location::host_node(self.driver.attribute(NEAREST_NODE)?.max(0));
        self.create_with(
            size,
            Properties { location, handle_types: 0, ..self.properties(Mark::Plain) },
        )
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
