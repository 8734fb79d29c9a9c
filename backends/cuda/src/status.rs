//! CUDA's status codes, translated.

use std::ffi::CStr;

use cudarc::driver::sys::CUresult;
use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

use crate::functions::functions;

/// Calls a function of the driver, and translates its status. With `unless`, it gives whether the
/// call succeeded, and that status is no error.
macro_rules! cu {
    ($call:ident($($argument:expr),*) unless $answer:ident) => {
        $crate::status::unless(
            stringify!($call),
            ($crate::functions::functions().$call)($($argument),*),
            cudarc::driver::sys::CUresult::$answer,
        )
    };
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::status::check(
            stringify!($call),
            ($crate::functions::functions().$call)($($argument),*),
        )
    };
}
pub(crate) use cu;

#[inline]
pub(crate) fn check(call: &'static str, status: CUresult) -> DriverResult<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(error(call, status)) }
}

/// Gives `false` for the one status that is an answer rather than a failure.
#[inline]
pub(crate) fn unless(call: &'static str, status: CUresult, answer: CUresult) -> DriverResult<bool> {
    if status == answer { Ok(false) } else { check(call, status).map(|()| true) }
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
        let known = (functions().cuGetErrorName)(status, &mut name) == CUresult::CUDA_SUCCESS;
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
