//! Frees and declared uses: which fences a block leaves with.

use super::core::Core;
use crate::backend::Link;
use crate::base::{DevicePtr, Error, Misuse, Result};
use crate::cache::{Block, BlockId, OpenLane, Status, Ties};
use crate::order::{Fence, Fences, Site, Slot, Timeline, Use};
use crate::placement::Heap;
use crate::space::NodeId;
use crate::sync::Ordering;

impl Core {
    /// Frees a block with no declared use that came from `home`'s lane, when that is an in-order
    /// queue that is fenced late. Returns `false`, with nothing changed, for any other block.
    #[inline(always)]
    pub fn free_at_home(&self, home: &Timeline, ptr: DevicePtr) -> bool {
        let Some(lane) = self.lanes.get(home.slot) else { return false };
        let lane = lane.open();
        let live = lane.find(ptr.addr()).filter(|(_, block)| block.is_untied());
        let Some((id, _)) = live else { return false };
        self.put_back(lane, id, home.open().epoch);
        true
    }

    /// Frees a block whose one fence is `epoch` of its own lane's in-order queue.
    #[inline(always)]
    pub fn put_back(&self, mut lane: OpenLane, id: BlockId, epoch: u64) {
        lane.retire(id);
        if !lane.cache(id, epoch) {
            self.overflow(lane, id, epoch);
        }
    }

    /// Gives the heap a block that its lane has no room for.
    #[inline(never)]
    fn overflow(&self, mut lane: OpenLane, id: BlockId, epoch: u64) {
        self.with_heap(|heap| lane.overflow(heap, id, epoch));
        drop(lane);
        self.after_free();
    }

    /// What the entry guard does for other calls. The fast paths have ruled out a fork.
    #[inline]
    fn after_free(&self) {
        self.reap_if_closed();
        self.link.reports.deliver();
    }

    /// Frees a block with no declared use that came from the same queue as this queue's last one
    /// from elsewhere, as a consumer's do. Returns `false`, with nothing changed, for any other.
    pub fn free_away(&self, timeline: &Timeline, ptr: DevicePtr) -> bool {
        let supplier = self.lane(timeline).supplier.load(Ordering::Relaxed);
        let lane = self.lanes.get(Slot(supplier as u32)).filter(|lane| !lane.timeline.is_owner());
        let Some(mut lane) = lane.map(|lane| lane.open()) else { return false };
        let live = lane.find(ptr.addr()).filter(|(_, block)| block.status == Status::Live);
        let Some((id, _)) = live else { return false };
        lane.retire(id);
        let producer = lane.lane.timeline.slot;
        self.heap().give_back_consumed(lane.evict(id).node, timeline, producer);
        drop(lane);
        self.after_free();
        true
    }

    /// Frees a block after the work on `site`, and after all that it is tied to.
    #[inline]
    pub fn free_at(&self, site: &Site, ptr: DevicePtr) -> Result<()> {
        let (mut lane, id, block) = self.locate_start(ptr, Some(site.home()))?;
        self.undo_advice(&mut lane, &block, Some(site))?;
        let fences = self.fences_of_free(site, &lane, &block)?;
        let uncached = block.status == Status::Tied && lane.books.ties[&block.addr].uncached;
        lane.retire(id);
        let own = &*lane.lane.timeline;
        if own.slot != site.home().slot
            && let Some(away) = self.lanes.get(site.home().slot)
        {
            away.supplier.store(own.slot.index(), Ordering::Relaxed);
        }
        match *fences.as_slice() {
            [only]
                if !uncached
                    && only.slot == own.slot
                    && own.is_in_order()
                    && lane.cache(id, only.epoch) => {}
            _ => self.give_back(lane.evict(id), fences),
        }
        Ok(())
    }

    /// All that a block's memory must wait for, if it is freed on `site` now.
    #[inline]
    pub(super) fn fences_of_free(
        &self,
        site: &Site,
        lane: &OpenLane,
        block: &Block,
    ) -> Result<Fences> {
        // Taken before the stamp, which does not cover a wait that another thread adds after it.
        let view = (block.status == Status::Tied || site.is_capturing()).then(|| site.view());
        let fence = site.stamp_free()?;
        let mut fences = Fences::from(fence);
        if let Some(view) = view {
            let born = self.add_ties(lane, block.addr, &mut fences)?;
            fences.extend(site.outside_capture(born).map(|outside| outside.fence));
            if site.owner.is_some() && site.is_capturing() && !site.owns(born) {
                // Its undeclared uses may be outside the capture.
                fences.add(self.timelines.unowned(site.link()).open());
            }
            // The free's own fence stands for all that its queue is ordered after.
            fences.retain(|other| other.slot == fence.slot || !view.is_after(other));
        }
        fences.extend(self.inherited(&lane.lane.timeline, Some(site)));
        Ok(fences)
    }

    /// Gives the heap a block that has left its lane.
    fn give_back(&self, block: Block, fences: Fences) {
        let heap = &mut *self.heap();
        heap.spaces.end_growable(block.addr);
        block.node.get().inspect(|&node| self.give_back_range(heap, node, fences));
    }

    pub(super) fn give_back_range(&self, heap: &mut Heap, node: NodeId, fences: Fences) {
        if heap.spaces.is_spilled(heap.spaces.ranges[node].range()) {
            self.note_spilled_free();
        }
        heap.give_back_block(node, fences);
    }

    /// What a block that an owner allocated on `home` also waits for, if it is freed elsewhere. The
    /// owner may have taken its memory while undeclared uses of an earlier block were running.
    pub fn inherited(&self, home: &Timeline, freed_on: Option<&Site>) -> Option<Fence> {
        let elsewhere = freed_on.is_none_or(|site| site.home().slot != home.slot);
        (home.is_owner() && elsewhere).then(|| self.timelines.unowned(&self.link).open())
    }

