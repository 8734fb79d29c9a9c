//! Buffers over memory that was allocated elsewhere, or that is passed on as a bare pointer.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use streampool::{Buffer, DevicePtr};

use crate::args::{cleared, give, lend, need, take, write_struct};
use crate::block::unless_too_late;
use crate::device::streampool_device_t;
use crate::pool::{kind_for_c, streampool_kind_t};
use crate::queue::{ownership_from_c, streampool_ownership_t, streampool_queue_t};
use crate::status::{boundary, streampool_status_t};

/// A pool's block or another allocation of the driver's, which it frees if it owns it.
pub struct streampool_buffer_t {
    buffer: Buffer,
    device: &'static streampool_device_t,
}

/// Wraps the memory from `native` to its end. That may be a live block of any pool, or any
/// allocation that the driver knows, on any device of the queue's back end. To own it, pass its
/// first byte; after a failure it is still the caller's.
///
/// Earlier work on the memory must have finished, or be before this point on `queue`. A registered
/// queue is where the buffer is freed, and its stream must outlive the buffer. With any other, the
/// buffer is freed after all work then on the memory's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_buffer_wrap(
    queue: Option<&streampool_queue_t>,
    native: *mut c_void,
    ownership: MaybeUninit<streampool_ownership_t>,
    buffer: Option<&mut *mut streampool_buffer_t>,
) -> streampool_status_t {
    boundary(|| {
        let (buffer, native) = (cleared(buffer), std::ptr::NonNull::new(native));
        need!(queue, native, buffer);
        let (ptr, ownership) =
            (DevicePtr::from_ptr(native.as_ptr()), ownership_from_c(&ownership)?);
        // SAFETY: the caller's promises.
        let wrapped =
            unsafe { queue.device.device.wrap_buffer(ptr, ownership, queue.as_registered()) }?;
        let device = &queue.device.siblings()[wrapped.device().ordinal()];
        *buffer = give(streampool_buffer_t { buffer: wrapped, device });
        Ok(())
    })
}

/// What a buffer was found to be.
#[repr(C)]
pub struct streampool_buffer_info_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// Its address, which stays the buffer's.
    pub ptr: *mut c_void,
    /// The bytes from there to the end of the block or allocation.
    pub size: usize,
    /// The memory's device.
    pub device: *mut streampool_device_t,
    /// Where it lives.
    pub kind: streampool_kind_t,
}

/// Describes a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_buffer_info(
    buffer: Option<&streampool_buffer_t>,
    info: *mut streampool_buffer_info_t,
) -> streampool_status_t {
    boundary(|| {
        need!(buffer);
        let streampool_buffer_t { buffer, device } = buffer;
        let ours = streampool_buffer_info_t {
            struct_size: 0,
            ptr: buffer.ptr().as_ptr(),
            size: buffer.size(),
            device: lend(*device),
            kind: kind_for_c(buffer.kind()),
        };
        // SAFETY: the caller passes such a struct.
        unsafe { write_struct(info, "info", ours) }
    })
}

/// As `streampool_record_use`, for a registered queue and a buffer that need be in no pool.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_buffer_record_use(
    buffer: Option<&streampool_buffer_t>,
    queue: Option<&streampool_queue_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(buffer, queue);
        Ok(buffer.buffer.record_use(queue.registered()?)?)
    })
}

/// Destroys the handle, whatever the result, and frees the memory if the buffer owns it. A pool's
/// block is freed in queue order, with no wait. Other memory goes to the driver, after a wait for
/// its device and those of its declared uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_buffer_destroy(
    buffer: *mut streampool_buffer_t,
) -> streampool_status_t {
    // SAFETY: the handle came from `give`.
    boundary(|| Ok(unless_too_late(unsafe { take(buffer, "buffer") }?.buffer.free())?))
}
