//! Registered queues: those that the pool knows to be alive.

use std::fmt;

use super::device::Device;
use super::event::Event;
use super::on::On;
use crate::backend::{DefaultQueue, Driver, Fencing, Link, RawQueue};
use crate::base::{
    BiasedArc, DevicePtr, DriverResult, Misuse, Order, Result, has_undeclared_uses,
    late_fences_allowed,
};
use crate::order::{Site, Source, Timeline};
use crate::sync::Arc;

/// Who destroys a wrapped handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// The caller does, after the wrapper is gone.
    Borrowed,
    /// The wrapper does, when it is dropped.
    Owned,
}

/// How to make or wrap a queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueOptions {
    order: Option<Order>,
    late_fences: Option<bool>,
    undeclared_uses: bool,
}

impl QueueOptions {
    /// In order, and fenced late.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the queue orders its own work.
    #[must_use]
    pub fn order(self, order: Order) -> Self {
        Self { order: Some(order), ..self }
    }

    /// Whether a free's event may be put off until another queue wants the memory.
    ///
    /// Turn this off for a queue that blocks on future work, such as a collective: a late event
    /// can sit behind it, and a wait for that event would deadlock. Each free then records one.
    #[must_use]
    pub fn late_fences(self, allowed: bool) -> Self {
        Self { late_fences: Some(allowed), ..self }
    }

    /// Whether other queues may still be using a block when it is freed here, with nothing
    /// declared, as PyTorch and CuPy allow.
    ///
    /// This queue may then have the memory at once, so it must wait for those uses before it works
    /// on a new block. Everyone else gets the memory only when all work that was on the device at
    /// the free is done. `undeclared_uses` in the `STREAMPOOL` variable overrides this.
    #[must_use]
    pub fn undeclared_uses(self, undeclared_uses: bool) -> Self {
        Self { undeclared_uses, ..self }
    }
}

/// A queue of work on one device, such as a CUDA stream. Dropping it does not wait.
#[derive(Clone)]
pub struct Queue(BiasedArc<Registration>);

/// Aligned so that buffers on different queues never count references in one cache line.
#[repr(align(128))]
struct Registration {
    device: Device,
    timeline: Arc<Timeline>,
    owner: Option<Owner>,
    /// Its [`Site::home`] outside captures.
    home: Arc<Timeline>,
    source: Source,
    raw: RawQueue,
    ownership: Ownership,
    /// The address of its link, if it is in order and fenced late, so that a free needs no driver
    /// call. Otherwise 0.
    direct_on: usize,
}

/// Whose frees a queue's are, if they may have undeclared uses.
enum Owner {
    Itself(Arc<Timeline>),
    /// That of all who use the legacy default queue and have not asked to be owners.
    Common(Arc<Timeline>),
}

impl Owner {
    fn timeline(&self) -> &Arc<Timeline> {
        let (Self::Itself(timeline) | Self::Common(timeline)) = self;
        timeline
    }
}

impl Queue {
    pub(crate) fn create(device: &Device, options: QueueOptions) -> Result<Self> {
        let link = device.link();
        let raw =
            link.enter(|| Ok(link.call().create_queue(options.order.unwrap_or_default())?))?;
        Self::register(device, raw, Ownership::Owned, options).inspect_err(|_| {
            // SAFETY: it was just made, and nobody has seen it.
            link.enter_drop(|| Ok(unsafe { link.call().destroy_queue(raw) }?));
        })
    }

