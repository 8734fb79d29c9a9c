//! Keeps announced captures apart from calls that wait for the whole device, which would end them.
//!
//! Each side raises its own count, passes a fence, and then reads the other's.

use crate::link::Link;
use crate::sync::{Ordering, fence, wait_until};

/// While this lives, no announcement on the device returns, so no announced capture begins.
pub(crate) struct Calm<'a>(&'a Link);

impl Link {
    /// `None` during an announced capture. No callback may run while the result lives.
    pub(crate) fn calm(&self) -> Option<Calm<'_>> {
        self.calm_calls.fetch_add(1, Ordering::Relaxed);
        let calm = Calm(self);
        fence(Ordering::SeqCst);
        (!self.is_capturing()).then_some(calm)
    }

    /// Counts an announcement, and says whether it is the only one.
    pub(super) fn begin_announcement(&self) -> bool {
        let first = self.announced.fetch_add(1, Ordering::SeqCst) == 0;
        fence(Ordering::SeqCst);
        first
    }

    /// Blocks until the calls that began before an announcement have returned. Hold no lock.
    pub(super) fn wait_for_calm_calls(&self) {
        wait_until(|| self.calm_calls.load(Ordering::Acquire) == 0);
    }
}

impl Drop for Calm<'_> {
    fn drop(&mut self) {
        self.0.calm_calls.fetch_sub(1, Ordering::Release);
    }
}
