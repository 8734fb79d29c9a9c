//! The callbacks of PyTorch's pluggable allocator, for its CUDA and ROCm builds.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use streampool::{Backend, DevicePtr, MemoryKind, Result};

use super::{alloc_from_default, on_stream};
use crate::block::{free, record_use, unless_too_late};
use crate::device::{devices, streampool_device_t};
use crate::native::{current, hip_get_device, loaded_symbol};
use crate::status::{
    Failure, Outcome, STREAMPOOL_OUT_OF_MEMORY, STREAMPOOL_SUCCESS, boundary, complain,
    streampool_last_error,
};

/// A ROCm build has loaded HIP before its first call.
fn backend() -> Backend {
    const UNKNOWN: u8 = 2;
    static IS_HIP: AtomicU8 = AtomicU8::new(UNKNOWN);
    if IS_HIP.load(Ordering::Relaxed) == UNKNOWN {
        IS_HIP.store(hip_get_device().is_some().into(), Ordering::Relaxed);
    }
    if IS_HIP.load(Ordering::Relaxed) == 0 { Backend::Cuda } else { Backend::Hip }
}

fn device_at(ordinal: c_int) -> Result<&'static streampool_device_t> {
    devices(backend())?[0].sibling(ordinal as usize)
}

/// By block, the streams that were recorded for it, with the device that was then current.
///
/// cbindgen:ignore
type Uses = BTreeMap<DevicePtr, Vec<(&'static streampool_device_t, usize)>>;

/// PyTorch's `record_stream` covers work up to the free, and a use of a bare stream only work up
/// to its declaration. So uses wait here for the free.
fn uses(device: &streampool_device_t) -> Result<MutexGuard<'static, Uses>> {
    static USES: Mutex<Uses> = Mutex::new(BTreeMap::new());
    device.check_process()?;
    Ok(USES.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Runs a callback that has no way to return a failure.
fn reporting(body: impl FnOnce() -> Result<()>) {
    if boundary(|| Ok(unless_too_late(body())?)) != STREAMPOOL_SUCCESS {
        // SAFETY: the text is this thread's, and ends with a zero.
        complain(unsafe { CStr::from_ptr(streampool_last_error()) }.to_string_lossy());
    }
}

/// The `alloc_fn` of PyTorch's `CUDAPluggableAllocator`, from the default pool of `device`.
///
/// PyTorch would put a null pointer in a tensor, so where PyTorch is loaded a failure throws
/// `std::runtime_error`, which Python sees as a `RuntimeError`. Elsewhere it returns null.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn streampool_torch_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    let mut ptr = null_mut();
    let status = boundary(|| -> Outcome {
        // SAFETY: PyTorch's stream is alive for this call.
        let queue = unsafe { crate::queue::streampool_queue_t::bare(device_at(device)?, stream) };
        ptr = alloc_from_default(&queue, size).map_err(|error| match error {
            // Libraries that shrink a batch until it fits look for PyTorch's words.
            streampool::Error::OutOfMemory(figures) => {
                let vendor = backend().name().to_uppercase();
                let message = format_args!("{vendor} out of memory. streampool is {figures}");
                Failure::new(STREAMPOOL_OUT_OF_MEMORY, message)
            }
            other => other.into(),
        })?;
        // A tensor may have viewed an earlier block here that another library then freed. The
        // streams recorded for that one may be gone.
        uses(queue.device)?.remove(&DevicePtr::from_ptr(ptr));
        Ok(())
    });
    if status != STREAMPOOL_SUCCESS
        && let Some(throw) = loaded_symbol(c"libc10.so", c"_ZSt21__throw_runtime_errorPKc")
    {
        type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;
        // SAFETY: it is libstdc++'s `std::__throw_runtime_error`, and this frame holds nothing.
        unsafe { std::mem::transmute::<NonNull<c_void>, Throw>(throw)(streampool_last_error()) }
    }
    ptr
}

/// The `free_fn` that goes with `streampool_torch_alloc`. A failure is written to standard error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_torch_free(
    ptr: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    _ = size;
    reporting(|| {
        let device = device_at(device)?;
        let recorded = uses(device)?.remove(&DevicePtr::from_ptr(ptr));
        // SAFETY: PyTorch keeps these streams alive until the free, as its own allocator needs.
        unsafe {
            for (device, user) in recorded.into_iter().flatten() {
                on_stream(device, DevicePtr::new(user).as_ptr(), |on| record_use(on, ptr))?;
            }
            on_stream(device, stream, |on| free(on, ptr))
        }
    });
}

/// For `set_record_stream_fn`, without which `Tensor.record_stream` silently does nothing. The
/// block's `streampool_torch_free` then waits for the stream's work up to that free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_torch_record_stream(ptr: *mut c_void, stream: *mut c_void) {
    reporting(|| {
        let (device, ptr) = (current(backend())?, DevicePtr::from_ptr(ptr));
        // PyTorch also passes memory that is not ours, whose free we never see.
        let Some(block) = crate::lookup::pool_of(device, ptr).ok().and_then(|pool| pool.find(ptr))
        else {
            return Ok(());
        };
        let (mut uses, stream) = (uses(device)?, stream.expose_provenance());
        let streams = uses.entry(block.base).or_default();
        if !streams.iter().any(|&(on, known)| std::ptr::eq(on, device) && known == stream) {
            streams.push((device, stream));
        }
        Ok(())
    });
}

/// For `set_reset_fn`, which `torch.cuda.empty_cache` calls. Waits for each device whose default
/// pool is in use, and trims that pool.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_torch_empty_cache() {
    reporting(|| {
        for device in devices(backend())? {
            if let Some(pool) = device.made_default_pool(MemoryKind::Device) {
                device.device.synchronize()?;
                pool.pool.trim(0)?;
            }
        }
        Ok(())
    });
}
