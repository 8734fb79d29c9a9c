//! A pool's side of sharing: handles for its blocks, and the holds that importers take with them.

use std::ops::Range;

use super::{Exchange, naming};
use crate::backend::{Parcel, count_call};
use crate::base::{Backing, DevicePtr, Error, Misuse, Result, ShareError, ShareHandle};
use crate::order::{Fence, Fences, Site};
use crate::pool::{Core, Registry};
use crate::space::Loan;
use crate::sync::Arc;

impl Exchange {
    /// Makes a handle for a block, whose importers come after the work now on `site`.
    pub fn export(&self, core: &Core, site: &Site, ptr: DevicePtr) -> Result<ShareHandle> {
        if !core.shareable {
            let why = "the pool is not shareable; build it with `shareable`";
            return Err(Error::Unsupported(why.to_owned()));
        }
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
        let (device, exporter) = (naming(&core.link), self.listen()?);
        let handle = ShareHandle::new(device, core.kind, block.requested(), exporter)?;
        lane.tie(id).uncached = true;
        core.heap().spaces.loans.add_handle(block.addr..block.addr + block.size, handle, ready);
        core.ask_for_visits();
        Ok(handle)
    }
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
pub(crate) struct Hold {
    core: Arc<Core>,
    pub block: Range<usize>,
    /// The addresses round it that the importer mirrors.
    pub home: Range<usize>,
    /// The exporter's work, which the importer's comes after.
    pub ready: Fence,
}

impl Hold {
    /// Takes a hold with a handle, if it is one of these pools'.
    pub fn find(registries: &[Arc<Registry>], handle: &ShareHandle) -> Option<Self> {
        let mut pools = registries.iter().flat_map(|registry| registry.to_visit());
        pools.find_map(|core| Self::take(&core, handle))
    }

    fn take(core: &Arc<Core>, handle: &ShareHandle) -> Option<Self> {
        let mut heap = (core.shareable && core.broken.get().is_none()).then(|| core.heap())?;
        let (addr, ready, loan) = heap.spaces.loans.find(handle)?;
        loan.holds += 1;
        let block = addr..addr + handle.size();
        let home = heap.spaces.home_of(block.clone());
        Some(Self { core: core.clone(), block, home, ready })
    }

    pub fn is_paged(&self) -> bool {
        self.core.backing == Backing::Pages
    }

    /// Exports the first `most` extents under `part` of the block.
    pub fn export(&self, part: Range<usize>, most: usize) -> Result<Vec<(Range<usize>, Parcel)>> {
        let heap = self.core.heap();
        let (extents, provider) =
            (heap.spaces.extents_under(part, most), heap.spaces.store.provider().cloned());
        drop(heap);
        let sharing = provider.as_ref().and_then(|provider| provider.sharing());
        let sharing = sharing.expect("the builder checked");
        let export = |(range, extent): (Range<usize>, _)| {
            count_call();
            // SAFETY: the hold keeps the block's extents live.
            Ok((range.clone(), unsafe { sharing.export(extent, range.len()) }?))
        };
        self.core.enter(|| extents.into_iter().map(export).collect())
    }

    /// Ends the hold of an importer whose work is behind `fences`.
    pub fn close(&self, fences: &Fences) {
        self.end(|loan| loan.fences.extend(fences.iter()));
    }

    /// Ends the holds of an importer that went away.
    pub fn abandon(holds: &[Self]) {
        holds.iter().for_each(|hold| hold.end(|loan| loan.abandoned = true));
        let mut cores: Vec<_> = holds.iter().map(|hold| &hold.core).collect();
        cores.sort_by_key(|core| core.id.get());
        cores.dedup_by_key(|core| core.id);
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