    pub(crate) fn register(
        device: &Device,
        raw: RawQueue,
        ownership: Ownership,
        options: QueueOptions,
    ) -> Result<Self> {
        let link = device.link();
        link.enter(|| {
            if link.capture_of(raw)?.is_some() {
                return Err(Misuse::Capturing("wrap a queue").into());
            }
            let info = link.describe(raw)?;
            let late = options.late_fences.map_or_else(late_fences_allowed, Ok)?;
            let source = match info.fencing {
                Fencing::PerThread => return Err(Misuse::PerThreadQueue.into()),
                Fencing::Barrier => return Self::legacy(device, options.undeclared_uses),
                Fencing::InCall => Source::InCall(raw),
                Fencing::Late if late => Source::Late(raw),
                Fencing::Late => Source::Eager(raw),
            };
            let order = options.order.unwrap_or(info.order);
            let timelines = device.timelines();
            let owner = has_undeclared_uses(options.undeclared_uses)?
                .then(|| Owner::Itself(timelines.owner_for(link, order).clone()));
            let timeline = timelines.acquire(link, source, order, !late);
            Ok(Self::new(device, timeline, owner, source, ownership))
        })
    }

    pub(crate) fn legacy(device: &Device, undeclared_uses: bool) -> Result<Self> {
        let (timelines, link) = (device.timelines(), device.link());
        link.enter(|| {
            let raw = device.default_handle(DefaultQueue::Legacy)?;
            let owner = has_undeclared_uses(undeclared_uses)?.then(|| match undeclared_uses {
                true => Owner::Itself(timelines.owner_for(link, Order::InOrder).clone()),
                false => Owner::Common(timelines.owner_by_handle(link, raw, None).clone()),
            });
            let timeline = timelines.legacy(link, raw);
            Ok(Self::new(device, timeline, owner, Source::Barrier(raw), Ownership::Borrowed))
        })
    }

    fn new(
        device: &Device,
        timeline: &Arc<Timeline>,
        owner: Option<Owner>,
        source: Source,
        ownership: Ownership,
    ) -> Self {
        let direct =
            matches!(source, Source::Late(_) | Source::Barrier(_)) && timeline.is_in_order();
        let direct_on = if direct { Arc::as_ptr(&timeline.link).addr() } else { 0 };
        let raw = source.queue().expect("a registered queue has a handle");
        let home = owner.as_ref().map(Owner::timeline).filter(|owner| owner.is_in_order());
        let home = home.unwrap_or(timeline).clone();
        let (device, timeline) = (device.clone(), timeline.clone());
        let registration =
            Registration { device, timeline, owner, home, source, raw, ownership, direct_on };
        Self(BiasedArc::new(registration))
    }

    #[inline]
    pub(crate) fn home(&self) -> &Timeline {
        &self.0.home
    }

    /// Whether a pool on `link` can serve this queue with no question to the driver.
    #[inline]
    pub(crate) fn is_direct(&self, link: &Link) -> bool {
        self.0.direct_on == std::ptr::from_ref(link).addr()
            && !link.is_capturing()
            && link.is_undisturbed()
    }

    pub(crate) fn site(&self) -> Result<Site<'_>> {
        let owner = self.0.owner.as_ref().map(|owner| &**owner.timeline());
        Site::registered(self.0.device.timelines(), &self.0.timeline, owner, self.0.source)
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its [`native`](Self::native) handle as [`backend`](crate::backend) and [`On::bare`] take it.
    #[inline]
    pub fn raw(&self) -> RawQueue {
        self.0.raw
    }

    /// Whether it orders its own work.
    pub fn order(&self) -> Order {
        if self.0.timeline.is_in_order() { Order::InOrder } else { Order::OutOfOrder }
    }

    /// An event that finishes after all work now on the queue.
    pub fn record(&self) -> Result<Event> {
        On::queue(self).record()
    }

    /// Makes later work on the queue wait for `event`. The pool remembers it, and lets this queue
    /// reuse what was freed before the event.
    pub fn wait(&self, event: &Event) -> Result<()> {
        On::queue(self).wait(event)
    }

    /// Blocks until all work on the queue is done. The device's pools then return what is above
    /// their release thresholds.
    pub fn synchronize(&self) -> Result<()> {
        self.record()?.synchronize()?;
        let device = &self.0.device;
        device.link().enter(|| device.state().registry.after_synchronize(false))
    }

