//! The driver's statuses, and what is said on standard error.

use std::ffi::c_uint;
use std::fmt::Arguments;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use streampool_pool::{Error, Misuse};

/// A failure is a `CUresult`.
pub(crate) type Outcome<T = ()> = Result<T, c_uint>;

pub(crate) const INVALID_VALUE: c_uint = 1;
pub(crate) const OUT_OF_MEMORY: c_uint = 2;
pub(crate) const NOT_INITIALIZED: c_uint = 3;
pub(crate) const DEINITIALIZED: c_uint = 4;
pub(crate) const INVALID_CONTEXT: c_uint = 201;
pub(crate) const INVALID_HANDLE: c_uint = 400;
pub(crate) const NOT_FOUND: c_uint = 500;
pub(crate) const NOT_SUPPORTED: c_uint = 801;
const UNKNOWN: c_uint = 999;

const MIB: usize = 1 << 20;

pub(crate) fn say(message: Arguments) {
    // One write, so that the lines of several processes do not mix.
    _ = std::io::stderr().write_all(format!("streampool: {message}\n").as_bytes());
}

/// Says something the first time that this place is reached.
macro_rules! say_once {
    ($($message:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::status::say(format_args!($($message)*));
        }
    }};
}
pub(crate) use say_once;

/// The status for one of the pool's errors. Where that cannot name the cause, the cause is said.
#[cold]
pub(crate) fn status_of(error: Error) -> c_uint {
    let status = match &error {
        Error::OutOfMemory(figures) => {
            // Programs probe for the largest size that fits, so only a fuller pool is news.
            static FULLEST: AtomicU32 = AtomicU32::new(0);
            let fullness = (figures.used / MIB + 1).ilog2() + 1;
            if FULLEST.fetch_max(fullness, Relaxed) < fullness {
                say(format_args!("{error}"));
            }
            return OUT_OF_MEMORY;
        }
        Error::Misuse(Misuse::SizeOverflow(_)) => return OUT_OF_MEMORY,
        Error::Forked => return NOT_INITIALIZED,
        Error::Driver(failure) if (1..UNKNOWN.into()).contains(&failure.code) => {
            return failure.code as c_uint;
        }
        Error::Misuse(_) => INVALID_VALUE,
        Error::Share(_) => INVALID_HANDLE,
        Error::Unsupported(_) => NOT_SUPPORTED,
        _ => UNKNOWN,
    };
    say(format_args!("{error}"));
    status
}
