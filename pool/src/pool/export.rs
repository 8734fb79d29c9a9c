//! A pool's side of sharing: handles for its blocks, and the holds that importers take with them.

use std::ops::Range;

use super::Pool;
use super::core::Core;
use crate::backend::Parcel;
use crate::link::count_call;
use crate::order::{Fence, Fences};
use crate::sync::Arc;
use crate::{Device, DevicePtr, Error, Misuse, On, Result, ShareError, ShareHandle};

impl Pool {
    /// Makes a handle that opens the block at `ptr`, in this process or another. Importers' work
    /// comes after the work now on the queue. Does not wait.
    ///
    /// The handle lasts until it is [withdrawn](Self::withdraw) or the block is freed. A block
    /// that is freed while open stays out of use until every importer has closed it.
    ///
    /// # Safety
    ///
    /// No [`Buffer`](crate::Buffer) owns the block, or it lends out no reference to its bytes from
    /// now on. The queue is ordered after the allocation.
    pub unsafe fn export_raw<'a>(
        &self,
        on: impl Into<On<'a>>,
        ptr: DevicePtr,
    ) -> Result<ShareHandle> {
        self.core.export(self.device(), on.into(), ptr)
    }

    /// Makes one of this pool's handles stale. Those who have it open keep the block.
    pub fn withdraw(&self, handle: &ShareHandle) -> Result<()> {
        self.core.link.check_process()?;
        let withdrawn = self.core.heap.lock().loans.withdraw(handle);
        if withdrawn { Ok(()) } else { Err(ShareError::Stale.into()) }
    }

    /// Whether a handle's block is open anywhere, or work from before a close has yet to finish.
    /// Once it is not, what importers wrote can be read.
    ///
    /// It is an error if an importer went away without closing the block.
    pub fn is_open(&self, handle: &ShareHandle) -> Result<bool> {
        let core = &self.core;
        core.link.check_process()?;
        let fences = match core.heap.lock().loans.find(handle) {
            None => return Err(ShareError::Stale.into()),
            Some((_, _, loan)) if loan.abandoned => return Err(ShareError::ImporterGone.into()),
            Some((_, _, loan)) if loan.holds > 0 => return Ok(true),
            Some((_, _, loan)) => loan.fences.clone(),
        };
        Ok(core.metered(|| !fences.iter().all(|fence| core.timelines.poll(fence, true))))
    }
}

impl Core {
    pub(super) fn export(&self, device: &Device, on: On, ptr: DevicePtr) -> Result<ShareHandle> {
        self.link.check_process()?;
        if !self.shareable {
            let why = "the pool is not shareable; build it with `shareable`";
            return Err(Error::Unsupported(why.to_owned()));
        }
        self.metered(|| {
            let site = on.site(&self.timelines, &self.link)?;
            let (mut lane, id, block) = self.locate_start(ptr, Some(site.home()))?;
            let refuse = || Err(Misuse::Capturing("export a block").into());
            if site.is_capturing() {
                return refuse();
            }
            let ready = site.stamp()?;
            // Its event is recorded now, since a late one could sit behind work that waits for
            // the importer.
            if !self.timelines.poll(ready, true)
                && ready.epoch > self.timelines.get(ready.slot).recorded()
                && site.link().is_capturing()
            {
                return refuse();
            }
            let exporter = device.platform().0.sharing.listen(device.platform())?;
            let handle = ShareHandle::new(device, self.kind, block.requested(), exporter)?;
            lane.tie(id).lent = true;
            self.heap.lock().loans.add_handle(block.addr..block.addr + block.size, handle, ready);
            Ok(handle)
        })
    }

    /// Whether the live block at `ptr` has ever been exported.
    pub(super) fn is_exported(&self, ptr: DevicePtr) -> bool {
        self.shareable && !self.link.is_forked() && self.heap.lock().loans.is_exported(ptr.addr())
    }

    /// Releases the pages or slabs of condemned ranges, where they are empty.
    pub(super) fn release_condemned(&self, may_wait: bool) -> Result<()> {
        let heap = self.heap.lock();
        if !heap.has_condemned() || heap.release_waits() && !may_wait {
            return Ok(());
        }
        drop(heap);
        self.metered(|| {
            self.flush();
            let mut heap = self.heap.lock();
            let calm = self.link.calm();
            if heap.release_waits() && calm.is_none() {
                return Ok(());
            }
            heap.poll(None);
            if heap.release_waits() {
                drop(heap);
                return self.trim_slabs(usize::MAX).map(drop);
            }
            Ok(heap.release_condemned()?)
        })
    }
}

/// An importer's claim on a block, which keeps its memory in place until it is ended.
#[derive(Clone)]
pub(crate) struct Hold {
    core: Arc<Core>,
    pub block: Range<usize>,
    /// The reservation or slab that the block is in.
    pub home: Range<usize>,
    /// The exporter's work, which the importer's comes after.
    pub ready: Fence,
}

impl Hold {
    /// Takes a hold with a handle, if it is one of `core`'s.
    pub fn take(core: &Arc<Core>, handle: &ShareHandle) -> Option<Self> {
        let mut heap = core.shareable.then(|| core.heap.lock())?;
        let (addr, ready, loan) = heap.loans.find(handle)?;
        loan.holds += 1;
        let (block, home) = (addr..addr + handle.size(), heap.home_of(addr));
        Some(Self { core: core.clone(), block, home, ready })
    }

    pub fn is_paged(&self) -> bool {
        self.core.backing == crate::Backing::Pages
    }

    /// Exports the first `most` extents under `part` of the block.
    pub fn export(&self, part: Range<usize>, most: usize) -> Result<Vec<(Range<usize>, Parcel)>> {
        let heap = self.core.heap.lock();
        let (extents, provider) = (heap.extents_under(part, most), heap.provider().cloned());
        drop(heap);
        let sharing = provider.as_ref().and_then(|provider| provider.sharing());
        let sharing = sharing.expect("the builder checked");
        let export = |(range, extent): (Range<usize>, _)| {
            count_call();
            // SAFETY: the hold keeps the block's extents live.
            Ok((range.clone(), unsafe { sharing.export(extent, range.len()) }?))
        };
        self.core.metered(|| extents.into_iter().map(export).collect())
    }

    /// Ends the hold of an importer whose work is behind `fences`.
    pub fn close(&self, fences: &Fences) {
        self.end(|loan| loan.fences.extend(fences.iter()));
    }

    /// Ends the holds of an importer that went away.
    pub fn abandon(holds: &[Self]) {
        holds.iter().for_each(|hold| hold.end(|loan| loan.abandoned = true));
        let mut cores: Vec<_> = holds.iter().map(|hold| &hold.core).collect();
        cores.sort_by_key(|core| core.id.0);
        cores.dedup_by_key(|core| core.id);
        cores.iter().for_each(|core| core.link.reports.report(core.release_condemned(false)));
    }

    fn end(&self, note: impl FnOnce(&mut crate::heap::Loan)) {
        self.core.metered(|| {
            let mut heap = self.core.heap.lock();
            let loan = heap.loans.at(self.block.start);
            loan.holds -= 1;
            note(loan);
            heap.end_loan_if_due(self.block.start);
        });
        self.core.reap_if_closed();
    }
}
