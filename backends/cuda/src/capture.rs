//! Stream capture, and the life of the graph that it makes.

use std::ffi::{c_uint, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUgraph, CUresult, CUstreamCaptureStatus, CUuserObject_flags, CUuserObjectRetain_flags,
};
use streampool_pool::backend::{Captures, DriverError, DriverErrorKind, DriverResult, RawQueue};

use crate::driver::{CudaDriver, is_legacy};
use crate::status::cu;

/// What a user object owns. It is emptied if the graph would not take the object.
type Callback = Option<Box<dyn FnOnce() + Send>>;

/// Runs on a thread of the driver's.
unsafe extern "C" fn destroy(callback: *mut c_void) {
    // SAFETY: the pointer is the box that `on_graph_gone` gave up, and the driver calls this once.
    if let Some(gone) = *unsafe { Box::<Callback>::from_raw(callback.cast()) } {
        // The panic hook has reported a panic, which must not unwind into the driver.
        drop(panic::catch_unwind(AssertUnwindSafe(gone)));
    }
}

impl CudaDriver {
    /// The id and graph of the capture that `queue` is part of.
    ///
    /// # Safety
    ///
    /// `queue` is live.
    unsafe fn capture(&self, queue: RawQueue) -> DriverResult<Option<(u64, CUgraph)>> {
        use CUstreamCaptureStatus::*;
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        let (nodes, count) = (null_mut(), null_mut());
        self.on_stream(queue, |stream| {
            // SAFETY: the stream is live, and the last two outputs are optional.
            unsafe {
                cu!(cuStreamGetCaptureInfo_v2(
                    stream,
                    &mut status,
                    &mut id,
                    &mut graph,
                    nodes,
                    count
                ))
            }
        })?;
        match status {
            CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some((id, graph))),
            // The driver gives no id for such a capture, and the stream takes no work.
            CU_STREAM_CAPTURE_STATUS_INVALIDATED => Err(DriverError::new(
                DriverErrorKind::Other,
                "cuStreamGetCaptureInfo",
                CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED as i64,
                "an earlier error invalidated the stream's capture, which must be ended",
            )),
        }
    }
}

// SAFETY: capture ids are unique for the life of the process. A graph shares its user objects with
// its clones and executables, and those keep them until their launches have finished.
unsafe impl Captures for CudaDriver {
    unsafe fn capture_id(&self, queue: RawQueue) -> DriverResult<Option<u64>> {
        // The legacy stream cannot be captured.
        if is_legacy(queue) {
            return Ok(None);
        }
        // The usual answer is no, and this is the cheapest call that gives it.
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live.
        self.on_stream(queue, |stream| unsafe { cu!(cuStreamIsCapturing(stream, &mut status)) })?;
        if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Ok(None);
        }
        // SAFETY: the stream is live.
        Ok(unsafe { self.capture(queue) }?.map(|(id, _)| id))
    }

    unsafe fn on_graph_gone(
        &self,
        queue: RawQueue,
        gone: Box<dyn FnOnce() + Send>,
    ) -> DriverResult<()> {
        // SAFETY: the stream is live.
        let Some((_, graph)) = unsafe { self.capture(queue) }? else {
            let why = "the stream is not capturing";
            return Err(DriverError::new(DriverErrorKind::Other, "cuStreamGetCaptureInfo", 0, why));
        };
        let create = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as c_uint;
        let retain = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as c_uint;
        // SAFETY: the graph is live while its capture is. The box belongs to us until the object
        // exists, and `destroy` cannot run while we hold the object's only reference.
        let attach = || unsafe {
            let (mut object, callback) =
                (null_mut(), Box::<Callback>::into_raw(Box::new(Some(gone))));
            cu!(cuUserObjectCreate(&mut object, callback.cast(), Some(destroy), 1, create))
                .inspect_err(|_| drop(Box::from_raw(callback)))?;
            cu!(cuGraphRetainUserObject(graph, object, 1, retain)).or_else(|error| {
                *callback = None;
                cu!(cuUserObjectRelease(object, 1)).and(Err(error))
            })
        };
        self.context.enter_relaxed(attach)
    }
}
