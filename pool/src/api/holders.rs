//! Asking who holds the memory, and the plug-ins' call that says who does.

use super::pool::Pool;
use super::queue::Queue;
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
