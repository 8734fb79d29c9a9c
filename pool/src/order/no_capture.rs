//! Keeps announced captures apart from calls that wait for the whole device, which would end them.
//!
//! Each side raises its own count, passes a fence, and then reads the other's.

use crate::backend::Link;
use crate::sync::{Ordering, fence, wait_until};

/// While this lives, no announcement on the device returns, so no announced capture begins.
pub(crate) struct NoCapture<'a>(&'a Link);

impl Link {
    /// `None` during an announced capture. No callback may run while the result lives.
    pub(crate) fn forbid_captures(&self) -> Option<NoCapture<'_>> {
        self.device_waits.fetch_add(1, Ordering::Relaxed);
        let guard = NoCapture(self);
        fence(Ordering::SeqCst);
        (!self.is_capturing()).then_some(guard)
    }

    /// Counts an announcement, and says whether it is the only one.
    pub(super) fn begin_announcement(&self) -> bool {
        let first = self.announced.fetch_add(1, Ordering::SeqCst) == 0;
        fence(Ordering::SeqCst);
        first
    }

    /// Blocks until the calls that began before an announcement have returned. Hold no lock.
    pub(super) fn wait_for_device_waits(&self) {
        wait_until(|| self.device_waits.load(Ordering::Acquire) == 0);
    }
}

impl Drop for NoCapture<'_> {
    fn drop(&mut self) {
        self.0.device_waits.fetch_sub(1, Ordering::Release);
    }
}
