//! The shapes that CUDA and HIP code already calls, on bare streams and the default pools.

use std::ffi::{c_int, c_void};

use streampool::{Backend, Error, MemoryKind, Misuse, Result};

use crate::args::{cleared, need};
use crate::block::free;
use crate::device::streampool_device_t;
use crate::native::current;
use crate::pool::streampool_pool_t;
use crate::queue::streampool_queue_t;
use crate::status::{Outcome, boundary, streampool_status_t};

/// cbindgen:ignore
mod exec;
/// cbindgen:ignore
mod framework;
/// cbindgen:ignore
mod private;
/// cbindgen:ignore
mod sharing;
pub mod torch;

/// Runs `call` on `stream` as one of `device`, or else of the device that it turns out to be on.
#[inline]
unsafe fn on_stream<T>(
    device: &'static streampool_device_t,
    stream: *mut c_void,
    call: impl Fn(&streampool_queue_t) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller's stream is alive for this call.
    let on = |device| call(&unsafe { streampool_queue_t::bare(device, stream) });
    match on(device) {
        Err(Error::Misuse(Misuse::WrongDevice { found, .. })) => on(device.sibling(found)?),
        result => result,
    }
}

#[inline]
fn alloc_from_default(queue: &streampool_queue_t, size: usize) -> Result<*mut c_void> {
    let pool = queue.device.default_pool(MemoryKind::Device)?;
    Ok(pool.pool.alloc_raw(queue.on(), size)?.as_ptr())
}

#[inline]
unsafe fn alloc_async(
    backend: Backend,
    ptr: Option<&mut *mut c_void>,
    size: usize,
    stream: *mut c_void,
) -> Outcome {
    let ptr = cleared(ptr);
    need!(ptr);
    // SAFETY: the caller's stream is alive for this call.
    *ptr = unsafe { on_stream(current(backend)?, stream, |on| alloc_from_default(on, size)) }?;
    Ok(())
}

#[inline]
unsafe fn free_async(backend: Backend, ptr: *mut c_void, stream: *mut c_void) -> Outcome {
    if ptr.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's stream is alive for this call, and it keeps a free's promises.
    let freed = current(backend).and_then(|d| unsafe { on_stream(d, stream, |on| free(on, ptr)) });
    Ok(crate::block::unless_too_late(freed)?)
}

/// As `cudaMallocAsync`, from the default pool of the stream's device; for a default stream, that
/// is the current device. `streampool_cuda.h` wraps it with CUDA's types and error codes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_cuda_alloc(
    ptr: Option<&mut *mut c_void>,
    size: usize,
    stream: *mut c_void,
) -> streampool_status_t {
    // SAFETY: the caller's promises.
    boundary(|| unsafe { alloc_async(Backend::Cuda, ptr, size, stream) })
}

/// As `cudaFreeAsync`, for a block of any of streampool's CUDA pools.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_cuda_free(
    ptr: *mut c_void,
    stream: *mut c_void,
) -> streampool_status_t {
    // SAFETY: the caller's promises.
    boundary(|| unsafe { free_async(Backend::Cuda, ptr, stream) })
}

/// As `hipMallocAsync`, from the default pool of the stream's device; for a default stream, that
/// is the current device. `streampool_hip.h` wraps it with HIP's types and error codes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_hip_alloc(
    ptr: Option<&mut *mut c_void>,
    size: usize,
    stream: *mut c_void,
) -> streampool_status_t {
    // SAFETY: the caller's promises.
    boundary(|| unsafe { alloc_async(Backend::Hip, ptr, size, stream) })
}

/// As `hipFreeAsync`, for a block of any of streampool's HIP pools.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_hip_free(
    ptr: *mut c_void,
    stream: *mut c_void,
) -> streampool_status_t {
    // SAFETY: the caller's promises.
    boundary(|| unsafe { free_async(Backend::Hip, ptr, stream) })
}

/// What a `cudaStream_t` points to.
pub struct CUstream_st;

/// The `device_alloc` of cuDSS's and cuQuantum's memory handlers. `context` is a pool, or null for
/// what `streampool_cuda_alloc` would use. Returns a `streampool_status_t`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_handler_alloc(
    context: *mut c_void,
    ptr: Option<&mut *mut c_void>,
    size: usize,
    stream: *mut CUstream_st,
) -> c_int {
    // SAFETY: the context is null or a live pool, and the stream is alive for this call.
    let status = unsafe {
        match context.cast::<streampool_pool_t>().as_ref() {
            None => streampool_cuda_alloc(ptr, size, stream.cast()),
            pool => crate::block::streampool_alloc_bare(pool, stream.cast(), size, 0, ptr),
        }
    };
    status as c_int
}

/// The `device_free` that goes with `streampool_handler_alloc`. `size` is not needed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_handler_free(
    context: *mut c_void,
    ptr: *mut c_void,
    size: usize,
    stream: *mut CUstream_st,
) -> c_int {
    _ = size;
    // SAFETY: the context is null or a live pool, and the caller keeps a free's promises.
    let status = unsafe {
        match context.cast::<streampool_pool_t>().as_ref() {
            None => streampool_cuda_free(ptr, stream.cast()),
            Some(pool) => crate::block::streampool_free_bare(Some(pool.device), stream.cast(), ptr),
        }
    };
    status as c_int
}
