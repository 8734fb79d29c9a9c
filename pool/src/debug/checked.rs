//! The checking mode: guard bytes after each block, and poison over freed ones.
//!
//! A free copies the guard to host memory in queue order, and later calls look at the copies that
//! have arrived. So the host waits for no work of the user's, and no queue of theirs for another.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::leaks::list;
use super::origin::Origin;
use crate::backend::{Identity, RawQueue};
use crate::base::{DevicePtr, DriverResult, Error, Misuse, Result};
use crate::order::{Fence, Fences, Site, Use};
use crate::pool::{Core, Request, Watcher};
use crate::sync::{Arc, AtomicUsize, Mutex, Ordering};

const GUARD_BYTES: usize = 256;
const GUARD: u8 = 0xfd;
/// Every float of these bytes is a NaN, and every signed integer is -1.
const POISON: u8 = 0xff;
/// How many unfinished copies a free asks the driver about.
const LOOKS: usize = 2;

pub(crate) struct Checker {
    /// Host memory for copies of guards. There is none when blocks have no guards.
    copies: Option<Arc<Core>>,
    pub(super) live: Mutex<HashMap<DevicePtr, Checked>>,
    pending: Mutex<VecDeque<Transfer>>,
    /// Blocks that were freed with no check of their guard and no poison.
    pub(super) unchecked: AtomicUsize,
    pub(super) overruns: AtomicUsize,
}

#[derive(Clone)]
pub(super) struct Checked {
    pub ptr: DevicePtr,
    pub size: usize,
    pub origin: Arc<Origin>,
    /// When its guard has been written, if it has one.
    armed: Option<Fences>,
}

/// A guard on its way to the host.
struct Transfer {
    block: Checked,
    at: DevicePtr,
    done: Fence,
}

impl Checker {
    /// Blocks have guards if there is a pool of host memory for their `copies`.
    pub fn new(copies: Option<Arc<Core>>) -> Self {
        let (live, pending, unchecked, overruns) = Default::default();
        Self { copies, live, pending, unchecked, overruns }
    }

    pub fn guard_bytes(&self) -> usize {
        if self.copies.is_some() { GUARD_BYTES } else { 0 }
    }

    /// Writes a new block's guard, and notes where it was allocated.
    pub fn arm(&self, core: &Core, site: &Site, ptr: DevicePtr, size: usize) {
        let write = || {
            let done = core.fill(site, ptr.offset(size), GUARD, GUARD_BYTES).and_then(|()| {
                site.raw.map_or(Ok(Fences::default()), |raw| Ok(site.record(raw)?.1.into()))
            });
            done.inspect_err(|_| core.hold_back(ptr))
        };
        let guarded = self.copies.is_some() && core.may_add_work(site);
        let armed = guarded.then(write).and_then(|done| core.link.note(done));
        let block = Checked { ptr, size, origin: Origin::here(), armed };
        self.live.lock().insert(ptr, block);
    }

    /// Checks and poisons a block, then runs its `free`.
    pub fn free(
        &self,
        core: &Core,
        site: Option<&Site>,
        ptr: DevicePtr,
        free: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.verify(core, LOOKS, |error| core.link.reports.keep(error));
        let Some(block) = self.live.lock().remove(&ptr) else { return free() };
        let checked = self.check(core, site, &block).unwrap_or_else(|error| {
            core.link.reports.keep(error);
            false
        });
        self.unchecked.fetch_add(usize::from(self.copies.is_some() && !checked), Ordering::Relaxed);
        free().inspect_err(|_| _ = self.live.lock().insert(ptr, Checked { armed: None, ..block }))
    }

