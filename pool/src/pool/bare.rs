//! The fast path for a bare stream that the thread has used before.
//!
//! `None` leaves everything as it was, for the general path.

use super::core::Core;
use super::lane::{OpenLane, Status};
use crate::backend::RawQueue;
use crate::link::counting_calls;
use crate::order::Timelines;
use crate::{DevicePtr, On, Request, Result};

impl Core {
    #[inline]
    fn familiar_lane(&self, on: On) -> Option<(OpenLane<'_>, RawQueue)> {
        let (raw, guest) = on.bare_on(&self.link)?;
        let timeline = self.timelines.familiar(&self.link, raw, guest);
        let timeline = timeline.filter(|timeline| timeline.is_in_order())?;
        let mut lane = self.lane(timeline).open();
        lane.books.driver_calls += Timelines::FAMILIAR_CALLS;
        Some((lane, raw))
    }

    #[inline]
    pub(super) fn alloc_bare(&self, on: On, request: Request) -> Option<DevicePtr> {
        let shape = request.is_plain(self.unit()).then(|| self.shape(request.size))?;
        let (lane, _) = self.familiar_lane(on)?;
        self.take_ready(lane, shape)
    }

    #[inline]
    pub(super) fn free_bare(&self, on: On, ptr: DevicePtr) -> Option<Result<()>> {
        let (mut lane, raw) = self.familiar_lane(on)?;
        let (id, _) = lane.find(ptr.addr()).filter(|(_, block)| block.status == Status::Live)?;
        let home = &lane.lane.timeline;
        let (fence, calls) =
            counting_calls(|| if home.is_owner() { Ok(home.open()) } else { home.stamp_on(raw) });
        lane.books.driver_calls += calls;
        let freed = fence.map(|fence| self.put_back(lane, id, fence.epoch));
        self.link.reports.deliver();
        Some(freed.map_err(Into::into))
    }
}
