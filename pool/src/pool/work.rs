//! The little work that the pool itself puts on queues.

use super::core::Core;
use crate::backend::{Link, RawQueue};
use crate::base::{DevicePtr, DriverResult, Order};
use crate::order::{Fence, Fences, Signal, Site, Source};
use crate::sync::Arc;

impl Core {
    /// Fills part of a new block so that all later work on its queue sees that, or with no queue,
    /// all work.
    #[cold]
    pub fn fill(&self, site: &Site, ptr: DevicePtr, byte: u8, len: usize) -> DriverResult<()> {
        let link = &self.link;
        // SAFETY: the queue is alive for this call, and nobody else has the block yet.
        let fill = |raw| unsafe { link.call().fill(raw, ptr, byte, len) };
        if let Some(raw) = site.raw {
            return fill(raw).and_then(|()| self.barrier(site));
        }
        self.on_own_queue(|raw| {
            self.heap().counts.host_waits += 1;
            fill(raw).and_then(|()| self.signal_on(raw)?.synchronize())
        })
    }

    /// Gives `work` a new queue, so that a wait there is for nothing else.
    pub(super) fn on_own_queue(
        &self,
        work: impl FnOnce(RawQueue) -> DriverResult<()>,
    ) -> DriverResult<()> {
        let raw = self.link.call().create_queue(Order::InOrder)?;
        let done = work(raw);
        // SAFETY: the queue was made above.
        self.link.note(unsafe { self.link.call().destroy_queue(raw) });
        done
    }

    /// Orders a queue's later work after its earlier work, where it does not by itself.
    pub fn barrier(&self, site: &Site) -> DriverResult<()> {
        let Some(raw) = site.raw.filter(|_| !site.timeline.is_in_order()) else { return Ok(()) };
        let signal = self.signal_on(raw)?;
        // SAFETY: both handles are alive.
        unsafe { self.link.call().wait(raw, signal.raw) }
    }

    pub(super) fn signal_on(&self, raw: RawQueue) -> DriverResult<Arc<Signal>> {
        let signal = Signal::new(&self.link)?;
        // SAFETY: the event is ours, and callers hold the queue alive.
        unsafe { self.link.call().record(signal.raw, raw) }.map(|()| signal)
    }

    /// Enqueues `work` after `fences` on a queue of its own, so that no queue of the user's has to
    /// wait for another. Each fence is complete or has an event.
    #[cold]
    pub fn aside(
        &self,
        link: &Arc<Link>,
        fences: &Fences,
        work: impl FnOnce(RawQueue) -> DriverResult<()>,
    ) -> DriverResult<Fence> {
        let raw = link.call().create_queue(Order::InOrder)?;
        let timeline = self.timelines.acquire(link, Source::Bare, Order::InOrder, false);
        let site = Site::late(&self.timelines, timeline, raw);
        let done = (fences.iter().try_for_each(|fence| site.wait_for(fence).map(drop)))
            .and_then(|()| work(raw))
            .and_then(|()| site.record(raw).map(|(_, fence, _)| fence));
        self.timelines.retire(timeline);
        // SAFETY: the queue was made above.
        link.note(unsafe { link.call().destroy_queue(raw) });
        done
    }
}
