//! OpenCL's status codes.

use opencl3::error_codes::*;
use opencl3::types::cl_int;
use streampool_pool::backend::{DriverError, DriverErrorKind};

/// Translates a status of `call`, for `map_err`.
pub(crate) fn failed(call: &'static str) -> impl Fn(cl_int) -> DriverError {
    move |status| {
        let kind = match status {
            CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY => {
                DriverErrorKind::OutOfMemory
            }
            CL_INVALID_QUEUE_PROPERTIES | DLOPEN_FUNCTION_NOT_AVAILABLE => {
                DriverErrorKind::Unsupported
            }
            CL_DEVICE_NOT_AVAILABLE => DriverErrorKind::DeviceLost,
            _ => DriverErrorKind::Other,
        };
        DriverError::new(kind, call, status.into(), error_text(status))
    }
}

/// Logs a failure that has no caller to go to.
pub(crate) fn report(call: &'static str, result: Result<(), cl_int>) {
    if let Err(status) = result {
        log::error!("{}", failed(call)(status));
    }
}
