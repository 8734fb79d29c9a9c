//! Sending tensors, for the PyTorch layer alone. `framework.h` declares these calls.

use std::ffi::c_void;

use streampool::DevicePtr;
use streampool::internal::{GUEST_HANDLE_LEN, GuestExport, export_for_guest, open_for_guest};

use crate::args::need;
use crate::device::streampool_device_t;
use crate::lookup::pool_of;
use crate::status::{boundary, streampool_status_t};

#[repr(C)]
pub struct streampool_tensor_export_t {
    slab: *mut c_void,
    handle: [u8; GUEST_HANDLE_LEN],
}

const _: () = assert!(GUEST_HANDLE_LEN == 128, "the header has this figure");

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_export(
    device: Option<&streampool_device_t>,
    ptr: *mut c_void,
    export: Option<&mut streampool_tensor_export_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(device, export);
        let ptr = DevicePtr::from_ptr(ptr);
        // SAFETY: the block is PyTorch's, so no buffer owns it.
        match unsafe { export_for_guest(&pool_of(device, ptr)?, ptr) }? {
            GuestExport::Handle(bytes) => export.handle.copy_from_slice(&bytes),
            GuestExport::Slab(slab) => export.slab = DevicePtr::new(slab.start).as_ptr(),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_open(
    device: Option<&streampool_device_t>,
    handle: *const u8,
    size: usize,
    ptr: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        need!(device, ptr);
        // SAFETY: the layer passes that many bytes. PyTorch orders the hand-over, and its sender
        // keeps the block until the receiver has let go.
        let opened =
            unsafe { open_for_guest(&device.device, std::slice::from_raw_parts(handle, size)) };
        *ptr = opened?.as_ptr();
        Ok(())
    })
}
