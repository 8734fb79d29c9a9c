//! Asking who holds the memory, and the plug-ins' calls that say who does.

use super::on::On;
use super::pool::Pool;
use super::queue::Queue;
use crate::backend::Identity;
use crate::base::{DevicePtr, Holders, Library};

impl Pool {
    /// Who holds its memory: by source line, library, tag and graph pool, and on the rest of the
    /// device. It asks the driver about the device, and waits for no work.
    pub fn holders(&self) -> Holders {
        self.core.enter(|| Ok(self.core.holders())).unwrap_or_default()
    }
}

/// Notes that `library` has just allocated the `size` bytes at `ptr` on this thread. It is quickest
/// if given the block's `queue`.
#[inline]
pub fn attribute(
    pool: &Pool,
    queue: Option<&Queue>,
    ptr: DevicePtr,
    size: usize,
    library: Library,
) {
    if !ptr.is_null() && !pool.core.link.is_forked() {
        pool.core.attribute_here(ptr, queue.map(Queue::home), size, library);
    }
}

/// Allocates and attributes a block on a guest's stream or the legacy one, if that needs no wait
/// and no work of the driver's. So an interpreter may keep its own lock.
#[inline]
pub fn try_alloc(
    pool: &Pool,
    on: On,
    size: usize,
    library: Library,
) -> Option<(DevicePtr, Identity)> {
    pool.core.try_alloc(on.bare_on(&pool.core.link)?, size, library)
}

/// Frees a block in the same way, and says whether it did.
///
/// # Safety
///
/// As for [`Pool::free_raw`].
#[inline]
pub unsafe fn try_free(pool: &Pool, on: On, ptr: DevicePtr) -> bool {
    on.bare_on(&pool.core.link).and_then(|bare| pool.core.try_free(bare, ptr)).is_some()
}
