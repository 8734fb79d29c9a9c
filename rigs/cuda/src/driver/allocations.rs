//! The rarer ways to allocate, what an allocation remembers, and its end with its context.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
use streampool_pool::MemoryKind;
use streampool_pool::backend::{Driver, RawEvent};

use super::contexts::{current, primary};
use super::devices::ordinal;
use super::slabs::{Kind, Place, Slab, alloc};
use super::state::*;

const TEXTURE_ALIGNMENT: usize = 512;
const DEVICEMAP: c_uint = 2;

#[derive(Clone, Copy, Default)]
pub struct Details {
    pub id: usize,
    /// The memory pool that it came from, or 0.
    pub pool: usize,
    pub in_graph: bool,
    pub host_flags: c_uint,
    pub sync_memops: bool,
}

impl Details {
    pub fn new(id: usize) -> Self {
        Self { id, ..Self::default() }
    }
}

/// Frees a slab that no work can touch.
pub unsafe fn release(base: usize) -> Outcome {
    let mut tables = tables();
    let slab = tables.slabs.remove(&base).ok_or(Failure::Finding("it was freed twice"))?;
    tables.give_back(Slab::place(slab.kind, slab.context), slab.size);
    Ok(MACHINE.provider(slab.context.device, MemoryKind::Device).free(slab.simulated, slab.size)?)
}

/// Frees a context's memory. What came from a memory pool belongs to no context.
pub unsafe fn free_all(context: usize) -> Outcome {
    let own: Vec<_> = (tables().slabs.iter())
        .filter(|(_, slab)| slab.context.family == context && slab.details.pool == 0)
        .map(|(&base, slab)| (base, slab.context.device))
        .collect();
    own.into_iter().try_for_each(|(base, device)| {
        sim().drain(device)?;
        release(base)
    })
}

/// One set serves all contexts, since the rig acts on none of them.
static CONTEXT_FLAGS: AtomicU32 = AtomicU32::new(0);

api! {
    fn cuMemAllocPitch_v2(
        ptr: *mut usize,
        pitch: *mut usize,
        width: usize,
        height: usize,
        element: c_uint,
    ) {
        require([4, 8, 16].contains(&element), "an element has 4, 8 or 16 bytes")?;
        *pitch = width.next_multiple_of(TEXTURE_ALIGNMENT);
        *ptr = alloc(Kind::Device, *pitch * height)?;
    }

    fn cuMemAllocHost_v2(ptr: *mut usize, size: usize) {
        *ptr = alloc(Kind::Pinned, size)?
    }

    fn cuMemHostGetFlags(flags: *mut c_uint, ptr: usize) {
        let tables = tables();
        let slab = tables.slab_at(ptr).map(|(_, slab)| slab);
        let pinned = slab.filter(|it| Slab::place(it.kind, it.context) == Some(Place::Host));
        *flags = pinned.ok_or(status(CUDA_ERROR_INVALID_VALUE))?.details.host_flags | DEVICEMAP;
    }

    fn cuPointerSetAttribute(value: *const c_uint, attribute: c_uint, ptr: usize) {
        require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS as c_uint, "that cannot be set")?;
        let mut tables = tables();
        if tables.mapping_at(ptr).is_some() {
            return Err(status(CUDA_ERROR_NOT_SUPPORTED));
        }
        let (base, _) = tables.slab_at(ptr).ok_or(status(CUDA_ERROR_INVALID_VALUE))?;
        tables.slabs.entry(base).and_modify(|slab| slab.details.sync_memops = *value != 0);
    }

    // Libraries try this on memory of any sort.
    fn cuMemRetainAllocationHandle(_handle: *mut usize, ptr: usize) {
        require(tables().mapping_at(ptr).is_none(), "the rig counts no references to a page")?;
        Err(status(CUDA_ERROR_INVALID_VALUE))?
    }

    fn cuCtxGetFlags(flags: *mut c_uint) {
        *flags = current().map(|_| CONTEXT_FLAGS.load(SeqCst))?
    }

    fn cuCtxSetFlags(flags: c_uint) {
        current().map(|_| CONTEXT_FLAGS.store(flags, SeqCst))?
    }

    // Pages and their mappings outlive it.
    fn cuDevicePrimaryCtxReset_v2(device: c_int) {
        let device = ordinal(device)?;
        let context = primary(device);
        sim().drain(device)?;
        free_all(context)?;
        let Tables { streams, events, peers, .. } = &mut *tables();
        peers.retain(|&(user, owner)| user != context && owner != context);
        for (_, stream) in streams.extract_if(|_, it| it.context.family == context) {
            driver(device).destroy_queue(stream.raw)?;
        }
        for (event, _) in events.extract_if(|_, it| it.context.family == context) {
            driver(device).destroy_event(RawEvent(event))?;
        }
    }
}
