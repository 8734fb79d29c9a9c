//! The fast path for a bare stream that the thread has used before.
//!
//! `None` leaves everything as it was, for the general path.

use super::core::Core;
use super::request::Request;
use crate::backend::{RawQueue, counting_calls};
use crate::base::{Attribution, DevicePtr, Library, Result};
use crate::cache::OpenLane;
use crate::order::{Guest, Timelines};

impl Core {
    /// The stream's lane, and whether a free there must record an event.
    #[inline]
    fn familiar_lane(&self, raw: RawQueue, guest: Option<Guest>) -> Option<(OpenLane<'_>, bool)> {
        let found = self.timelines.familiar(&self.link, raw, guest);
        let (home, records) = found.filter(|(home, _)| home.is_in_order())?;
        let mut lane = self.lane(home).open();
        lane.books.driver_calls += Timelines::FAMILIAR_CALLS;
        Some((lane, records))
    }

    #[inline]
    pub fn alloc_bare(
        &self,
        raw: RawQueue,
        guest: Option<Guest>,
        request: Request,
    ) -> Option<DevicePtr> {
        let shape = request.is_plain(self.unit()).then(|| self.shape(request.size))?;
        let (lane, _) = self.familiar_lane(raw, guest)?;
        self.take_ready(lane, shape)
    }

    #[inline]
    pub fn free_bare(
        &self,
        raw: RawQueue,
        guest: Option<Guest>,
        ptr: DevicePtr,
    ) -> Option<Result<()>> {
        let (mut lane, records) = self.familiar_lane(raw, guest)?;
        let (id, _) = lane.find(ptr.addr()).filter(|(_, block)| block.is_untied())?;
        let home = &lane.lane.timeline;
        let (fence, calls) =
            counting_calls(|| if records { home.stamp_on(raw) } else { Ok(home.open()) });
        lane.books.driver_calls += calls;
        let freed = fence.map(|fence| self.put_back(lane, id, fence.epoch));
        self.link.reports.deliver();
        Some(freed.map_err(Into::into))
    }

    /// Takes a block for the legacy stream, with no wait for a lock and no driver call.
    #[inline]
    pub fn try_alloc_legacy(
        &self,
        (raw, guest): (RawQueue, Option<Guest>),
        size: usize,
        library: Library,
    ) -> Option<DevicePtr> {
        let shape = Request::new(size).is_plain(self.unit()).then(|| self.shape(size))?;
        let lane = self.lanes.get(self.timelines.familiar_legacy(&self.link, raw, guest)?.slot)?;
        // Finding the line is the larger cost, and runs under no lock.
        drop(lane.try_open()?);
        let to = (self.stacks != Some(false)).then(|| Attribution::here(library, size));
        let mut lane = lane.try_open()?;
        let addr = lane.reuse(shape).or_else(|| {
            self.is_quiet(&lane).then_some(())?;
            self.try_with_heap(|heap| self.take_from(heap, &mut lane, shape))?
        })?;
        to.inspect(|&to| _ = lane.attribute(addr, to));
        Some(DevicePtr::new(addr))
    }

    /// Puts one back in the same way.
    #[inline]
    pub fn try_free_legacy(
        &self,
        (raw, guest): (RawQueue, Option<Guest>),
        ptr: DevicePtr,
    ) -> Option<()> {
        let home = self.timelines.familiar_legacy(&self.link, raw, guest)?;
        let mut lane = self.lanes.get(home.slot).filter(|_| home.is_in_order())?.try_open()?;
        let (id, _) = lane.find(ptr.addr()).filter(|(_, block)| block.is_untied())?;
        let epoch = home.open().epoch;
        if lane.has_room_for(id) {
            lane.retire(id);
            lane.keep(id, epoch);
            return Some(());
        }
        self.is_quiet(&lane).then_some(())?;
        self.try_with_heap(|heap| {
            lane.retire(id);
            lane.overflow(heap, id, epoch);
        })
    }

    /// Whether blocks pass between `lane` and the heap with no event, and no work to do afterwards.
    #[inline]
    fn is_quiet(&self, lane: &OpenLane) -> bool {
        lane.books.bypass == 0 && !lane.lane.timeline.is_contended() && !self.lanes.is_crowded()
    }
}
