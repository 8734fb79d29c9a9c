//! CUDA's status codes, translated.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUresult};
use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

/// Calls a function of cudarc's `sys`, and translates its status.
macro_rules! cu {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::status::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}
pub(crate) use cu;

#[inline]
pub(crate) fn check(call: &'static str, status: CUresult) -> DriverResult<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(error(call, status)) }
}

/// Translates the status of a call that asks whether work has finished.
#[inline]
pub(crate) fn finished(call: &'static str, status: CUresult) -> DriverResult<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY {
        return Ok(false);
    }
    check(call, status).map(|()| true)
}

pub(crate) fn is(error: &DriverError, status: CUresult) -> bool {
    error.code == status as i64
}

#[cold]
fn error(call: &'static str, status: CUresult) -> DriverError {
    let mut name = std::ptr::null();
    // SAFETY: the driver writes a pointer to a static C string. This needs no context, and works
    // before `cuInit` and after shutdown.
    let name = unsafe {
        let known = sys::cuGetErrorName(status, &mut name) == CUresult::CUDA_SUCCESS;
        if known && !name.is_null() { CStr::from_ptr(name) } else { c"an unnamed status" }
    };
    DriverError::new(kind(status), call, status as i64, name.to_string_lossy())
}

fn kind(status: CUresult) -> DriverErrorKind {
    use CUresult::*;
    match status {
        CUDA_ERROR_OUT_OF_MEMORY => DriverErrorKind::OutOfMemory,
        CUDA_ERROR_DEINITIALIZED => DriverErrorKind::ShutDown,
        CUDA_ERROR_NOT_SUPPORTED | CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => {
            DriverErrorKind::Unsupported
        }
        // After one of these, every call in the context fails.
        CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_LAUNCH_FAILED => DriverErrorKind::DeviceLost,
        _ => DriverErrorKind::Other,
    }
}