    /// Orders later work after earlier work, where the queue does not by itself.
    pub(crate) fn barrier(&self) -> Result<()> {
        match self.order() {
            Order::InOrder => Ok(()),
            Order::OutOfOrder => self.wait(&self.record()?),
        }
    }

    /// Puts `work` on the queue, which touches `len` bytes at each of `places`.
    fn enqueue(
        &self,
        places: &[DevicePtr],
        len: usize,
        work: impl FnOnce(&dyn Driver) -> DriverResult<()>,
    ) -> Result<()> {
        let link = self.0.device.link();
        link.enter(|| {
            places.iter().try_for_each(|&ptr| self.0.device.platform().check_awake(ptr))?;
            Ok(if len == 0 { Ok(()) } else { work(link.call()) }?)
        })
    }

    /// Runs a copy that borrows host memory, and waits for it. Sets `stray` if it may still run.
    pub(super) fn transfer(
        &self,
        place: DevicePtr,
        len: usize,
        stray: &mut bool,
        work: impl FnOnce(&dyn Driver) -> DriverResult<()>,
    ) -> Result<()> {
        let link = self.0.device.link();
        link.enter(|| {
            if link.capture_of(self.raw())?.is_some() {
                return Err(Misuse::Capturing("copy to or from the host's own memory").into());
            }
            self.enqueue(&[place], len, work)?;
            // The borrow must not end while the copy may run, so a failed event is not the last word.
            self.record().and_then(|event| event.synchronize()).inspect_err(|_| {
                *stray = link.note(link.call().synchronize()).is_none();
            })
        })
    }

    /// Enqueues setting `len` bytes at `dst` to `byte`.
    ///
    /// # Safety
    ///
    /// The range is valid for this queue, and nothing else touches it, when the work runs.
    pub unsafe fn fill(&self, dst: DevicePtr, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the queue is alive, and the caller vouches for the range.
        self.enqueue(&[dst], len, |driver| unsafe { driver.fill(self.raw(), dst, byte, len) })
    }

    /// Enqueues a copy of `len` bytes.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill), for both ranges, which do not overlap.
    pub unsafe fn copy(&self, dst: DevicePtr, src: DevicePtr, len: usize) -> Result<()> {
        // SAFETY: the queue is alive, and the caller vouches for the ranges.
        self.enqueue(&[dst, src], len, |driver| unsafe { driver.copy(self.raw(), dst, src, len) })
    }

    /// Copies `bytes` to `dst` in queue order, and waits for that.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill). If neither the queue nor its device can be waited for, that is
    /// an error, and the copy may still run: `bytes` must then outlast the queue's work.
    pub unsafe fn write(&self, dst: DevicePtr, bytes: &[u8]) -> Result<()> {
        let (src, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: the caller vouches for `dst`, and `bytes` is borrowed until the copy is done.
        self.transfer(dst, len, &mut false, |driver| unsafe {
            driver.upload(self.raw(), dst, src, len)
        })
    }

    /// Copies from `src` to `bytes` in queue order, and waits for that.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    pub unsafe fn read(&self, src: DevicePtr, bytes: &mut [u8]) -> Result<()> {
        let (dst, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the caller vouches for `src`, and `bytes` is borrowed until the copy is done.
        self.transfer(src, len, &mut false, |driver| unsafe {
            driver.download(self.raw(), dst, src, len)
        })
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.timeline, &other.0.timeline)
    }
}

impl Eq for Queue {}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({:#x} on {:?})", self.raw().0, self.device())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let link = self.device.link();
        link.enter_drop(|| {
            if let Some(Owner::Itself(owner)) = &self.owner {
                self.device.timelines().retire_owner(owner);
            }
            if matches!(self.source, Source::Barrier(_)) {
                return Ok(());
            }
            self.device.timelines().retire(&self.timeline);
            if self.ownership == Ownership::Owned {
                // SAFETY: the queue is ours, and its timeline no longer has the handle.
                link.note(unsafe { link.call().destroy_queue(self.raw) });
            }
            Ok(())
        });
    }
}
