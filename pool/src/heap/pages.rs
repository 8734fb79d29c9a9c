//! Physical pages and their mappings: the driver's state, mirrored exactly.
//!
//! A page has one *active* address, which the ranges know. The addresses that it moved away from
//! stay mapped as *aliases*: they must until earlier work is done, and after that, moving back to
//! one costs no driver call.

use std::collections::BTreeMap;
use std::ops::Range;

use slab::Slab;
use smallvec::SmallVec;

use crate::backend::{Pages, Provider, RawPage, count_call};
use crate::base::{DevicePtr, DriverResult};
use crate::order::Fences;
use crate::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PageId(usize);

pub(crate) struct Page {
    pub raw: RawPage,
    pub size: usize,
    pub active: Option<usize>,
    /// Every address at which it is mapped.
    pub addresses: SmallVec<[usize; 2]>,
}

pub(crate) struct Mapping {
    pub page: PageId,
    pub size: usize,
    /// For an alias: what must be complete before it is unmapped, and when it became one.
    pub fences: Fences,
    pub left_at: u64,
    /// Whether access has been granted. A failed call can leave a page's newest mapping without.
    pub granted: bool,
}

pub(crate) struct PageStore {
    pub provider: Arc<dyn Provider>,
    pub granularity: usize,
    pub calls: u64,
    pub(super) pages: Slab<Page>,
    pub(super) mappings: BTreeMap<usize, Mapping>,
    pub(super) peers: Vec<usize>,
    /// Pages with no active address, which a failed call would not release.
    pub(super) strays: Vec<PageId>,
}

impl PageStore {
    pub fn new(provider: Arc<dyn Provider>) -> Self {
        let granularity = provider.pages().expect("the builder checked").granularity();
        let (pages, mappings, peers, strays) = Default::default();
        Self { provider, granularity, calls: 0, pages, mappings, peers, strays }
    }

    /// The driver, for one counted call.
    pub fn driver(&self) -> &dyn Pages {
        count_call();
        self.provider.pages().expect("the builder checked")
    }

    pub fn page(&self, id: PageId) -> &Page {
        &self.pages[id.0]
    }

    pub fn is_active(&self, at: usize, mapping: &Mapping) -> bool {
        self.page(mapping.page).active == Some(at)
    }

    pub fn aliases(&self) -> impl Iterator<Item = (usize, &Mapping)> {
        let all = self.mappings.iter().map(|(&at, mapping)| (at, mapping));
        all.filter(|&(at, mapping)| !self.is_active(at, mapping))
    }

    /// The mappings that overlap `range`, in order.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (usize, &Mapping)> {
        let before = self.mappings.range(..range.start).next_back();
        (before.filter(|(at, mapping)| *at + mapping.size > range.start).into_iter())
            .chain(self.mappings.range(range))
            .map(|(&at, mapping)| (at, mapping))
    }

    pub fn create(&mut self, size: usize) -> DriverResult<PageId> {
        self.calls += 1;
        let raw = self.driver().create(size)?;
        Ok(self.adopt(raw, size))
    }

    /// Enters a page that the provider has just made.
    pub fn adopt(&mut self, raw: RawPage, size: usize) -> PageId {
        PageId(self.pages.insert(Page { raw, size, active: None, addresses: SmallVec::new() }))
    }

    /// Maps a page, as an alias until [`Self::activate`].
    pub fn map(&mut self, page: PageId, at: usize) -> DriverResult<()> {
        self.unmap_ungranted(page)?;
        let Page { raw, size, .. } = *self.page(page);
        self.calls += 1;
        // SAFETY: the page is live, and the caller has cleared these reserved addresses.
        unsafe { self.driver().map(DevicePtr::new(at), raw, size) }?;
        self.pages[page.0].addresses.push(at);
        let mapping = Mapping { page, size, fences: Fences::default(), left_at: 0, granted: false };
        self.mappings.insert(at, mapping);
        Ok(())
    }

    /// Opens a run of whole mappings to the device and its peers.
    pub fn grant(&mut self, range: Range<usize>) -> DriverResult<()> {
        // SAFETY: the caller passes whole mappings.
        unsafe { self.driver().grant(DevicePtr::new(range.start), range.len(), &self.peers) }?;
        self.mappings.range_mut(range).for_each(|(_, mapping)| mapping.granted = true);
        Ok(())
    }

    pub fn activate(&mut self, page: PageId, at: usize) {
        self.pages[page.0].active = Some(at);
    }

    /// Makes a page's active address an alias, which work behind `fences` may still use.
    pub fn deactivate(&mut self, page: PageId, fences: Fences, now: u64) {
        let at = self.pages[page.0].active.take().expect("the page is active");
        let mapping = self.mappings.get_mut(&at).expect("an active address is mapped");
        (mapping.fences, mapping.left_at) = (fences, now);
    }

    /// Unmaps an alias whose fences are complete, unless it is gone already.
    pub fn unmap(&mut self, at: usize) -> DriverResult<()> {
        let Some(&Mapping { page, granted, .. }) = self.mappings.get(&at) else { return Ok(()) };
        // If a page loses one address while another awaits its grant, CUDA 13.0 fails every later
        // map of that page.
        self.unmap_ungranted(page)?;
        if granted { self.unmap_now(at) } else { Ok(()) }
    }

    fn unmap_ungranted(&mut self, page: PageId) -> DriverResult<()> {
        let newest = self.page(page).addresses.last().filter(|at| !self.mappings[at].granted);
        newest.copied().map_or(Ok(()), |at| self.unmap_now(at))
    }

    fn unmap_now(&mut self, at: usize) -> DriverResult<()> {
        let Mapping { page, size, .. } = self.mappings[&at];
        self.calls += 1;
        // SAFETY: the caller has seen all work through this address finish.
        unsafe { self.driver().unmap(DevicePtr::new(at), size) }?;
        self.mappings.remove(&at);
        self.pages[page.0].addresses.retain(|address| *address != at);
        Ok(())
    }

    /// Unmaps and releases a page with no active address and no work left. Returns its size.
    ///
    /// If that fails, the page is kept as a stray for the next trim.
    pub fn release(&mut self, page: PageId) -> DriverResult<usize> {
        self.strays.push(page);
        while let Some(&at) = self.page(page).addresses.last() {
            self.unmap(at)?;
        }
        let Page { raw, size, .. } = *self.page(page);
        self.calls += 1;
        // SAFETY: the page is live and has no mapping.
        unsafe { self.driver().release(raw, size) }?;
        self.strays.pop();
        self.pages.remove(page.0);
        Ok(size)
    }

    /// Opens all mappings, present and future, to the device with ordinal `peer`.
    pub fn allow_peer(&mut self, peer: usize) -> DriverResult<()> {
        if self.peers.contains(&peer) {
            return Ok(());
        }
        // With nothing mapped, only this could refuse a peer before it broke every later growth.
        count_call();
        self.provider.allow_peer(peer)?;
        self.peers.push(peer);
        let all: Vec<_> =
            self.mappings.iter().map(|(&at, mapping)| at..at + mapping.size).collect();
        let granted = all.into_iter().try_for_each(|range| self.grant(range));
        if granted.is_err() {
            self.peers.pop();
        }
        granted
    }
}
