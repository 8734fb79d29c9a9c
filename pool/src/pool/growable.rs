//! Growable blocks, which keep their address while pages come and go at their end.

use std::ops::Range;

use super::core::Core;
use super::miss::Miss;
use super::pressure::Attempt;
use super::request::Request;
use crate::base::{Backing, DevicePtr, Error, Misuse, Result};
use crate::cache::{Block, BlockId, LARGE, OpenLane, Shape};
use crate::order::{Site, Use};
use crate::space::{Area, Label, NodeId, Role, Wanted};

impl Core {
    /// Makes an empty block that has addresses for `capacity` bytes.
    pub fn alloc_growable(&self, site: &Site, capacity: usize) -> Result<DevicePtr> {
        Request::new(capacity).check()?;
        if self.backing != Backing::Pages {
            let why = "a growable buffer needs a pool on pages, and this one is on slabs";
            return Err(Error::Unsupported(why.to_owned()));
        }
        let label = Label { tag: self.current_tag(), role: Role::Growable };
        let area = Area { space: self.heap().spaces.space_for(label)?, ..Area::default() };
        let attempt = |_| {
            let (mut lane, mut heap) = (self.lane(site.home()).open(), self.heap());
            let reserved = heap.spaces.reserve_growable(area, capacity, site.home().slot);
            let reserved = reserved.map(Some).map_err(Error::from);
            let Some(base) = heap.spaces.unless_refused(reserved)? else { return Ok(None) };
            heap.counts.own_range_hits += 1;
            lane.admit(Shape { requested: 0, size: 0, class: LARGE }, base, NodeId::NONE);
            let (id, _) = lane.find(base).expect("it was just admitted");
            let ties = lane.tie(id);
            (ties.uncached, ties.capacity) = (true, Some(capacity));
            Ok(Some(DevicePtr::new(base)))
        };
        attempt(Attempt::WithoutWait)?
            .map_or_else(|| self.under_pressure(site, capacity, 0, attempt), Ok)
    }

    /// The capacity of the block at `ptr`, if it is growable.
    pub fn capacity_of(&self, ptr: DevicePtr) -> Option<usize> {
        let (lane, _, block) = self.locate_start(ptr, None).ok()?;
        lane.books.ties.get(&block.addr)?.capacity
    }

    /// As [`Self::locate_start`], for a block that can be given `size` bytes.
    fn locate_growable(
        &self,
        site: &Site,
        ptr: DevicePtr,
        size: usize,
    ) -> Result<(OpenLane<'_>, BlockId, Block)> {
        let (lane, id, block) = self.locate_start(ptr, Some(site.home()))?;
        match lane.books.ties.get(&block.addr).and_then(|ties| ties.capacity) {
            None => Err(Misuse::NotGrowable(ptr).into()),
            Some(capacity) if size > capacity => {
                Err(Misuse::PastCapacity { size, capacity }.into())
            }
            _ if self.is_asleep(ptr) => Err(Misuse::Asleep(ptr).into()),
            _ if self.is_exported(ptr) => {
                Err(Error::Unsupported("a buffer that has been exported keeps its size".to_owned()))
            }
            _ => Ok((lane, id, block)),
        }
    }

    /// Grows or shrinks a block in the order of `site`. Says whether its pages changed.
    pub fn resize(&self, site: &Site, ptr: DevicePtr, size: usize) -> Result<bool> {
        let (mut lane, id, block) = self.locate_growable(site, ptr, size)?;
        let rounded = size.next_multiple_of(self.heap().spaces.growth_step());
        let shape = Shape { requested: size, size: rounded, class: LARGE };
        if rounded == block.size {
            lane.resize(id, shape, block.node);
        } else if site.is_capturing() {
            return Err(Misuse::Capturing("change the pages of a growable buffer").into());
        } else if rounded < block.size {
            self.shrink(site, lane, id, block, shape)?;
        } else {
            drop(lane);
            self.grow(site, block, shape)?;
        }
        Ok(rounded != block.size)
    }

    /// Frees the end of a block as if it were one of its own.
    fn shrink(
        &self,
        site: &Site,
        mut lane: OpenLane,
        id: BlockId,
        block: Block,
        shape: Shape,
    ) -> Result<()> {
        self.undo_advice(&mut lane, &block, Some(site))?;
        let fences = self.fences_of_free(site, &lane, &block)?;
        if fences.iter().any(|fence| self.timelines.is_held_by_graph(fence)) {
            return Err(Misuse::HeldByGraph(DevicePtr::new(block.addr)).into());
        }
        let heap = &mut *self.heap();
        let (kept, end) = match shape.size {
            0 => (NodeId::NONE, block.node),
            size => (block.node, heap.spaces.ranges.split_taken(block.node, size)),
        };
        lane.resize(id, shape, kept);
        self.give_back_range(heap, end, fences);
        Ok(())
    }

    fn is_pending(&self, range: Range<usize>) -> bool {
        let ranges = &mut self.heap().spaces.ranges;
        ranges.across(range).into_iter().any(|node| ranges.fences(node).next().is_some())
    }

    /// Allocates the addresses after a block, and joins them to it.
    fn grow(&self, site: &Site, block: Block, shape: Shape) -> Result<()> {
        self.count_down_to_unspill();
        let (at, more) = (block.addr + block.size, shape.size - block.size);
        let mut heap = self.heap();
        heap.tuning.note_miss(site.home().slot);
        let area = heap.spaces.ranges.area_at(at).expect("it is within the capacity");
        drop(heap);
        let wanted = Wanted { at: Some(at), ..Wanted::new(more, self.unit(), area) };
        let end = Miss::new(self, site, wanted).serve(more).map_err(|error| match error {
            // No other addresses will do, and no wait is safe while a capture may be open.
            Error::OutOfMemory(it) if it.capturing && self.is_pending(at..at + more) => {
                Misuse::Capturing("grow a buffer over an end that queued work still uses").into()
            }
            error => error,
        })?;

        let found = self.locate_growable(site, DevicePtr::new(block.addr), shape.requested);
        let (mut lane, id, block) = found.inspect_err(|_| {
            // Another thread has put the block to sleep meanwhile.
            self.heap().spaces.put_back(end, self.timelines.unowned(&self.link).open().into());
        })?;
        if site.home().is_owner() && site.home().slot != lane.lane.timeline.slot {
            // The owner may have taken the pages while undeclared uses of theirs were running.
            let fence = self.timelines.unowned(&self.link).open();
            self.add_use(lane.tie(id), Use { fence, until_free: false });
        }
        let heap = &mut *self.heap();
        heap.spaces.ranges.assign(end, lane.lane.timeline.slot);
        heap.spaces.count_live(area.space, more as isize);
        block.node.get().inspect(|&node| heap.spaces.ranges.join_taken(node, end));
        lane.resize(id, shape, block.node.get().unwrap_or(end));
        heap.note_used(self.used());
        Ok(())
    }
}
