//! Device memory for other processes: pages as descriptors, and slabs as legacy IPC handles.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::without_provenance_mut;

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle, CUmemAllocationHandleType};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverResult, Extent, Parcel, RawPage, Sharing};

use crate::driver::{CudaDriver, address};
use crate::status::cu;

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`, which cudarc's releases declare in different ways.
pub(crate) const POSIX_FD: u32 = 1;
// SAFETY: it is a value of that type.
const FD: CUmemAllocationHandleType = unsafe { std::mem::transmute(POSIX_FD) };

// SAFETY: these are the driver's own exports and imports.
unsafe impl Sharing for CudaDriver {
    unsafe fn export(&self, extent: Extent, _size: usize) -> DriverResult<Parcel> {
        // SAFETY: the extent is live. The driver writes only to the local, and the descriptor that
        // it makes is ours.
        self.context.enter_relaxed(|| unsafe {
            match extent {
                Extent::Page(page) => {
                    let mut fd = -1;
                    cu!(cuMemExportToShareableHandle((&raw mut fd).cast(), page.0 as _, FD, 0))?;
                    Ok(Parcel::of_fd(OwnedFd::from_raw_fd(fd)))
                }
                Extent::Slab(ptr) => {
                    let mut bytes = [0; size_of::<CUipcMemHandle>()];
                    cu!(cuIpcGetMemHandle((&raw mut bytes).cast(), address(ptr)))?;
                    Ok(Parcel { fd: None, bytes })
                }
            }
        })
    }

    unsafe fn import_page(&self, parcel: Parcel<BorrowedFd>, _: usize) -> DriverResult<RawPage> {
        let fd = parcel.fd_for("cuMemImportFromShareableHandle")?.as_raw_fd();
        let (mut page, fd) = (0, without_provenance_mut(fd as usize));
        // SAFETY: the descriptor is open for this call, and the driver writes only to `page`.
        let import = || unsafe { cu!(cuMemImportFromShareableHandle(&mut page, fd, FD)) };
        self.context.enter_relaxed(import)?;
        Ok(RawPage(page as usize))
    }

    unsafe fn import_slab(&self, parcel: Parcel<BorrowedFd>, _: usize) -> DriverResult<DevicePtr> {
        let handle = CUipcMemHandle { reserved: parcel.bytes.map(|byte| byte as _) };
        let (mut base, flags) = (0, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as _);
        // SAFETY: the driver writes only to `base`.
        let open = || unsafe { cu!(cuIpcOpenMemHandle_v2(&mut base, handle, flags)) };
        self.context.enter_relaxed(open)?;
        Ok(DevicePtr::new(base as usize))
    }

    unsafe fn close_slab(&self, ptr: DevicePtr, _size: usize) -> DriverResult<()> {
        // SAFETY: the slab came from `import_slab`, and is no longer used.
        self.context.enter_relaxed(|| unsafe { cu!(cuIpcCloseMemHandle(address(ptr))) })
    }

    fn imports_from_peers(&self) -> bool {
        true
    }
}
