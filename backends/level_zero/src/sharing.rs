//! Device memory for other processes, as dma-buf descriptors. Level Zero's own IPC handles are not
//! used, since opening one copies a descriptor out of the exporter, which needs the right to trace.

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{from_mut, null_mut};

use streampool_pool::DevicePtr;
use streampool_pool::backend::{
    DriverError, DriverResult, Extent, GateOpener, Pages, Parcel, RawPage, RawQueue, Sharing,
};

use crate::descriptors;
use crate::driver::{LevelZero, list};
use crate::memory::Memory;
use crate::status::{invalid, log_failure, output, present};
use crate::sys::*;

const DMA_BUF: u32 = ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF;

/// Calls `make` with the `pNext` of a descriptor, which asks for exportable memory if `shareable`.
pub(crate) fn exportable<T>(shareable: bool, make: impl FnOnce(*mut void) -> T) -> T {
    let mut desc = ze_external_memory_export_desc_t { flags: DMA_BUF, ..Default::default() };
    make(if shareable { from_mut(&mut desc).cast() } else { null_mut() })
}

fn import_of(fd: RawFd) -> ze_external_memory_import_fd_t {
    ze_external_memory_import_fd_t { flags: DMA_BUF, fd, ..Default::default() }
}

impl LevelZero {
    /// Whether the device both exports and imports dma-bufs.
    pub fn shares(&self) -> DriverResult<bool> {
        let (api, mut can) = (self.context.api, ze_device_external_memory_properties_t::default());
        // SAFETY: the device is live.
        present(unsafe {
            api.zeDeviceGetExternalMemoryProperties(self.hardware().handle, &raw mut can)
        })?;
        Ok(can.memoryAllocationExportTypes & can.memoryAllocationImportTypes & DMA_BUF != 0)
    }

    /// Makes the list wait for an event that the host signals.
    ///
    /// # Safety
    ///
    /// `queue` is live.
    pub unsafe fn close_gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        let (context, signal) = (self.context.clone(), self.context.signals.for_host()?);
        // SAFETY: the list is live.
        let waiting = unsafe { context.barrier(list(queue), Some(signal.clone())) };
        // SAFETY: the closure keeps the event and its context live, and no command signals it.
        let opener = move || unsafe { context.api.zeEventHostSignal(signal.event) };
        match waiting {
            Ok(_) => Ok(Box::new(opener)),
            Err(error) => {
                // An event is recycled only once it has fired.
                log_failure(opener());
                Err(error)
            }
        }
    }
}

// SAFETY: these are the driver's own exports and imports.
unsafe impl Sharing for Memory {
    unsafe fn export(&self, extent: Extent, _size: usize) -> DriverResult<Parcel> {
        let (api, context) = (self.device.context.api, self.device.context.handle);
        let mut export =
            ze_external_memory_export_fd_t { flags: DMA_BUF, fd: -1, ..Default::default() };
        let next = from_mut(&mut export).cast();
        // SAFETY: the extent is live, and was made exportable.
        unsafe {
            match extent {
                Extent::Page(page) => {
                    let mut out =
                        ze_physical_mem_properties_t { pNext: next, ..Default::default() };
                    api.zePhysicalMemGetProperties(
                        context,
                        ze_physical_mem_handle_t(page.0),
                        &raw mut out,
                    )?;
                }
                Extent::Slab(ptr) => {
                    let mut out =
                        ze_memory_allocation_properties_t { pNext: next, ..Default::default() };
                    api.zeMemGetAllocProperties(context, ptr.as_ptr(), &raw mut out, null_mut())?;
                }
            }
        }
        if export.fd < 0 {
            return Err(invalid("zeMemGetAllocProperties", "the driver gave no descriptor"));
        }
        // SAFETY: Intel's driver keeps one descriptor for the life of the memory, and gives it each
        // time, so it is copied and left open.
        descriptors::copy(unsafe { BorrowedFd::borrow_raw(export.fd) }).map(Parcel::of_fd)
    }

    unsafe fn import_page(&self, parcel: Parcel<BorrowedFd>, size: usize) -> DriverResult<RawPage> {
        const CALL: &str = "zePhysicalMemCreate";
        let pages =
            self.pages.as_ref().ok_or(DriverError::unsupported(CALL, "there are no pages"))?;
        descriptors::give(parcel.fd_for(CALL)?, |fd| {
            // It counts against the budget, as it takes up the device, and its release refunds it.
            let page = pages.create_with(size, from_mut(&mut import_of(fd)).cast())?;
            let (context, handle) = (&self.device.context, ze_physical_mem_handle_t(page.0));
            // Before release 26.18, Intel's driver ignores the descriptor and makes a fresh page.
            // It then also lacks this call.
            // SAFETY: the page is live, and nobody else has it.
            unsafe {
                let asked = context.api.zePhysicalMemGetProperties(
                    context.handle,
                    handle,
                    &mut Default::default(),
                );
                if present(asked) == Ok(false) {
                    pages.release(page, size)?;
                    return Err(DriverError::unsupported(CALL, "this driver cannot import pages"));
                }
            }
            Ok(page)
        })
    }

    unsafe fn import_slab(
        &self,
        parcel: Parcel<BorrowedFd>,
        size: usize,
    ) -> DriverResult<DevicePtr> {
        let (device, fd) = (&self.device, parcel.fd_for("zeMemAllocDevice")?);
        let (api, context) = (device.context.api, device.context.handle);
        // SAFETY: the device is one of the context's, and nothing uses the slab before it is returned.
        unsafe {
            let ptr = descriptors::offer(fd, |fd| {
                let mut import = import_of(fd);
                let desc = ze_device_mem_alloc_desc_t {
                    pNext: from_mut(&mut import).cast(),
                    ..Default::default()
                };
                output(|out| {
                    api.zeMemAllocDevice(context, &desc, size, 0, device.hardware().handle, out)
                })
            })?;
            let slab = DevicePtr::from_ptr(ptr);
            (device.make_resident(device.ordinal, slab, size).map(|()| slab))
                .inspect_err(|_| log_failure(api.zeMemFree(context, ptr)))
        }
    }

    unsafe fn close_slab(&self, ptr: DevicePtr, _size: usize) -> DriverResult<()> {
        // SAFETY: the caller gives up an idle slab from `import_slab`.
        unsafe { self.device.context.api.zeMemFree(self.device.context.handle, ptr.as_ptr()) }
    }
}
