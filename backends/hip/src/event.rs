//! Events that can be asked about while graphs are being captured.

use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use streampool_pool::backend::{DriverResult, RawEvent};

use crate::device::HipDevice;
use crate::receipt::Receipt;
use crate::runtime::{Runtime, call};
use crate::sys::*;

/// A wait spins for this long. It then sleeps for as long between questions, which adds at most
/// that to a wait that was longer.
const PAUSE: Duration = Duration::from_micros(100);

/// A `hipEvent_t`, and what we know of its last record.
///
/// Unlike CUDA, HIP ends a capture in error when asked about an event of the capturing stream,
/// even one from before the capture, and even in relaxed mode. So we look at the stream first.
pub(crate) struct Event {
    pub native: usize,
    last: Mutex<Record>,
}

#[derive(Clone, Copy, Default)]
struct Record {
    stream: usize,
    receipt: Option<Receipt>,
}

impl Event {
    pub fn wrap(native: usize) -> RawEvent {
        let event = Box::new(Self { native, last: Mutex::default() });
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
    pub unsafe fn unwrap(event: RawEvent, hip: &Runtime) -> usize {
        // SAFETY: the caller's promise.
        let event = unsafe { Box::<Self>::from_raw(ptr::with_exposed_provenance_mut(event.0)) };
        event.last().receipt.into_iter().for_each(|receipt| hip.words.give_back(receipt));
        event.native
    }

    fn last(&self) -> MutexGuard<'_, Record> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn record(&self, hip: &Runtime, stream: usize) -> DriverResult<()> {
        let mut last = self.last();
        // SAFETY: both handles are live.
        let receipt = unsafe {
            // The null stream never captures, and a record within a capture never runs.
            let wanted = stream != NULL_STREAM && !hip.capture(stream)?.is_near();
            call!(hip, hipEventRecord(self.native, stream))?;
            wanted.then(|| Receipt::request(hip, stream)).transpose()
        };
        // The record stands without it, unless its stream begins a capture.
        let receipt = receipt.inspect_err(|error| log::debug!("{error}")).unwrap_or(None);
        let earlier = std::mem::replace(&mut *last, Record { stream, receipt });
        earlier.receipt.into_iter().for_each(|receipt| hip.words.give_back(receipt));
        Ok(())
    }

    /// Whether it has finished, unless a capture leaves no way to find that out.
    fn poll(&self, hip: &Runtime) -> DriverResult<Option<bool>> {
        let Record { stream, receipt } = *self.last();
        if is_capturing(hip, stream)? {
            return Ok(receipt.map(Receipt::is_written));
        }
        // SAFETY: the event is live.
        let query = || unsafe { call!(hip, hipEventQuery(self.native) except [hipErrorNotReady]) };
        hip.relaxed(query).map(Some)
    }

    pub fn is_complete(&self, hip: &Runtime) -> DriverResult<bool> {
        Ok(self.poll(hip)? == Some(true))
    }

    /// `hipEventSynchronize` holds the event's lock, so every other thread's query would block too.
    pub fn synchronize(&self, hip: &Runtime) -> DriverResult<()> {
        let start = Instant::now();
        loop {
            match self.poll(hip)? {
                None => return Err(hip.error("hipEventQuery", hipErrorStreamCaptureUnsupported)),
                Some(true) => return Ok(()),
                Some(false) if start.elapsed() < PAUSE => std::thread::yield_now(),
                Some(false) => std::thread::sleep(PAUSE),
            }
        }
    }

    /// Makes later work on `stream` wait for the event.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `device`, which is current.
    pub unsafe fn hold_back(&self, device: &HipDevice, stream: usize) -> DriverResult<()> {
        let (hip, last, refusal) = (device.hip, self.last(), hipErrorStreamCaptureIsolation);
        // SAFETY: both handles are live. The refusal leaves the capture as it was.
        unsafe {
            if call!(hip, hipStreamWaitEvent(stream, self.native, 0) except [refusal])? {
                return Ok(());
            }
            match last.receipt {
                // A graph cannot wait for work outside it.
                _ if hip.capture(stream)?.is_near() => {}
                Some(receipt) if device.waits_for_values => return receipt.hold_back(hip, stream),
                Some(receipt) if receipt.is_written() => return Ok(()),
                _ => {}
            }
        }
        Err(hip.error("hipStreamWaitEvent", refusal))
    }
}

/// Whether the stream of an earlier record is capturing now.
fn is_capturing(hip: &Runtime, stream: usize) -> DriverResult<bool> {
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
