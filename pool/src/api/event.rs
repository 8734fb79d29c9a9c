//! Events that users hold.

use std::fmt;

use super::device::Device;
use super::queue::Ownership;
use crate::backend::{Driver, RawEvent, RawQueue};
use crate::base::{DriverResult, Misuse, Result};
use crate::debug::with_recording;
use crate::order::{Fence, Fences, Signal, Site};
use crate::sync::Arc;

/// A point in a queue's work, which the host and other queues can wait for.
#[derive(Clone)]
pub struct Event(Arc<Recorded>);

struct Recorded {
    maker: Maker,
    /// All that the event is known to come after, its own queue's work included.
    after: Fences,
    /// Recorded in a capture, where it only orders the graph's work.
    captured: bool,
    /// What a recording calls it, or 0.
    number: u64,
    /// Last, so that it is dropped after the driver's event.
    device: Reporter,
}

/// Reports, when dropped, the failures of the drops before it.
struct Reporter(Device);

impl Drop for Reporter {
    fn drop(&mut self) {
        self.0.link().enter_drop(|| Ok(()));
    }
}

enum Maker {
    /// Ours, and the fence that it closes.
    Queue(Arc<Signal>, Fence),
    Imported(RawEvent, Ownership),
}

impl Event {
    pub(crate) fn record(device: &Device, site: &Site, raw: RawQueue) -> Result<Self> {
        let (signal, fence, mut after) = site.record(raw)?;
        after.add(fence);
        let (captured, device) = (site.is_capturing(), Reporter(device.clone()));
        let maker = Maker::Queue(signal, fence);
        let number = with_recording(|recording| recording.record(site)).unwrap_or(0);
        Ok(Self(Arc::new(Recorded { maker, after, captured, number, device })))
    }

    /// Takes over what the driver's `import_event` gave. Nothing is known of what it comes after.
    pub(crate) fn imported(device: &Device, raw: RawEvent, ownership: Ownership) -> Self {
        let (maker, after) = (Maker::Imported(raw, ownership), Fences::default());
        Self(Arc::new(Recorded {
            maker,
            after,
            captured: false,
            number: 0,
            device: Reporter(device.clone()),
        }))
    }

    pub(crate) fn raw(&self) -> RawEvent {
        match &self.0.maker {
            Maker::Queue(signal, _) => signal.raw,
            Maker::Imported(raw, _) => *raw,
        }
    }

    /// The fence that it closes, if it is ours.
    pub(crate) fn fence(&self) -> Option<Fence> {
        match self.0.maker {
            Maker::Queue(_, fence) => Some(fence),
            Maker::Imported(..) => None,
        }
    }

    pub(crate) fn number(&self) -> u64 {
        self.0.number
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.0.captured
    }

    pub(crate) fn fences(&self) -> impl Iterator<Item = Fence> {
        self.0.after.iter()
    }

    /// The device of the queue that it was recorded on.
    pub fn device(&self) -> &Device {
        &self.0.device.0
    }

    /// Whether the work before it has finished. Does not wait.
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event lives as long as `self`.
        self.ask(|driver| unsafe { driver.is_complete(self.raw()) })
    }

    /// Blocks until the work before it has finished.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        self.ask(|driver| unsafe { driver.synchronize_event(self.raw()) }.map(|()| true)).map(drop)
    }

    /// Asks the driver whether the work has finished, and remembers if it has.
    fn ask(&self, question: impl FnOnce(&dyn Driver) -> DriverResult<bool>) -> Result<bool> {
        if self.0.captured {
            return Err(Misuse::Capturing("ask the host about an event recorded").into());
        }
        let link = self.device().link();
        let complete = link.enter(|| Ok(question(link.call())?))?;
        for fence in self.fences().filter(|_| complete) {
            self.device().timelines().get(fence.slot).complete(fence.epoch);
        }
        Ok(complete)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if let Maker::Imported(raw, ownership) = self.maker {
            let owned = ownership == Ownership::Owned;
            let device = &self.device.0;
            // SAFETY: the import is ours, and is not used again.
            let release = || Ok(unsafe { device.natives()?.drop_imported_event(raw, owned) }?);
            device.link().enter_drop(release);
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:#x} on {:?})", self.raw().0, self.device())
    }
}
