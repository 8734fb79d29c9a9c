//! A device's primary context, and running calls in it without a trace on the calling thread.

use std::ffi::{CStr, c_int};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode, CUuuid};
use streampool_pool::backend::{DeviceInfo, DriverResult};

use crate::pages::Probed;
use crate::status::cu;

pub(crate) struct Context {
    pub(crate) ordinal: usize,
    pub(crate) device: CUdevice,
    pub(crate) info: DeviceInfo,
    /// For pages that cannot be shared, and those that can.
    pub(crate) probed: [OnceLock<Probed>; 2],
    /// Retained at first use, since a context costs hundreds of megabytes, and never released.
    primary: OnceLock<usize>,
}

impl Context {
    pub(crate) fn new(ordinal: c_int) -> DriverResult<Self> {
        let (mut device, mut memory, mut name) = (0, 0, [0u8; 256]);
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: each call writes only to the local that it is given, within its size.
        unsafe {
            cu!(cuDeviceGet(&mut device, ordinal))?;
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
            cu!(cuDeviceTotalMem_v2(&mut memory, device))?;
            cu!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let mut info = DeviceInfo::new(name, memory);
        info.uuid = Some(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]));
        let (probed, primary) = Default::default();
        Ok(Self { ordinal: ordinal as usize, device, info, probed, primary })
    }

    #[inline]
    pub(crate) fn primary(&self) -> DriverResult<CUcontext> {
        let address = self.primary.get().map_or_else(|| self.retain(), |&known| Ok(known))?;
        Ok(with_exposed_provenance_mut(address))
    }

    /// Racing threads get the same context, and an extra reference does no harm.
    #[cold]
    fn retain(&self) -> DriverResult<usize> {
        let mut context = null_mut();
        // SAFETY: the device is valid.
        relaxed(|| unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, self.device)) })?;
        Ok(*self.primary.get_or_init(|| context.expose_provenance()))
    }

    /// Runs `call` with the primary context current.
    #[inline]
    pub(crate) fn enter<T>(&self, call: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        // SAFETY: the primary context is never released.
        unsafe { within(self.primary()?, call) }
    }

    /// As [`enter`](Self::enter), for calls that some thread's capture might forbid.
    pub(crate) fn enter_relaxed<T>(
        &self,
        call: impl FnOnce() -> DriverResult<T>,
    ) -> DriverResult<T> {
        self.enter(|| relaxed(call))
    }
}

/// Runs `call` with `context` current, then puts back the thread's own.
///
/// # Safety
///
/// `context` is live.
#[inline]
pub(crate) unsafe fn within<T>(
    context: CUcontext,
    call: impl FnOnce() -> DriverResult<T>,
) -> DriverResult<T> {
    let mut current = null_mut();
    // SAFETY: the context is live, and the pop undoes the push.
    unsafe {
        cu!(cuCtxGetCurrent(&mut current))?;
        if current == context {
            return call();
        }
        cu!(cuCtxPushCurrent_v2(context))?;
        let result = call();
        let popped = cu!(cuCtxPopCurrent_v2(&mut current));
        result.and_then(|value| popped.map(|()| value))
    }
}

/// Runs `call` in relaxed capture mode. In the default mode, querying an event or allocating ends
/// a capture in error, even another thread's.
#[inline]
pub(crate) fn relaxed<T>(call: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the driver swaps one valid mode for another.
    let mut exchange = || unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    exchange()?;
    let result = call();
    let restored = exchange();
    result.and_then(|value| restored.map(|()| value))
}
