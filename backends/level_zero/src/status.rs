//! Status codes, translated.

use streampool_pool::backend::{DriverError, DriverErrorKind as Kind, DriverResult};

use crate::sys::*;

pub(crate) fn check(call: &'static str, status: u32) -> DriverResult<()> {
    let kind = match status {
        ZE_RESULT_SUCCESS => return Ok(()),
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY | ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY => {
            Kind::OutOfMemory
        }
        ZE_RESULT_ERROR_DEVICE_LOST | ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET => Kind::DeviceLost,
        // What the loader answers once its destructors have run.
        ZE_RESULT_ERROR_UNINITIALIZED => Kind::ShutDown,
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE
        | ZE_RESULT_ERROR_UNSUPPORTED_VERSION
        | ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION
        | ZE_RESULT_ERROR_UNSUPPORTED_SIZE => Kind::Unsupported,
        _ => Kind::Other,
    };
    let name = RESULTS.iter().find(|(_, code)| *code == status);
    Err(DriverError::new(
        kind,
        call,
        status.into(),
        name.map_or("unknown status", |(name, _)| name),
    ))
}

/// Refuses an argument before the driver sees it.
pub(crate) fn invalid(call: &'static str, why: &'static str) -> DriverError {
    DriverError::new(Kind::Other, call, ZE_RESULT_ERROR_INVALID_ARGUMENT.into(), why)
}

/// Whether a call that older drivers lack was there. The loader has two ways to say that it was not.
pub(crate) fn present(result: DriverResult<()>) -> DriverResult<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.kind, Kind::Unsupported | Kind::ShutDown) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Logs the failure of a clean-up, which has no caller or already has an error to return.
pub(crate) fn log_failure(result: DriverResult<()>) {
    match result {
        Err(error) if error.kind != Kind::ShutDown => log::error!("Level Zero: {error}"),
        _ => {}
    }
}

/// The result of a call that has one output.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> DriverResult<()>) -> DriverResult<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// The results of a call that is made once to count them, and again to fetch them.
pub(crate) fn outputs<T: Default + Clone>(
    mut call: impl FnMut(*mut u32, *mut T) -> DriverResult<()>,
) -> DriverResult<Vec<T>> {
    let mut count = output(|count| call(count, std::ptr::null_mut()))?;
    let mut values = vec![T::default(); count as usize];
    if count > 0 {
        call(&raw mut count, values.as_mut_ptr())?;
    }
    values.truncate(count as usize);
    Ok(values)
}
