//! Graph capture.

#![allow(non_upper_case_globals)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use streampool_pool::backend::{Captures, DriverError, DriverResult, RawQueue};

use crate::device::{HipDevice, stream};
use crate::runtime::{Runtime, call};
use crate::sys::*;

/// Where a stream stands.
pub(crate) enum Capture {
    None,
    Active {
        id: u64,
        graph: usize,
    },
    /// Its capture has failed, and has yet to be ended.
    Invalidated,
    /// It is the null stream, and a stream that it would wait for is capturing.
    Implicit,
}

impl Capture {
    /// Whether asking about the stream's work could disturb a capture.
    pub fn is_near(&self) -> bool {
        !matches!(self, Self::None)
    }
}

impl Runtime {
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn capture(&self, stream: usize) -> DriverResult<Capture> {
        let (mut status, mut id, mut graph, none) = (0, 0, 0, null_mut());
        // SAFETY: the outputs are valid, or null where they are optional.
        let known = unsafe {
            call!(self, hipStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, none, none)
                except [hipErrorStreamCaptureImplicit])
        }?;
        Ok(match status {
            _ if !known => Capture::Implicit,
            hipStreamCaptureStatusNone => Capture::None,
            hipStreamCaptureStatusActive => Capture::Active { id, graph },
            _ => Capture::Invalidated,
        })
    }
}

/// What a user object calls when it is destroyed, unless that has been taken back.
type Farewell = Mutex<Option<Box<dyn FnOnce() + Send>>>;

fn take(farewell: &Farewell) -> Option<Box<dyn FnOnce() + Send>> {
    farewell.lock().unwrap_or_else(PoisonError::into_inner).take()
}

unsafe extern "C" fn destroyed(data: *mut c_void) {
    // SAFETY: this is the reference that `on_graph_gone` gave to the user object.
    let farewell = unsafe { Arc::<Farewell>::from_raw(data.cast()) };
    if let Some(gone) = take(&farewell) {
        gone();
    }
}

impl HipDevice {
    /// The id and the graph of the capture that `queue` is part of.
    unsafe fn active_capture(&self, queue: RawQueue) -> DriverResult<Option<(u64, usize)>> {
        // SAFETY: the stream is live.
        match self.current(|| unsafe { self.hip.capture(stream(queue)) })? {
            Capture::None | Capture::Implicit => Ok(None),
            Capture::Active { id, graph } => Ok(Some((id, graph))),
            Capture::Invalidated => {
                Err(self.hip.error("hipStreamGetCaptureInfo_v2", hipErrorStreamCaptureInvalidated))
            }
        }
    }
}

// SAFETY: the answers are the runtime's, and these calls are allowed in a capture.
unsafe impl Captures for HipDevice {
    unsafe fn capture_id(&self, queue: RawQueue) -> DriverResult<Option<u64>> {
        // SAFETY: the stream is live.
        Ok(unsafe { self.active_capture(queue) }?.map(|(id, _)| id))
    }

    unsafe fn on_graph_gone(
        &self,
        queue: RawQueue,
        gone: Box<dyn FnOnce() + Send>,
    ) -> DriverResult<()> {
        const CALL: &str = "hipGraphRetainUserObject";
        let hip = self.hip;
        if hip.version < (6, 2) {
            let why = "HIP before 6.2 lets go of a graph while it runs; announce the capture";
            return Err(DriverError::unsupported(CALL, why));
        }
        // SAFETY: the stream is live.
        let Some((_, graph)) = unsafe { self.active_capture(queue) }? else {
            return Err(hip.error(CALL, hipErrorInvalidValue));
        };
        let farewell: Arc<Farewell> = Arc::new(Mutex::new(Some(gone)));
        let data = Arc::into_raw(farewell.clone()).cast_mut().cast();
        let mut object = 0;
        // SAFETY: `data` goes to the object or is taken back; the graph lives through its capture.
        unsafe {
            let flags = hipUserObjectNoDestructorSync;
            call!(hip, hipUserObjectCreate(&mut object, data, destroyed, 1, flags))
                .inspect_err(|_| drop(Arc::<Farewell>::from_raw(data.cast())))?;
            call!(hip, hipGraphRetainUserObject(graph, object, 1, hipGraphUserObjectMove)).or_else(
                |error| {
                    drop(take(&farewell));
                    call!(hip, hipUserObjectRelease(object, 1)).and(Err(error))
                },
            )
        }
    }
}
