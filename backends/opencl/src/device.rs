//! One device's command queues.

use std::ptr::null;
use std::sync::{Arc, OnceLock};

use opencl3::command_queue::{
    CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CL_QUEUE_PROPERTIES,
    create_command_queue_with_properties, enqueue_barrier_with_wait_list, enqueue_svm_mem_cpy,
    enqueue_svm_mem_fill, flush, get_command_queue_info, release_command_queue,
};
use opencl3::device::{CL_DEVICE_TYPE_CPU, Device};
use opencl3::error_codes::CL_INVALID_CONTEXT;
use opencl3::types::{CL_FALSE, cl_command_queue, cl_event, cl_int};
use streampool_pool::backend::{
    DeviceInfo, Driver, DriverError, DriverErrorKind, DriverResult, Fencing, Hints, Identity,
    MemorySpec, Natives, Provider, QueueInfo, RawEvent, RawQueue,
};
use streampool_pool::{DevicePtr, Order};

use crate::context::{Context, device_info_failed};
use crate::event::{Event, Marker};
use crate::memory::Memory;
use crate::queues::{Queues, handle};
use crate::status::{failed, report};

pub(crate) struct ClDevice {
    pub context: Arc<Context>,
    pub ordinal: usize,
    /// Whether it has `clEnqueueSVMMigrateMem`, which came with OpenCL 2.1.
    pub migrates: bool,
    info: DeviceInfo,
    /// A queue of our own, which only waits for all the others.
    joiner: OnceLock<DriverResult<RawQueue>>,
}

pub(crate) fn is_accelerator(device: &Device) -> DriverResult<bool> {
    Ok(device.dev_type().map_err(device_info_failed)? & CL_DEVICE_TYPE_CPU == 0)
}

/// Enqueues one command and sends it to the device.
///
/// # Safety
///
/// `queue` is live, and `enqueue` returns a new reference to an event.
pub(crate) unsafe fn submit(
    queue: RawQueue,
    call: &'static str,
    enqueue: impl FnOnce(cl_command_queue) -> Result<cl_event, cl_int>,
) -> DriverResult<()> {
    let event = enqueue(handle(queue)).map_err(failed(call))?;
    // SAFETY: the caller's promise.
    drop(unsafe { Marker::adopt(event) });
    flush(handle(queue)).map_err(failed("clFlush"))
}

impl ClDevice {
    pub fn new(context: Arc<Context>, ordinal: usize) -> DriverResult<Self> {
        let device = context.devices[ordinal];
        let name = device.name().map_err(device_info_failed)?;
        let total = device.global_mem_size().map_err(device_info_failed)?;
        let mut info = DeviceInfo::new(name, total as usize);
        info.accelerator = is_accelerator(&device)?;
        if device.extensions().map_err(device_info_failed)?.contains("cl_khr_device_uuid") {
            info.uuid = Some(device.uuid_khr().map_err(device_info_failed)?);
        }
        // SVM itself came with 2.0.
        let migrates = !device.version().map_err(device_info_failed)?.starts_with("OpenCL 2.0");
        Ok(Self { context, ordinal, migrates, info, joiner: OnceLock::new() })
    }

    fn queues(&self) -> &Queues {
        &self.context.queues[self.ordinal]
    }
}

impl Drop for ClDevice {
    fn drop(&mut self) {
        if let Some(&Ok(joiner)) = self.joiner.get() {
            // SAFETY: the reference is ours.
            report("clReleaseCommandQueue", unsafe { release_command_queue(handle(joiner)) });
        }
    }
}

