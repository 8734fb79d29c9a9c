//! A queue of any of the kinds that a user can give the pool.
//!
//! Work goes straight to the driver, as a user's kernels do, so the pool learns nothing from it.
//! These functions are safe only to spare the cases: they pass ranges that they own.

use streampool::backend::{DefaultQueue, Driver, Fencing, RawEvent, RawQueue};
use streampool::internal::DeviceInternals;
use streampool::{Device, DevicePtr, On, Order, Ownership, Pool, Queue, QueueOptions, Request};

use crate::fixture::{MIB, Outcome, Stop, supported};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Registered,
    /// Registered, with late fences turned off.
    FencedInCall,
    /// A native queue, handed over to the pool.
    Wrapped,
    OutOfOrder,
    Bare,
    Legacy,
    BareLegacy,
    /// The default queue of whichever thread uses it.
    PerThread,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Registered,
        Self::FencedInCall,
        Self::Wrapped,
        Self::OutOfOrder,
        Self::Bare,
        Self::Legacy,
        Self::BareLegacy,
        Self::PerThread,
    ];
}

pub struct Lane {
    pub device: Device,
    pub raw: RawQueue,
    pub kind: Kind,
    queue: Option<Queue>,
}

impl Lane {
    pub fn new(device: &Device, kind: Kind) -> Outcome<Self> {
        let (driver, options) = (device.dyn_driver(), QueueOptions::new());
        let default = |which| {
            driver.default_queue(which).ok_or_else(|| Stop::Skip("no such default queue".into()))
        };
        let bare = |raw| Ok(Self { device: device.clone(), raw, kind, queue: None });
        let queue = match kind {
            Kind::Bare => return Ok(Self::adopt(device, driver.create_queue(Order::InOrder)?)),
            Kind::BareLegacy => return bare(default(DefaultQueue::Legacy)?),
            Kind::PerThread => return bare(default(DefaultQueue::PerThread)?),
            Kind::Registered => device.create_queue()?,
            Kind::FencedInCall => device.create_queue_with(options.late_fences(false))?,
            Kind::OutOfOrder => {
                supported(device.create_queue_with(options.order(Order::OutOfOrder)))?
            }
            Kind::Legacy => {
                default(DefaultQueue::Legacy).and_then(|_| Ok(device.default_queue()?))?
            }
            Kind::Wrapped => {
                let raw = driver.create_queue(Order::InOrder)?;
                // SAFETY: the queue is new, and only the wrapper destroys it.
                unsafe { device.wrap_queue(raw, Ownership::Owned, options) }?
            }
        };
        Ok(Self { device: device.clone(), raw: queue.raw(), kind, queue: Some(queue) })
    }

    pub fn registered(queue: Queue) -> Self {
        let (device, raw) = (queue.device().clone(), queue.raw());
        Self { device, raw, kind: Kind::Registered, queue: Some(queue) }
    }

    /// Takes over a native queue, to be passed bare.
    pub fn adopt(device: &Device, raw: RawQueue) -> Self {
        Self { device: device.clone(), raw, kind: Kind::Bare, queue: None }
    }

    pub fn queue(&self) -> &Queue {
        self.queue.as_ref().expect("a bare handle has no Queue")
    }

    pub fn on(&self) -> On<'_> {
        match (&self.queue, self.kind) {
            (Some(queue), _) => On::queue(queue),
            (None, Kind::PerThread) => On::per_thread(&self.device).unwrap(),
            // SAFETY: the handle lives as long as `self`.
            (None, _) => unsafe { On::bare(&self.device, self.raw) },
        }
    }

    fn driver(&self) -> &dyn Driver {
        self.device.dyn_driver()
    }

    /// Whether it is registered, but the driver allows events on it only in calls that name it.
    pub fn is_fenced_only_in_calls(&self) -> bool {
        // SAFETY: the queue is live.
        let info = unsafe { self.driver().describe_queue(self.raw) }.unwrap();
        self.queue.is_some() && info.fencing == Fencing::InCall
    }

    #[track_caller]
    pub fn alloc(&self, pool: &Pool, request: impl Into<Request>) -> DevicePtr {
        pool.alloc_raw(self.on(), request.into()).unwrap()
    }

    /// Allocates a block, and enqueues filling it.
    #[track_caller]
    pub fn filled(&self, pool: &Pool, size: usize, byte: u8) -> DevicePtr {
        let ptr = self.alloc(pool, size);
        self.fill(ptr, size, byte);
        ptr
    }

    #[track_caller]
    pub fn free(&self, pool: &Pool, ptr: DevicePtr) {
        // SAFETY: the case puts no later work on the block.
        unsafe { pool.free_raw(self.on(), ptr) }.unwrap();
    }

    #[track_caller]
    pub fn fill(&self, ptr: DevicePtr, len: usize, byte: u8) {
        // SAFETY: the queue is live, and the case owns the range.
        unsafe { self.driver().fill(self.raw, ptr, byte, len) }.unwrap();
    }

    #[track_caller]
    pub fn copy(&self, dst: DevicePtr, src: DevicePtr, len: usize) {
        // SAFETY: the queue is live, and the case owns both ranges.
        unsafe { self.driver().copy(self.raw, dst, src, len) }.unwrap();
    }

    /// The start of each 2 MiB of a large block, and its end.
    pub fn stamps(ptr: DevicePtr, len: usize) -> impl Iterator<Item = (DevicePtr, usize)> {
        const STAMP: usize = 64;
        (0..len).step_by(2 * MIB).chain([len - STAMP]).map(move |at| (ptr.offset(at), STAMP))
    }

    /// Writes to every page of a large block, without the cost of filling it.
    pub fn stamp(&self, ptr: DevicePtr, len: usize, byte: u8) {
        Self::stamps(ptr, len).for_each(|(at, len)| self.fill(at, len, byte));
    }

    pub fn download(&self, ptr: DevicePtr, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: the case owns the range, and the vector outlives the copy.
        unsafe { self.driver().download(self.raw, bytes.as_mut_ptr(), ptr, len) }.unwrap();
        self.synchronize();
        bytes
    }

    /// An event after all work so far.
    pub fn mark(&self) -> Mark {
        let mark = Mark(self.device.clone(), self.driver().create_event().unwrap());
        mark.record(self);
        mark
    }

    pub fn wait(&self, mark: &Mark) {
        // SAFETY: both handles are live.
        unsafe { self.driver().wait(self.raw, mark.1) }.unwrap();
    }

    /// Orders later work after earlier work, where the queue does not.
    pub fn barrier(&self) {
        if self.kind == Kind::OutOfOrder {
            self.wait(&self.mark());
        }
    }

    pub fn synchronize(&self) {
        self.mark().synchronize();
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.kind == Kind::Bare {
            // SAFETY: we made the queue, and nothing uses the handle again.
            unsafe { self.driver().destroy_queue(self.raw) }.unwrap();
        }
    }
}

/// A native event.
pub struct Mark(Device, RawEvent);

impl Mark {
    pub fn record(&self, lane: &Lane) {
        // SAFETY: both handles are live.
        unsafe { self.0.dyn_driver().record(self.1, lane.raw) }.unwrap();
    }

    pub fn record_device(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { self.0.dyn_driver().record_device(self.1) }.unwrap()
    }

    pub fn is_complete(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { self.0.dyn_driver().is_complete(self.1) }.unwrap()
    }

    pub fn synchronize(&self) {
        // SAFETY: the event is live.
        unsafe { self.0.dyn_driver().synchronize_event(self.1) }.unwrap();
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: we made the event.
        unsafe { self.0.dyn_driver().destroy_event(self.1) }.unwrap();
    }
}
