//! The queue argument of raw calls.

use std::marker::PhantomData;

use super::device::Device;
use super::event::Event;
use super::queue::Queue;
use crate::backend::{DefaultQueue, Identity, Link, RawQueue};
use crate::base::{Misuse, Result};
use crate::debug::with_recording;
use crate::order::{Guest, Site, Timelines};
use crate::sync::Arc;

/// What a raw call is ordered on: a registered queue, a bare stream handle, or no queue.
///
/// It stays on its thread, because the per-thread default stream means another queue elsewhere:
///
/// ```compile_fail,E0277
/// fn send(_: impl Send) {}
/// send(streampool_pool::On::no_queue());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct On<'a>(Target<'a>, PhantomData<*const ()>);

#[derive(Clone, Copy, Debug)]
enum Target<'a> {
    Queue(&'a Queue),
    Bare(&'a Device, RawQueue, Option<Guest>),
    Absent(&'a Device, &'a Identity, Guest),
    NoQueue,
}

impl<'a> On<'a> {
    /// A registered queue. `&Queue` also converts into this.
    #[inline]
    pub fn queue(queue: &'a Queue) -> Self {
        Self(Target::Queue(queue), PhantomData)
    }

    /// A stream that the pool knows nothing about, as in `cudaFreeAsync`. It may be destroyed as
    /// soon as a call returns, and may be captured with no announcement. Each free on it records
    /// an event.
    ///
    /// # Safety
    ///
    /// `raw` is a live queue of `device`'s back end during each call that takes this value.
    #[inline]
    pub unsafe fn bare(device: &'a Device, raw: RawQueue) -> Self {
        Self(Target::Bare(device, raw, None), PhantomData)
    }

    /// This thread's default stream.
    pub fn per_thread(device: &'a Device) -> Result<Self> {
        let raw = device.default_handle(DefaultQueue::PerThread)?;
        Ok(Self(Target::Bare(device, raw, None), PhantomData))
    }

    /// No queue. An allocation can be used at once by anything, and a free takes effect after all
    /// work that is already on the device.
    #[inline]
    pub fn no_queue() -> Self {
        Self(Target::NoQueue, PhantomData)
    }

    /// The same bare stream, as `guest` uses it.
    #[inline]
    pub(crate) fn for_guest(self, guest: Guest) -> Self {
        let Target::Bare(device, raw, _) = self.0 else { return self };
        Self(Target::Bare(device, raw, Some(guest)), PhantomData)
    }

    pub(crate) fn absent(device: &'a Device, stream: &'a Identity, guest: Guest) -> Self {
        Self(Target::Absent(device, stream, guest), PhantomData)
    }

    /// The queue, if a pool on `link` can serve it with no question to the driver.
    #[inline]
    pub(crate) fn direct(self, link: &Link) -> Option<&'a Queue> {
        match self.0 {
            Target::Queue(queue) if queue.is_direct(link) => Some(queue),
            _ => None,
        }
    }

    /// The handle and its guest, if it is a bare stream of `link`'s device.
    #[inline]
    pub(crate) fn bare_on(self, link: &Link) -> Option<(RawQueue, Option<Guest>)> {
        let Target::Bare(device, raw, guest) = self.0 else { return None };
        (std::ptr::eq(&**device.link(), link) && link.is_undisturbed()).then_some((raw, guest))
    }

    #[inline]
    pub(crate) fn device(self) -> Option<&'a Device> {
        match self.0 {
            Target::Queue(queue) => Some(queue.device()),
            Target::Bare(device, ..) | Target::Absent(device, ..) => Some(device),
            Target::NoQueue => None,
        }
    }

    /// Resolves the queue, for a call to something on `link`'s platform.
    #[inline]
    pub(crate) fn site<'s>(self, timelines: &'s Arc<Timelines>, link: &Link) -> Result<Site<'s>>
    where
        'a: 's,
    {
        if let Some(device) = self.device() {
            link.check_platform(device.link())?;
        }
        match self.0 {
            Target::Queue(queue) => queue.site(),
            Target::Bare(device, raw, guest) => Site::bare(timelines, device.link(), raw, guest),
            Target::Absent(device, &stream, guest) => {
                Site::absent(timelines, device.link(), stream, guest)
            }
            Target::NoQueue => Ok(Site::no_queue(timelines, link)),
        }
    }

    pub(crate) fn handle(self) -> Result<(&'a Device, RawQueue)> {
        match self.0 {
            Target::Queue(queue) => Ok((queue.device(), queue.raw())),
            Target::Bare(device, raw, _) => Ok((device, raw)),
            Target::Absent(..) | Target::NoQueue => Err(Misuse::NoQueue.into()),
        }
    }

    /// An event that finishes after all work now on the queue.
    pub fn record(self) -> Result<Event> {
        let (device, raw) = self.handle()?;
        let link = device.link();
        link.enter(|| Event::record(device, &self.site(device.timelines(), link)?, raw))
    }

    /// Makes later work on the queue wait for `event`.
    pub fn wait(self, event: &Event) -> Result<()> {
        let (device, raw) = self.handle()?;
        device.link().enter(|| self.enqueue_wait(device, raw, event))
    }

    /// Makes the queue wait for all of `events`, or for none if one is not of `link`'s platform.
    pub(super) fn wait_for_all(self, link: &Link, events: &[Event]) -> Result<()> {
        link.check_platform(self.handle()?.0.link())?;
        events.iter().try_for_each(|event| link.check_platform(event.device().link()))?;
        events.iter().try_for_each(|event| self.wait(event))
    }

    fn enqueue_wait(self, device: &Device, raw: RawQueue, event: &Event) -> Result<()> {
        let link = device.link();
        link.check_platform(event.device().link())?;
        if let Target::Bare(..) = self.0 {
            // Refuse another device's stream before it is changed.
            self.site(device.timelines(), link)?;
        }
        // SAFETY: both handles are alive for this call.
        unsafe { link.call().wait(raw, event.raw()) }?;
        // Resolved afterwards, since the wait may have brought the queue into a capture.
        let site = self.site(device.timelines(), link)?;
        site.learn(event.fences());
        with_recording(|recording| recording.wait(&site, event.number()));
        Ok(())
    }
}

impl<'a> From<&'a Queue> for On<'a> {
    #[inline]
    fn from(queue: &'a Queue) -> Self {
        Self::queue(queue)
    }
}
