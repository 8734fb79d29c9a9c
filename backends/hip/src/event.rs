//! Events that can be asked about while graphs are being captured.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use streampool_pool::backend::{DriverResult, RawEvent};

use crate::runtime::{Runtime, call};
use crate::sys::*;

/// A `hipEvent_t`, and the stream of its last record.
///
/// Unlike CUDA, HIP ends a capture in error when asked about an event of the capturing stream,
/// even one from before the capture, and even in relaxed mode. So we look at the stream first.
pub(crate) struct Event {
    pub native: usize,
    stream: AtomicUsize,
}

impl Event {
    pub fn wrap(native: usize) -> RawEvent {
        let event = Box::new(Self { native, stream: NULL_STREAM.into() });
        RawEvent(Box::into_raw(event).expose_provenance())
    }

    /// # Safety
    ///
    /// `event` is from `wrap`, and stays wrapped while the reference is used.
    pub unsafe fn get<'a>(event: RawEvent) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(event.0) }
    }

    /// # Safety
    ///
    /// `event` is from `wrap`, and is not used again.
    pub unsafe fn unwrap(event: RawEvent) -> usize {
        // SAFETY: the caller's promise.
        unsafe { Box::<Self>::from_raw(ptr::with_exposed_provenance_mut(event.0)) }.native
    }

    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn record(&self, hip: &Runtime, stream: usize) -> DriverResult<()> {
        // SAFETY: both handles are live.
        unsafe { call!(hip, hipEventRecord(self.native, stream)) }?;
        self.stream.store(stream, Relaxed);
        Ok(())
    }

    pub fn is_complete(&self, hip: &Runtime) -> DriverResult<bool> {
        if self.stream_is_capturing(hip)? {
            return Ok(false);
        }
        // SAFETY: the event is live.
        hip.relaxed(|| unsafe { call!(hip, hipEventQuery(self.native) except [hipErrorNotReady]) })
    }

    pub fn synchronize(&self, hip: &Runtime) -> DriverResult<()> {
        if self.stream_is_capturing(hip)? {
            return Err(hip.error("hipEventSynchronize", hipErrorStreamCaptureUnsupported));
        }
        // SAFETY: the event is live.
        hip.relaxed(|| unsafe { call!(hip, hipEventSynchronize(self.native)) })
    }

    fn stream_is_capturing(&self, hip: &Runtime) -> DriverResult<bool> {
        let stream = self.stream.load(Relaxed);
        // The null stream never captures, and another thread's default stream has no handle.
        if matches!(stream, NULL_STREAM | PER_THREAD_STREAM) {
            return Ok(false);
        }
        let gone = [hipErrorContextIsDestroyed, hipErrorInvalidHandle];
        // SAFETY: the stream may be gone, but this call looks it up among the live ones first.
        let live = unsafe { call!(hip, hipStreamGetDevice(stream, &mut 0) except gone) }?;
        // SAFETY: it was just seen live, and `hipEventQuery` would read the same field.
        Ok(live && unsafe { hip.capture(stream) }?.is_near())
    }
}
