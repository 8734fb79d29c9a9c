//! Allocation, from the fast path down to the heap's free ranges.

use super::core::Core;
use super::request::Request;
use crate::base::{DevicePtr, Result, Tag};
use crate::cache::{LARGE, OpenLane, Shape};
use crate::order::Site;
use crate::placement::Heap;
use crate::space::{Area, NodeId, SpaceId};

impl Core {
    /// A block from the lane's buckets, or else from a range that needs no check.
    #[inline(always)]
    pub fn take_ready(&self, mut lane: OpenLane, shape: Shape) -> Option<DevicePtr> {
        // Apart, these travel in registers.
        let Shape { requested, size, class } = shape;
        let take_range = move |lane| self.take_range(lane, requested, size, class);
        lane.reuse(shape).or_else(move || take_range(lane)).map(DevicePtr::new)
    }

    /// Serves a bucket miss, and does the work that the buckets' hits leave out.
    #[inline(never)]
    fn take_range(
        &self,
        mut lane: OpenLane,
        requested: usize,
        size: usize,
        class: u8,
    ) -> Option<usize> {
        let shape = Shape { requested, size, class };
        let addr = self.with_heap(
            #[inline(always)]
            |heap| self.take_from(heap, &mut lane, shape),
        )?;
        drop(lane);
        self.park_idle_lanes();
        if shape.class == LARGE {
            // Giving back the last large block may have recorded an event.
            self.link.reports.deliver();
        }
        Some(addr)
    }

    /// A new block of `lane`, from its queue's own ranges or the clean ones.
    #[inline(always)]
    pub fn take_from(&self, heap: &mut Heap, lane: &mut OpenLane, shape: Shape) -> Option<usize> {
        let area = heap.area_for(SpaceId::MAIN, shape.requested);
        if shape.class == LARGE {
            lane.flush_recent(heap);
            if heap.packs(area, shape.size) || heap.is_compaction_due() {
                return None;
            }
        }
        let node = heap.take_ready(area, shape.size, &lane.lane.timeline)?;
        Some(self.admit(lane, heap, shape, area, node))
    }

    /// Makes a taken range a block of `lane`, samples the peak, and passes on the limit for buckets.
    #[inline(always)]
    pub fn admit(
        &self,
        lane: &mut OpenLane,
        heap: &mut Heap,
        shape: Shape,
        area: Area,
        node: NodeId,
    ) -> usize {
        let addr = heap.spaces.ranges[node].addr;
        lane.admit(shape, addr, node);
        if heap.may_be_at_peak(lane.cached_bytes()) {
            heap.note_used(self.used());
        }
        match shape.class {
            LARGE => heap.note_large_block(area, shape.size),
            _ => lane.books.bucket_limit = heap.bucket_bytes(),
        }
        addr
    }

    /// Call it with no lock held.
    #[inline]
    pub fn park_idle_lanes(&self) {
        #[cold]
        fn park(core: &Core) {
            core.lanes.take_idle().into_iter().for_each(|lane| lane.open().park(&mut core.heap()));
        }
        if self.lanes.is_crowded() {
            park(self);
        }
    }

    /// Serves a checked request with a block of `shape`.
    #[inline]
    pub fn alloc_at(&self, site: &Site, request: Request, shape: Shape) -> Result<DevicePtr> {
        self.count_down_to_unspill();
        let (tag, align) = (self.current_tag(), request.align.max(self.unit()));
        let (ptr, len) = if request.isolated || self.passes_through {
            self.alloc_isolated(site, request, tag)?
        } else if tag != Tag::NONE {
            (self.alloc_tagged(site, shape, align, tag)?, request.size)
        } else {
            let lane = (align == self.unit()).then(|| self.lane(site.home()).open());
            let found = lane.and_then(|lane| self.take_ready(lane, shape));
            (found.map_or_else(|| self.miss(site, shape, align, SpaceId::MAIN), Ok)?, request.size)
        };
        if site.is_capturing() {
            let (mut lane, id, _) = self.locate(ptr, Some(site.home()))?;
            lane.tie_to_graph(id, site.timeline.open());
        }
        if request.zeroed {
            self.fill(site, ptr, 0, len).inspect_err(|_| {
                self.free_at(site, ptr).unwrap_or_else(|error| self.abandon(None, ptr, error));
            })?;
        }
        Ok(ptr)
    }
}
