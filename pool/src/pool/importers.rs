//! Getting memory back from the processes that have imported it.

use super::core::Core;
use crate::base::Result;

impl Core {
    /// Waits for importers to close the freed blocks that they have finished with.
    pub fn wait_for_closes(&self) {
        if self.heap().spaces.loans.has_withheld() {
            self.wait_for_importers();
        }
    }

    /// The same for all blocks, live ones too.
    pub fn wait_for_importers(&self) {
        let importers = self.heap().spaces.store.remote.importers();
        importers.inspect(|importers| importers.settle());
    }

    /// Runs `release`, which recalls the extents that importers keep it from releasing. If it
    /// `may_wait` for those, it then runs again. Returns the bytes released.
    pub(super) fn with_recalls(
        &self,
        may_wait: bool,
        release: impl Fn() -> Result<usize>,
    ) -> Result<usize> {
        if !may_wait || !self.shareable {
            return release();
        }
        self.wait_for_closes();
        let refusals = || self.heap().spaces.store.remote.refusals;
        let (before, importers) = (refusals(), self.heap().spaces.store.remote.importers());
        let released = release()?;
        match importers.filter(|_| refusals() != before) {
            None => Ok(released),
            Some(importers) => {
                importers.settle();
                Ok(released + release()?)
            }
        }
    }

    /// Releases what was meant to go without a trim, now that importers have unmapped it.
    pub fn after_recall(&self) {
        self.enter_drop(|| {
            self.reap_if_closed();
            self.release_quarantined(false)?;
            self.release_excess()
        });
    }
}
