//! The callbacks of PyTorch's pluggable allocator, for its CUDA and ROCm builds.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use streampool::backend::{Identity, RawQueue};
use streampool::internal::{
    DeviceInternals, Guest, Library, PoolInternals, attribute, expect_plain_copies,
};
use streampool::{Backend, DevicePtr, Error, MemoryKind, On, OutOfMemory, Result};

use super::on_stream;
use crate::block::{record_use, unless_too_late};
use crate::device::{devices, streampool_device_t};
use crate::lookup::{pool_of, with_pool_of};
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
        // PyTorch's hook copies between devices that way, whether or not they are peers.
        expect_plain_copies();
        IS_HIP.store(hip_get_device().is_some().into(), Ordering::Relaxed);
    }
    if IS_HIP.load(Ordering::Relaxed) == 0 { Backend::Cuda } else { Backend::Hip }
}

fn device_at(ordinal: c_int) -> Result<&'static streampool_device_t> {
    devices(backend())?[0].sibling(ordinal as usize)
}

/// `stream` is alive while the result is used.
pub(super) unsafe fn pytorchs(device: &streampool_device_t, stream: *mut c_void) -> On<'_> {
    // SAFETY: the caller's promise.
    unsafe { device.device.guest_stream(RawQueue(stream.expose_provenance()), Guest::PyTorch) }
}

/// What the free of a block needs to know.
///
/// cbindgen:ignore
#[derive(Default)]
struct Tensor {
    /// The stream of its allocation, if that has an id. An external one may be gone by the free.
    stream: Option<(usize, Identity)>,
    /// The streams that were recorded for it, with the device that was then current. That covers
    /// their work up to the free, so they are declared only then.
    users: Vec<(&'static streampool_device_t, usize)>,
}

fn tensors(
    device: &streampool_device_t,
) -> Result<MutexGuard<'static, BTreeMap<DevicePtr, Tensor>>> {
    static TENSORS: Mutex<BTreeMap<DevicePtr, Tensor>> = Mutex::new(BTreeMap::new());
    device.check_process()?;
    Ok(TENSORS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A size as PyTorch writes it.
fn in_pytorchs_units(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|&(shift, _)| bytes > 1 << shift) {
        Some((shift, unit)) => format!("{:.2} {unit}", bytes as f64 / f64::from(1 << shift)),
        None => format!("{bytes} bytes"),
    }
}

/// Tools parse the start of PyTorch's message, so ours comes after it.
fn out_of_memory(device: &streampool_device_t, figures: &OutOfMemory) -> Failure {
    let sizes = [figures.size, device.device.info().total_memory, figures.device_free.unwrap_or(0)];
    let [asked, total, free] = sizes.map(in_pytorchs_units);
    let (vendor, ordinal) = (backend().name().to_uppercase(), device.device.ordinal());
    let message = format_args!(
        "{vendor} out of memory. Tried to allocate {asked}. GPU {ordinal} has a total capacity of \
         {total} of which {free} is free. streampool is {figures}"
    );
    Failure::new(STREAMPOOL_OUT_OF_MEMORY, message)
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
        let (device, raw) = (device_at(device)?, RawQueue(stream.expose_provenance()));
        let pool = &device.default_pool(MemoryKind::Device)?.pool;
        // SAFETY: PyTorch's stream is alive for this call.
        let (identity, on) = unsafe { (device.device.identify(raw)?, pytorchs(device, stream)) };
        let block = pool.alloc_raw(on, size).map_err(|error| match error {
            Error::OutOfMemory(figures) => out_of_memory(device, &figures),
            other => other.into(),
        })?;
        attribute(pool, None, block, size, Library::PyTorch);
        let stream = identity.filter(|&it| it != Identity::Unknown).map(|it| (raw.0, it));
        // This replaces any entry of an earlier block here, which a tensor viewed and another
        // library then freed.
        tensors(device)?.insert(block, Tensor { stream, users: Vec::new() });
        ptr = block.as_ptr();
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

/// The `free_fn` that goes with `streampool_torch_alloc`. As in PyTorch's own allocator, `stream`
/// may have the memory at once, and others only when all work now on the device is done. A failure
/// is written to standard error.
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
        let block = DevicePtr::from_ptr(ptr);
        let tensor = tensors(device)?.remove(&block).unwrap_or_default();
        let is_own = |on, user| std::ptr::eq(on, device) && user == stream.addr();
        for &(device, user) in tensor.users.iter().filter(|&&(on, user)| !is_own(on, user)) {
            // SAFETY: a recorded stream lives until the free, as PyTorch's own allocator needs.
            unsafe { on_stream(device, DevicePtr::new(user).as_ptr(), |on| record_use(on, ptr)) }?;
        }
        let on = match &tensor.stream {
            Some((raw, id)) if *raw == stream.addr() && device.device.frees_need_no_stream()? => {
                device.device.absent_stream(id, Guest::PyTorch)
            }
            // SAFETY: the caller's stream is alive for this call.
            _ => unsafe { pytorchs(device, stream) },
        };
        // SAFETY: the block is the tensor's, and PyTorch's rules are kept.
        with_pool_of(device, block, |pool| unsafe { pool.free_raw(on, block) })
    });
}

/// For `set_record_stream_fn`, without which `Tensor.record_stream` silently does nothing. The
/// block's `streampool_torch_free` then waits for the stream's work up to that free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_torch_record_stream(ptr: *mut c_void, stream: *mut c_void) {
    reporting(|| {
        let (device, ptr) = (current(backend())?, DevicePtr::from_ptr(ptr));
        // PyTorch also passes memory that is not ours, whose free we never see.
        let Some(block) = pool_of(device, ptr).ok().and_then(|pool| pool.find(ptr)) else {
            return Ok(());
        };
        let (mut tensors, stream) = (tensors(device)?, stream.expose_provenance());
        let streams = &mut tensors.entry(block.base).or_default().users;
        if !streams.iter().any(|&(on, known)| std::ptr::eq(on, device) && known == stream) {
            streams.push((device, stream));
        }
        Ok(())
    });
}

/// For `set_reset_fn`, which `torch.cuda.empty_cache` calls. Trims each default pool that is in
/// use, and first waits for its device if that frees more.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_torch_empty_cache() {
    reporting(|| {
        for device in devices(backend())? {
            if let Some(pool) = device.made_default_pool(MemoryKind::Device) {
                pool.pool.empty_cache()?;
            }
        }
        Ok(())
    });
}
