//! Queues, events, captures and hints over the callbacks.

use std::ffi::{c_char, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};
use std::sync::Arc;

use streampool::backend::*;
use streampool::{Advice, Destination, DevicePtr, MemoryKind, Order};

use super::provider::CallbackProvider;
use super::{Runtime, streampool_queue_info_t};
use crate::device::streampool_device_info_t;
use crate::hint::streampool_destination_t::{STREAMPOOL_TO_DEVICE, STREAMPOOL_TO_HOST};
use crate::status::c_text;

pub(super) struct CallbackDriver {
    runtime: Runtime,
    ordinal: usize,
    info: DeviceInfo,
}

impl CallbackDriver {
    pub fn new(runtime: Runtime, ordinal: usize, backend: &str) -> DriverResult<Self> {
        let memory = CallbackProvider::new(runtime, MemoryKind::Device).memory_info()?;
        let mut theirs = streampool_device_info_t {
            struct_size: size_of::<streampool_device_info_t>(),
            backend: c_text(backend),
            name: c_text(backend),
            ordinal,
            total_memory: memory.total,
            uuid: [0; 16],
            accelerator: true,
        };
        if runtime.table.describe_device.is_some() {
            call!(runtime, describe_device(&mut theirs))?;
        }
        let name = theirs.name.map(|byte: c_char| byte.to_ne_bytes()[0]);
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        let mut info = DeviceInfo::new(String::from_utf8_lossy(name), theirs.total_memory);
        info.uuid = Some(theirs.uuid).filter(|&uuid| uuid != [0; 16]);
        info.accelerator = theirs.accelerator;
        Ok(Self { runtime, ordinal, info })
    }
}

// SAFETY: the table's description asks of its author what this trait asks of us.
unsafe impl Driver for CallbackDriver {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        let provider = CallbackProvider::new(self.runtime, spec.kind);
        // A kind that the runtime lacks is refused here, rather than at the first allocation.
        provider.memory_info()?;
        Ok(Arc::new(provider))
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        let mut queue = null_mut();
        call!(self.runtime, create_queue(order == Order::OutOfOrder, &mut queue))?;
        Ok(RawQueue(queue.expose_provenance()))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        call!(self.runtime, destroy_queue(pointer(queue.0)))
    }

    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo> {
        let mut info = streampool_queue_info_t {
            struct_size: size_of::<streampool_queue_info_t>(),
            device: self.ordinal,
            out_of_order: false,
            record_in_call_only: false,
        };
        if self.runtime.table.describe_queue.is_some() {
            call!(self.runtime, describe_queue(pointer(queue.0), &mut info))?;
        }
        let order = if info.out_of_order { Order::OutOfOrder } else { Order::InOrder };
        let fencing = if info.record_in_call_only { Fencing::InCall } else { Fencing::Late };
        Ok(QueueInfo::new(info.device, order, fencing))
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        let mut event = null_mut();
        call!(self.runtime, create_event(&mut event))?;
        Ok(RawEvent(event.expose_provenance()))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        call!(self.runtime, destroy_event(pointer(event.0)))
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        call!(self.runtime, record(pointer(event.0), pointer(queue.0)))
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        let mut complete = false;
        call!(self.runtime, is_complete(pointer(event.0), &mut complete)).map(|()| complete)
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        call!(self.runtime, wait(pointer(queue.0), pointer(event.0)))
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        call!(self.runtime, synchronize_event(pointer(event.0)))
    }

    fn synchronize(&self) -> DriverResult<()> {
        call!(self.runtime, synchronize())
    }

    unsafe fn fill(&self, on: RawQueue, dst: DevicePtr, byte: u8, len: usize) -> DriverResult<()> {
        call!(self.runtime, fill(pointer(on.0), dst.as_ptr(), byte, len))
    }

    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        call!(self.runtime, copy(pointer(queue.0), dst.as_ptr(), src.as_ptr(), len))
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        if self.runtime.table.identify_queue.is_none() {
            return Ok(Identity::Unknown);
        }
        let mut id = 0;
        call!(self.runtime, identify_queue(pointer(queue.0), &mut id))?;
        Ok(Identity::Unique(id))
    }

    fn captures(&self) -> Option<&dyn Captures> {
        self.runtime.table.capture_id.map(|_| self as _)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        Some(self)
    }
}

type Gone = Box<dyn FnOnce() + Send>;

// SAFETY: as for `Driver`.
unsafe impl Captures for CallbackDriver {
    unsafe fn capture_id(&self, queue: RawQueue) -> DriverResult<Option<u64>> {
        let mut id = 0;
        call!(self.runtime, capture_id(pointer(queue.0), &mut id))?;
        Ok(Some(id).filter(|&id| id != 0))
    }

    unsafe fn on_graph_gone(&self, queue: RawQueue, gone: Gone) -> DriverResult<()> {
        unsafe extern "C" fn run(token: *mut c_void) {
            crate::status::boundary(|| {
                // SAFETY: the token was made below, and comes back once.
                let gone = unsafe { Box::from_raw(token.cast::<Gone>()) };
                gone();
                Ok(())
            });
        }
        let token = Box::into_raw(Box::new(gone));
        let arranged = call!(self.runtime, on_graph_gone(pointer(queue.0), run, token.cast()));
        // SAFETY: a failed call has not kept the token.
        arranged.inspect_err(|_| drop(unsafe { Box::from_raw(token) }))
    }
}

// SAFETY: as for `Driver`.
unsafe impl Hints for CallbackDriver {
    fn lacks_advice(&self, flag: Advice) -> Option<Lack> {
        (self.runtime.table.supported_advice & flag.bits() == 0).then_some(Lack::Backend)
    }

    unsafe fn advise(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        flag: Advice,
    ) -> DriverResult<()> {
        call!(self.runtime, advise(pointer(queue.0), ptr.as_ptr(), len, flag.bits()))
    }

    fn lacks_prefetch(&self, _: Destination) -> Option<Lack> {
        self.runtime.table.prefetch.is_none().then_some(Lack::Backend)
    }

    unsafe fn prefetch(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        to: Destination,
    ) -> DriverResult<()> {
        let to = if to == Destination::Host { STREAMPOOL_TO_HOST } else { STREAMPOOL_TO_DEVICE };
        call!(self.runtime, prefetch(pointer(queue.0), ptr.as_ptr(), len, to))
    }
}
