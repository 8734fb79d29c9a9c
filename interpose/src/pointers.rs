//! Questions about an address. The driver knows the page or slab under a block, and not the block.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use streampool_pool::{DevicePtr, MemoryKind};

use crate::blocks::{Block, Origin};
use crate::driver::{self, ask, within};
use crate::gpu::{Gpu, lock};
use crate::status::{INVALID_VALUE, Outcome};

const CONTEXT: c_uint = 1;
const SYNC_MEMOPS: c_uint = 6;
const BUFFER_ID: c_uint = 7;
const IS_LEGACY_IPC_CAPABLE: c_uint = 10;
const RANGE_START: c_uint = 11;
const RANGE_SIZE: c_uint = 12;
const ALLOWED_HANDLE_TYPES: c_uint = 14;
const MEMPOOL: c_uint = 17;

const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
const HOST_DEVICEMAP: c_uint = 2;
/// An address at which the driver has nothing.
const NOWHERE: usize = 1;

#[derive(Clone, Copy)]
struct Notes {
    id: u64,
    sync_memops: bool,
}

/// By address, for the blocks that have been asked about.
static NOTES: Mutex<BTreeMap<usize, Notes>> = Mutex::new(BTreeMap::new());

fn with_notes<T>(block: &Block, with: impl FnOnce(&mut Notes) -> T) -> T {
    // Far above the driver's own, which count from 1.
    static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 48);
    block.expect_notes();
    let new = || Notes { id: NEXT_ID.fetch_add(1, Relaxed), sync_memops: false };
    with(lock(&NOTES).entry(block.base).or_insert_with(new))
}

pub(crate) fn forget(base: usize) {
    lock(&NOTES).remove(&base);
}

/// The program's block at `ptr`, and the address to ask the driver about. Free memory must look as
/// if it had gone back to the driver.
pub(crate) fn resolve(ptr: usize) -> (Option<Block>, usize) {
    let block = Block::holding(ptr);
    if block.is_some() || !Gpu::is_pooled(ptr) {
        return (block, ptr);
    }
    let live = Gpu::started().find_map(|gpu| {
        let found = gpu.device.find(DevicePtr::new(ptr))?;
        (ptr - found.base.addr() < found.size && found.device == gpu.device).then_some((gpu, found))
    });
    let Some((gpu, found)) = live else { return (None, NOWHERE) };
    // A slab is the driver's own allocation, as a segment of PyTorch's allocator is.
    let is_on_pages = found.kind == MemoryKind::Device && !is_on_slab(ptr);
    (is_on_pages.then(|| Block::new(found.base, found.size, gpu, Origin::Direct)), ptr)
}

fn is_on_slab(ptr: usize) -> bool {
    let mut flag = 0u64;
    // SAFETY: the value is wide enough for a flag.
    unsafe { driver::cuPointerGetAttribute((&raw mut flag).cast(), IS_LEGACY_IPC_CAPABLE, ptr) }
        .is_ok_and(|()| flag != 0)
}

pub(crate) unsafe fn range(base: *mut usize, size: *mut usize, ptr: usize) -> Outcome {
    let (block, ptr) = resolve(ptr);
    driver::cuMemGetAddressRange_v2(base, size, ptr)?;
    for (to, value) in block.into_iter().flat_map(|it| [(base, it.base), (size, it.size)]) {
        if !to.is_null() {
            *to = value;
        }
    }
    Ok(())
}

