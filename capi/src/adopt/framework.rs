//! Calls for the PyTorch layer alone, which ships with its copy of the library. They are declared in
//! `python/streampool/_torch/layer/framework.h`, and may change in any release.

use std::ffi::c_void;
use std::ops::Range;

use streampool::DevicePtr;
use streampool::backend::RawQueue;
use streampool::internal::{Arena, PoolInternals};

use crate::args::{cleared, give, need, take};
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
    device: Option<&streampool_device_t>,
    undivided: bool,
    arena: Option<&mut *mut Arena>,
) -> streampool_status_t {
    boundary(|| {
        let arena = cleared(arena);
        need!(device, arena);
        *arena = give(Arena::new(&device.device, undivided));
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