    /// Enqueues the copy and the poison after all that the free comes after, if that can be done.
    fn check(&self, core: &Core, site: Option<&Site>, block: &Checked) -> Result<bool> {
        // Not even an owner may have the memory at once, as it would write the next block's guard
        // while undeclared uses are running.
        let undeclared = match site.and_then(|site| site.owner) {
            Some(owner) => Some(core.timelines.unowned(&owner.link).open()),
            None => core.inherited(&core.locate(block.ptr, None)?.0.lane.timeline, site),
        };
        core.tie_to(block.ptr, undeclared);
        let Some(armed) = &block.armed else { return Ok(false) };
        // A free on a queue comes after the guard, by that queue's order or by a declared use.
        let mut after = if site.is_none() { armed.clone() } else { Fences::default() };
        core.tie_to(block.ptr, after.iter());
        if site.is_some_and(|site| !core.may_add_work(site))
            || core.is_exported(block.ptr)
            || core.is_asleep(block.ptr)
        {
            return Ok(false);
        }
        let (lane, ..) = core.locate(block.ptr, None)?;
        core.add_ties(&lane, block.ptr.addr(), &mut after)?;
        drop(lane);
        let here = site.filter(|site| site.raw.is_some() && Arc::ptr_eq(site.link(), &core.link));
        let mut own = here.filter(|site| {
            let view = site.view();
            after.iter().all(|fence| view.is_after(fence))
        });
        let mut poisoned = block.size;
        if own.is_none() {
            after.extend(site.map(Site::stamp_free).transpose()?);
            if !after.iter().all(|fence| core.can_wait_for(fence)) {
                // With no device-wide event there can be no poison, but reading a guard is harmless.
                // It must have been written by then, perhaps by another queue.
                let is_written = |site: &&Site| {
                    let view = site.view();
                    armed.iter().all(|it| view.is_after(it) || core.timelines.poll(it, false))
                };
                (own, poisoned) = (here.filter(|_| undeclared.is_some()).filter(is_written), 0);
                if own.is_none() {
                    return Ok(false);
                }
            }
        }
        let done = self.fetch(core, block, own, &after, poisoned);
        core.tie_to(block.ptr, done.inspect_err(|_| core.hold_back(block.ptr))?);
        Ok(true)
    }

    /// Copies out a guard and poisons `len` bytes: on `site`, or else aside, after `after`.
    fn fetch(
        &self,
        core: &Core,
        block: &Checked,
        site: Option<&Site>,
        after: &Fences,
        len: usize,
    ) -> Result<Option<Fence>> {
        let (link, copies) = (&core.link, self.copies.as_ref().expect("the block has a guard"));
        let (request, no_queue) =
            (Request::new(GUARD_BYTES), Site::no_queue(&core.timelines, link));
        let at = copies.alloc_at(&no_queue, request, copies.shape(GUARD_BYTES))?;
        let work = |raw: RawQueue| -> DriverResult<()> {
            // SAFETY: the queue is alive, the block is live until after this work, and `at` is ours.
            unsafe {
                link.call().copy(raw, at, block.ptr.offset(block.size), GUARD_BYTES)?;
                if len > 0 { link.call().fill(raw, block.ptr, POISON, len) } else { Ok(()) }
            }
        };
        let done = match site.and_then(|site| Some((site, site.raw?))) {
            Some((site, raw)) => (core.barrier(site).and_then(|()| work(raw)))
                .and_then(|()| site.record(raw).map(|(_, fence, _)| fence)),
            None => core.aside(link, after, work),
        };
        let done = done.inspect_err(|_| {
            copies.hold_back(at);
            copies.free_unused(at).unwrap_or_else(|error| link.reports.keep(error));
        })?;
        self.pending.lock().push_back(Transfer { block: block.clone(), at, done });
        // The free's own fence covers work on its own queue.
        Ok(site.is_none().then_some(done))
    }

    /// Copies out the guards of live blocks, where they have been written.
    pub(super) fn fetch_live(&self, core: &Core) -> Result<()> {
        // The lock keeps other threads from freeing them meanwhile.
        for block in self.live.lock().values() {
            if let Some(armed) = &block.armed
                && core.locate_start(block.ptr, None).is_ok()
                && !core.is_asleep(block.ptr)
            {
                core.tie_to(block.ptr, self.fetch(core, block, None, armed, 0)?);
            }
        }
        Ok(())
    }

