//! Which pool of a device an address belongs to.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use crate::base::{DevicePtr, PoolId};
use crate::sync::{Arc, Mutex};

/// Regions by address, each with its end and its pool. None overlaps another.
type Level = BTreeMap<usize, (usize, PoolId)>;

/// A pool may divide a block of another, so a region goes on the first level that has room for it.
#[derive(Default)]
pub(crate) struct Directory(Mutex<Vec<Level>>);

fn overlapping(level: &Level, range: Range<usize>) -> Option<PoolId> {
    let (_, &(end, pool)) = level.range(..range.end).next_back()?;
    (end > range.start).then_some(pool)
}

impl Directory {
    /// The pools whose addresses include `ptr`, newest first.
    pub fn pools_at(&self, ptr: DevicePtr) -> SmallVec<[PoolId; 2]> {
        let byte = ptr.addr()..ptr.addr().saturating_add(1);
        let levels = self.0.lock();
        let mut pools: SmallVec<_> =
            levels.iter().filter_map(|it| overlapping(it, byte.clone())).collect();
        pools.sort_unstable_by_key(|pool: &PoolId| !pool.get());
        pools
    }
}

/// One pool's part in a directory.
pub(crate) struct Listing(pub Arc<Directory>, pub PoolId);

impl Listing {
    pub(super) fn add(&self, region: Range<usize>) {
        let mut levels = self.0.0.lock();
        let entry = (region.start, (region.end, self.1));
        match levels.iter_mut().find(|level| overlapping(level, region.clone()).is_none()) {
            Some(level) => level.extend([entry]),
            None => levels.push([entry].into()),
        }
    }

    pub(super) fn remove(&self, region: Range<usize>) {
        let (mut levels, ours) = (self.0.0.lock(), (region.end, self.1));
        if let Some(level) = levels.iter_mut().find(|level| level.get(&region.start) == Some(&ours))
        {
            level.remove(&region.start);
        }
        levels.retain(|level| !level.is_empty());
    }
}
