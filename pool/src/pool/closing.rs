//! The end of a pool, whose live blocks outlast its handles.

use super::core::Core;
use crate::base::Result;
use crate::sync::Ordering;

impl Core {
    /// Makes the pool give back whatever is freed from now on.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.lanes.all().for_each(|lane| lane.open().books.bypass += 1);
        self.ask_for_visits();
    }

    #[inline]
    pub fn reap_if_closed(&self) {
        if self.closed.load(Ordering::Relaxed) {
            self.link.reports.note(self.reap(false));
        }
    }

    /// Gives back what a closed pool can, and forgets the pool once it holds nothing.
    pub fn reap(&self, may_wait: bool) -> Result<()> {
        self.backups.keep(|_| true, false);
        self.release_host_memory(may_wait)?;
        self.trim(0, may_wait)?;
        if self.used() == 0
            && self.backups.sizes().is_empty()
            && self.heap().spaces.is_empty()
            && let Some(registry) = self.registry.upgrade()
        {
            registry.remove(self.id);
            self.end_watcher(may_wait)?;
        }
        Ok(())
    }

    pub fn end_watcher(&self, may_wait: bool) -> Result<()> {
        self.watcher.iter().try_for_each(|watcher| watcher.end(self, may_wait))
    }

    /// Gives back all but the live blocks, at the end of the platform.
    pub fn tear_down(&self) -> Result<()> {
        self.stop_trimmer();
        // Memory that a lost peer used is stuck, and the rest is not.
        self.link.reports.note(self.wait_for_frees(true, &mut false));
        self.end_watcher(true)?;
        self.backups.keep(|_| true, false);
        self.release_host_memory(true)?;
        self.trim(0, true).map(drop)
    }
}
