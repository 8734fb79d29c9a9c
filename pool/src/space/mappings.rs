//! Where pages are mapped: the driver's state, mirrored exactly.
//!
//! A page has one *active* address, which the ranges know. The addresses that it moved away from
//! stay mapped as *aliases*: they must until earlier work is done, and after that, moving back to
//! one costs no driver call.

use std::collections::BTreeMap;
use std::ops::Range;

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::backend::{Extent, count_call};
use crate::base::{DevicePtr, DriverError, DriverResult};
use crate::order::Fences;
use crate::store::{ExtentId, Store, Stored};

pub(crate) struct Mapping {
    pub page: ExtentId,
    pub size: usize,
    /// For an alias: what must be complete before it is unmapped.
    pub fences: Fences,
    /// Its place among the aliases, or 0.
    number: u64,
    /// Whether access has been granted. A failed call can leave a page's newest mapping without.
    pub granted: bool,
}

#[derive(Default)]
struct Addresses {
    active: Option<usize>,
    all: SmallVec<[usize; 2]>,
}

#[derive(Default)]
pub(crate) struct Mappings {
    by_address: BTreeMap<usize, Mapping>,
    by_page: HashMap<ExtentId, Addresses>,
    /// The aliases' addresses, oldest first.
    aliases: BTreeMap<u64, usize>,
    last_number: u64,
    /// These cover all that any alias waits for.
    pub alias_fences: Fences,
    /// The devices that pages are open to, and those among them that slabs are open to.
    pub peers: Vec<usize>,
    slab_peers: Vec<usize>,
    /// Pages with no active address, which a failed call would not release.
    pub(super) strays: Vec<ExtentId>,
}

impl Mappings {
    pub fn len(&self) -> usize {
        self.by_address.len()
    }

    pub fn active(&self, page: ExtentId) -> Option<usize> {
        self.by_page.get(&page)?.active
    }

    /// Every address at which a page is mapped.
    pub fn addresses(&self, page: ExtentId) -> &[usize] {
        self.by_page.get(&page).map_or(&[], |addresses| &addresses.all)
    }

    pub fn at(&self, addr: usize) -> &Mapping {
        &self.by_address[&addr]
    }

    pub fn starting_at(&self, addr: usize) -> Option<&Mapping> {
        self.by_address.get(&addr)
    }

    /// The mappings that start in `range`, in order.
    pub fn within(
        &self,
        range: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (usize, &Mapping)> {
        self.by_address.range(range).map(|(&at, mapping)| (at, mapping))
    }

    /// The mappings that overlap `range`, in order.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (usize, &Mapping)> {
        let before = self.within(0..range.start).next_back();
        let before = before.filter(|(at, mapping)| at + mapping.size > range.start);
        before.into_iter().chain(self.within(range))
    }

    pub(super) fn aliases(&self) -> impl Iterator<Item = (usize, &Mapping)> {
        self.aliases.values().map(|&at| (at, self.at(at)))
    }

    /// Maps a page, which is not in use there until [`Self::activate`].
    pub(super) fn map(&mut self, store: &mut Store, page: ExtentId, at: usize) -> DriverResult<()> {
        self.unmap_ungranted(store, page)?;
        let Stored { raw: Extent::Page(raw), size, .. } = store[page] else {
            unreachable!("only pages are mapped")
        };
        store.page_calls += 1;
        // SAFETY: the page is live, and the caller has cleared these reserved addresses.
        unsafe { store.pages().map(DevicePtr::new(at), raw, size) }?;
        self.by_page.entry(page).or_default().all.push(at);
        let mapping = Mapping { page, size, fences: Fences::default(), number: 0, granted: false };
        self.by_address.insert(at, mapping);
        Ok(())
    }

    /// Opens a run of whole mappings to the device and its peers.
    pub(super) fn grant(&mut self, store: &Store, range: Range<usize>) -> DriverResult<()> {
        // SAFETY: the caller passes whole mappings.
        unsafe { store.pages().grant(DevicePtr::new(range.start), range.len(), &self.peers) }?;
        self.by_address.range_mut(range).for_each(|(_, mapping)| mapping.granted = true);
        Ok(())
    }

