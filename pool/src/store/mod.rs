//! The physical memory that a pool holds, in *extents*: pages or slabs.
//!
//! The store alone counts the bytes held, and keeps them within the limit. It does not know which
//! addresses are in use.

mod backup;
mod budget;
mod remote;
mod source;

use std::collections::BTreeSet;
use std::ops::{Index, Range};

use slab::Slab;

pub(crate) use backup::{Backup, Backups, Saving, Staging};
pub(crate) use budget::Budget;
pub(crate) use remote::Importers;
pub(crate) use source::{ExtentSource, PageSource, SlabSource};

use self::remote::{RemoteMappings, new_serial};
use crate::backend::{Extent, Pages, Provider, count_call};
use crate::base::DriverResult;
use crate::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ExtentId(usize);

#[derive(Clone, Copy)]
pub(crate) struct Stored {
    pub raw: Extent,
    pub size: usize,
    /// What it counts for against the limit: more than its size if that is not round, and nothing
    /// if it is spilled.
    pub counted: usize,
    pins: usize,
    /// Names it to other processes.
    pub serial: u64,
}

impl Stored {
    /// The addresses of a slab.
    pub fn addresses(&self) -> Range<usize> {
        let Extent::Slab(base) = self.raw else { unreachable!("a page has no address of its own") };
        base.addr()..base.addr() + self.size
    }

    pub fn is_pinned(&self) -> bool {
        self.pins > 0
    }

    /// Whether it is a page of the host's.
    pub fn is_spilled(&self) -> bool {
        self.counted == 0
    }

    /// Whether it may move to other blocks, or make room for them, once it is free.
    pub fn is_loose(&self) -> bool {
        !self.is_pinned() && !self.is_spilled()
    }
}

pub(crate) struct Store {
    /// There is none if the user supplies the memory.
    source: Option<Arc<dyn ExtentSource>>,
    extents: Slab<Stored>,
    pub budget: Budget,
    /// The smallest page, or 0 if the extents are slabs.
    pub granularity: usize,
    pub pinned: usize,
    /// How many of the extents are slabs. A store of pages has some if a private space needs them.
    pub slabs: usize,
    /// Creates, maps, unmaps and releases of pages so far.
    pub page_calls: u64,
    pub remote: RemoteMappings,
    pub spilled: Spilled,
}

/// The host pages of a pool whose device memory has run out.
#[derive(Default)]
pub(crate) struct Spilled {
    pub pages: BTreeSet<ExtentId>,
    pub bytes: usize,
    pub limit: usize,
}

impl Spilled {
    pub fn room(&self) -> usize {
        self.limit - self.bytes
    }
}

impl Index<ExtentId> for Store {
    type Output = Stored;

    fn index(&self, id: ExtentId) -> &Stored {
        &self.extents[id.0]
    }
}

impl Store {
    pub fn new(source: Option<Arc<dyn ExtentSource>>, budget: Budget) -> Self {
        let pages = source.as_ref().and_then(|source| source.pages());
        let granularity = pages.map_or(0, |pages| pages.granularity());
        let (extents, pinned, slabs, page_calls, spilled, remote) = Default::default();
        Self { source, extents, budget, granularity, pinned, slabs, page_calls, spilled, remote }
    }

    #[inline]
    pub fn is_paged(&self) -> bool {
        self.granularity != 0
    }

    pub fn provider(&self) -> Option<&Arc<dyn Provider>> {
        self.source.as_ref().map(|source| source.provider())
    }

    /// The largest extent that can be made.
    pub fn max_extent(&self) -> usize {
        self.provider().map_or(0, |provider| provider.max_alloc())
    }

    /// The largest extent that can be made for a block that needs `size` bytes in one.
    pub fn max_extent_for(&self, size: usize) -> usize {
        let oversize =
            self.provider().filter(|_| !self.is_paged()).map(|it| it.max_oversize_slab());
        self.max_extent().max(size.min(oversize.unwrap_or(0)))
    }

    /// Whether a page can have several addresses at once, and so can move.
    pub fn can_alias(&self) -> bool {
        self.source.as_ref().and_then(|source| source.pages()).is_some_and(|pages| pages.aliases())
    }

    /// The largest page that may lie beside others.
    pub fn largest_page(&self) -> usize {
        let pages = self.source.as_ref().and_then(|source| source.pages());
        let largest = if pages.is_some_and(|it| it.mixes_sizes()) { self.max_extent() } else { 1 };
        1 << largest.max(self.granularity).ilog2()
    }

    /// Whether giving its slabs back waits for the device.
    pub fn release_waits(&self) -> bool {
        (self.slabs > 0 || !self.is_paged()) && self.provider().is_some_and(|it| it.free_waits())
    }

