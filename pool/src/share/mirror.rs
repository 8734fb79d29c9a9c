//! An importer's mappings of one exporter's memory.
//!
//! Each reservation of the exporter's has a twin here, with pages at the same offsets, so its blocks
//! share their pages' mappings. A mapping outlasts its blocks, until the exporter recalls it or
//! sends another page for its addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use super::wire::{Piece, Place, contains, stamp};
use crate::backend::{Pages, Parcel, Provider, RawPage, Sharing};
use crate::base::{DevicePtr, DriverResult, MemoryKind, Result, ShareError};
use crate::sync::Arc;

/// What a mirror is the twin of.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Home {
    /// The exporter's addresses of a reservation, part of one, or a slab.
    pub range: Range<usize>,
    pub paged: bool,
    pub kind: MemoryKind,
    /// Its memory is on another device than the one that opens it.
    pub is_remote: bool,
}

pub(super) struct Mirror {
    provider: Arc<dyn Provider>,
    home: Home,
    /// Where the home starts here, once it has been reserved or imported.
    base: Option<DevicePtr>,
    /// By the exporter's address.
    extents: BTreeMap<usize, Imported>,
    /// Extents that may have to go.
    unused: Vec<usize>,
    /// The other devices that its memory is open to.
    peers: Vec<usize>,
    /// The numbers of the mappings that have gone, until the exporter is told.
    pub unmapped: Vec<u64>,
}

struct Imported {
    end: usize,
    mapping: u64,
    serial: u64,
    /// The holds whose blocks lie on it.
    users: usize,
    fate: Fate,
    state: Stage,
}

/// What becomes of an extent that has no user.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It goes, unless a block that is worth keeping is opened on it first.
    Passing,
    Kept,
    Recalled,
}

/// Between opens, only a failed call leaves a page other than `Open`.
#[derive(Clone, Copy)]
enum Stage {
    Unmapped(RawPage),
    Mapped(RawPage),
    Open(RawPage),
    Slab,
}

impl Mirror {
    pub fn new(provider: Arc<dyn Provider>, home: Home) -> Self {
        let (extents, unused, peers, unmapped) = Default::default();
        Self { provider, home, base: None, extents, unused, peers, unmapped }
    }

    fn sharing(&self) -> &dyn Sharing {
        self.provider.sharing().expect("the connection checked")
    }

    fn pages(&self) -> Result<&dyn Pages, ShareError> {
        self.provider.pages().ok_or(ShareError::Protocol)
    }

    /// The address here of one of the exporter's, once anything is mapped.
    pub fn local(&self, remote: usize) -> DevicePtr {
        self.base.expect("something is mapped").offset(remote - self.home.range.start)
    }

    /// The starts of the extents that overlap `part` lie in this.
    fn reach(&self, part: &Range<usize>) -> Range<usize> {
        let before = self.extents.range(..=part.start).next_back();
        before.filter(|(_, it)| it.end > part.start).map_or(part.start, |(&at, _)| at)..part.end
    }

    /// Whether the extents under a block are all here, and are the ones that the exporter has there.
    pub fn has(&self, Place { block, stamp: expected, .. }: &Place) -> bool {
        let under = || self.extents.range(self.reach(block));
        let end = under().try_fold(block.start, |at, (&start, it)| (start <= at).then_some(it.end));
        end.is_some_and(|end| end >= block.end)
            && stamp(block.start, under().map(|(_, extent)| extent.serial)) == *expected
    }

    /// Drops the extents that the exporter no longer has at `range`.
    pub fn clear(&mut self, range: &Range<usize>) -> Result<()> {
        while let Some((&start, extent)) = self.extents.range(self.reach(range)).next() {
            if extent.users > 0 {
                return Err(ShareError::Protocol.into());
            }
            self.remove(start)?;
        }
        Ok(())
    }

    /// Imports an extent, which is not mapped yet. A failure changes nothing.
    pub fn add(&mut self, piece: &Piece, fd: Option<BorrowedFd>) -> Result<()> {
        let Piece { mapping, serial, ref range, bytes, .. } = *piece;
        let home = &self.home.range;
        let vacant = self.extents.range(self.reach(range)).next().is_none();
        let whole = match self.home.paged {
            true => {
                let offsets = home.start | home.end | range.start | range.end;
                contains(home, range) && offsets.is_multiple_of(self.pages()?.granularity())
            }
            false => range == home,
        };
        if !vacant || !whole {
            return Err(ShareError::Protocol.into());
        }
        if self.home.paged && self.base.is_none() {
            self.base = Some(self.pages()?.reserve(home.len())?);
        }
        let parcel = Parcel { fd, bytes };
        // SAFETY: the exporter made the parcel for this device or a peer, and gave its size.
        let state = unsafe {
            if self.home.paged {
                Stage::Unmapped(self.sharing().import_page(parcel, range.len())?)
            } else {
                self.base = Some(self.sharing().import_slab(parcel, range.len())?);
                Stage::Slab
            }
        };
        let extent =
            Imported { end: range.end, mapping, serial, users: 0, fate: Fate::Passing, state };
        self.extents.insert(range.start, extent);
        self.unused.push(range.start);
        Ok(())
    }

    pub fn map(&mut self, start: usize) -> DriverResult<()> {
        let at = self.local(start);
        let extent = self.extents.get_mut(&start).expect("the caller found it");
        if let (Stage::Unmapped(page), Some(pages)) = (extent.state, self.provider.pages()) {
            // SAFETY: the page is live, and its addresses are reserved and vacant.
            unsafe { pages.map(at, page, extent.end - start) }?;
            extent.state = Stage::Mapped(page);
        }
        Ok(())
    }