    pub(super) fn activate(&mut self, at: usize) {
        let mapping = self.by_address.get_mut(&at).expect("it has been mapped");
        self.aliases.remove(&std::mem::take(&mut mapping.number));
        mapping.fences = Fences::default();
        self.by_page.entry(mapping.page).or_default().active = Some(at);
    }

    /// Makes an active address an alias, which work behind `fences` may still use.
    pub(super) fn deactivate(&mut self, at: usize, fences: Fences) {
        let mapping = self.by_address.get_mut(&at).expect("an active address is mapped");
        self.by_page.entry(mapping.page).or_default().active = None;
        self.last_number += 1;
        self.aliases.insert(self.last_number, at);
        self.alias_fences.extend(fences.iter());
        (mapping.fences, mapping.number) = (fences, self.last_number);
    }

    /// Unmaps an alias whose fences are complete, unless it is gone already.
    pub(super) fn unmap(&mut self, store: &mut Store, at: usize) -> DriverResult<()> {
        let Some(&Mapping { page, granted, .. }) = self.by_address.get(&at) else { return Ok(()) };
        // If a page loses one address while another awaits its grant, CUDA 13.0 fails every later
        // map of that page.
        self.unmap_ungranted(store, page)?;
        if granted { self.unmap_now(store, at) } else { Ok(()) }
    }

    fn unmap_ungranted(&mut self, store: &mut Store, page: ExtentId) -> DriverResult<()> {
        let newest = self.addresses(page).last().filter(|&&at| !self.at(at).granted);
        newest.copied().map_or(Ok(()), |at| self.unmap_now(store, at))
    }

    fn unmap_now(&mut self, store: &mut Store, at: usize) -> DriverResult<()> {
        let &Mapping { page, size, number, .. } = self.at(at);
        store.page_calls += 1;
        // SAFETY: the caller has seen all work through this address finish.
        unsafe { store.pages().unmap(DevicePtr::new(at), size) }?;
        self.by_address.remove(&at);
        self.aliases.remove(&number);
        self.by_page.entry(page).or_default().all.retain(|address| *address != at);
        Ok(())
    }

    /// Unmaps and releases a page with no active address and no work left.
    ///
    /// If that fails, the page is kept as a stray for the next trim.
    pub(super) fn release(&mut self, store: &mut Store, page: ExtentId) -> DriverResult<()> {
        self.strays.push(page);
        while let Some(&at) = self.addresses(page).last() {
            self.unmap(store, at)?;
        }
        // SAFETY: the page has no mapping.
        unsafe { store.release(page) }?;
        self.strays.pop();
        self.by_page.remove(&page);
        Ok(())
    }

    /// Opens all memory, present and future, to the device with ordinal `peer`.
    pub fn allow_peer(&mut self, store: &Store, peer: usize) -> DriverResult<()> {
        if self.slab_peers.contains(&peer) {
            return Ok(());
        }
        let lack = || DriverError::unsupported("allow_peer", "the pool's memory is the user's own");
        let provider = store.provider().ok_or_else(lack)?;
        // With nothing mapped, only this could refuse a peer before it broke every later growth.
        count_call();
        provider.allow_peer(peer)?;
        self.open_pages(store, peer).map(|()| self.slab_peers.push(peer))
    }

    /// The same for pages alone, which leaves the driver's own peer access as it is.
    pub fn open_pages(&mut self, store: &Store, peer: usize) -> DriverResult<()> {
        if self.peers.contains(&peer) {
            return Ok(());
        }
        self.peers.push(peer);
        let all: Vec<_> = self.within(0..usize::MAX).map(|(at, it)| at..at + it.size).collect();
        let granted = all.into_iter().try_for_each(|range| self.grant(store, range));
        if granted.is_err() {
            self.peers.pop();
        }
        granted
    }
}
