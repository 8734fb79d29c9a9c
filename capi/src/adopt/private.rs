//! The PyTorch layer's calls for its private pools. Like those in `framework.rs`, they are unlisted.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use streampool::DevicePtr;
use streampool::backend::RawQueue;
use streampool::internal::{PrivateId, PrivatePools, Supplier};

use crate::block::unless_too_late;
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

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct streampool_private_id_t(u64, u64);

impl From<PrivateId> for streampool_private_id_t {
    fn from((first, second): PrivateId) -> Self {
        Self(first, second)
    }
}

impl streampool_private_id_t {
    fn get(self) -> PrivateId {
        (self.0, self.1)
    }
}

#[repr(C)]
pub struct streampool_supplier_t {
    user: usize,
    alloc: extern "C" fn(usize, usize) -> *mut c_void,
    free: extern "C" fn(usize, *mut c_void),
    destroy: extern "C" fn(usize),
}

// SAFETY: the layer passes on what PyTorch's allocators give.
unsafe impl Supplier for streampool_supplier_t {
    fn alloc(&self, size: usize) -> Option<DevicePtr> {
        Some(DevicePtr::from_ptr((self.alloc)(self.user, size))).filter(|ptr| !ptr.is_null())
    }

    fn free(&self, slab: Range<usize>) {
        (self.free)(self.user, DevicePtr::new(slab.start).as_ptr());
    }
}

impl Drop for streampool_supplier_t {
    fn drop(&mut self) {
        (self.destroy)(self.user);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_create(
    pool: &streampool_pool_t,
    relieve: extern "C" fn(usize) -> bool,
    user: usize,
) -> *const PrivatePools {
    Arc::into_raw(PrivatePools::new(&pool.pool, move || relieve(user)))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_users(
    pools: &PrivatePools,
    id: streampool_private_id_t,
) -> usize {
    pools.users(id.get())
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_retain(
    pools: &PrivatePools,
    id: streampool_private_id_t,
    supplier: Option<&streampool_supplier_t>,
) -> streampool_status_t {
    let supplier = supplier.map(|it| Arc::new(streampool_supplier_t { ..*it }) as _);
    boundary(|| Ok(pools.retain(id.get(), supplier)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_release(
    pools: &PrivatePools,
    id: streampool_private_id_t,
    users: &mut usize,
) -> streampool_status_t {
    boundary(|| Ok(pools.release(id.get()).map(|left| *users = left)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_set_lends(
    pools: &PrivatePools,
    id: streampool_private_id_t,
    lends: bool,
) -> streampool_status_t {
    boundary(|| Ok(pools.set_lends(id.get(), lends)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_set_undivided(
    pools: &PrivatePools,
    id: streampool_private_id_t,
) -> streampool_status_t {
    boundary(|| Ok(pools.set_undivided(id.get())?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_set_allowed(
    pools: &PrivatePools,
    bytes: usize,
) -> streampool_status_t {
    boundary(|| Ok(pools.set_allowed(limit_from_c(bytes))?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_alloc(
    pools: &PrivatePools,
    id: streampool_private_id_t,
    stream: usize,
    size: usize,
    block: &mut streampool_span_t,
) -> streampool_status_t {
    boundary(|| Ok(pools.alloc(id.get(), RawQueue(stream), size).map(|it| *block = it.into())?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_borrow(
    pools: &PrivatePools,
    stream: usize,
    size: usize,
    id: &mut streampool_private_id_t,
    block: &mut streampool_span_t,
) -> streampool_status_t {
    boundary(|| {
        let (lender, found) = pools.borrow(RawQueue(stream), size)?.unwrap_or_default();
        (*id, *block) = (lender.into(), found.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_alloc_at(
    pools: &PrivatePools,
    id: streampool_private_id_t,
    stream: usize,
    block: streampool_span_t,
) -> streampool_status_t {
    boundary(|| Ok(pools.alloc_at(id.get(), RawQueue(stream), block.range())?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_record_use(
    pools: &PrivatePools,
    queue: &streampool_queue_t,
    ptr: *const c_void,
) -> streampool_status_t {
    boundary(|| Ok(pools.record_use(queue.on(), DevicePtr::from_ptr(ptr))?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_private_free(
    pools: &PrivatePools,
    id: streampool_private_id_t,
    ptr: *mut c_void,
) -> streampool_status_t {
    // SAFETY: the layer names the block's own pool, and PyTorch's rules are kept.
    boundary(|| Ok(unless_too_late(unsafe { pools.free(id.get(), DevicePtr::from_ptr(ptr)) })?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_shed(pools: &PrivatePools) -> streampool_status_t {
    boundary(|| Ok(pools.shed().map(drop)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_private_segments(
    pools: &PrivatePools,
    visit: extern "C" fn(*mut c_void, streampool_span_t, bool, streampool_private_id_t),
    user: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        for (segment, id) in pools.segments()? {
            visit(user, segment.range.into(), segment.small, id.unwrap_or_default().into());
        }
        Ok(())
    })
}
