//! Prefetching. OpenCL has no advice.

use std::ffi::c_void;
use std::ptr::null;

use opencl3::command_queue::enqueue_svm_migrate_mem;
use opencl3::memory::CL_MIGRATE_MEM_OBJECT_HOST;
use streampool_pool::backend::{DriverError, DriverResult, Hints, Lack, RawQueue};
use streampool_pool::{Advice, Destination, DevicePtr};

use crate::device::{ClDevice, submit};

// SAFETY: a migration keeps the contents unless told not to.
unsafe impl Hints for ClDevice {
    fn lacks_advice(&self, _flag: Advice) -> Option<Lack> {
        Some(Lack::Backend)
    }

    unsafe fn advise(&self, _: RawQueue, _: DevicePtr, _: usize, _: Advice) -> DriverResult<()> {
        Err(DriverError::unsupported("advise", "OpenCL has no advice"))
    }

    fn lacks_prefetch(&self, _to: Destination) -> Option<Lack> {
        (!self.migrates).then_some(Lack::Device("OpenCL 2.1"))
    }

    unsafe fn prefetch(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        to: Destination,
    ) -> DriverResult<()> {
        let flags = match to {
            Destination::Device => 0,
            Destination::Host => CL_MIGRATE_MEM_OBJECT_HOST,
        };
        // SAFETY: the queue is live, and the one range lies in one allocation.
        unsafe {
            submit(queue, "clEnqueueSVMMigrateMem", |queue| {
                enqueue_svm_migrate_mem(
                    queue,
                    1,
                    &ptr.as_ptr::<c_void>().cast_const(),
                    &len,
                    flags,
                    0,
                    null(),
                )
            })
        }
    }
}
