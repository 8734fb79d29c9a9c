//! External memory: the extensions of descriptors, and the calls that only they need.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use streampool_level_zero::internal::sys::*;
use streampool_pool::backend::{Extent, Parcel, RawPage, Sharing};

use super::{Failure, Outcome, Rig, plain};

const DMA_BUF: u32 = ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF;

/// How an allocation or a page stands to other processes.
#[derive(Default)]
pub(super) enum External {
    #[default]
    Private,
    /// As on Intel's driver, it has one descriptor from its first export on.
    Exportable(Option<OwnedFd>),
    Imported(i32),
    /// An imported page, with the descriptor that is closed when the page is destroyed.
    Keeping {
        _fd: OwnedFd,
    },
}

impl External {
    /// Reads the `pNext` of a descriptor that makes memory.
    pub unsafe fn requested(next: *mut void) -> Outcome<Self> {
        let Some(desc) = next.cast::<ze_external_memory_export_desc_t>().as_ref() else {
            return Ok(Self::Private);
        };
        require!(desc.flags == DMA_BUF, "the test driver has only dma-bufs");
        if desc.stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC {
            return Ok(Self::Exportable(None));
        }
        plain(desc.stype, desc.pNext, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD)?;
        Ok(Self::Imported((*next.cast::<ze_external_memory_import_fd_t>()).fd))
    }

    pub unsafe fn parcel(&self) -> Option<Parcel<BorrowedFd<'_>>> {
        let Self::Imported(fd) = *self else { return None };
        Some(Parcel { fd: Some(BorrowedFd::borrow_raw(fd)), bytes: [0; 64] })
    }

    /// Takes over the descriptor of an import that has succeeded.
    pub unsafe fn take_descriptor(&mut self) -> Option<OwnedFd> {
        let Self::Imported(fd) = *self else { return None };
        *self = Self::Private;
        Some(OwnedFd::from_raw_fd(fd))
    }

    /// Answers the `pNext` of a query about this memory.
    pub unsafe fn export(
        &mut self,
        driver: &dyn Sharing,
        extent: Extent,
        next: *mut void,
    ) -> Outcome {
        let Some(out) = next.cast::<ze_external_memory_export_fd_t>().as_mut() else {
            return Ok(());
        };
        plain(out.stype, out.pNext, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD)?;
        require!(out.flags == DMA_BUF, "the test driver has only dma-bufs");
        let Self::Exportable(kept) = self else { return Err("it was not made exportable".into()) };
        if kept.is_none() {
            *kept = driver.export(extent, 0)?.fd;
        }
        out.fd = kept.as_ref().expect("the simulator gives a descriptor").as_raw_fd();
        Ok(())
    }
}

entry_points! {
    rig;

    fn zeDeviceGetExternalMemoryProperties(
        device: ze_device_handle_t, out: *mut ze_device_external_memory_properties_t,
    ) {
        rig.ordinal(device)?;
        plain((*out).stype, (*out).pNext, ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES)?;
        ((*out).memoryAllocationImportTypes, (*out).memoryAllocationExportTypes) = (DMA_BUF, DMA_BUF);
        Ok(())
    }

    fn zePhysicalMemGetProperties(
        context: ze_context_handle_t, handle: ze_physical_mem_handle_t,
        out: *mut ze_physical_mem_properties_t,
    ) {
        if !rig.config.closes_imports {
            return Err(Failure::Status(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE));
        }
        require!((*out).stype == ZE_STRUCTURE_TYPE_PHYSICAL_MEM_PROPERTIES, "the wrong stype");
        let mut state = rig.enter(context)?;
        let page = state.pages.get_mut(&handle).ok_or("no such page")?;
        require!(page.context == context, "the page is of another context");
        let extent = Extent::Page(RawPage(handle.0));
        page.external.export(&*rig.sim.driver(page.device), extent, (*out).pNext)
    }
}