    /// Makes the extents under `part` ready for use.
    pub fn grant(&mut self, part: &Range<usize>) -> DriverResult<()> {
        self.grant_those(part, |stage| matches!(stage, Stage::Unmapped(_) | Stage::Mapped(_)))
    }

    fn grant_those(&mut self, part: &Range<usize>, those: fn(Stage) -> bool) -> DriverResult<()> {
        let pages = self.extents.range(self.reach(part)).filter(|(_, it)| those(it.state));
        let mut runs: Vec<Range<usize>> = Vec::new();
        for page in pages.map(|(&start, extent)| start..extent.end).collect::<Vec<_>>() {
            self.map(page.start)?;
            match runs.last_mut() {
                Some(run) if run.end == page.start => run.end = page.end,
                _ => runs.push(page),
            }
        }
        for run in runs {
            self.grant_run(&run)?;
            for (_, extent) in self.extents.range_mut(run) {
                if let Stage::Mapped(page) = extent.state {
                    extent.state = Stage::Open(page);
                }
            }
        }
        Ok(())
    }

    fn grant_run(&self, run: &Range<usize>) -> DriverResult<()> {
        let pages = self.provider.pages().expect("a page was imported");
        // SAFETY: the run is whole mappings.
        let grant =
            |peers: &[usize]| unsafe { pages.grant(self.local(run.start), run.len(), peers) };
        match grant(&self.peers) {
            // A peer of this device need not be one of the device that has the memory.
            Err(_) if self.home.is_remote && !self.peers.is_empty() => {
                let mut granted = grant(&[]).map(|()| Vec::new())?;
                for &peer in &self.peers {
                    granted.push(peer);
                    grant(&granted).unwrap_or_else(|_| _ = granted.pop());
                }
                Ok(())
            }
            granted => granted,
        }
    }

    /// Opens all device memory here, present and future, to the device with ordinal `peer`.
    pub fn allow_peer(&mut self, peer: usize) -> DriverResult<()> {
        if self.peers.contains(&peer) || self.home.kind != MemoryKind::Device {
            return Ok(());
        }
        self.provider.allow_peer(peer)?;
        self.peers.push(peer);
        let all = self.home.range.clone();
        let granted = self.grant_those(&all, |stage| matches!(stage, Stage::Open(_)));
        granted.inspect_err(|_| _ = self.peers.pop())
    }

    /// Counts one more user of the extents under `block`, which are all here. With `keep`, they
    /// stay after their last one.
    pub fn enter(&mut self, block: &Range<usize>, keep: bool) -> DriverResult<()> {
        self.grant(block)?;
        for (_, extent) in self.extents.range_mut(self.reach(block)) {
            extent.users += 1;
            if keep && extent.fate == Fate::Passing {
                extent.fate = Fate::Kept;
            }
        }
        Ok(())
    }

    /// Undoes [`Self::enter`], for a block that no work here can still touch.
    pub fn leave(&mut self, block: &Range<usize>) {
        for (&start, extent) in self.extents.range_mut(self.reach(block)) {
            extent.users -= 1;
            self.unused.extend((extent.users == 0 && extent.fate != Fate::Kept).then_some(start));
        }
    }

    /// Has the extent at `start` go once it has no user, if it is still that `mapping`.
    pub fn recall(&mut self, start: usize, mapping: u64) {
        if let Some(extent) = self.extents.get_mut(&start).filter(|it| it.mapping == mapping) {
            extent.fate = Fate::Recalled;
            self.unused.push(start);
        }
    }

    pub fn recall_all(&mut self) {
        self.extents.values_mut().for_each(|extent| extent.fate = Fate::Recalled);
        self.unused.extend(self.extents.keys());
    }

    pub fn is_tidy(&self) -> bool {
        self.unused.is_empty()
    }

    /// Drops up to `most` of the extents that have no user and are not kept. Says whether nothing
    /// at all is left. After a failure it can be called again.
    pub fn tidy(&mut self, most: usize) -> DriverResult<bool> {
        while let Some(&start) = self.unused.last().filter(|_| self.unmapped.len() < most) {
            if self.extents.get(&start).is_some_and(|it| it.users == 0 && it.fate != Fate::Kept) {
                self.remove(start)?;
            }
            self.unused.pop();
        }
        if let (Some(base), Ok(pages), true) = (self.base, self.pages(), self.extents.is_empty()) {
            // SAFETY: it is our whole reservation, with no mapping.
            unsafe { pages.unreserve(base, self.home.range.len()) }?;
            self.base = None;
        }
        Ok(self.extents.is_empty())
    }

    fn remove(&mut self, start: usize) -> DriverResult<()> {
        let (at, provider) = (self.local(start), self.provider.clone());
        let pages = || provider.pages().expect("a page was imported");
        let extent = self.extents.get_mut(&start).expect("the caller found it");
        let (size, mapping) = (extent.end - start, extent.mapping);
        // SAFETY: the extent is ours and whole, and has no user.
        unsafe {
            if let Stage::Mapped(page) | Stage::Open(page) = extent.state {
                pages().unmap(at, size)?;
                extent.state = Stage::Unmapped(page);
            }
            if let Stage::Unmapped(page) = extent.state {
                pages().release(page, size)?;
            } else {
                self.sharing().close_slab(at, size)?;
                self.base = None;
            }
        }
        self.extents.remove(&start);
        self.unmapped.push(mapping);
        Ok(())
    }
}