    /// The driver of a store of pages, for one counted call.
    pub fn pages(&self) -> &dyn Pages {
        count_call();
        self.source.as_ref().and_then(|source| source.pages()).expect("the store is of pages")
    }

    pub fn len(&self) -> usize {
        self.extents.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Stored> {
        self.extents.iter().map(|(_, stored)| stored)
    }

    /// The bytes that may be added, for a request that wants up to `wanted`.
    pub fn room(&mut self, wanted: usize) -> DriverResult<usize> {
        self.source.as_ref().map_or(Ok(0), |it| self.budget.room(&**it.provider(), wanted))
    }

    /// Whether the driver is worth asking for `bytes` that its free figure has no room for.
    pub fn doubts_free_figure(&self, bytes: usize) -> bool {
        self.provider().is_some_and(|it| self.budget.rests_on_free_figure(&**it, bytes))
    }

    /// Makes a page, for which the caller has seen that there is room.
    pub fn create_page(&mut self, size: usize, apart: bool) -> DriverResult<ExtentId> {
        count_call();
        self.page_calls += 1;
        let raw = self.source.as_ref().expect("there was room").create(size, apart)?;
        Ok(self.adopt(raw, size))
    }

    /// The same for a slab.
    pub fn create_slab(&mut self, size: usize, apart: bool) -> DriverResult<ExtentId> {
        count_call();
        let raw =
            SlabSource(self.provider().expect("there was room").clone()).create(size, apart)?;
        Ok(self.adopt(raw, size))
    }

    /// Makes a host page, for which the caller has seen that there is room.
    pub fn create_spilled(&mut self, size: usize) -> DriverResult<ExtentId> {
        self.page_calls += 1;
        let raw = Extent::Page(self.pages().create_on_host(size)?);
        let id = ExtentId(self.extents.insert(Stored {
            raw,
            size,
            counted: 0,
            pins: 0,
            serial: new_serial(),
        }));
        self.spilled.pages.insert(id);
        self.spilled.bytes += size;
        Ok(id)
    }

    /// Enters an extent that was made elsewhere.
    pub fn adopt(&mut self, raw: Extent, size: usize) -> ExtentId {
        self.budget.add(size);
        self.slabs += usize::from(matches!(raw, Extent::Slab(_)));
        let serial = new_serial();
        ExtentId(self.extents.insert(Stored { raw, size, counted: size, pins: 0, serial }))
    }

    /// Counts a new extent as `bytes`, which are no fewer than it has.
    pub fn count_as(&mut self, id: ExtentId, bytes: usize) {
        let before = std::mem::replace(&mut self.extents[id.0].counted, bytes);
        self.budget.add(bytes - before);
    }

    /// The driver call that releases an extent, which needs no lock. [`Self::forget`] must follow
    /// its success.
    ///
    /// # Safety
    ///
    /// The extent has no mapping and no work left, and nobody can be given it.
    pub unsafe fn releaser(&mut self, id: ExtentId) -> impl FnOnce() -> DriverResult<()> + use<> {
        let (source, Stored { raw, size, .. }) = (self.source.clone(), self[id]);
        self.page_calls += u64::from(matches!(raw, Extent::Page(_)));
        move || {
            source.map_or(Ok(()), |source| {
                count_call();
                // SAFETY: the caller's promises.
                unsafe { source.release(raw, size) }
            })
        }
    }

    /// Asks the processes that have an extent mapped to unmap it, and says whether there are any.
    /// Until they have, it should not be released.
    pub fn recall(&mut self, id: ExtentId) -> bool {
        self.remote.recall(self[id].serial)
    }

    /// Stops counting an extent that is gone.
    pub fn forget(&mut self, id: ExtentId) {
        self.recall(id);
        let stored = self.extents.remove(id.0);
        self.budget.remove(stored.counted);
        self.slabs -= usize::from(matches!(stored.raw, Extent::Slab(_)));
        if self.spilled.pages.remove(&id) {
            self.spilled.bytes -= stored.size;
        }
    }

    /// # Safety
    ///
    /// As for [`Self::releaser`].
    pub unsafe fn release(&mut self, id: ExtentId) -> DriverResult<()> {
        // SAFETY: the caller's promises.
        let release = unsafe { self.releaser(id) };
        release().map(|()| self.forget(id))
    }

    /// Keeps an extent where it is, until [`Self::unpin`].
    pub fn pin(&mut self, id: ExtentId) {
        let stored = &mut self.extents[id.0];
        self.pinned += if stored.is_pinned() { 0 } else { stored.counted };
        stored.pins += 1;
    }

    pub fn unpin(&mut self, id: ExtentId) {
        let stored = &mut self.extents[id.0];
        stored.pins -= 1;
        self.pinned -= if stored.is_pinned() { 0 } else { stored.counted };
    }
}
