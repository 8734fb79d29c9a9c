//! Events that can be recorded again, made of OpenCL's, which cannot.

use std::ptr;
use std::sync::{Arc, Mutex};

use opencl3::command_queue::{enqueue_marker_with_wait_list, flush};
use opencl3::event::{
    CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS, get_event_info, release_event, wait_for_events,
};
use opencl3::types::{cl_command_queue, cl_event};
use streampool_pool::backend::{DriverResult, RawEvent};

use crate::lock;
use crate::status::{failed, report};

/// One reference to a `cl_event`.
pub(crate) struct Marker(cl_event);

// SAFETY: OpenCL's event calls are thread-safe.
unsafe impl Send for Marker {}
// SAFETY: likewise.
unsafe impl Sync for Marker {}

impl Marker {
    /// # Safety
    ///
    /// The caller gives up one reference to `event`.
    pub unsafe fn adopt(event: cl_event) -> Self {
        Self(event)
    }

    /// Finishes after `events`, or if there are none, after all work on `queue`.
    ///
    /// # Safety
    ///
    /// `queue` is live.
    pub unsafe fn after(queue: cl_command_queue, events: &[Self]) -> DriverResult<Self> {
        let events: Vec<_> = events.iter().map(|event| event.0).collect();
        let list = if events.is_empty() { ptr::null() } else { events.as_ptr() };
        // SAFETY: the queue and the events are live.
        let marker = unsafe { enqueue_marker_with_wait_list(queue, events.len() as u32, list) };
        let marker = Self(marker.map_err(failed("clEnqueueMarkerWithWaitList"))?);
        // Without a flush it need never finish, and other queues may not wait for it.
        flush(queue).map_err(failed("clFlush"))?;
        Ok(marker)
    }

    pub fn raw(&self) -> cl_event {
        self.0
    }

    pub fn is_complete(&self) -> DriverResult<bool> {
        let status = get_event_info(self.0, CL_EVENT_COMMAND_EXECUTION_STATUS);
        match status.map_err(failed("clGetEventInfo"))?.to_int() {
            error @ ..0 => Err(failed("an enqueued command")(error)),
            status => Ok(status == CL_COMPLETE),
        }
    }

    pub fn synchronize(&self) -> DriverResult<()> {
        wait_for_events(&[self.0]).map_err(failed("clWaitForEvents"))
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: the reference is ours. OpenCL keeps the event until its command has finished.
        report("clReleaseEvent", unsafe { release_event(self.0) });
    }
}

/// What a [`RawEvent`] points to: its last record, if any.
pub(crate) struct Event(Mutex<Option<Arc<Marker>>>);

impl Event {
    pub fn create(record: Option<Marker>) -> RawEvent {
        let event = Box::new(Self(Mutex::new(record.map(Arc::new))));
        RawEvent(Box::into_raw(event).expose_provenance())
    }

    /// # Safety
    ///
    /// `event` is from `create`, and is not destroyed while the reference is used.
    pub unsafe fn get<'a>(event: RawEvent) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(event.0) }
    }

    /// # Safety
    ///
    /// `event` is from `create`, and is not used again.
    pub unsafe fn destroy(event: RawEvent) {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::<Self>::from_raw(ptr::with_exposed_provenance_mut(event.0)) });
    }

    pub fn last(&self) -> Option<Arc<Marker>> {
        lock(&self.0).clone()
    }

    pub fn set(&self, record: Marker) {
        *lock(&self.0) = Some(Arc::new(record));
    }
}
