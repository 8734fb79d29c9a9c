//! The loaded library, and how it is called.

#![allow(non_upper_case_globals)]

use std::error::Error;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

use crate::receipt::Words;
use crate::sys::*;

/// Calls a function of the runtime, which needs `unsafe`. Gives `Ok(())`, or with `except`,
/// `Ok(false)` for those statuses and `Ok(true)` for success.
macro_rules! call {
    ($runtime:expr, $name:ident $args:tt) => {
        call!($runtime, $name $args except []).map(drop)
    };
    ($runtime:expr, $name:ident $args:tt except $expected:expr) => {
        $runtime.run(stringify!($name), &$expected, |functions| (functions.$name) $args)
    };
}
pub(crate) use call;

/// HIP destroys its globals at exit and has no status to say so, so we keep our own.
static EXITING: AtomicBool = AtomicBool::new(false);

extern "C" fn note_exit() {
    EXITING.store(true, Relaxed);
}

/// A HIP runtime. It is never unloaded, since it starts threads.
pub(crate) struct Runtime {
    pub functions: Functions,
    /// Major and minor.
    pub version: (c_int, c_int),
    pub words: Words,
}

impl Runtime {
    /// # Safety
    ///
    /// As for [`Functions::find`], and the functions stay loaded.
    pub unsafe fn new(
        find: &dyn Fn(&str) -> *const c_void,
    ) -> Result<&'static Self, Box<dyn Error>> {
        // SAFETY: the caller's promise.
        let functions = unsafe { Functions::find(find) }?;
        let mut runtime = Self { functions, version: (0, 0), words: Words::default() };
        let mut version = 0;
        // SAFETY: the output is valid.
        unsafe { call!(runtime, hipRuntimeGetVersion(&mut version)) }?;
        let (major, minor) = (version / 10_000_000, version / 100_000 % 100);
        if !(6..=7).contains(&major) {
            return Err(format!("found HIP {major}.{minor}, but need HIP 6 or 7").into());
        }
        runtime.version = (major, minor);

        // Handlers run in reverse, so ours comes before those that the runtime just registered.
        static WATCH: Once = Once::new();
        // SAFETY: the handler only stores a flag.
        WATCH.call_once(|| assert_eq!(unsafe { libc::atexit(note_exit) }, 0, "atexit failed"));
        Ok(Box::leak(Box::new(runtime)))
    }

    /// Makes one call. True for success, false for a status in `expected`.
    pub fn run(
        &self,
        name: &'static str,
        expected: &[Status],
        call: impl FnOnce(&Functions) -> Status,
    ) -> DriverResult<bool> {
        if EXITING.load(Relaxed) {
            let code = hipErrorDeinitialized.into();
            return Err(DriverError::new(DriverErrorKind::ShutDown, name, code, "exiting"));
        }
        let status = call(&self.functions);
        if status == hipSuccess {
            return Ok(true);
        }
        if status != hipErrorNotReady {
            // Left there, the status would fail the check after the user's next kernel launch.
            // SAFETY: it takes no argument, and returns the status that we already hold.
            unsafe { (self.functions.hipGetLastError)() };
        }
        if expected.contains(&status) { Ok(false) } else { Err(self.error(name, status)) }
    }

    #[cold]
    pub fn error(&self, call: &'static str, status: Status) -> DriverError {
        let kind = match status {
            hipErrorOutOfMemory => DriverErrorKind::OutOfMemory,
            hipErrorNotSupported | hipErrorPeerAccessUnsupported => DriverErrorKind::Unsupported,
            hipErrorDeinitialized => DriverErrorKind::ShutDown,
            hipErrorECCNotCorrectable
            | hipErrorIllegalAddress
            | hipErrorLaunchTimeOut
            | hipErrorAssert
            | hipErrorLaunchFailure => DriverErrorKind::DeviceLost,
            _ => DriverErrorKind::Other,
        };
        // SAFETY: every status has a static name, "hipErrorUnknown" at worst.
        let name = unsafe { CStr::from_ptr((self.functions.hipGetErrorName)(status)) };
        DriverError::new(kind, call, status.into(), name.to_string_lossy())
    }

    /// Runs `work` with `device` current, then puts back the thread's own.
    pub fn on<T>(&self, device: c_int, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        let mut before = 0;
        // SAFETY: the output is valid.
        unsafe { call!(self, hipGetDevice(&mut before)) }?;
        if before == device {
            return work();
        }
        // SAFETY: the runtime checks ordinals.
        let set = |device| unsafe { call!(self, hipSetDevice(device)) };
        set(device)?;
        let result = work();
        let restored = set(before);
        result.and_then(|value| restored.map(|()| value))
    }

    /// Runs `work`, whose calls would otherwise end other streams' graph captures in error.
    pub fn relaxed<T>(&self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        let mut mode = hipStreamCaptureModeRelaxed;
        // SAFETY: `mode` is valid, and holds a mode each time.
        let mut swap = || unsafe { call!(self, hipThreadExchangeStreamCaptureMode(&mut mode)) };
        swap()?;
        let result = work();
        let restored = swap();
        result.and_then(|value| restored.map(|()| value))
    }

    /// Some releases report success with a null address when memory runs out.
    pub fn non_null(&self, call: &'static str, address: usize) -> DriverResult<usize> {
        if address == 0 { Err(self.error(call, hipErrorOutOfMemory)) } else { Ok(address) }
    }
}
