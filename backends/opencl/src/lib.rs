//! streampool's back end for OpenCL devices with shared virtual memory, found at run time.
//!
//! A queue's handle is a `cl_command_queue`, an event's a `cl_event`, and a device's a
//! `cl_device_id`. Pass blocks to kernels with `clSetKernelArgSVMPointer`.

mod context;
mod device;
mod event;
mod hints;
mod memory;
mod natives;
mod queues;
mod status;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use opencl3::context::context::{CL_CONTEXT_DEVICES, get_context_info};
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device};
use opencl3::error_codes::{CL_PLATFORM_NOT_FOUND_KHR, ClError, DLOPEN_RUNTIME_LOAD_FAILED};
use opencl3::platform::get_platforms;
use streampool_pool::backend::{Driver, DriverResult};
use streampool_pool::{Error, Platform, Result};

use crate::context::Context;
use crate::device::{ClDevice, is_accelerator};
use crate::status::failed;

const NAME: &str = "opencl";

/// One vendor's devices, in a context of our own, or [`Error::Unavailable`] with the reason why
/// there are none.
///
/// They are the accelerators with shared virtual memory of the first vendor that has any, or else
/// the first vendor's processors that have it. To choose for yourself, use [`platform_in`].
pub fn platform() -> Result<Platform> {
    static PLATFORM: OnceLock<Result<Platform, String>> = OnceLock::new();
    let find = || Context::new(choose_devices()?).and_then(assemble).map_err(|e| e.to_string());
    let found = PLATFORM.get_or_init(find).clone();
    found.map_err(|reason| Error::Unavailable { backend: NAME.into(), reason })
}

/// The devices of your own `cl_context`, in its order, so that its queues can be wrapped.
///
/// The platform keeps a reference to the context. Each call makes a new platform, whose pools and
/// queues do not mix with another's.
///
/// # Safety
///
/// `context` is a live `cl_context`.
pub unsafe fn platform_in(context: usize) -> Result<Platform> {
    let context = std::ptr::with_exposed_provenance_mut(context);
    let ids = get_context_info(context, CL_CONTEXT_DEVICES).map_err(failed("clGetContextInfo"))?;
    let devices: Vec<_> = ids.to_vec_intptr().into_iter().map(|id| Device::new(id as _)).collect();
    if !devices.iter().all(has_svm) {
        return Err(Error::Unsupported(
            "a device of the context lacks shared virtual memory".into(),
        ));
    }
    // SAFETY: the context is live, and these are its devices.
    Ok(assemble(unsafe { Context::over(context, devices) }?)?)
}

fn has_svm(device: &Device) -> bool {
    device.svm_mem_capability() != 0
}

fn choose_devices() -> Result<Vec<Device>, String> {
    let vendors = get_platforms().map_err(|ClError(status)| match status {
        DLOPEN_RUNTIME_LOAD_FAILED => "no OpenCL loader: libOpenCL.so.1 could not be loaded".into(),
        CL_PLATFORM_NOT_FOUND_KHR => "the OpenCL loader found no driver".into(),
        _ => failed("clGetPlatformIDs")(status).to_string(),
    })?;
    let mut reason = String::from("no OpenCL device has shared virtual memory");
    let mut processors = None;
    for vendor in vendors {
        let usable = || -> DriverResult<[Vec<Device>; 2]> {
            let ids = vendor.get_devices(CL_DEVICE_TYPE_ALL);
            let ids = ids.map_err(|ClError(status)| failed("clGetDeviceIDs")(status))?;
            let mut sorted = [Vec::new(), Vec::new()];
            for device in ids.into_iter().map(Device::new).filter(has_svm) {
                sorted[usize::from(is_accelerator(&device)?)].push(device);
            }
            Ok(sorted)
        };
        match usable() {
            Ok([_, accelerators]) if !accelerators.is_empty() => return Ok(accelerators),
            Ok([found, _]) => processors = processors.or((!found.is_empty()).then_some(found)),
            // One vendor's broken driver must not hide another's devices.
            Err(error) => reason += &format!("; {error}"),
        }
    }
    processors.ok_or(reason)
}

fn assemble(context: Context) -> DriverResult<Platform> {
    let context = Arc::new(context);
    let drivers = (0..context.devices.len())
        .map(|ordinal| Ok(Arc::new(ClDevice::new(context.clone(), ordinal)?) as Arc<dyn Driver>));
    // SAFETY: the devices share a context.
    Ok(unsafe { Platform::new(NAME, drivers.collect::<DriverResult<_>>()?) })
}

/// Nothing here panics between two steps of a change, so a poisoned lock is still sound.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
