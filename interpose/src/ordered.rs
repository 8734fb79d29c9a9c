//! Stream-ordered allocations and frees.
//!
//! In a capture they are the driver's, since programs can see and edit its memory nodes.

use std::sync::OnceLock;

use streampool_pool::internal::{Library, attribute};

use crate::blocks::{Block, Origin, free_foreign};
use crate::status::{INVALID_VALUE, Outcome, status_of};
use crate::streams::{Purpose, Route};
use crate::{captures, driver, libraries, room};

static CALLER: OnceLock<Library> = OnceLock::new();

/// From now on, these blocks are put down to `library` and to the interpreter's line.
pub fn attribute_ordered_blocks(library: Library) {
    CALLER.get_or_init(|| library);
}

#[inline]
pub(crate) unsafe fn alloc(
    ptr: *mut usize,
    size: usize,
    pool: Option<usize>,
    stream: usize,
) -> Outcome {
    let is_drivers = ptr.is_null()
        || size == 0
        || captures::involve(stream)
        || libraries::any_named() && libraries::is_excluded_caller();
    if !is_drivers
        && let Some(route) = Route::find(stream, Purpose::Alloc(pool))?
        && let Some(usage) = route.usage
    {
        let block = route.gpu.pool.alloc_raw(route.on(), size).map_err(status_of)?;
        CALLER.get().inspect(|&&library| attribute(&route.gpu.pool, None, block, size, library));
        *ptr = Block::new(block, size, route.gpu, Origin::Ordered(usage)).insert();
        return Ok(());
    }
    room::making_room(|| match pool {
        Some(pool) => driver::cuMemAllocFromPoolAsync(ptr, size, pool, stream),
        None => driver::cuMemAllocAsync(ptr, size, stream),
    })
}

#[inline]
pub(crate) unsafe fn free(ptr: usize, stream: usize) -> Outcome {
    // A graph can free only what a graph has allocated, so the driver refuses our blocks.
    if captures::involve(stream) {
        return driver::cuMemFreeAsync(ptr, stream);
    }
    let Some(block) = Block::remove(ptr) else {
        return free_foreign(ptr, || driver::cuMemFreeAsync(ptr, stream));
    };
    let route = match block.is_pinned() {
        true => Err(INVALID_VALUE),
        false => Route::find(stream, Purpose::Free),
    };
    let keep = |_: &_| _ = block.insert();
    match route.inspect_err(keep)? {
        Some(route) => block.release(|pool, ptr| pool.free_raw(route.on(), ptr)),
        None => {
            driver::cuStreamSynchronize(stream).inspect_err(keep)?;
            block.release(|pool, ptr| pool.free_idle(ptr))
        }
    }
}
