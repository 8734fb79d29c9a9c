//! Which extents other processes have mapped.
//!
//! An importer keeps its mappings after it closes a block, so that the next block on those pages
//! opens with no driver call. The pool may reuse and move such an extent. Releasing it would free
//! nothing, so it is *recalled* first, and is counted until every importer has unmapped it.

use std::sync::atomic::{AtomicU64, Ordering};

use hashbrown::HashMap;

use crate::sync::Arc;

/// The processes that import from a store.
pub(crate) trait Importers: Send + Sync {
    /// Asks them to unmap an extent once no open block lies on it. It neither waits nor calls back.
    fn recall(&self, serial: u64);

    /// Waits until they have answered earlier recalls, and ended the holds whose work is done. It
    /// gives up on one that is stopped. Hold no lock.
    fn settle(&self);
}

/// A number that no other extent of this process ever has.
pub(super) fn new_serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

#[derive(Default)]
pub(crate) struct RemoteMappings {
    importers: Option<Arc<dyn Importers>>,
    /// How many each extent has, by its serial.
    counts: HashMap<u64, usize>,
    /// Those of the extents whose importers have all been asked to unmap them.
    recalled: hashbrown::HashSet<u64>,
    /// How often they have kept an extent from being released.
    pub refusals: u64,
}

impl RemoteMappings {
    pub fn add(&mut self, serial: u64, importers: &Arc<dyn Importers>) {
        self.importers.get_or_insert_with(|| importers.clone());
        *self.counts.entry(serial).or_default() += 1;
        self.recalled.remove(&serial);
    }

    /// Says whether that was the last mapping of a recalled extent, which can now be released.
    pub fn remove(&mut self, serial: u64) -> bool {
        let count = self.counts.get_mut(&serial).expect("it was added");
        *count -= 1;
        *count == 0 && {
            self.counts.remove(&serial);
            self.recalled.remove(&serial)
        }
    }

    /// Recalls an extent if another process has it mapped, and says whether one has.
    pub fn recall(&mut self, serial: u64) -> bool {
        let is_mapped = self.counts.contains_key(&serial);
        self.refusals += u64::from(is_mapped);
        if is_mapped && self.recalled.insert(serial) {
            self.importers.iter().for_each(|importers| importers.recall(serial));
        }
        is_mapped
    }

    /// The importers, if they have anything mapped.
    pub fn importers(&self) -> Option<Arc<dyn Importers>> {
        self.importers.clone().filter(|_| !self.counts.is_empty())
    }
}
