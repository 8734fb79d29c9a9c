//! Statuses, each thread's message, and the boundary that no panic crosses.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_char;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use streampool::backend::DriverErrorKind;
use streampool::{Error, Misuse, ShareError};

pub use self::streampool_status_t::*;

/// How a call ended. After a failure the pool stays usable and has lost nothing. Later versions
/// may add failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum streampool_status_t {
    /// The call did its work.
    STREAMPOOL_SUCCESS = 0,
    /// The request does not fit the limit or the device. The message has the pool's figures.
    STREAMPOOL_OUT_OF_MEMORY = 1,
    /// An argument is null, out of range or against the call's rules.
    STREAMPOOL_INVALID_ARGUMENT = 2,
    /// The address is a pool's, but no live block holds it.
    STREAMPOOL_DOUBLE_FREE = 3,
    /// The address is in no pool.
    STREAMPOOL_FOREIGN_POINTER = 4,
    /// The address is inside a block, and the call needs its start.
    STREAMPOOL_INTERIOR_POINTER = 5,
    /// A handle belongs to another device or back end.
    STREAMPOOL_WRONG_DEVICE = 6,
    /// The call would end a graph capture in error.
    STREAMPOOL_CAPTURING = 7,
    /// A setting is unknown, or has a value that cannot be used.
    STREAMPOOL_BAD_SETTING = 8,
    /// The back end has no driver or no such device on this machine.
    STREAMPOOL_UNAVAILABLE = 9,
    /// The back end, or this version of the library, cannot do what was asked.
    STREAMPOOL_UNSUPPORTED = 10,
    /// A driver call failed. The message has the call and its status.
    STREAMPOOL_DRIVER_ERROR = 11,
    /// The device is gone, or its context is unusable.
    STREAMPOOL_DEVICE_LOST = 12,
    /// The driver has shut down, as it does at exit. Frees still succeed.
    STREAMPOOL_SHUT_DOWN = 13,
    /// This process was forked after the back end had started. Frees succeed and do nothing.
    STREAMPOOL_FORKED = 14,
    /// A bug in streampool.
    STREAMPOOL_INTERNAL_ERROR = 15,
    /// A hint would have been ignored, and the back end is strict.
    STREAMPOOL_ADAPTER_SPECIFIC = 16,
    /// The bytes are not a share handle that this version can read.
    STREAMPOOL_BAD_HANDLE = 17,
    /// The share handle was withdrawn, or its block was freed.
    STREAMPOOL_STALE_HANDLE = 18,
    /// Sharing failed in another way, as when the other process has gone.
    STREAMPOOL_SHARE_ERROR = 19,
    /// The block is asleep, so there is no memory behind it.
    STREAMPOOL_ASLEEP = 20,
}

const MESSAGE_BYTES: usize = 1024;

thread_local! {
    /// It has no destructor, so that exit handlers still have it.
    static MESSAGE: Cell<[c_char; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
}

/// Why this thread's last failed call failed, or an empty string. A success leaves it as it is.
/// The text is valid until the thread's next failure or its end.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn streampool_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// `text` as a C string in an array, cut to fit.
pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = [0; N];
    let len = text.floor_char_boundary(N - 1);
    bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
    bytes.map(|byte| c_char::from_ne_bytes([byte]))
}

/// Tells of a failure that has no caller to return to.
pub(crate) fn complain(message: impl Display) {
    // Not `eprintln`, whose lock a forked child could inherit held. There is nobody else to tell.
    let line = format!("streampool: {message}\n");
    // SAFETY: the buffer has that many bytes.
    _ = unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// A failure whose message this thread has been given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure(pub streampool_status_t);

/// cbindgen:ignore
pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(status: streampool_status_t, message: impl Display) -> Self {
        MESSAGE.set(c_text(&message.to_string()));
        Self(status)
    }

    #[cold]
    pub fn invalid(message: impl Display) -> Self {
        Self::new(STREAMPOOL_INVALID_ARGUMENT, message)
    }

    #[cold]
    pub fn null(name: &str) -> Self {
        Self::invalid(format_args!("`{name}` is null"))
    }

    #[cold]
    fn panicked(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Self::new(STREAMPOOL_INTERNAL_ERROR, format_args!("a bug in streampool: {text}"))
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            // Rust's calls name a pool, and C's do not.
            Error::Misuse(Misuse::ForeignPointer(ptr)) => Self::new(
                STREAMPOOL_FOREIGN_POINTER,
                format_args!("{ptr} is in no pool of this back end"),
            ),
            _ => Self::new(status_of(&error), error),
        }
    }
}

pub(crate) fn status_of(error: &Error) -> streampool_status_t {
    match error {
        Error::OutOfMemory(_) => STREAMPOOL_OUT_OF_MEMORY,
        Error::Misuse(misuse) => match misuse {
            Misuse::DoubleFree(_) => STREAMPOOL_DOUBLE_FREE,
            Misuse::ForeignPointer(_) => STREAMPOOL_FOREIGN_POINTER,
            Misuse::InteriorPointer { .. } => STREAMPOOL_INTERIOR_POINTER,
            Misuse::WrongDevice { .. } | Misuse::WrongPlatform { .. } => STREAMPOOL_WRONG_DEVICE,
            Misuse::Asleep(_) => STREAMPOOL_ASLEEP,
            Misuse::Capturing(_) => STREAMPOOL_CAPTURING,
            _ => STREAMPOOL_INVALID_ARGUMENT,
        },
        Error::Driver(error) => match error.kind {
            DriverErrorKind::OutOfMemory => STREAMPOOL_OUT_OF_MEMORY,
            DriverErrorKind::DeviceLost => STREAMPOOL_DEVICE_LOST,
            DriverErrorKind::ShutDown => STREAMPOOL_SHUT_DOWN,
            _ => STREAMPOOL_DRIVER_ERROR,
        },
        Error::Unavailable { .. } => STREAMPOOL_UNAVAILABLE,
        Error::Unsupported(_) => STREAMPOOL_UNSUPPORTED,
        Error::Setting { .. } => STREAMPOOL_BAD_SETTING,
        Error::AdapterSpecific(_) => STREAMPOOL_ADAPTER_SPECIFIC,
        Error::Share(error) => match error {
            ShareError::NotAHandle
            | ShareError::Length(_)
            | ShareError::Version(_)
            | ShareError::Altered => STREAMPOOL_BAD_HANDLE,
            ShareError::Foreign { .. } | ShareError::Unreachable { .. } => STREAMPOOL_WRONG_DEVICE,
            ShareError::Stale => STREAMPOOL_STALE_HANDLE,
            _ => STREAMPOOL_SHARE_ERROR,
        },
        Error::Forked => STREAMPOOL_FORKED,
        _ => STREAMPOOL_INTERNAL_ERROR,
    }
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn boundary(body: impl FnOnce() -> Outcome) -> streampool_status_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => STREAMPOOL_SUCCESS,
        Ok(Err(failure)) => failure.0,
        Err(payload) => Failure::panicked(payload).0,
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn message() -> String {
        // SAFETY: the text is this thread's, and ends with a zero.
        unsafe { CStr::from_ptr(streampool_last_error()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(boundary(|| panic!("oh {}", 1 + 1)), STREAMPOOL_INTERNAL_ERROR);
        assert_eq!(message(), "a bug in streampool: oh 2");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        Failure::invalid("é".repeat(MESSAGE_BYTES));
        assert_eq!(message(), "é".repeat(MESSAGE_BYTES / 2 - 1));
    }
}
