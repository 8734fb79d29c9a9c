//! The queues of one device that we have met.
//!
//! OpenCL can neither wait for a whole device nor tell apart two queues that had the same handle.
//! Holding a reference to each queue gives us both.

use std::collections::HashMap;
use std::sync::Mutex;

use opencl3::command_queue::{
    CL_QUEUE_REFERENCE_COUNT, get_command_queue_info, release_command_queue, retain_command_queue,
};
use opencl3::types::cl_command_queue;
use streampool_pool::backend::{DriverResult, RawQueue};

use crate::event::Marker;
use crate::lock;
use crate::status::{failed, report};

pub(crate) fn handle(queue: RawQueue) -> cl_command_queue {
    std::ptr::with_exposed_provenance_mut(queue.0)
}

/// One reference to a queue.
struct Known {
    queue: RawQueue,
    id: u64,
    /// The end of its work, once ours is the only reference.
    end: Option<Marker>,
}

impl Known {
    /// Whether nobody else has the queue and its work is done, so that releasing it cannot block.
    fn is_spent(&mut self) -> DriverResult<bool> {
        if self.end.is_none() {
            let references = get_command_queue_info(handle(self.queue), CL_QUEUE_REFERENCE_COUNT);
            if references.map_err(failed("clGetCommandQueueInfo"))?.to_uint() == 1 {
                // SAFETY: we hold a reference.
                self.end = Some(unsafe { Marker::after(handle(self.queue), &[]) }?);
            }
        }
        self.end.as_ref().map_or(Ok(false), Marker::is_complete)
    }
}

impl Drop for Known {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        report("clReleaseCommandQueue", unsafe { release_command_queue(handle(self.queue)) });
    }
}

#[derive(Default)]
struct State {
    known: HashMap<RawQueue, Known>,
    last_id: u64,
}

impl State {
    fn sweep(&mut self) {
        self.known.retain(|_, known| {
            let spent = known.is_spent();
            !spent.inspect_err(|error| log::error!("giving up a queue: {error}")).unwrap_or(true)
        });
    }
}

#[derive(Default)]
pub(crate) struct Queues(Mutex<State>);

impl Queues {
    /// Notes `queue`, and returns a number that no other queue has.
    ///
    /// # Safety
    ///
    /// `queue` is live.
    pub unsafe fn meet(&self, queue: RawQueue) -> DriverResult<u64> {
        let mut state = lock(&self.0);
        if let Some(known) = state.known.get_mut(&queue) {
            known.end = None;
            return Ok(known.id);
        }
        state.sweep();
        // SAFETY: the caller's promise.
        unsafe { retain_command_queue(handle(queue)) }.map_err(failed("clRetainCommandQueue"))?;
        state.last_id += 1;
        let id = state.last_id;
        state.known.insert(queue, Known { queue, id, end: None });
        Ok(id)
    }

    /// A marker after the work of each queue.
    pub fn mark_all(&self) -> DriverResult<Vec<Marker>> {
        let mut state = lock(&self.0);
        state.sweep();
        // SAFETY: we hold a reference to each.
        state.known.keys().map(|&queue| unsafe { Marker::after(handle(queue), &[]) }).collect()
    }
}
