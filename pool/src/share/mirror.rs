//! An importer's mappings of one exporter's memory.
//!
//! Each window of the exporter's addresses has a twin here, with pages at the same offsets, so its
//! blocks share their pages' mappings. A held block's pages never move, and they are unmapped here
//! before its hold ends, so the exporter's address identifies a page for as long as it is mapped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use super::wire::{Place, contains};
use crate::backend::{Pages, Parcel, Provider, RawPage, Sharing};
use crate::base::{DevicePtr, DriverResult, Result, ShareError};
use crate::sync::Arc;

/// The twin of one window or slab.
pub(super) struct Mirror {
    provider: Arc<dyn Provider>,
    home: Range<usize>,
    paged: bool,
    /// Where `home` starts here, once it has been reserved or imported.
    base: Option<DevicePtr>,
    /// By the exporter's address.
    extents: BTreeMap<usize, Imported>,
    /// Extents whose last user has gone, or that never had one.
    unused: Vec<usize>,
}

struct Imported {
    end: usize,
    /// The holds whose blocks lie on it.
    users: usize,
    state: Stage,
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
    pub fn new(provider: Arc<dyn Provider>, place: &Place) -> Self {
        let (home, paged, (extents, unused)) =
            (place.home.clone(), place.paged, Default::default());
        Self { provider, home, paged, base: None, extents, unused }
    }

    fn sharing(&self) -> &dyn Sharing {
        self.provider.sharing().expect("the connection checked")
    }

    fn pages(&self) -> Result<&dyn Pages, ShareError> {
        self.provider.pages().ok_or(ShareError::Protocol)
    }

    /// The address here of one of the exporter's, once anything is mapped.
    pub fn local(&self, remote: usize) -> DevicePtr {
        self.base.expect("something is mapped").offset(remote - self.home.start)
    }

    pub fn has(&self, place: &Place) -> bool {
        self.home == place.home && self.paged == place.paged
    }

    /// The start of the extent that holds `addr`, or else `addr`.
    fn floor(&self, addr: usize) -> usize {
        let before = self.extents.range(..=addr).next_back();
        before.filter(|(_, extent)| extent.end > addr).map_or(addr, |(&start, _)| start)
    }

    /// The first part of `part` that no extent is under.
    pub fn missing(&self, part: Range<usize>) -> Option<Range<usize>> {
        let mut at = part.start;
        for (&start, extent) in self.extents.range(self.floor(at)..part.end) {
            if start > at {
                return Some(at..start);
            }
            at = extent.end;
        }
        (at < part.end).then_some(at..part.end)
    }

    /// Imports the extent that the exporter has at `range`.
    pub fn add(&mut self, range: Range<usize>, parcel: Parcel<BorrowedFd>) -> Result<()> {
        let vacant = self.missing(range.clone()).as_ref() == Some(&range);
        let whole = match self.paged {
            true => {
                let offsets = self.home.start | self.home.end | range.start | range.end;
                contains(&self.home, &range) && offsets.is_multiple_of(self.pages()?.granularity())
            }
            false => range == self.home,
        };
        if !vacant || !whole {
            return Err(ShareError::Protocol.into());
        }
        if self.paged && self.base.is_none() {
            self.base = Some(self.pages()?.reserve(self.home.len())?);
        }
        // SAFETY: the exporter made the parcel for this device, and gave its size.
        let state = unsafe {
            if self.paged {
                Stage::Unmapped(self.sharing().import_page(parcel, range.len())?)
            } else {
                self.base = Some(self.sharing().import_slab(parcel, range.len())?);
                Stage::Slab
            }
        };
        self.extents.insert(range.start, Imported { end: range.end, users: 0, state });
        self.unused.push(range.start);
        // At once, since a page may keep a descriptor until it is mapped.
        Ok(self.map(range.start)?)
    }

    fn map(&mut self, start: usize) -> DriverResult<()> {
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
        let closed = (self.extents.range(self.floor(part.start)..part.end))
            .filter(|(_, extent)| matches!(extent.state, Stage::Unmapped(_) | Stage::Mapped(_)));
        let mut runs: Vec<Range<usize>> = Vec::new();
        for page in closed.map(|(&start, extent)| start..extent.end).collect::<Vec<_>>() {
            self.map(page.start)?;
            match runs.last_mut() {
                Some(run) if run.end == page.start => run.end = page.end,
                _ => runs.push(page),
            }
        }
        for run in runs {
            let pages = self.provider.pages().expect("a page was imported");
            // SAFETY: the run is whole mappings.
            unsafe { pages.grant(self.local(run.start), run.len(), &[]) }?;
            for (_, extent) in self.extents.range_mut(run) {
                if let Stage::Mapped(page) = extent.state {
                    extent.state = Stage::Open(page);
                }
            }
        }
        Ok(())
    }

    /// Counts one more user of the extents under `block`, which are all here.
    pub fn enter(&mut self, block: &Range<usize>) -> DriverResult<()> {
        self.grant(block)?;
        let under = self.extents.range_mut(self.floor(block.start)..block.end);
        under.for_each(|(_, extent)| extent.users += 1);
        Ok(())
    }

    /// Undoes [`Self::enter`], for a block that no work here can still touch.
    pub fn leave(&mut self, block: &Range<usize>) {
        for (&start, extent) in self.extents.range_mut(self.floor(block.start)..block.end) {
            extent.users -= 1;
            self.unused.extend((extent.users == 0).then_some(start));
        }
    }

    /// Drops the extents that have no user. Says whether nothing at all is left. After a failure
    /// it can be called again.
    pub fn tidy(&mut self) -> DriverResult<bool> {
        while let Some(&start) = self.unused.last() {
            if self.extents.get(&start).is_some_and(|extent| extent.users == 0) {
                self.remove(start)?;
            }
            self.unused.pop();
        }
        if let (Some(base), Ok(pages), true) = (self.base, self.pages(), self.extents.is_empty()) {
            // SAFETY: it is our whole reservation, with no mapping.
            unsafe { pages.unreserve(base, self.home.len()) }?;
            self.base = None;
        }
        Ok(self.extents.is_empty())
    }

    fn remove(&mut self, start: usize) -> DriverResult<()> {
        let (at, provider) = (self.local(start), self.provider.clone());
        let pages = || provider.pages().expect("a page was imported");
        let extent = self.extents.get_mut(&start).expect("the caller found it");
        let size = extent.end - start;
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
        Ok(())
    }
}
