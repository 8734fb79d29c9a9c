//! Allocations with no stream: plain, pitched and pinned.

use std::ffi::c_uint;

use streampool_pool::{Backing, Error, Misuse, On, Request};

use crate::blocks::{Block, Origin, free_foreign};
use crate::driver::{self, ask, within};
use crate::gpu::Gpu;
use crate::status::{INVALID_VALUE, OUT_OF_MEMORY, Outcome, say_once, status_of};
use crate::{captures, libraries, room};

/// What the driver rounds a row to, which is the alignment of a texture.
const PITCH: usize = 512;
/// `CU_MEMHOSTALLOC_PORTABLE` and `CU_MEMHOSTALLOC_DEVICEMAP`, which all of our pinned memory is.
const PINNED_FLAGS: c_uint = 3;

/// The device and context to allocate for, unless the call is the driver's. During a capture it is,
/// since the driver alone knows whether the thread's mode allows it.
unsafe fn place(ptr: *mut usize, size: usize) -> Outcome<Option<(&'static Gpu, usize)>> {
    let is_drivers =
        ptr.is_null() || size == 0 || captures::any_open() || libraries::is_excluded_caller();
    if is_drivers { Ok(None) } else { Gpu::current() }
}

/// Says whether the pool served it.
unsafe fn try_alloc(ptr: *mut usize, size: usize) -> Outcome<bool> {
    let Some((gpu, context)) = place(ptr, size)? else { return Ok(false) };
    // Pages belong to the device, but slabs to its primary context.
    if context != gpu.primary && gpu.pool.backing() != Backing::Pages {
        say_once!(
            "the pool is on slabs, so a context from cuCtxCreate keeps the driver's allocator"
        );
        return Ok(false);
    }
    let block = gpu.pool.alloc_raw(On::no_queue(), size).map_err(status_of)?;
    *ptr = Block::new(block, size, gpu, Origin::Plain(context)).insert();
    Ok(true)
}

pub(crate) unsafe fn alloc(ptr: *mut usize, size: usize) -> Outcome {
    match try_alloc(ptr, size)? {
        true => Ok(()),
        false => room::making_room(|| driver::cuMemAlloc_v2(ptr, size)),
    }
}

pub(crate) unsafe fn alloc_pitched(
    ptr: *mut usize,
    pitch: *mut usize,
    width: usize,
    height: usize,
    element: c_uint,
) -> Outcome {
    if let Some(row) = width.checked_next_multiple_of(PITCH)
        && let Some(size) = row.checked_mul(height)
        && matches!(element, 4 | 8 | 16)
        && !pitch.is_null()
        && try_alloc(ptr, size)?
    {
        *pitch = row;
        return Ok(());
    }
    room::making_room(|| driver::cuMemAllocPitch_v2(ptr, pitch, width, height, element))
}

pub(crate) unsafe fn alloc_pinned(
    ptr: *mut usize,
    size: usize,
    flags: c_uint,
    by_driver: impl Fn() -> Outcome,
) -> Outcome {
    match place(ptr, size)? {
        Some((gpu, context)) if context == gpu.primary && flags & !PINNED_FLAGS == 0 => {
            let request = Request::new(size);
            // Programs use pinned memory for direct I/O, which needs whole pages.
            // SAFETY: the call has no conditions.
            let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
            let request = if size < page { request } else { request.alignment(page) };
            let block = gpu.pinned()?.alloc_raw(On::no_queue(), request).map_err(status_of)?;
            *ptr = Block::new(block, size, gpu, Origin::Pinned(flags)).insert();
            Ok(())
        }
        _ => room::making_room(by_driver),
    }
}

pub(crate) unsafe fn free(ptr: usize) -> Outcome {
    match Block::starting_at(ptr) {
        None => free_foreign(ptr, || driver::cuMemFree_v2(ptr)),
        Some(block) if block.is_pinned() => Err(INVALID_VALUE),
        // The driver does not wait for one of these.
        Some(block @ Block { origin: Origin::Ordered(_), .. }) => {
            block.gpu.revive()?;
            block.free(|pool, ptr| pool.free_raw(On::no_queue(), ptr))
        }
        Some(block) => wait_and_free(block),
    }
}

pub(crate) unsafe fn free_pinned(ptr: usize) -> Outcome {
    match Block::starting_at(ptr) {
        None => free_foreign(ptr, || driver::cuMemFreeHost(ptr)),
        Some(block) if block.is_pinned() => wait_and_free(block),
        Some(_) => Err(INVALID_VALUE),
    }
}

pub(crate) unsafe fn wait_and_free(block: Block) -> Outcome {
    match wait_for_users(&block)? {
        true => block.free(|pool, ptr| pool.free_idle(ptr)),
        false => block.free(|pool, ptr| pool.free_raw(On::no_queue(), ptr)),
    }
}

/// Waits as the driver's free does, for all work that can reach the block. Says whether the pool
/// has seen that work finish.
pub(crate) unsafe fn wait_for_users(block: &Block) -> Outcome<bool> {
    let everywhere = block.is_pinned() || block.gpu.has_peers();
    for gpu in Gpu::started().filter(|&gpu| everywhere || std::ptr::eq(gpu, block.gpu)) {
        gpu.revive()?;
        match gpu.device.synchronize() {
            Err(Error::Misuse(Misuse::Capturing(_))) => return wait_in_capture().map(|()| false),
            waited => waited.map_err(status_of)?,
        }
    }
    if let Some(context) = block.context().filter(|&context| context != block.gpu.primary) {
        within(context, || driver::cuCtxSynchronize())?;
    }
    Ok(true)
}

/// Synchronising would end any capture. A free of the driver's own waits if the thread's mode
/// allows that, and otherwise fails as the program's would have.
unsafe fn wait_in_capture() -> Outcome {
    match ask(|to| driver::cuMemAlloc_v2(to, 1)) {
        Err(OUT_OF_MEMORY) => Ok(()),
        made => driver::cuMemFree_v2(made?),
    }
}
