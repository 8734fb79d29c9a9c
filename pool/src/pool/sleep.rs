//! Putting tags to sleep, in several pools at once: all of them, or none.
//!
//! Blocks are marked first, so that a free from then on cannot let their memory be reused. No lock
//! of a pool's is held while the device is waited for or bytes are copied.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{MutexGuard, PoisonError};

use super::core::Core;
use crate::backend::Link;
use crate::base::{Backing, DevicePtr, Error, PerProcess, Result, Tag};
use crate::order::{Slot, Use};
use crate::space::{Role, Transfer};
use crate::store::Saving;
use crate::sync::{Arc, Ordering};

/// What a sleep came to. Its figures are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slept {
    /// Given back to the driver, with the pools' free memory.
    pub released: usize,
    /// Copied to the host.
    pub saved: usize,
    /// In the live blocks that stay awake: those that are pinned, exported, isolated or on slabs,
    /// and those that lie wholly on their pages.
    pub awake: usize,
}

/// The names of some tags, or with none, all.
#[derive(Clone, Copy)]
pub(crate) struct Selection<'a>(pub &'a [&'a str]);

impl Selection<'_> {
    pub fn has(self, tag: Tag) -> bool {
        self.0.is_empty() || self.0.contains(&tag.name())
    }
}

/// Sleeps and wakes take turns. It is taken before any other lock.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: PerProcess<std::sync::Mutex<()>> = PerProcess::new();
    TURN.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// One pool's part in a sleep or a wake. Dropping it undoes what has not been committed.
pub(super) struct Turn<'a> {
    pub core: &'a Core,
    pub tags: Vec<Tag>,
}

impl<'a> Turn<'a> {
    pub fn new(core: &'a Core, tags: Vec<Tag>) -> Self {
        let spaces = &mut core.heap().spaces;
        tags.iter().for_each(|&tag| spaces.begin_turn(tag));
        Self { core, tags }
    }

    /// Copies the ranges that are going to sleep to the host, or else the sleeping ones back.
    pub fn copy(&self, to_host: bool) -> Result<usize> {
        let (core, heap) = (self.core, self.core.heap());
        let all: Vec<_> =
            self.tags.iter().flat_map(|&it| heap.spaces.transfers(it, to_host)).collect();
        drop(heap);
        if all.is_empty() {
            return Ok(0);
        }
        core.copy_backups(&all, to_host).inspect_err(|_| self.outlast(&all))?;
        Ok(all.iter().map(|transfer| transfer.range.len()).sum())
    }

    /// Readies the sleeping ranges' backups to be used again and again.
    pub fn pin_backups(&self) {
        let transfers = |&tag: &Tag| self.core.heap().spaces.transfers(tag, false);
        let mut backups: Vec<_> =
            self.tags.iter().flat_map(transfers).map(|it| it.backup).collect();
        backups.dedup_by_key(|backup| backup.slab.base);
        backups.iter().for_each(|backup| backup.pin());
    }

    /// Keeps both ends of copies that may still be running, until the device has been seen idle.
    fn outlast(&self, transfers: &[Transfer]) {
        let core = self.core;
        let fence = core.timelines.defer_device_fence(&core.link);
        transfers.iter().for_each(|transfer| *transfer.backup.stray.lock() = Some(fence));
        for &tag in &self.tags {
            let blocks = core.heap().spaces.hold_sleepers_until(tag, fence);
            for (mut lane, id, _) in
                blocks.into_iter().flat_map(|it| core.locate(DevicePtr::new(it), None))
            {
                core.add_use(lane.tie(id), Use { fence, until_free: false });
            }
            // For those that were freed meanwhile.
            core.heap().spaces.hold_sleepers_until(tag, fence);
        }
        core.link.reports.note(core.timelines.synchronize(&core.link));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.core.broken.get().is_none() {
            let spaces = &mut self.core.heap().spaces;
            self.tags.iter().for_each(|&tag| spaces.end_turn(tag));
        }
    }
}

/// Runs a sleep or a wake of `pools`. Afterwards, with no lock held, it frees the backups that are
/// no longer needed and delivers the failures that had no caller.
pub(super) fn with_turn<T>(pools: &[Arc<Core>], work: impl FnOnce() -> Result<T>) -> Result<T> {
    let turn = take_turn();
    let result = work();
    drop(turn);
    for core in pools {
        core.enter_drop(|| core.release_host_memory(!core.timelines.may_be_capturing(&core.link)));
    }
    result
}

