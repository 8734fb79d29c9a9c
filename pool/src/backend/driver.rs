//! One device's queues and events.

use std::any::Any;
use std::sync::Arc;

use super::optional::{Captures, Hints, Natives};
use super::provider::{MemorySpec, Provider};
use super::sharing::GateOpener;
use crate::base::{DevicePtr, DriverError, DriverResult, Order};

/// The vendor's own queue handle, such as a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawQueue(pub usize);

/// A back end's event, which can be recorded any number of times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawEvent(pub usize);

/// What describes a device to people and to other processes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// Bytes of device memory.
    pub total_memory: usize,
    /// The same in every process, unlike the ordinal.
    pub uuid: Option<[u8; 16]>,
    /// Whether this is a GPU or another accelerator, rather than the host's processor.
    pub accelerator: bool,
}

impl DeviceInfo {
    /// Describes an accelerator with no UUID.
    pub fn new(name: impl Into<String>, total_memory: usize) -> Self {
        Self { name: name.into(), total_memory, uuid: None, accelerator: true }
    }
}

/// When the pool may record an event on a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fencing {
    /// At any time, from any thread.
    Late,
    /// Only during a call that names the queue, as on a borrowed Level Zero command list.
    InCall,
    /// As `Late`, but each event holds up other queues, as on CUDA's legacy default stream.
    Barrier,
    /// The handle means a different queue on each thread, so it can only be passed bare.
    PerThread,
}

/// What the pool must know about a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The ordinal of the queue's device.
    pub device: usize,
    /// Whether the queue orders its own work.
    pub order: Order,
    /// When events may be recorded on it.
    pub fencing: Fencing,
}

impl QueueInfo {
    /// Describes a queue.
    pub fn new(device: usize, order: Order, fencing: Fencing) -> Self {
        Self { device, order, fencing }
    }
}

/// Which queue a handle means right now, on this thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Identity {
    /// A number that no other queue of this device ever has, even if the handle is reused.
    Unique(u64),
    /// The legacy default queue, which is never destroyed.
    Legacy,
    /// The driver cannot tell. PyTorch's and CuPy's frees then go by the handle, as on their own
    /// allocators, so a handle must not be reused while its former queue has work.
    Unknown,
}

/// The queues that a driver has without being asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefaultQueue {
    /// One for the whole device.
    Legacy,
    /// One for each thread, all with the same handle.
    PerThread,
}

/// One device's queues and events.
///
/// Events follow CUDA's rules, on out-of-order queues too. A record covers all work already on the
/// queue and replaces the event's earlier record, finished or not. A wait holds back all later
/// work on its queue until the record that was current at the call has finished, whatever happens
/// to the event afterwards. Work and records must reach the device with no further call.
///
/// # Safety
///
/// The pool hands out memory on the strength of these answers. An implementation must keep those
/// rules and each method's description.
///
/// Callers of the `unsafe` methods must pass live handles of this device, except that
/// [`wait`](Self::wait) takes the events of any device of the platform, and ranges that stay valid
/// until the work has run.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Driver: Any + Send + Sync {
    /// Describes the device, without creating a context on it.
    fn info(&self) -> DeviceInfo;

    /// The source of one kind of memory, or an `Unsupported` error.
    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>>;

    /// Makes a queue that no default queue holds up.
    fn create_queue(&self, order: Order) -> DriverResult<RawQueue>;

    /// Destroys a queue. Its work still runs, and its events stay valid.
    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()>;

    /// Describes a queue of any device of the platform. Never called while it is capturing.
    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo>;

    /// Makes an event.
    fn create_event(&self) -> DriverResult<RawEvent>;

    /// Destroys an event, finished or not.
    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()>;

    /// Records `event` after all work on `queue`. On failure it keeps its earlier record.
    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()>;

    /// Whether the event's last record has finished. Must not disturb a graph capture.
    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool>;

    /// Makes later work on `queue` wait for `event`.
    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()>;

    /// Blocks until the event has finished. Must not disturb a graph capture.
    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()>;

    /// Blocks until all work on the device has finished.
    fn synchronize(&self) -> DriverResult<()>;

    /// Enqueues setting `len` bytes to `byte`.
    unsafe fn fill(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        byte: u8,
        len: usize,
    ) -> DriverResult<()>;

    /// Enqueues a copy between ranges that do not overlap.
    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()>;

    /// Enqueues a copy from ordinary host memory. May block.
    unsafe fn upload(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: *const u8,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the caller's promises are those of `copy`.
        unsafe { self.copy(queue, dst, DevicePtr::from_ptr(src), len) }
    }

    /// Enqueues a copy to ordinary host memory. May block.
    unsafe fn download(
        &self,
        queue: RawQueue,
        dst: *mut u8,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the caller's promises are those of `copy`.
        unsafe { self.copy(queue, DevicePtr::from_ptr(dst), src, len) }
    }

    /// Tells apart queues that have had the same handle. Never called while it is capturing.
    unsafe fn identify_queue(&self, _queue: RawQueue) -> DriverResult<Identity> {
        Ok(Identity::Unknown)
    }

    /// The handle of a default queue, if the driver has it.
    fn default_queue(&self, _which: DefaultQueue) -> Option<RawQueue> {
        None
    }

    /// Whether all work on a [`Fencing::Barrier`] queue has finished; `false` if it is unsafe to ask.
    unsafe fn is_idle(&self, _queue: RawQueue) -> DriverResult<bool> {
        Ok(false)
    }

    /// Records `event` after all work on the device, or returns `false` if the driver cannot. The
    /// pool then calls [`synchronize`](Self::synchronize) on a thread of its own.
    unsafe fn record_device(&self, _event: RawEvent) -> DriverResult<bool> {
        Ok(false)
    }

    /// Whether runs must repeat exactly, as on a simulator. The pool then starts no thread to look
    /// out for work that has finished.
    fn is_simulated(&self) -> bool {
        false
    }

    /// Holds back all later work on `queue`, which is not capturing, until the result is called.
    /// Where that is unsupported, opening a block that is still being written blocks the host.
    unsafe fn gate(&self, _queue: RawQueue) -> DriverResult<GateOpener> {
        Err(DriverError::unsupported("gate", "this driver's queues cannot wait for the host"))
    }

    /// Graph capture, if the driver has it.
    fn captures(&self) -> Option<&dyn Captures> {
        None
    }

    /// Advice and prefetching, if the driver has them.
    fn hints(&self) -> Option<&dyn Hints> {
        None
    }

    /// The vendor's own handles, if there are any.
    fn natives(&self) -> Option<&dyn Natives> {
        None
    }
}
