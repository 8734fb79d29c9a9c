//! The driver's own functions.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicUsize;

use crate::ipc::IpcHandle;
use crate::loader::{in_driver, remembered};
use crate::mempools::PoolProperties;
use crate::status::{NOT_FOUND, Outcome};
use crate::with_calls;

macro_rules! declare {
    ($($symbol:ident $($since:literal)? ($($arg:ident: $type:ty),*) $(=> $_body:expr)?;)*) => {$(
        #[inline]
        pub(crate) unsafe fn $symbol($($arg: $type),*) -> Outcome {
            static KNOWN: AtomicUsize = AtomicUsize::new(0);
            type Function = unsafe extern "C" fn($($type),*) -> c_uint;
            let found = remembered(&KNOWN, || in_driver(concat!(stringify!($symbol), "\0")));
            let function = std::mem::transmute::<usize, Option<Function>>(found);
            match function.ok_or(NOT_FOUND)?($($arg),*) {
                0 => Ok(()),
                status => Err(status),
            }
        }
    )*};
}

with_calls!(declare);

declare! {
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetDefaultMemPool(pool: *mut usize, device: c_int);
    cuDeviceGetMemPool(pool: *mut usize, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int);
    cuCtxGetCurrent(context: *mut usize);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxGetFlags(flags: *mut c_uint);
    cuCtxSetFlags(flags: c_uint);
    cuCtxPushCurrent_v2(context: usize);
    cuCtxPopCurrent_v2(context: *mut usize);
    cuCtxSynchronize();
    cuStreamGetCtx(stream: usize, context: *mut usize);
    cuStreamGetCtx_v2(stream: usize, context: *mut usize, green: *mut usize);
    cuStreamIsCapturing(stream: usize, status: *mut c_uint);
    cuStreamSynchronize(stream: usize);
}

/// The one value that `call` writes.
#[inline]
pub(crate) fn ask<T: Default>(call: impl FnOnce(*mut T) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// Runs `call` with `context` current.
pub(crate) unsafe fn within<T>(context: usize, call: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    cuCtxPushCurrent_v2(context)?;
    let result = call();
    ask(|popped| cuCtxPopCurrent_v2(popped)).and(result)
}

/// The context that owns a stream's memory. For a green context's, that is the primary one.
pub(crate) unsafe fn context_of(stream: usize) -> Outcome<usize> {
    match ask(|context| cuStreamGetCtx_v2(stream, context, &mut 0)) {
        Err(NOT_FOUND) => ask(|context| cuStreamGetCtx(stream, context)),
        answer => answer,
    }
}
