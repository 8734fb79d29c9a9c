//! Events that users hold.

use std::fmt;

use crate::backend::{RawEvent, RawQueue};
use crate::order::{Fence, Fences, Signal, Site};
use crate::sync::Arc;
use crate::{Device, Misuse, Result};

/// A point in a queue's work, which the host and other queues can wait for.
#[derive(Clone)]
pub struct Event(Arc<Recorded>);

struct Recorded {
    signal: Arc<Signal>,
    /// All that the event is known to come after, its own queue's work included.
    after: Fences,
    /// Recorded in a capture, where it only orders the graph's work.
    captured: bool,
    device: Device,
}

impl Event {
    pub(crate) fn record(device: &Device, site: &Site, raw: RawQueue) -> Result<Self> {
        let (signal, fence, mut after) = site.record(raw)?;
        after.add(fence);
        let (captured, device) = (site.is_capturing(), device.clone());
        Ok(Self(Arc::new(Recorded { signal, after, captured, device })))
    }

    pub(crate) fn raw(&self) -> RawEvent {
        self.0.signal.raw
    }

    pub(crate) fn fences(&self) -> impl Iterator<Item = Fence> {
        self.0.after.iter()
    }

    /// The device of the queue that it was recorded on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Whether the work before it has finished. Does not wait.
    pub fn is_complete(&self) -> Result<bool> {
        self.check()?;
        let complete = self.0.signal.is_complete()?;
        if complete {
            self.note_complete();
        }
        Ok(complete)
    }

    /// Blocks until the work before it has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.check()?;
        self.0.signal.synchronize()?;
        self.note_complete();
        Ok(())
    }

    fn check(&self) -> Result<()> {
        if self.0.captured {
            return Err(Misuse::Capturing("ask the host about an event recorded").into());
        }
        self.0.device.link().check_process()
    }

    fn note_complete(&self) {
        for fence in self.fences() {
            self.0.device.timelines().get(fence.slot).complete(fence.epoch);
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:#x} on {:?})", self.raw().0, self.device())
    }
}
