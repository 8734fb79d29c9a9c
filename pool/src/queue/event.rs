//! Events that users hold.

use std::fmt;

use crate::backend::{RawEvent, RawQueue};
use crate::debug::with_recording;
use crate::order::{Fence, Fences, Signal, Site};
use crate::sync::Arc;
use crate::{Device, Misuse, Ownership, Result};

/// A point in a queue's work, which the host and other queues can wait for.
#[derive(Clone)]
pub struct Event(Arc<Recorded>);

struct Recorded {
    origin: Origin,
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
        if !self.0.link().is_forked() {
            self.0.link().reports.deliver();
        }
    }
}

enum Origin {
    /// Ours, and the fence that it closes.
    Queue(Arc<Signal>, Fence),
    Imported(RawEvent, Ownership),
}

impl Event {
    pub(crate) fn record(device: &Device, site: &Site, raw: RawQueue) -> Result<Self> {
        let (signal, fence, mut after) = site.record(raw)?;
        after.add(fence);
        let (captured, device) = (site.is_capturing(), Reporter(device.clone()));
        let origin = Origin::Queue(signal, fence);
        let number = with_recording(|recording| recording.record(site)).unwrap_or(0);
        Ok(Self(Arc::new(Recorded { origin, after, captured, number, device })))
    }

    /// Takes over what the driver's `import_event` gave. Nothing is known of what it comes after.
    pub(crate) fn imported(device: &Device, raw: RawEvent, ownership: Ownership) -> Self {
        let (origin, after) = (Origin::Imported(raw, ownership), Fences::default());
        Self(Arc::new(Recorded {
            origin,
            after,
            captured: false,
            number: 0,
            device: Reporter(device.clone()),
        }))
    }

    pub(crate) fn raw(&self) -> RawEvent {
        match &self.0.origin {
            Origin::Queue(signal, _) => signal.raw,
            Origin::Imported(raw, _) => *raw,
        }
    }

    /// The fence that it closes, if it is ours.
    pub(crate) fn fence(&self) -> Option<Fence> {
        match self.0.origin {
            Origin::Queue(_, fence) => Some(fence),
            Origin::Imported(..) => None,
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
        self.check()?;
        // SAFETY: the event lives as long as `self`.
        let complete = unsafe { self.device().link().call().is_complete(self.raw()) }?;
        if complete {
            self.note_complete();
        }
        Ok(complete)
    }

    /// Blocks until the work before it has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.check()?;
        // SAFETY: the event lives as long as `self`.
        unsafe { self.device().link().call().synchronize_event(self.raw()) }?;
        self.note_complete();
        Ok(())
    }

    fn check(&self) -> Result<()> {
        if self.0.captured {
            return Err(Misuse::Capturing("ask the host about an event recorded").into());
        }
        self.device().link().check_process()
    }

    fn note_complete(&self) {
        for fence in self.fences() {
            self.device().timelines().get(fence.slot).complete(fence.epoch);
        }
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if let Origin::Imported(raw, ownership) = self.origin {
            let owned = ownership == Ownership::Owned;
            let device = &self.device.0;
            device.link().reports.report(device.natives().and_then(|natives| {
                // SAFETY: the import is ours, and is not used again.
                Ok(unsafe { natives.drop_imported_event(raw, owned) }?)
            }));
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:#x} on {:?})", self.raw().0, self.device())
    }
}