    /// Adds the fences of a block's uses and graph, and returns the graph's.
    pub fn add_ties(
        &self,
        lane: &OpenLane,
        addr: usize,
        fences: &mut Fences,
    ) -> Result<Option<Fence>> {
        let Some(ties) = lane.books.ties.get(&addr) else { return Ok(None) };
        let in_graph = ties.born.map(|fence| Use { fence, until_free: true });
        for declared in ties.uses.iter().copied().chain(in_graph) {
            self.timelines.settle_use(declared, fences)?;
        }
        Ok(ties.born)
    }

    /// Reports a free that failed with no caller to try again, and holds the block back until the
    /// pool's device, and the `other` that its queue may be on, have been seen idle.
    #[cold]
    pub fn abandon(&self, other: Option<&Link>, ptr: DevicePtr, error: Error) {
        if let Ok((mut lane, id, block)) = self.locate_start(ptr, None) {
            let links = || other.into_iter().chain([&*self.link]);
            let mut fences = Fences::default();
            fences.extend(links().map(|link| self.timelines.defer_device_fence(link)));
            fences.extend(self.inherited(&lane.lane.timeline, None));
            let stuck = links().any(Link::is_capturing)
                || (self.undo_advice(&mut lane, &block, None))
                    .and_then(|()| self.add_ties(&lane, block.addr, &mut fences))
                    .map_err(|again| self.link.reports.keep(again))
                    .is_err();
            // A graph that cannot be named could outlast any fence, and advice that cannot be undone
            // would reach the next owner, so such a block is never reused.
            if !stuck {
                lane.retire(id);
                self.give_back(lane.evict(id), fences);
            }
        }
        self.link.reports.keep(error);
    }

    /// Frees a block that no work can touch, unless through a graph or a declared use.
    #[inline]
    pub fn free_unused(&self, ptr: DevicePtr) -> Result<()> {
        let no_queue = self.timelines.whole(&self.link);
        let (mut lane, id, block) = self.locate_start(ptr, Some(no_queue))?;
        let mut fences = Fences::default();
        let inherited = self.inherited(&lane.lane.timeline, None);
        fences.extend(inherited);
        if block.status == Status::Tied {
            self.undo_advice(&mut lane, &block, None)?;
            self.add_ties(&lane, block.addr, &mut fences)?;
        }
        lane.retire(id);
        if block.status == Status::Tied || inherited.is_some() || !lane.cache(id, 0) {
            self.give_back(lane.evict(id), fences);
        }
        Ok(())
    }

    /// Makes the block's free also wait for work on `site`: up to the free, or only up to now.
    /// Returns the block's start.
    pub fn declare_use(&self, site: &Site, ptr: DevicePtr, until_free: bool) -> Result<DevicePtr> {
        let (mut lane, id, block) = self.locate(ptr, None)?;
        let declared = match until_free {
            true => site.declare()?,
            false => Use { fence: site.stamp()?, until_free },
        };
        let ties = lane.tie(id);
        self.add_use(ties, declared);
        if let Some(outside) = site.outside_capture(ties.born) {
            self.add_use(ties, Use { until_free: until_free && outside.until_free, ..outside });
        }
        Ok(DevicePtr::new(block.addr))
    }

    pub fn add_use(&self, ties: &mut Ties, declared: Use) {
        let uses = &mut ties.uses;
        // A later use on a timeline covers the earlier ones there.
        uses.retain(|earlier| match earlier.until_free {
            true => earlier.fence.slot != declared.fence.slot || !declared.until_free,
            false => {
                earlier.fence.slot != declared.fence.slot
                    && !self.timelines.is_complete(earlier.fence)
            }
        });
        uses.push(declared);
    }

    /// Blocks until the work of a block's declared uses so far has finished.
    pub fn wait_for_uses(&self, ptr: DevicePtr) -> Result<()> {
        let (timelines, mut fences) = (&self.timelines, Fences::default());
        let (lane, _, block) = self.locate(ptr, None)?;
        self.add_ties(&lane, block.addr, &mut fences)?;
        drop(lane);
        for fence in fences.iter().filter(|&fence| !timelines.is_held_by_graph(fence)) {
            if !timelines.block_on(fence)? {
                timelines.synchronize(&timelines.get(fence.slot).link)?;
            }
        }
        // Replays are launched behind our back, so a graph has no event to wait for.
        match fences.iter().all(|fence| timelines.poll(fence, true)) {
            true => Ok(()),
            false => Err(Misuse::HeldByGraph(ptr).into()),
        }
    }

    /// Fails if the live block at `ptr` has no memory on the device that an importer could map.
    pub fn check_exportable(&self, ptr: DevicePtr) -> Result<()> {
        let Ok(Block { addr, size, .. }) = self.locate(ptr, None).map(|found| found.2) else {
            return Ok(());
        };
        let refuse = |why: &str| Err(Error::Unsupported(format!("{why} cannot be exported")));
        match () {
            () if self.is_asleep(ptr) => Err(Misuse::Asleep(ptr).into()),
            () if size == 0 => refuse("an empty block"),
            () if self.heap().spaces.is_spilled(addr..addr + size) => {
                refuse("a block that has spilled to the host")
            }
            () => Ok(()),
        }
    }

    /// Whether the live block at `ptr` has ever been exported.
    pub fn is_exported(&self, ptr: DevicePtr) -> bool {
        self.shareable && self.heap().spaces.loans.is_exported(ptr.addr())
    }
}
