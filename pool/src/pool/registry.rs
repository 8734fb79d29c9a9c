//! The pools of one device.

use super::core::Core;
use super::{Hold, PoolId};
use crate::sync::{Arc, Lock, Ordering};
use crate::{MemoryKind, Result, ShareHandle};

#[derive(Default)]
pub(crate) struct Registry {
    /// A dropped pool stays here until its last block has come back.
    pools: Lock<Vec<Arc<Core>>>,
    /// Held while a default pool is made, so that there is only ever one of each kind.
    defaults: Lock<Vec<Arc<Core>>>,
}

impl Registry {
    pub fn all(&self) -> Vec<Arc<Core>> {
        self.pools.lock().clone()
    }

    /// Takes a hold on the block of a handle, if that is one of these pools'.
    pub fn hold(&self, handle: &ShareHandle) -> Option<Hold> {
        self.all().iter().find_map(|core| Hold::take(core, handle))
    }

    pub(super) fn add(&self, core: Arc<Core>) {
        self.pools.lock().push(core);
    }

    pub(super) fn remove(&self, id: PoolId) {
        let removed: Vec<_> = self.pools.lock().extract_if(.., |core| core.id == id).collect();
        // Outside the lock, since it may drop the user's callback.
        drop(removed);
    }

    pub(super) fn default_pool(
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
            core.verify_guards();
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