// SAFETY: a record is a flushed marker, which follows all work even on an out-of-order queue, and
// a wait is a barrier that depends on that very marker.
unsafe impl Driver for ClDevice {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        Ok(Arc::new(Memory::new(self.context.clone(), self.ordinal, self.info.total_memory, spec)?))
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        let mode = match order {
            Order::InOrder => 0,
            Order::OutOfOrder => CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE,
        };
        let properties = [CL_QUEUE_PROPERTIES.into(), mode, 0];
        let (context, device) = (self.context.raw()?, self.context.devices[self.ordinal].id());
        // SAFETY: the device is the context's, the list ends in zero, and the new queue is ours.
        unsafe {
            let made = create_command_queue_with_properties(context, device, properties.as_ptr())
                .map_err(failed("clCreateCommandQueueWithProperties"))?;
            let queue = RawQueue(made.expose_provenance());
            let undo = |_: &_| report("clReleaseCommandQueue", release_command_queue(made));
            self.queues().meet(queue).inspect_err(undo)?;
            Ok(queue)
        }
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: the caller gives up its reference. Ours lasts until the work is done.
        unsafe { release_command_queue(handle(queue)) }.map_err(failed("clReleaseCommandQueue"))
    }

    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo> {
        const CALL: &str = "clGetCommandQueueInfo";
        let ask = |what| get_command_queue_info(handle(queue), what).map_err(failed(CALL));
        let ours = ask(CL_QUEUE_CONTEXT)?.to_ptr() as usize == self.context.raw()?.addr();
        let id = ask(CL_QUEUE_DEVICE)?.to_ptr() as usize;
        let ordinal = self.context.devices.iter().position(|device| device.id().addr() == id);
        let Some(ordinal) = ordinal.filter(|_| ours) else {
            let why = "the queue is of another context; make a platform in it with `platform_in`";
            let code = CL_INVALID_CONTEXT.into();
            return Err(DriverError::new(DriverErrorKind::Other, CALL, code, why));
        };
        let mode = ask(CL_QUEUE_PROPERTIES)?.to_ulong() & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
        let order = if mode == 0 { Order::InOrder } else { Order::OutOfOrder };
        // SAFETY: the queue is live.
        unsafe { self.context.queues[ordinal].meet(queue) }?;
        Ok(QueueInfo::new(ordinal, order, Fencing::Late))
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        Ok(Event::create(None))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live, and not used again.
        unsafe { Event::destroy(event) };
        Ok(())
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: both handles are live.
        unsafe { Event::get(event).set(Marker::after(handle(queue), &[])?) };
        Ok(())
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is live.
        unsafe { Event::get(event) }.last().map_or(Ok(true), |record| record.is_complete())
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        // SAFETY: both handles are live.
        unsafe {
            let Some(record) = Event::get(event).last() else { return Ok(()) };
            // On PoCL's out-of-order queues a barrier replaces the one before, even if that is
            // still waiting. A marker does heed the earlier barrier, so go through one.
            let both = Marker::after(handle(queue), std::slice::from_ref(&*record))?;
            submit(queue, "clEnqueueBarrierWithWaitList", |queue| {
                enqueue_barrier_with_wait_list(queue, 1, &both.raw())
            })
        }
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        unsafe { Event::get(event) }.last().map_or(Ok(()), |record| record.synchronize())
    }

    fn synchronize(&self) -> DriverResult<()> {
        self.queues().mark_all()?.iter().try_for_each(Marker::synchronize)
    }

    unsafe fn fill(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        byte: u8,
        len: usize,
    ) -> DriverResult<()> {
        // The widest pattern that the range allows; drivers store one at a time.
        let pattern = [byte; 128];
        let width = 1 << (dst.addr() | len | pattern.len()).trailing_zeros();
        let pattern = pattern.as_ptr().cast();
        // SAFETY: the queue is live and the range valid. The call copies the pattern.
        unsafe {
            submit(queue, "clEnqueueSVMMemFill", |queue| {
                enqueue_svm_mem_fill(queue, dst.as_ptr(), pattern, width, len, 0, null())
            })
        }
    }

    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the queue is live, and the ranges stay valid until the copy has run.
        unsafe {
            submit(queue, "clEnqueueSVMMemcpy", |queue| {
                enqueue_svm_mem_cpy(queue, CL_FALSE, dst.as_ptr(), src.as_ptr(), len, 0, null())
            })
        }
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        // SAFETY: the queue is live.
        unsafe { self.queues().meet(queue) }.map(Identity::Unique)
    }

    unsafe fn record_device(&self, event: RawEvent) -> DriverResult<bool> {
        let joiner = self.joiner.get_or_init(|| self.create_queue(Order::InOrder)).clone()?;
        let markers = self.queues().mark_all()?;
        // SAFETY: both handles are live.
        unsafe { Event::get(event).set(Marker::after(handle(joiner), &markers)?) };
        Ok(true)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        Some(self)
    }

    fn natives(&self) -> Option<&dyn Natives> {
        Some(self)
    }
}
