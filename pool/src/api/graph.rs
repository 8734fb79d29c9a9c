//! Memory for captured graphs.

use std::fmt;

use super::device::Device;
use super::on::On;
use super::queue::Queue;
use crate::base::{Misuse, Result};
use crate::order::{Fence, Graph};
use crate::sync::Arc;

/// Owns what is allocated or freed in a graph capture, in any pool of one device, so that those
/// addresses stay valid for every replay.
///
/// Blocks are reused within a capture. Several graphs may share one `GraphMemory`, and then reuse
/// each other's freed blocks: replay them one at a time, in the order of their capture.
///
/// Dropping it releases the memory after all work then on the device.
pub struct GraphMemory(Arc<Holder>);

struct Holder {
    device: Device,
    graph: Arc<Graph>,
}

/// An announced capture. Drop it after the vendor's call that ends the capture.
#[must_use = "the announcement ends when this is dropped"]
pub struct Capture {
    origin: Queue,
    holder: Arc<Holder>,
}

impl GraphMemory {
    /// Memory for graphs on `device`. It holds nothing yet.
    pub fn new(device: &Device) -> Self {
        Self(Arc::new(Holder { device: device.clone(), graph: Arc::default() }))
    }

    /// Announces a capture on `origin`. Call it before the vendor's call that begins the capture.
    ///
    /// Until the [`Capture`] is dropped, no event is recorded late on this device, and each call
    /// asks the driver whether its queue has joined. Other queues and threads carry on, but it
    /// waits for one that is already synchronising the device, which would end the capture.
    pub fn announce(&self, origin: &Queue) -> Result<Capture> {
        let Holder { device, graph } = &*self.0;
        let link = device.link();
        link.enter(|| {
            link.check_device(origin.device().link())?;
            if link.capture_of(origin.raw())?.is_some() {
                return Err(Misuse::Capturing("announce a capture").into());
            }
            device.timelines().announce(link, origin.raw(), graph.clone());
            Ok(Capture { origin: origin.clone(), holder: self.0.clone() })
        })
    }

    /// Lets the memory go after the work now on `on`, where the last replay has been put. Blocks
    /// that are still live return when they are freed. Does not wait.
    ///
    /// No graph that was captured with this memory may be replayed afterwards. The value is then
    /// empty, and can serve new captures.
    pub fn release<'a>(&self, on: impl Into<On<'a>>) -> Result<()> {
        let device = &self.0.device;
        device.link().enter(|| {
            let site = on.into().site(device.timelines(), device.link())?;
            if site.is_capturing() || Arc::strong_count(&self.0) > 1 {
                return Err(Misuse::Capturing("release a graph's memory").into());
            }
            self.0.release(site.stamp_free()?);
            Ok(())
        })
    }
}

impl Holder {
    fn release(&self, after: Fence) {
        let timelines = self.device.timelines();
        timelines.fence_early(after);
        timelines.release(&self.graph, Some(after));
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let (timelines, link) = (self.device.timelines(), self.device.link());
        link.enter_drop(|| {
            if !self.graph.is_empty() {
                let fence = link.note(timelines.fence_device(link));
                self.release(fence.unwrap_or_else(|| timelines.defer_device_fence(link)));
            }
            Ok(())
        });
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let Holder { device, graph } = &*self.holder;
        device.link().enter_drop(|| {
            device.timelines().end_capture(device.link(), self.origin.raw(), graph);
            Ok(())
        });
    }
}

impl fmt::Debug for GraphMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GraphMemory").field(&self.0.device).finish()
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Capture").field(&self.origin).finish()
    }
}
