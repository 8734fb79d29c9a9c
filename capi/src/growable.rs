//! Blocks that grow and shrink in place.

use std::ffi::c_void;

use streampool::DevicePtr;

use crate::args::{cleared, need};
use crate::lookup::pool_of;
use crate::pool::streampool_pool_t;
use crate::queue::streampool_queue_t;
use crate::status::{boundary, streampool_status_t};

/// Makes a block of size 0 that `streampool_resize` can take up to `capacity`, with no copy and no
/// change of address. The capacity takes only addresses. It is freed as any other block. The pool
/// must be on pages.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_alloc_growable(
    pool: Option<&streampool_pool_t>,
    queue: Option<&streampool_queue_t>,
    capacity: usize,
    ptr: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let ptr = cleared(ptr);
        need!(pool, queue, ptr);
        *ptr = pool.pool.alloc_growable_raw(queue.on(), capacity)?.as_ptr();
        Ok(())
    })
}

/// Grows or shrinks a growable block in the order of `queue`, and does not wait. The bytes that stay
/// keep their values, and new ones have any. After a failure it has its old size.
///
/// `queue` must be ordered after the last resize, and as for a free of the bytes that go.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_resize(
    queue: Option<&streampool_queue_t>,
    ptr: *mut c_void,
    size: usize,
) -> streampool_status_t {
    boundary(|| {
        need!(queue);
        let ptr = DevicePtr::from_ptr(ptr);
        // SAFETY: the caller's promises.
        Ok(unsafe { pool_of(queue.device, ptr)?.resize_raw(queue.on(), ptr, size) }?)
    })
}
