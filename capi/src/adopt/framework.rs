//! Calls for the PyTorch layer alone, which ships with its copy of the library. They are declared in
//! `python/streampool/_torch/layer/framework.h`, and may change in any release.

use std::ffi::c_void;

use streampool::backend::{Identity, RawQueue};
use streampool::internal::{DeviceInternals, Guest, Library, PoolInternals, attribute};
use streampool::{DevicePtr, On};

use super::torch::pytorchs;
use crate::args::need;
use crate::block::unless_too_late;
use crate::device::streampool_device_t;
use crate::pool::streampool_pool_t;
use crate::queue::streampool_queue_t;
use crate::status::{boundary, streampool_status_t};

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
pub unsafe extern "C" fn streampool_framework_alloc(
    pool: &streampool_pool_t,
    queue: Option<&streampool_queue_t>,
    stream: *mut c_void,
    size: usize,
    ptr: &mut *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        let queue = queue.and_then(streampool_queue_t::as_registered);
        // SAFETY: the layer's stream is alive for this call.
        let on = queue.map_or_else(|| unsafe { pytorchs(pool.device, stream) }, On::queue);
        let block = pool.pool.alloc_raw(on, size)?;
        attribute(&pool.pool, queue, block, size, Library::PyTorch);
        *ptr = block.as_ptr();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_framework_free(
    pool: &streampool_pool_t,
    queue: Option<&streampool_queue_t>,
    stream: *mut c_void,
    ptr: *mut c_void,
) -> streampool_status_t {
    // SAFETY: the layer's stream is alive for this call, and PyTorch's rules are kept.
    boundary(|| unsafe {
        let on = queue.map_or_else(|| pytorchs(pool.device, stream), streampool_queue_t::on);
        Ok(unless_too_late(pool.pool.free_raw(on, DevicePtr::from_ptr(ptr)))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn streampool_framework_attribute(
    pool: &streampool_pool_t,
    ptr: *mut c_void,
    size: usize,
) -> streampool_status_t {
    boundary(|| {
        attribute(&pool.pool, None, DevicePtr::from_ptr(ptr), size, Library::PyTorch);
        Ok(())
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
pub extern "C" fn streampool_framework_prefer_private_slabs() {
    streampool::internal::expect_legacy_ipc();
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
