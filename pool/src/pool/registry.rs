//! The pools of one device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{MutexGuard, PoisonError, Weak};

use smallvec::SmallVec;

use super::core::Core;
use crate::base::{DevicePtr, MemoryKind, Misuse, PerProcess, PoolId, Result};
use crate::space::Directory;
use crate::sync::{Arc, AtomicBool, Mutex, Ordering};

#[derive(Default)]
pub(crate) struct Registry {
    pools: Mutex<Pools>,
    pub directory: Arc<Directory>,
    /// Held while a default pool is made, so that there is only ever one of each kind.
    defaults: Mutex<Vec<Arc<Core>>>,
    /// Whether any of its pools has ever slept.
    pub(super) has_slept: AtomicBool,
    /// Whether its default pool of device memory has been opened to the other devices'.
    pub has_met_peers: AtomicBool,
}

/// Those of every platform in the process.
static REGISTRIES: PerProcess<std::sync::Mutex<Vec<Weak<Registry>>>> = PerProcess::new();

fn registries() -> MutexGuard<'static, Vec<Weak<Registry>>> {
    REGISTRIES.get().lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Pools {
    /// By id. A dropped pool stays here until its last block has come back.
    all: BTreeMap<u64, Arc<Core>>,
    /// Those that have exported a block, or may have something to do once work has finished.
    listed: BTreeSet<u64>,
}

impl Core {
    /// Has the registry look at this pool after each synchronisation.
    pub fn ask_for_visits(&self) {
        self.registry.upgrade().inspect(|it| _ = it.pools.lock().listed.insert(self.id.get()));
    }
}

impl Registry {
    pub fn new() -> Arc<Self> {
        let (registry, mut all) = (Arc::default(), registries());
        all.retain(|registry| registry.strong_count() > 0);
        all.push(Arc::downgrade(&registry));
        registry
    }

    /// All the pools of the process.
    pub fn everywhere() -> Vec<Arc<Core>> {
        let all: Vec<_> = registries().iter().filter_map(Weak::upgrade).collect();
        all.iter().flat_map(|registry| registry.all()).collect()
    }

    /// Fails if `ptr` is in a block of this device's that is asleep.
    #[inline]
    pub fn check_awake(&self, ptr: DevicePtr) -> Result<()> {
        let has_slept = self.has_slept.load(Ordering::Relaxed);
        match has_slept && self.at(ptr).iter().any(|core| core.is_asleep(ptr)) {
            true => Err(Misuse::Asleep(ptr).into()),
            false => Ok(()),
        }
    }

    pub fn all(&self) -> Vec<Arc<Core>> {
        self.pools.lock().all.values().cloned().collect()
    }

    /// The pools that have [asked for visits](Core::ask_for_visits).
    pub fn to_visit(&self) -> Vec<Arc<Core>> {
        let pools = self.pools.lock();
        pools.listed.iter().filter_map(|id| pools.all.get(id).cloned()).collect()
    }

    /// The pools that have one of these ids, which are in rising order.
    pub fn with_ids(&self, ids: impl Iterator<Item = u64>) -> Vec<Arc<Core>> {
        let all = &self.pools.lock().all;
        let newest = all.last_key_value().map_or(0, |(&id, _)| id);
        ids.take_while(|&id| id <= newest).filter_map(|id| all.get(&id).cloned()).collect()
    }

    /// The pools whose addresses include `ptr`. The newest is first, as it may divide another's block.
    pub fn at(&self, ptr: DevicePtr) -> SmallVec<[Arc<Core>; 2]> {
        let ids = self.directory.pools_at(ptr);
        let pools = self.pools.lock();
        ids.iter().filter_map(|id| pools.all.get(&id.get()).cloned()).collect()
    }

    pub fn add(&self, core: Arc<Core>) {
        self.pools.lock().all.insert(core.id.get(), core);
    }

    pub(super) fn remove(&self, id: PoolId) {
        let mut pools = self.pools.lock();
        pools.listed.remove(&id.get());
        let removed = pools.all.remove(&id.get());
        // Outside the lock, since it may drop the user's callback.
        drop((pools, removed));
    }

    pub fn existing_default(&self, kind: MemoryKind) -> Option<Arc<Core>> {
        self.defaults.lock().iter().find(|core| core.kind == kind).cloned()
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
        for core in self.to_visit().iter().filter(|core| core.broken.get().is_none()) {
            core.watcher.iter().for_each(|watcher| watcher.after_synchronize(core));
            core.release_host_memory(device_is_idle)?;
            if core.closed.load(Ordering::Relaxed) {
                core.reap(device_is_idle)?;
            } else if core.release_threshold != usize::MAX {
                core.trim(core.release_threshold, !core.link.is_capturing())?;
            }
            core.release_quarantined(device_is_idle)?;
        }
        Ok(())
    }
}
