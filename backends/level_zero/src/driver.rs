//! One device's queues and events.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;
use streampool_pool::backend::{
    DeviceInfo, Driver, DriverResult, GateOpener, Hints, Identity, MemorySpec, Natives, Provider,
    QueueInfo, RawEvent, RawQueue,
};
use streampool_pool::{DevicePtr, Order};

use crate::context::Context;
use crate::hardware::Hardware;
use crate::memory::Memory;
use crate::signals::Signal;
use crate::sys::*;

const NO_EVENT: ze_event_handle_t = ze_event_handle_t(0);

/// A device in a context.
#[derive(Clone)]
pub(crate) struct LevelZero {
    pub context: Arc<Context>,
    pub ordinal: usize,
}

/// What a [`RawEvent`] points to: the signal of its last record.
pub(crate) struct Slot(Mutex<Option<Arc<Signal>>>);

impl Slot {
    pub fn create(signal: Option<Arc<Signal>>) -> RawEvent {
        RawEvent(Box::into_raw(Box::new(Self(Mutex::new(signal)))).expose_provenance())
    }

    fn of(event: RawEvent) -> *mut Self {
        std::ptr::with_exposed_provenance_mut(event.0)
    }

    /// # Safety
    ///
    /// `event` is live.
    pub unsafe fn signal(event: RawEvent) -> Option<Arc<Signal>> {
        // SAFETY: a live event points to a slot.
        unsafe { &*Self::of(event) }.0.lock().clone()
    }

    /// # Safety
    ///
    /// `event` is live, and is not used again.
    pub unsafe fn destroy(event: RawEvent) -> Option<Arc<Signal>> {
        // SAFETY: a live event came from `create`.
        unsafe { Box::from_raw(Self::of(event)) }.0.into_inner()
    }
}

pub(crate) fn list(queue: RawQueue) -> ze_command_list_handle_t {
    ze_command_list_handle_t(queue.0)
}

impl LevelZero {
    pub fn hardware(&self) -> &Hardware {
        &self.context.devices[self.ordinal]
    }

    /// Runs `append` while no other thread appends to the queue.
    pub fn append<T>(
        &self,
        queue: RawQueue,
        append: impl FnOnce(&Api, ze_command_list_handle_t) -> T,
    ) -> T {
        let _turn = self.context.lists.turn(list(queue));
        append(self.context.api, list(queue))
    }
}

// SAFETY: a record is a barrier with no wait list, which follows all earlier commands even out of
// order, and a wait is a barrier that holds back all later ones. Signals outlive the commands that
// refer to them. Immediate lists submit each command as it is appended.
unsafe impl Driver for LevelZero {
    fn info(&self) -> DeviceInfo {
        self.hardware().info.clone()
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        Ok(Arc::new(Memory::new(self.clone(), spec)?))
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        self.context.create_list(self.ordinal, order).map(|list| RawQueue(list.0))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: the caller gives up a live list of this device.
        unsafe { self.context.destroy_list(self.ordinal, list(queue)) }
    }

    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo> {
        // SAFETY: the caller's list is live.
        unsafe { self.context.describe_list(list(queue)) }
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        Ok(Slot::create(None))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the caller gives up a live event.
        drop(unsafe { Slot::destroy(event) });
        Ok(())
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: the caller's list and event are live.
        self.append(queue, |_, list| unsafe {
            // Stored within the turn, so that of two records on one list the later stays.
            let signal = self.context.signals.barrier(list, None)?;
            *(*Slot::of(event)).0.lock() = Some(signal);
            Ok(())
        })
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the caller's event is live.
        unsafe { Slot::signal(event) }.map_or(Ok(true), |signal| signal.has_fired())
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the caller's event is live.
        match unsafe { Slot::signal(event) } {
            // SAFETY: so is the list, and the platform has one context.
            Some(signal) => unsafe { self.context.barrier(list(queue), Some(signal)).map(drop) },
            None => Ok(()),
        }
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the caller's event is live.
        unsafe { Slot::signal(event) }.map_or(Ok(()), |signal| signal.synchronize())
    }

    fn synchronize(&self) -> DriverResult<()> {
        self.context.synchronize(self.ordinal)
    }

    unsafe fn fill(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        byte: u8,
        len: usize,
    ) -> DriverResult<()> {
        if len == 0 {
            return Ok(());
        }
        let (dst, pattern) = (dst.as_ptr(), (&raw const byte).cast());
        // SAFETY: the caller's list and range are valid, and the call copies the pattern.
        self.append(queue, |api, list| unsafe {
            api.zeCommandListAppendMemoryFill(list, dst, pattern, 1, len, NO_EVENT, 0, null_mut())
        })
    }

    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        if len == 0 {
            return Ok(());
        }
        let (dst, src) = (dst.as_ptr(), src.as_ptr());
        // SAFETY: the caller's list and ranges are valid.
        self.append(queue, |api, list| unsafe {
            api.zeCommandListAppendMemoryCopy(list, dst, src, len, NO_EVENT, 0, null_mut())
        })
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        let id = self.context.lists.id(list(queue));
        if id.is_none() {
            self.context.lists.expect_foreign();
        }
        Ok(id.map_or(Identity::Unknown, Identity::Unique))
    }

    unsafe fn gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        // SAFETY: the caller's list is live.
        unsafe { self.close_gate(queue) }
    }

    fn hints(&self) -> Option<&dyn Hints> {
        Some(self)
    }

    fn natives(&self) -> Option<&dyn Natives> {
        Some(self)
    }
}