/// Changes a value that the driver has written.
unsafe fn correct(block: &Block, attribute: c_uint, value: *mut c_void) {
    let word = |word: usize| value.cast::<usize>().write_unaligned(word);
    // Callers disagree on the width of a flag. The driver has written 0 or 1 in its own.
    let flag = |flag: bool| value.cast::<u8>().write(flag.into());
    match (attribute, block.origin) {
        (CONTEXT, _) => word(block.context().unwrap_or(0)),
        (RANGE_START, _) => word(block.base),
        (RANGE_SIZE, _) => word(block.size),
        (MEMPOOL, Origin::Ordered(usage)) => word(usage.pool),
        // Its free is not seen, so a note would outlive it.
        (BUFFER_ID | SYNC_MEMOPS, Origin::Direct) => {}
        (BUFFER_ID, _) => word(with_notes(block, |notes| notes.id) as usize),
        (SYNC_MEMOPS, _) => flag(with_notes(block, |notes| notes.sync_memops)),
        (IS_LEGACY_IPC_CAPABLE, origin) => {
            flag(matches!(origin, Origin::Plain(_) | Origin::Direct))
        }
        (ALLOWED_HANDLE_TYPES, _) => flag(false),
        _ => {}
    }
}

pub(crate) unsafe fn attribute(value: *mut c_void, attribute: c_uint, ptr: usize) -> Outcome {
    let (block, ptr) = resolve(ptr);
    match block {
        // Unlike the single call, this one does not fail for what pages lack.
        Some(_) if !value.is_null() && [CONTEXT, SYNC_MEMOPS, BUFFER_ID].contains(&attribute) => {
            driver::cuPointerGetAttributes(1, &attribute, &value, ptr)
        }
        _ => driver::cuPointerGetAttribute(value, attribute, ptr),
    }?;
    block.inspect(|block| correct(block, attribute, value));
    Ok(())
}

pub(crate) unsafe fn attributes(
    count: c_uint,
    attributes: *const c_uint,
    values: *const *mut c_void,
    ptr: usize,
) -> Outcome {
    let (block, ptr) = resolve(ptr);
    driver::cuPointerGetAttributes(count, attributes, values, ptr)?;
    if let Some(block) = block {
        (0..count as usize).for_each(|at| correct(&block, *attributes.add(at), *values.add(at)));
    }
    Ok(())
}

pub(crate) unsafe fn set_attribute(value: *const c_void, attribute: c_uint, ptr: usize) -> Outcome {
    let (block, ptr) = resolve(ptr);
    let Some(block) = block.filter(|_| attribute == SYNC_MEMOPS && !value.is_null()) else {
        return driver::cuPointerSetAttribute(value, attribute, ptr);
    };
    let wanted = *value.cast::<u8>() != 0;
    if wanted {
        // Pages have no such flag, but a context has one that covers all memory.
        within(block.context().unwrap_or(block.gpu.primary), || {
            driver::cuCtxSetFlags(ask(|to| driver::cuCtxGetFlags(to))? | CONTEXT_SYNC_MEMOPS)
        })?;
    }
    if !matches!(block.origin, Origin::Direct) {
        with_notes(&block, |notes| notes.sync_memops = wanted);
    }
    Ok(())
}

pub(crate) unsafe fn host_flags(flags: *mut c_uint, ptr: usize) -> Outcome {
    match resolve(ptr) {
        (Some(Block { origin: Origin::Pinned(asked), .. }), _) if !flags.is_null() => {
            // With unified addressing, the driver maps all pinned memory.
            *flags = asked | HOST_DEVICEMAP;
            Ok(())
        }
        (_, ptr) => driver::cuMemHostGetFlags(flags, ptr),
    }
}

/// The pool's pinned slabs are registered memory, which the program must not undo.
pub(crate) unsafe fn unregister(ptr: usize) -> Outcome {
    driver::cuMemHostUnregister(if Gpu::is_pooled(ptr) { NOWHERE } else { ptr })
}

/// Libraries call this to learn whether memory was mapped by hand, and then share the one page.
pub(crate) unsafe fn retain_page(page: *mut u64, ptr: usize) -> Outcome {
    match resolve(ptr) {
        (Some(_), _) => Err(INVALID_VALUE),
        (None, ptr) => driver::cuMemRetainAllocationHandle(page, ptr),
    }
}
