//! Events, and waits for them.

use std::ffi::c_uint;

use streampool_pool::backend::{Driver, RawEvent};

use super::captures::{forbid_by_mode, invalidate};
use super::contexts::{Context, current};
use super::state::*;
use super::streams::stream;

#[derive(Clone, Copy)]
pub struct Event {
    pub context: Context,
    /// The capture that its last record was in.
    pub capture: Option<u64>,
}

pub fn event(handle: usize) -> Outcome<Event> {
    let found = tables().events.get(&handle).copied();
    found.ok_or(refusal(CUDA_ERROR_INVALID_HANDLE, "no such event"))
}

/// The device of an event that the host may ask about.
fn for_host(handle: usize) -> Outcome<usize> {
    let event = event(handle)?;
    if let Some(capture) = event.capture {
        return Err(invalidate(capture, CUDA_ERROR_CAPTURED_EVENT, "it was recorded in a capture"));
    }
    forbid_by_mode().map(|()| event.context.device)
}

api! {
    fn cuEventCreate(event: *mut usize, flags: c_uint) {
        let context = current()?;
        require(flags < 4, "the rig has no events for other processes")?;
        *event = driver(context.device).create_event()?.0;
        tables().events.insert(*event, Event { context, capture: None });
    }

    fn cuEventDestroy_v2(handle: usize) {
        let device = event(handle)?.context.device;
        tables().events.remove(&handle);
        driver(device).destroy_event(RawEvent(handle))?;
    }

    fn cuEventRecord(handle: usize, on: usize) {
        let (context, stream) = (event(handle)?.context, stream(on)?);
        let same = context.family == stream.context.family;
        require_or(same, CUDA_ERROR_INVALID_HANDLE, "the stream is of another context")?;
        let capture = stream.admit_work()?;
        driver(context.device).record(RawEvent(handle), stream.raw)?;
        tables().events.insert(handle, Event { context, capture });
    }

    fn cuEventQuery(handle: usize) {
        ready(driver(for_host(handle)?).is_complete(RawEvent(handle))?)?
    }

    fn cuEventSynchronize(handle: usize) {
        driver(for_host(handle)?).synchronize_event(RawEvent(handle))?;
    }

    fn cuStreamWaitEvent(on: usize, handle: usize, flags: c_uint) {
        require(flags == 0, "the rig has no external waits")?;
        let (stream, theirs) = (stream(on)?, event(handle)?.capture);
        let own = stream.admit_work()?;
        if let Some(own) = own.filter(|&own| Some(own) != theirs) {
            let status = match theirs {
                Some(_) => CUDA_ERROR_STREAM_CAPTURE_MERGE,
                None => CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
            };
            return Err(invalidate(own, status, "a capture waited for an event from outside"));
        }
        driver(stream.device()).wait(stream.raw, RawEvent(handle))?;
        if let (None, Some(joined)) = (own, theirs) {
            tables().captures.entry(joined).and_modify(|capture| capture.streams.push(stream));
        }
    }
}
