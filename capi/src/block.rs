//! Allocating and freeing.

use std::ffi::c_void;

use streampool::{DevicePtr, Error, Request, Result};

use crate::args::{cleared, need, read_struct};
use crate::device::streampool_device_t;
use crate::lookup::with_pool_of;
use crate::pool::streampool_pool_t;
use crate::queue::streampool_queue_t;
use crate::status::{
    Outcome, STREAMPOOL_FORKED, STREAMPOOL_SHUT_DOWN, boundary, status_of, streampool_status_t,
};

/// Allocates `size` bytes, for work put on `queue` from now on and for queues that are ordered
/// after that. Does not wait for the device, but for a last attempt before running out of memory.
/// Size 0 gives a null pointer, and so does a failure. A null `pool` is the default pool of device
/// memory on the queue's device.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_alloc(
    pool: Option<&streampool_pool_t>,
    queue: Option<&streampool_queue_t>,
    size: usize,
    ptr: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let ptr = cleared(ptr);
        need!(queue, ptr);
        let pool = streampool_pool_t::or_default(pool, queue.device)?;
        *ptr = pool.alloc_raw(queue.on(), size)?.as_ptr();
        Ok(())
    })
}

/// Frees a block of any pool of the queue's back end, after the work already on `queue` and after
/// the block's declared uses. Does not wait. A null `ptr` does nothing.
///
/// `queue` must be ordered after the allocation, and after all undeclared work on the block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_free(
    queue: Option<&streampool_queue_t>,
    ptr: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(queue);
        // SAFETY: the caller's promises.
        Ok(unsafe { free(queue, ptr) }?)
    })
}

#[inline(always)]
pub(crate) unsafe fn free(queue: &streampool_queue_t, ptr: *mut c_void) -> Result<()> {
    let ptr = DevicePtr::from_ptr(ptr);
    // SAFETY: the caller's promises.
    unless_too_late(with_pool_of(
        queue.device,
        ptr,
        #[inline(always)]
        |pool| unsafe { pool.free_raw(queue.on(), ptr) },
    ))
}

/// In a forked child, or once the driver has shut down, there is nothing left to free.
#[inline(always)]
pub(crate) fn unless_too_late(freed: Result<()>) -> Result<()> {
    #[cold]
    fn excuse(error: Error) -> Result<()> {
        let late = matches!(status_of(&error), STREAMPOOL_FORKED | STREAMPOOL_SHUT_DOWN);
        if late { Ok(()) } else { Err(error) }
    }
    freed.or_else(excuse)
}

/// What to allocate.
#[repr(C)]
pub struct streampool_request_t {
    /// The size of this struct.
    pub struct_size: usize,
    /// The bytes wanted.
    pub size: usize,
    /// A power of two, or 0 for the pool's alignment.
    pub alignment: usize,
    /// Fill the block with zeros in queue order, whether it is new or reused.
    pub zeroed: bool,
    /// Give the block zeroed pages or a slab of its own, so that an export shows no other block.
    pub isolated: bool,
}

pub(crate) unsafe fn request_from_c(request: *const streampool_request_t) -> Outcome<Request> {
    // SAFETY: the caller passes such a struct.
    let theirs = unsafe { read_struct(request, "request") }?;
    let ours = Request::new(theirs.size).alignment(theirs.alignment.max(1));
    let ours = if theirs.isolated { ours.isolated() } else { ours };
    Ok(if theirs.zeroed { ours.zeroed() } else { ours })
}

/// As `streampool_alloc`, with more than a size to ask for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_alloc_with(
    pool: Option<&streampool_pool_t>,
    queue: Option<&streampool_queue_t>,
    request: *const streampool_request_t,
    ptr: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let ptr = cleared(ptr);
        need!(queue, ptr);
        let pool = streampool_pool_t::or_default(pool, queue.device)?;
        // SAFETY: the caller passes such a struct.
        *ptr = pool.alloc_raw(queue.on(), unsafe { request_from_c(request) }?)?.as_ptr();
        Ok(())
    })
}

/// As `streampool_alloc` on a bare stream of the pool's device, with no handle to make.
/// `alignment` is a power of two, or 0 for the pool's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_alloc_bare(
    pool: Option<&streampool_pool_t>,
    stream: *mut c_void,
    size: usize,
    alignment: usize,
    ptr: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let ptr = cleared(ptr);
        need!(pool, ptr);
        // SAFETY: the caller's stream is alive for this call.
        let queue = unsafe { streampool_queue_t::bare(pool.device, stream) };
        let request = Request::new(size).alignment(alignment.max(1));
        *ptr = pool.pool.alloc_raw(queue.on(), request)?.as_ptr();
        Ok(())
    })
}

/// As `streampool_free` on a bare stream of `device`, with no handle to make.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_free_bare(
    device: Option<&streampool_device_t>,
    stream: *mut c_void,
    ptr: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        // SAFETY: the caller's stream is alive for this call, and it keeps a free's promises.
        Ok(unsafe { free(&streampool_queue_t::bare(device.forever(), stream), ptr) }?)
    })
}

/// Frees a block that any queue can have at once, but for its declared uses and graphs. Its queue
/// must have passed the allocation, and all undeclared work on it must have finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_free_idle(
    device: Option<&streampool_device_t>,
    ptr: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        let ptr = DevicePtr::from_ptr(ptr);
        // SAFETY: the caller's promises.
        let freed = with_pool_of(device.forever(), ptr, |pool| unsafe { pool.free_idle(ptr) });
        Ok(unless_too_late(freed)?)
    })
}

/// Declares that `queue`, of any device of the back end, uses the block that holds `ptr`. The
/// block's free then also waits for that queue: for its work up to the free if it is registered,
/// and up to now if it is bare. A null `ptr` does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_record_use(
    queue: Option<&streampool_queue_t>,
    ptr: *const c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(queue);
        Ok(record_use(queue, ptr)?)
    })
}

pub(crate) fn record_use(queue: &streampool_queue_t, ptr: *const c_void) -> Result<()> {
    let ptr = DevicePtr::from_ptr(ptr);
    with_pool_of(queue.device, ptr, |pool| pool.record_use(queue.on(), ptr))
}