    /// Looks at the copies that have arrived, until `looks` have not. Says whether none is left.
    pub fn verify(&self, core: &Core, looks: usize, mut report: impl FnMut(Error)) -> bool {
        let Some(copies) = &self.copies else { return true };
        let mut looks = looks.min(self.pending.lock().len());
        while looks > 0 {
            let Some(copy) = self.pending.lock().pop_front() else { break };
            if !core.timelines.poll(copy.done, false) {
                self.pending.lock().push_back(copy);
                looks -= 1;
                continue;
            }
            // SAFETY: it is host memory of ours, and the copy into it has finished.
            let guard: [u8; GUARD_BYTES] = unsafe { copy.at.as_ptr::<[u8; GUARD_BYTES]>().read() };
            copies.free_unused(copy.at).unwrap_or_else(&mut report);
            if let Some(past) = guard.iter().position(|&byte| byte != GUARD) {
                self.overruns.fetch_add(1, Ordering::Relaxed);
                let Checked { ptr, size, origin, .. } = copy.block;
                let origin = origin.to_string();
                report(Misuse::Overrun { ptr, size, offset: size + past, origin }.into());
            }
        }
        self.pending.lock().is_empty()
    }

    /// Gives up on the guards that have not arrived, and counts them.
    pub(super) fn abandon_pending(&self) -> usize {
        std::mem::take(&mut *self.pending.lock()).len()
    }
}

impl Core {
    /// Whether work can be put on `site` without joining or ending a capture.
    fn may_add_work(&self, site: &Site) -> bool {
        // SAFETY: the queue is alive for this call, and is not capturing.
        let identity = |raw| site.link().note(unsafe { site.link().call().identify_queue(raw) });
        let is_legacy = || site.raw.and_then(identity) == Some(Identity::Legacy);
        !(site.is_capturing() || self.timelines.may_be_capturing(site.link()) && is_legacy())
    }

    /// Whether `fence` is complete or has an event, which it is given if that is safe.
    fn can_wait_for(&self, fence: Fence) -> bool {
        let timeline = self.timelines.get(fence.slot);
        let may_fence = !self.timelines.may_be_capturing(&timeline.link);
        self.timelines.poll(fence, may_fence) || self.timelines.has_event(fence)
    }

    /// Makes a live block's free wait for work of the checker's.
    fn tie_to(&self, ptr: DevicePtr, fences: impl IntoIterator<Item = Fence>) {
        for fence in fences {
            if let Ok((mut lane, id, _)) = self.locate(ptr, None) {
                lane.tie(id).uses.push(Use { fence, until_free: false });
            }
        }
    }

    /// As [`Self::tie_to`], for work that a failure has left with no event.
    fn hold_back(&self, ptr: DevicePtr) {
        self.tie_to(ptr, [self.timelines.defer_device_fence(&self.link)]);
    }
}

impl Watcher for Checker {
    /// Reports the overruns in the guards that have arrived.
    fn after_synchronize(&self, core: &Core) {
        let keep = |error| core.link.reports.keep(error);
        _ = core.enter(|| Ok(self.verify(core, usize::MAX, keep)));
    }

    /// Their guards have gone with their other bytes.
    fn discarded(&self, blocks: &[usize]) {
        let mut live = self.live.lock();
        for &addr in blocks {
            live.entry(DevicePtr::new(addr)).and_modify(|block| block.armed = None);
        }
    }

    /// Verifies the last guards, and lets their host memory go.
    fn end(&self, core: &Core, may_wait: bool) -> Result<()> {
        self.after_synchronize(core);
        self.copies.iter().try_for_each(|copies| {
            copies.close();
            copies.reap(may_wait)
        })
    }

    fn dropped(&self, core: &Core) {
        list(core);
    }
}
