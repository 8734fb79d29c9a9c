//! Calls for the PyTorch layer alone, which ships with its copy of the library. They are declared in
//! `python/streampool/_torch/layer/framework.h`, and may change in any release.

use std::ffi::c_void;
use std::ops::Range;

use streampool::DevicePtr;
use streampool::backend::{Identity, RawQueue};
use streampool::internal::{Arena, DeviceInternals, Guest, PoolInternals};

use super::torch::pytorchs;
use crate::args::{cleared, give, need, take};
use crate::block::unless_too_late;
use crate::device::streampool_device_t;
use crate::pool::{limit_from_c, streampool_pool_t};
use crate::queue::streampool_queue_t;
use crate::status::{boundary, streampool_status_t};

#[repr(C)]
pub struct streampool_span_t {
    base: usize,
    size: usize,
}

impl From<Range<usize>> for streampool_span_t {
    fn from(range: Range<usize>) -> Self {
        Self { base: range.start, size: range.len() }
    }
}

impl streampool_span_t {
    fn range(&self) -> Range<usize> {
        self.base..self.base.saturating_add(self.size)
    }
}

/// The layer's numbers for streams that have no id of their own.
const UNKNOWN: u64 = 0;
const LEGACY: u64 = u64::MAX;

#[repr(C)]
pub struct streampool_stream_state_t {
    id: u64,
    capturing: bool,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_stream_state(
    device: &streampool_device_t,
    stream: *mut c_void,
) -> streampool_stream_state_t {
    // SAFETY: the layer's stream is alive for this call.
    let (id, capturing) =
        match unsafe { device.device.identify(RawQueue(stream.expose_provenance())) } {
            Ok(Some(Identity::Unique(id))) => (id, false),
            Ok(Some(Identity::Legacy)) => (LEGACY, false),
            Ok(Some(_)) => (UNKNOWN, false),
            // The driver answers nothing about a stream whose capture has failed.
            Ok(None) | Err(_) => (UNKNOWN, true),
        };
    streampool_stream_state_t { id, capturing }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_alloc_bare(
    pool: Option<&streampool_pool_t>,
    stream: *mut c_void,
    size: usize,
    ptr: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        need!(pool, ptr);
        // SAFETY: the layer's stream is alive for this call.
        let on = unsafe { pytorchs(pool.device, stream) };
        *ptr = pool.pool.alloc_raw(on, size)?.as_ptr();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_free_bare(
    pool: Option<&streampool_pool_t>,
    stream: *mut c_void,
    ptr: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        let ptr = DevicePtr::from_ptr(ptr);
        // SAFETY: the layer's stream is alive for this call, and PyTorch's rules are kept.
        Ok(unless_too_late(unsafe { pool.pool.free_raw(pytorchs(pool.device, stream), ptr) })?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_free_absent(
    pool: Option<&streampool_pool_t>,
    stream_id: u64,
    ptr: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        let stream = match stream_id {
            UNKNOWN => Identity::Unknown,
            LEGACY => Identity::Legacy,
            id => Identity::Unique(id),
        };
        let on = pool.device.device.absent_stream(&stream, Guest::PyTorch);
        // SAFETY: the block was allocated on that stream, and PyTorch's rules are kept.
        Ok(unless_too_late(unsafe { pool.pool.free_raw(on, DevicePtr::from_ptr(ptr)) })?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_empty_cache(
    pool: Option<&streampool_pool_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        Ok(pool.pool.empty_cache()?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_release_excess(
    pool: Option<&streampool_pool_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        Ok(pool.pool.release_excess()?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_segments(
    pool: Option<&streampool_pool_t>,
    visit: Option<unsafe extern "C" fn(*mut c_void, streampool_span_t, bool)>,
    user: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(pool, visit);
        for (segment, small) in pool.pool.segments()? {
            // SAFETY: the caller's function takes its own pointer.
            unsafe { visit(user, segment.into(), small) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_limit_growth(
    pool: Option<&streampool_pool_t>,
    limit: usize,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        Ok(pool.pool.limit_growth(limit_from_c(limit))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_arena_create(
    pool: Option<&streampool_pool_t>,
    foreign: bool,
    undivided: bool,
    arena: Option<&mut *mut Arena>,
) -> streampool_status_t {
    boundary(|| {
        let arena = cleared(arena);
        need!(pool, arena);
        *arena = give(match foreign {
            true => Arena::new(&pool.device.device, undivided),
            false => pool.pool.arena(undivided),
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_arena_destroy(
    arena: *mut Arena,
) -> streampool_status_t {
    // SAFETY: the handle came from `give`.
    boundary(|| unsafe { take(arena, "arena") }.map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_arena_alloc(
    arena: Option<&mut Arena>,
    stream: *mut c_void,
    size: usize,
    block: Option<&mut streampool_span_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(arena, block);
        let found = arena.alloc(RawQueue(stream.addr()), size)?;
        *block = found.unwrap_or_else(|| 0..arena.slab_size(size)).into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_arena_add_slab(
    arena: Option<&mut Arena>,
    stream: *mut c_void,
    request: usize,
    slab: streampool_span_t,
) -> streampool_status_t {
    boundary(|| {
        need!(arena);
        arena.add_slab(RawQueue(stream.addr()), request, slab.range());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_arena_take_empty_slab(
    arena: Option<&mut Arena>,
    slab: Option<&mut streampool_span_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(arena, slab);
        *slab = arena.take_empty_slab().unwrap_or(0..0).into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_arena_alloc_at(
    arena: Option<&mut Arena>,
    block: streampool_span_t,
) -> streampool_status_t {
    boundary(|| {
        need!(arena);
        Ok(arena.alloc_at(block.range())?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_arena_record_use(
    arena: Option<&mut Arena>,
    queue: Option<&streampool_queue_t>,
    ptr: *const c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(arena, queue);
        Ok(arena.record_use(queue.on(), DevicePtr::from_ptr(ptr))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_arena_free(
    arena: Option<&mut Arena>,
    ptr: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(arena);
        Ok(arena.free(DevicePtr::from_ptr(ptr))?)
    })
}