/// Puts the selected tags of `pools` to sleep.
pub(crate) fn sleep(pools: &[Arc<Core>], tags: Selection, saving: Saving) -> Result<Slept> {
    let backup = !matches!(saving, Saving::Nowhere);
    with_turn(pools, || {
        let (mut slept, mut parts) = (Slept::default(), Vec::new());
        let (paged, on_slabs): (Vec<_>, _) =
            pools.iter().partition(|it| it.backing == Backing::Pages);
        let mut marked = 0;
        for core in paged {
            let heap = core.heap();
            let own: BTreeSet<_> = heap.spaces.tags().filter(|&tag| tags.has(tag)).collect();
            drop(heap);
            if !own.is_empty() {
                let turn = Turn::new(core, own.into_iter().collect());
                let (bytes, users) = core.mark_for_sleep(&turn.tags, &mut slept);
                marked += bytes + core.heap().spaces.sleepers.live;
                parts.push((turn, users, Vec::new()));
            }
        }
        let stuck: usize = on_slabs.iter().map(|core: &&Arc<Core>| core.live_bytes_of(tags)).sum();
        if stuck > 0 && marked == 0 {
            let why = "only a pool on pages can sleep, and these blocks are on slabs. A pool is on \
                       slabs if `backing` says so, if its driver cannot map pages, or if the \
                       process can see a GPU that is not its device's peer";
            return Err(Error::Unsupported(why.to_owned()));
        }
        slept.awake += stuck;
        for (turn, users, pages) in &mut parts {
            turn.core.counting(|| {
                turn.core.wait_for_all_users(users)?;
                for &tag in &turn.tags {
                    let (chosen, awake) = turn.core.heap().spaces.choose_pages(tag);
                    slept.awake += awake;
                    pages.push(chosen);
                    if backup {
                        turn.core.prepare_backup(tag, saving)?;
                    }
                }
                turn.copy(true).map(|saved| slept.saved += saved)
            })?;
        }
        for (turn, _, pages) in parts {
            let core = turn.core;
            slept.released += core.counting(|| commit(turn, pages, backup));
        }
        Ok(slept)
    })
}

/// Releases the chosen `pages` of each tag, and all that is free. Returns how many bytes that was.
fn commit(turn: Turn, pages: Vec<Vec<Range<usize>>>, backup: bool) -> usize {
    let core = turn.core;
    // A page that an importer still maps would not be free when this returns.
    let recall =
        || Ok(pages.iter().flatten().filter(|it| core.heap().spaces.recall(it.start)).count());
    core.link.reports.note(core.with_recalls(true, recall));
    let mut heap = core.heap();
    let (extents, before, mut blocks) = (heap.spaces.store.len(), heap.reserved(), Vec::new());
    for (&tag, pages) in turn.tags.iter().zip(pages) {
        blocks.extend(heap.spaces.commit_sleep(tag));
        heap.spaces.release_sleeping(tag, pages);
    }
    drop((heap, turn));
    core.watcher.iter().filter(|_| !backup).for_each(|watcher| watcher.discarded(&blocks));
    core.flush();
    let trim = || {
        let mut heap = core.heap();
        heap.poll_all();
        Ok(heap.spaces.trim(0).map(|()| 0)?)
    };
    core.link.reports.note(core.with_recalls(true, trim));
    let released = before.saturating_sub(core.heap().reserved());
    core.restart_tuning(extents);
    released
}

impl Core {
    /// Whether the range that holds `ptr` is asleep.
    pub fn is_asleep(&self, ptr: DevicePtr) -> bool {
        let spaces = &mut self.heap().spaces;
        spaces.sleepers.tags().next().is_some()
            && spaces.ranges.find(ptr.addr()).is_some_and(|node| spaces.is_asleep(node))
    }

    fn live_bytes_of(&self, tags: Selection) -> usize {
        let all = self.tag_stats().into_iter();
        all.filter(|it| tags.0.is_empty() || tags.0.contains(&it.tag)).map(|it| it.used).sum()
    }

    /// Marks the live blocks of `tags`. Returns their bytes, and the devices that may be using them.
    fn mark_for_sleep(&self, tags: &[Tag], slept: &mut Slept) -> (usize, Vec<Arc<Link>>) {
        self.ask_for_visits();
        self.wait_for_importers();
        self.registry.upgrade().inspect(|it| it.has_slept.store(true, Ordering::Relaxed));
        let peers = self.heap().spaces.mappings.peers.clone();
        let mut slots: BTreeSet<_> = peers.into_iter().map(|peer| Slot(peer as u32)).collect();
        let mut bytes = 0;
        for lane in self.lanes.all() {
            let (mut lane, spaces) = (lane.open(), &mut self.heap().spaces);
            for block in lane.live().filter(|it| it.size > 0).copied().collect::<Vec<_>>() {
                let label = spaces.label_of(block.node);
                if tags.binary_search(&label.tag).is_err()
                    || label.role == Role::Spill
                    || spaces.is_asleep(block.node)
                {
                    continue;
                }
                bytes += block.size;
                if !spaces.end_loan_if_unused(block.addr) {
                    slept.awake += block.size;
                    continue;
                }
                let (id, _) = lane.find(block.addr).expect("it is live");
                let ties = lane.tie(id);
                ties.uncached = true;
                slots.extend(ties.uses.iter().map(|it| it.fence.slot));
                spaces.add_sleeper(block.node);
            }
        }
        let mut links: Vec<_> =
            slots.into_iter().map(|it| self.timelines.get(it).link.clone()).collect();
        links.sort_unstable_by_key(|link| link.ordinal);
        links.dedup_by_key(|link| link.ordinal);
        (bytes, links)
    }

    fn wait_for_all_users(&self, users: &[Arc<Link>]) -> Result<()> {
        self.timelines.synchronize(&self.link)?;
        let mut others = users.iter().filter(|link| link.ordinal != self.link.ordinal);
        others.try_for_each(|link| self.timelines.synchronize(link))?;
        self.wait_for_frees(true, &mut false)
    }
}
