//! Exports, imports, and host functions.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::ptr::with_exposed_provenance;

use cubecl_hip_sys::*;
use streampool_pool::DevicePtr;
use streampool_pool::backend::{Driver, Extent, Natives, Parcel, RawPage, Sharing};

use crate::state::*;
use crate::streams::queue;

const POSIX_FD: c_uint = hipMemAllocationHandleType_hipMemHandleTypePosixFileDescriptor;

/// No descriptor is this high, and no address this low.
const DESCRIPTORS: usize = 1 << 24;

/// `hipMemImportFromShareableHandle` as it was before 7.1, when it took a descriptor's address.
pub unsafe extern "C" fn import_by_address(
    page: *mut usize,
    from: usize,
    how: c_uint,
) -> hipError_t {
    if from < DESCRIPTORS {
        return conclude("hipMemImportFromShareableHandle", || require(false, "not an address"));
    }
    hipMemImportFromShareableHandle(page, *with_exposed_provenance::<c_int>(from) as usize, how)
}

api! {
    fn hipMemExportToShareableHandle(fd: *mut c_int, page: usize, how: c_uint, flags: u64) {
        require(how == POSIX_FD && flags == 0, "bad type or flags")?;
        require(tables().exportable.contains(&page), "the page was not made for that")?;
        *fd = driver().export(Extent::Page(RawPage(page)), 0)?.fd.unwrap().into_raw_fd();
    }

    fn hipMemImportFromShareableHandle(page: *mut usize, fd: usize, how: c_uint) {
        require(how == POSIX_FD && fd < DESCRIPTORS, "not a descriptor")?;
        let parcel = Parcel { fd: Some(BorrowedFd::borrow_raw(fd as _)), bytes: [0; 64] };
        *page = driver().import_page(parcel, 0)?.0;
        let size = crate::sim().page_size(RawPage(*page)).unwrap();
        tables().pages.insert(*page, (current(), size));
    }

    fn hipIpcGetMemHandle(handle: *mut [u8; 64], ptr: DevicePtr) {
        *handle = driver().export(Extent::Slab(ptr), 0)?.bytes;
    }

    fn hipIpcOpenMemHandle(ptr: *mut DevicePtr, handle: hipIpcMemHandle_t, flags: c_uint) {
        require_relaxed()?;
        require(flags == hipIpcMemLazyEnablePeerAccess, "the one flag must be given")?;
        *ptr = driver().import_slab(Parcel { fd: None, bytes: handle.reserved.map(|it| it as _) }, 0)?;
    }

    fn hipIpcCloseMemHandle(ptr: DevicePtr) {
        require_relaxed()?;
        let slab = driver().query(ptr)?.ok_or(Failure::Finding("not an allocation"))?;
        driver().close_slab(ptr, slab.size)?;
    }

    // The function starts at once here, but the stream passes it only when it has returned.
    fn hipLaunchHostFunc(stream: usize, function: unsafe extern "C" fn(*mut c_void), data: usize) {
        let opener = driver().gate(queue(stream)?)?;
        std::thread::spawn(move || {
            function(data as _);
            opener()
        });
    }
}
