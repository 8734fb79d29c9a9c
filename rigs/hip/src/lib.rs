//! HIP's C functions over the simulator. This tests our calls and their order, not AMD's runtime.
//!
//! Types and constants come from AMD's headers, through `cubecl-hip-sys`. Whatever those headers
//! forbid is a finding, as is whatever would disturb a capture or block in AMD's runtime.
//!
//! Like a real runtime there is one for the process. Devices 0 and 1 can do everything; device
//! [`PLAIN`] has no migration, pages, peers or waits for a value.

#![allow(non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn)]

mod devices;
mod memory;
mod sharing;
mod state;
mod streams;
mod words;

use std::ffi::{c_int, c_void};
use std::ptr::null;

use cubecl_hip_sys::hipError_t;
use streampool_pool::{Platform, Result};
use streampool_sim::Sim;

use crate::state::{RIG, tables};
pub use crate::state::{THREAD, Thread};

/// The ordinal of the device that lacks every optional feature.
pub const PLAIN: usize = 2;

/// The simulator behind the functions.
pub fn sim() -> &'static Sim {
    &RIG.sim
}

/// Takes what the rig and the simulator's checker have found so far.
pub fn verdict() -> Result<(), String> {
    let mut findings = std::mem::take(&mut tables().findings);
    findings.extend(sim().take_violations().iter().map(ToString::to_string));
    if findings.is_empty() { Ok(()) } else { Err(findings.join("\n")) }
}

/// The address of a function in HIP `MAJOR.MINOR`, or null.
pub fn symbol<const MAJOR: c_int, const MINOR: c_int>(name: &str) -> *const c_void {
    unsafe extern "C" fn version<const A: c_int, const B: c_int>(out: *mut c_int) -> hipError_t {
        *out = A * 10_000_000 + B * 100_000 + 42_134;
        0
    }
    match name {
        "hipRuntimeGetVersion" => version::<MAJOR, MINOR> as _,
        "hipStreamGetId" if (MAJOR, MINOR) < (7, 1) => null(),
        "hipMemImportFromShareableHandle" if (MAJOR, MINOR) < (7, 1) => {
            sharing::import_by_address as _
        }
        "hipMemSetAccess" if MAJOR == 7 => memory::set_access_by_first_sizes as _,
        _ => {
            let modules = [devices::find, streams::find, memory::find, sharing::find, words::find];
            modules.iter().find_map(|find| find(name)).unwrap_or(null())
        }
    }
}

/// The HIP back end over this rig, posing as HIP `MAJOR.MINOR`.
pub fn platform<const MAJOR: c_int, const MINOR: c_int>() -> Result<Platform> {
    // SAFETY: the functions have HIP's signatures.
    unsafe { streampool_hip::platform_with(symbol::<MAJOR, MINOR>) }
}
