//! streampool's back end for AMD GPUs, through HIP 6 or 7, found at run time.
//!
//! A queue's handle is a `hipStream_t`, an event's a `hipEvent_t`, and a device's its ordinal.
//! Every call leaves the thread's current device and capture mode as they were.

mod capture;
mod device;
mod event;
mod hints;
mod memory;
mod natives;
mod pages;
mod receipt;
mod runtime;
mod sharing;
mod sys;

use std::error::Error as StdError;
use std::ffi::{OsStr, c_void};
use std::ptr::null;
use std::sync::{Arc, OnceLock};

use libloading::os::unix::{Library, RTLD_NOW};
use streampool_pool::backend::Driver;
use streampool_pool::{Error, Platform, Result};

use crate::device::HipDevice;
use crate::runtime::{Runtime, call};

const NAME: &str = "hip";
const LIBRARIES: [&str; 2] = ["libamdhip64.so.7", "libamdhip64.so.6"];

/// The process's HIP devices, or [`Error::Unavailable`] with the reason why there are none.
///
/// The runtime is the file named by `STREAMPOOL_HIP_LIBRARY`, or else the one that the process has
/// already loaded, or else the newest on the library path.
pub fn platform() -> Result<Platform> {
    static PLATFORM: OnceLock<Result<Platform, String>> = OnceLock::new();
    let find = || {
        let library = Box::leak(Box::new(match std::env::var_os("STREAMPOOL_HIP_LIBRARY") {
            Some(path) => open(&[path]),
            None => open(&LIBRARIES),
        }?));
        // SAFETY: the library is a HIP runtime, and stays loaded.
        unsafe { devices(&|name| library.get(name).map_or(null(), |address| *address)) }
            .map_err(|error| error.to_string())
    };
    PLATFORM.get_or_init(find).clone().map_err(unavailable)
}

/// The devices of a HIP runtime that you have loaded or linked yourself. Each call makes a new
/// platform, whose pools and queues do not mix with another's.
///
/// # Safety
///
/// `find` gives the address of HIP's function of that name, which stays loaded, or null.
pub unsafe fn platform_with(find: impl Fn(&str) -> *const c_void) -> Result<Platform> {
    // SAFETY: the caller's promise.
    unsafe { devices(&find) }.map_err(|error| unavailable(error.to_string()))
}

fn unavailable(reason: String) -> Error {
    Error::Unavailable { backend: NAME.into(), reason }
}

fn open(names: &[impl AsRef<OsStr>]) -> Result<Library, String> {
    let mut failures = Vec::new();
    // One that is already loaded comes first: a second runtime would not know the user's streams.
    for flags in [RTLD_NOW | libc::RTLD_NOLOAD, RTLD_NOW] {
        failures.clear();
        for name in names {
            // SAFETY: a HIP runtime is safe to load.
            match unsafe { Library::open(Some(name.as_ref()), flags) } {
                Ok(library) => return Ok(library),
                // The loader's own words are one level down.
                Err(error) => failures.push(error.source().unwrap_or(&error).to_string()),
            }
        }
    }
    Err(format!("no HIP runtime: {}", failures.join("; ")))
}

unsafe fn devices(find: &dyn Fn(&str) -> *const c_void) -> Result<Platform, Box<dyn StdError>> {
    // SAFETY: `find` is as `platform_with` asks.
    let hip = unsafe { Runtime::new(find) }?;
    let mut count = 0;
    // SAFETY: the output is valid.
    let any = unsafe { call!(hip, hipGetDeviceCount(&mut count) except [sys::hipErrorNoDevice]) }?;
    if !any || count == 0 {
        let (major, minor) = hip.version;
        return Err(format!("HIP {major}.{minor} found no device").into());
    }
    let driver = |ordinal| HipDevice::new(hip, ordinal).map(|it| Arc::new(it) as Arc<dyn Driver>);
    // SAFETY: one runtime serves every device.
    Ok(unsafe { Platform::new(NAME, (0..count).map(driver).collect::<Result<_, _>>()?) })
}
