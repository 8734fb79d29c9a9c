//! The pools of one device.

use super::core::Core;
use crate::base::{MemoryKind, PoolId, Result};
use crate::sync::{Arc, Mutex, Ordering};

#[derive(Default)]
pub(crate) struct Registry {
    /// A dropped pool stays here until its last block has come back.
    pools: Mutex<Vec<Arc<Core>>>,
    /// Held while a default pool is made, so that there is only ever one of each kind.
    defaults: Mutex<Vec<Arc<Core>>>,
}

impl Registry {
    pub fn all(&self) -> Vec<Arc<Core>> {
        self.pools.lock().clone()
    }

    pub fn add(&self, core: Arc<Core>) {
        self.pools.lock().push(core);
    }

    pub fn remove(&self, id: PoolId) {
        let removed: Vec<_> = self.pools.lock().extract_if(.., |core| core.id == id).collect();
        // Outside the lock, since it may drop the user's callback.
        drop(removed);
    }

    pub fn default_pool(
        &self,
        kind: MemoryKind,
        make: impl FnOnce() -> Result<Arc<Core>>,
    ) -> Result<Arc<Core>> {
        let mut defaults = self.defaults.lock();
        if let Some(core) = defaults.iter().find(|core| core.kind == kind) {
            return Ok(core.clone());
        }
        make().inspect(|core| defaults.push(core.clone()))
    }

    /// Applies release thresholds, and gives back what dropped pools have left.
    pub fn after_synchronize(&self, device_is_idle: bool) -> Result<()> {
        for core in self.all() {
            core.watcher.iter().for_each(|watcher| watcher.after_synchronize(&core));
            if core.closed.load(Ordering::Relaxed) {
                core.reap(device_is_idle)?;
            } else if core.release_threshold != usize::MAX {
                core.trim(core.release_threshold, !core.link.is_capturing())?;
            }
            core.release_condemned(device_is_idle)?;
        }
        Ok(())
    }
}
