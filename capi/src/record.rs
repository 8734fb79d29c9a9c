//! Recording a trace.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use crate::status::{Failure, boundary, streampool_status_t};

/// Starts to write a trace for `streampool replay`: every allocation, free, declared use, event
/// and wait of this copy of the library. A pool's blocks that are already live come first.
///
/// Each row is in the file when its call returns, so there is no need to stop before the process
/// ends. It fails with `STREAMPOOL_BAD_SETTING` if the file exists or cannot be made, or if a
/// recording is in progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_start_recording(path: *const c_char) -> streampool_status_t {
    boundary(|| {
        if path.is_null() {
            return Err(Failure::null("path"));
        }
        // SAFETY: the caller passes a C string.
        let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
        Ok(streampool::start_recording(path)?)
    })
}

/// Ends the recording, if there is one, whoever started it. It fails with
/// `STREAMPOOL_BAD_SETTING` if a failed write ended it early.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_stop_recording() -> streampool_status_t {
    boundary(|| Ok(streampool::stop_recording()?))
}
