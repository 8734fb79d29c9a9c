//! The fast path for a bare stream that the thread has used before.
//!
//! `None` leaves everything as it was, for the general path.

use super::core::Core;
use super::request::Request;
use crate::backend::{Identity, RawQueue, counting_calls};
use crate::base::{DevicePtr, Result};
use crate::cache::OpenLane;
use crate::order::{Guest, Timelines};

impl Core {
    /// The stream's lane, and whether a free there must record an event.
    #[inline]
    fn familiar_lane(&self, raw: RawQueue, guest: Option<Guest>) -> Option<(OpenLane<'_>, bool)> {
        let found = self.timelines.familiar(&self.link, raw, guest);
        let (home, identity) = found.filter(|(home, _)| home.is_in_order())?;
        let mut lane = self.lane(home).open();
        lane.books.driver_calls += Timelines::FAMILIAR_CALLS;
        Some((lane, !home.is_owner() && identity != Identity::Legacy))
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
}
