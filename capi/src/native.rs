//! Devices by the vendor's handles, and the vendor's current device.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

use streampool::backend::{DriverError, DriverErrorKind};
use streampool::{Backend, Error, Native, Ownership, Result};

use crate::args::{cleared, lend, need, text};
use crate::device::{devices, streampool_device_t};
use crate::fork::starting;
use crate::status::{boundary, streampool_status_t};

/// Gets the vendor's handle or ordinal for a device, and the context that its queues and memory
/// belong to, which stays the back end's.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_device_native(
    device: Option<&streampool_device_t>,
    native: Option<&mut usize>,
    context: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let context = cleared(context);
        need!(device, native, context);
        *native = device.device.native()?.raw();
        *context = std::ptr::with_exposed_provenance_mut(device.device.native_context()?.raw());
        Ok(())
    })
}

/// Gets the device with a vendor's handle or ordinal, working in `context`: the same handle each
/// time. On OpenCL and Level Zero that may be a context of the caller's, which then has pools of
/// its own and must never be destroyed. On CUDA and HIP it is the device's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_device_wrap(
    backend: *const c_char,
    native: usize,
    context: *mut c_void,
    device: Option<&mut *mut streampool_device_t>,
) -> streampool_status_t {
    boundary(|| {
        let (device, context) = (cleared(device), NonNull::new(context));
        need!(context, device);
        // SAFETY: the caller passes a C string.
        let backend = unsafe { text(backend, "backend") }?.parse()?;
        // SAFETY: the caller's context has that device, and lasts.
        *device = lend(starting(|| unsafe { in_context(backend, native, context.as_ptr()) })?);
        Ok(())
    })
}

unsafe fn in_context(
    backend: Backend,
    native: usize,
    context: *mut c_void,
) -> Result<&'static streampool_device_t> {
    static WRAPPED: Mutex<Vec<&[streampool_device_t]>> = Mutex::new(Vec::new());
    let name = |raw| Native::new(backend.name(), raw);
    let among = |all: &'static [streampool_device_t]| {
        let found = all[0].device.platform().wrap_context(name(native), name(context.addr()))?;
        Ok(&all[found.ordinal()])
    };
    let built_in = devices(backend).and_then(among);
    if matches!(built_in, Ok(_) | Err(Error::Forked)) {
        return built_in;
    }
    let mut wrapped = WRAPPED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(found) = wrapped.iter().find_map(|&all| among(all).ok()) {
        return Ok(found);
    }
    let platform = match backend {
        // SAFETY: the caller's promise.
        Backend::OpenCl => unsafe { streampool::opencl::platform_in(context.expose_provenance()) }?,
        // SAFETY: the caller's promise.
        Backend::LevelZero => unsafe {
            streampool::level_zero::platform_in(
                context.expose_provenance(),
                &[native],
                Ownership::Borrowed,
            )
        }?,
        _ => return built_in,
    };
    let ordinal = platform.wrap_device(name(native))?.ordinal();
    let all = streampool_device_t::all_of(&platform);
    wrapped.push(all);
    Ok(&all[ordinal])
}

/// Gets this thread's current device of "cuda" or "hip", as `cudaGetDevice` and `hipGetDevice` do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_current_device(
    backend: *const c_char,
    device: Option<&mut *mut streampool_device_t>,
) -> streampool_status_t {
    boundary(|| {
        let device = cleared(device);
        need!(device);
        // SAFETY: the caller passes a C string.
        *device = lend(current(unsafe { text(backend, "backend") }?.parse()?)?);
        Ok(())
    })
}

/// A function of a library that the process has loaded, or of one that this depends on.
pub(crate) fn loaded_symbol(library: &CStr, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: nothing new is loaded. The reference is kept, so that the address stays valid.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        NonNull::new(libc::dlsym(NonNull::new(handle)?.as_ptr(), name.as_ptr()))
    }
}

/// `hipGetDevice` of the runtime that the HIP back end uses, if that is loaded.
pub(crate) fn hip_get_device() -> Option<NonNull<c_void>> {
    let find = |library: &CStr| loaded_symbol(library, c"hipGetDevice");
    match std::env::var_os("STREAMPOOL_HIP_LIBRARY") {
        Some(path) => find(&CString::new(path.into_vec()).ok()?),
        None => find(c"libamdhip64.so.7").or_else(|| find(c"libamdhip64.so.6")),
    }
}

#[inline]
pub(crate) fn current(backend: Backend) -> Result<&'static streampool_device_t> {
    if !matches!(backend, Backend::Cuda | Backend::Hip) {
        return Err(Error::Unsupported(format!("{backend} has no current device")));
    }
    match devices(backend)? {
        [only] => Ok(only),
        all => {
            all[0].check_process()?;
            all[0].sibling(ask_for_current(backend == Backend::Cuda)?)
        }
    }
}

fn ask_for_current(is_cuda: bool) -> Result<usize> {
    // CUDA and HIP number these alike.
    const DEINITIALIZED: c_int = 4;
    const INVALID_CONTEXT: c_int = 201;
    static FUNCTIONS: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 2];

    let slot = &FUNCTIONS[usize::from(is_cuda)];
    let call = if is_cuda { "cuCtxGetDevice" } else { "hipGetDevice" };
    let find = || {
        let cuda = || loaded_symbol(c"libcuda.so.1", c"cuCtxGetDevice");
        let found = if is_cuda { cuda() } else { hip_get_device() };
        found.inspect(|function| slot.store(function.as_ptr(), Ordering::Relaxed))
    };
    let function = NonNull::new(slot.load(Ordering::Relaxed)).or_else(find);
    let function = function.ok_or(DriverError::unsupported(call, "the driver lacks it"))?;
    let mut ordinal = 0;
    // SAFETY: both functions have this type, and write only to the local.
    let status = unsafe {
        std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn(&mut c_int) -> c_int>(function)(
            &mut ordinal,
        )
    };
    let kind = match status {
        0 => return Ok(ordinal as usize),
        // A thread that has not chosen a device is on the first.
        INVALID_CONTEXT => return Ok(0),
        DEINITIALIZED => DriverErrorKind::ShutDown,
        _ => DriverErrorKind::Other,
    };
    Err(DriverError::new(kind, call, status.into(), "the current device is unknown").into())
}
