//! A pool's side of sharing: handles for its blocks, and the holds that importers take with them.

use std::ops::Range;

use super::wire::{Place, stamp};
use super::{Exchange, naming};
use crate::base::{DevicePtr, Error, Misuse, Result, ShareError, ShareHandle};
use crate::cache::Block;
use crate::order::{Fence, Fences, Site};
use crate::pool::{Core, Registry};
use crate::space::{Loan, Spaces};
use crate::sync::Arc;

fn check_shareable(core: &Core) -> Result<()> {
    let why = "the pool is not shareable; build it with `shareable`";
    if core.shareable { Ok(()) } else { Err(Error::Unsupported(why.to_owned())) }
}

impl Exchange {
    /// Makes a handle for a block, whose importers come after the work now on `site`.
    pub fn export(&self, core: &Core, site: &Site, ptr: DevicePtr) -> Result<ShareHandle> {
        check_shareable(core)?;
        let (mut lane, id, block) = core.locate_start(ptr, Some(site.home()))?;
        let refuse = || Err(Misuse::Capturing("export a block").into());
        if site.is_capturing() {
            return refuse();
        }
        let ready = site.stamp()?;
        // Its event is recorded now, since a late one could sit behind work that waits for the
        // importer.
        if !self.timelines.poll(ready, true)
            && ready.epoch > self.timelines.get(ready.slot).recorded()
            && site.link().is_capturing()
        {
            return refuse();
        }
        let handle = self.add_handle(core, &block, ready)?;
        lane.tie(id).uncached = true;
        Ok(handle)
    }

    /// Names a block for a guest that orders each hand-over itself. The bytes say where the block
    /// lies, and are the same each time. Makes no driver call.
    pub fn export_unordered(&self, core: &Core, ptr: DevicePtr) -> Result<Vec<u8>> {
        check_shareable(core)?;
        let (mut lane, id, block) = core.locate_start(ptr, None)?;
        let known = core.heap().spaces.loans.unordered_handle(block.addr);
        let no_work = self.timelines.whole(&core.link).fence(0);
        let handle = known.map_or_else(|| self.add_handle(core, &block, no_work), Ok)?;
        lane.tie(id).uncached = true;
        let spaces = &mut core.heap().spaces;
        let loan = spaces.loans.at(block.addr);
        (loan.unordered, loan.unopened) = (Some(handle), loan.unopened + 1);
        Ok(place(spaces, block.addr..block.addr + handle.size(), false).after(&handle))
    }

    fn add_handle(&self, core: &Core, block: &Block, ready: Fence) -> Result<ShareHandle> {
        let (exporter, secret) = self.listen()?;
        let (size, pool) = (block.requested(), (core.id, core.kind));
        let handle = ShareHandle::new(naming(&core.link), pool, size, exporter, secret);
        core.heap().spaces.loans.add_handle(block.addr..block.addr + block.size, handle, ready);
        core.ask_for_visits();
        Ok(handle)
    }

    /// The pool that has a handle, if that is one of this platform's.
    pub fn pool_of(&self, handle: &ShareHandle) -> Option<Arc<Core>> {
        let pools = self.is_exporter_of(handle).then(|| pools_named(&self.registries, handle))?;
        pools.into_iter().find(|core| core.heap().spaces.loans.find(handle).is_some())
    }
}

/// The pools that could have made a handle. There is one at most, until their ids wrap round.
fn pools_named(registries: &[Arc<Registry>], handle: &ShareHandle) -> Vec<Arc<Core>> {
    let named = registries.iter().flat_map(|registry| registry.with_ids(handle.pool_ids()));
    named.filter(|core| core.shareable && core.broken.get().is_none()).collect()
}

fn place(spaces: &Spaces, block: Range<usize>, narrow: bool) -> Place {
    let serials = spaces.extents_under(block.clone()).map(|(_, extent)| extent.serial);
    let ((home, paged), stamp) = (spaces.home_of(&block, narrow), stamp(block.start, serials));
    Place { home, block, paged, stamp }
}

/// Whether a handle's block is open anywhere, or work from before a close has yet to finish.
pub(crate) fn is_open(core: &Core, handle: &ShareHandle) -> Result<bool> {
    let fences = match core.heap().spaces.loans.find(handle) {
        None => return Err(ShareError::Stale.into()),
        Some((_, _, loan)) if loan.abandoned => return Err(ShareError::ImporterGone.into()),
        Some((_, _, loan)) if loan.holds > 0 => return Ok(true),
        Some((_, _, loan)) => loan.fences.clone(),
    };
    Ok(!fences.iter().all(|fence| core.timelines.poll(fence, true)))
}

/// An importer's claim on a block, which keeps its memory in place until it is ended.
#[derive(Clone)]
pub(super) struct Hold {
    pub core: Arc<Core>,
    pub block: Range<usize>,
    /// The exporter's work, which the importer's comes after.
    pub ready: Fence,
    /// Its page or slab will hold no other block.
    pub isolated: bool,
}

impl Hold {
    /// Takes a hold with a handle, if it is one of these pools'.
    pub fn find(registries: &[Arc<Registry>], handle: &ShareHandle) -> Option<Self> {
        pools_named(registries, handle).iter().find_map(|core| Self::take(core, handle))
    }

    fn take(core: &Arc<Core>, handle: &ShareHandle) -> Option<Self> {
        let mut heap = core.heap();
        let (addr, ready, loan) = heap.spaces.loans.find(handle)?;
        loan.holds += 1;
        if loan.unordered == Some(*handle) {
            loan.unopened = loan.unopened.saturating_sub(1);
        }
        let block = addr..addr + handle.size();
        Some(Self { core: core.clone(), block, ready, isolated: loan.isolated })
    }

    pub fn place(&self, narrow: bool) -> Place {
        place(&self.core.heap().spaces, self.block.clone(), narrow)
    }

    /// Ends the hold of an importer whose work is behind `fences`.
    pub fn close(&self, fences: &Fences) {
        self.end(|loan| loan.fences.extend(fences.iter()));
    }

    /// Ends the holds of an importer that went away.
    pub fn abandon(holds: &[Self]) {
        holds.iter().for_each(|hold| hold.end(|loan| loan.abandoned = true));
        let cores = distinct(holds.iter().map(|hold| hold.core.clone()).collect());
        cores.iter().for_each(|core| core.enter_drop(|| core.release_quarantined(false)));
    }

    fn end(&self, note: impl FnOnce(&mut Loan)) {
        self.core.enter_drop(|| {
            let mut heap = self.core.heap();
            let loan = heap.spaces.loans.at(self.block.start);
            loan.holds -= 1;
            note(loan);
            heap.spaces.end_loan_if_due(self.block.start);
            drop(heap);
            self.core.reap_if_closed();
            Ok(())
        });
    }
}

pub(super) fn distinct(mut cores: Vec<Arc<Core>>) -> Vec<Arc<Core>> {
    cores.sort_by_key(|core| core.id.get());
    cores.dedup_by_key(|core| core.id);
    cores
}
