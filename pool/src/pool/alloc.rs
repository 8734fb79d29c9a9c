//! Allocation, from the fast path down to the heap's free ranges.

use super::core::Core;
use super::lane::OpenLane;
use super::request::{LARGE, Request, Shape};
use crate::base::{DevicePtr, Result};
use crate::heap::{Heap, Zone};
use crate::order::Site;

impl Core {
    /// A block from the lane's buckets, or else from a range that needs no check.
    #[inline(always)]
    pub fn take_ready(&self, mut lane: OpenLane, shape: Shape) -> Option<DevicePtr> {
        lane.reuse(shape).or_else(move || self.take_range(lane, shape)).map(DevicePtr::new)
    }

    /// Serves a bucket miss from the queue's own ranges or the clean ones.
    #[inline(never)]
    fn take_range(&self, mut lane: OpenLane, shape: Shape) -> Option<usize> {
        let timeline = &*lane.lane.timeline;
        let mut heap = self.heap.lock();
        if shape.class == LARGE {
            lane.flush_recent(&mut heap);
            if heap.packs(Zone::Large, shape.size) {
                return None;
            }
        }
        let zone = heap.zone_for(shape.zone());
        let own_first = heap.tuning.spares_clean(timeline) && zone == Zone::Large;
        let (node, was_own) = heap.ranges.take(zone, shape.size, timeline.slot, own_first)?;
        heap.counts.own_range_hits += u64::from(was_own);
        heap.counts.completed_hits += u64::from(!was_own);
        let addr = heap.ranges[node].addr;
        lane.admit(shape, addr, node);
        self.note_admission(&mut lane, &mut heap);
        drop((heap, lane));
        if shape.class == LARGE {
            // Giving back the last large block may have recorded an event.
            self.link.reports.deliver();
        }
        Some(addr)
    }

    /// Samples the peak, and passes on the limit for buckets that follows from it.
    #[inline]
    pub fn note_admission(&self, lane: &mut OpenLane, heap: &mut Heap) {
        // Other lanes' counters are read only when the ranges handed out could make a new peak.
        let [small, large] = heap.ranges.handed_out;
        if small + large > heap.budget.peak_used.min(heap.tuning.peak_live) {
            heap.note_used(self.used());
        }
        lane.books.bucket_limit = heap.tuning.bucket_bytes(small, heap.budget.limit);
    }

    /// Serves a checked request with a block of `shape`.
    #[inline]
    pub fn alloc_at(&self, site: &Site, request: Request, shape: Shape) -> Result<DevicePtr> {
        let alone = request.isolated || self.passes_through;
        let found = (request.align <= self.unit() && !alone)
            .then(|| self.take_ready(self.lane(site.home()).open(), shape));
        let (ptr, len) = match found.flatten() {
            Some(ptr) => (ptr, request.size),
            None if alone => self.alloc_isolated(site, request)?,
            None => (self.miss(site, shape, request.align.max(self.unit()))?, request.size),
        };
        if site.is_capturing() {
            let (mut lane, id, _) = self.locate(ptr, Some(site.home()))?;
            lane.tie(id).born = Some(site.timeline.open());
        }
        if request.zeroed {
            self.fill(site, ptr, 0, len).inspect_err(|_| {
                self.free_at(site, ptr).unwrap_or_else(|error| self.abandon(None, ptr, error));
            })?;
        }
        Ok(ptr)
    }
}
