//! Calls for an interpreter that keeps its own lock, since handing that over costs microseconds.
//!
//! They wait for no other thread, and only ask the driver about their stream. CUDA answers those
//! questions at once, but holds up even the record of an event while another thread frees or
//! copies memory. `None` leaves the block to the ordinary calls.

use super::core::Core;
use super::request::Request;
use crate::backend::{Identity, RawQueue};
use crate::base::{Attribution, DevicePtr, Library};
use crate::cache::{Lane, OpenLane};
use crate::order::{Guest, Timelines};
use crate::placement::Heap;

type Stream = (RawQueue, Option<Guest>);

impl Core {
    /// The lane of a stream that this thread has used, if its frees record no event. With it come
    /// the stream's identity, and the driver calls that this took.
    #[inline(always)]
    fn quick_lane(&self, (raw, guest): Stream) -> Option<(&Lane, Identity, u64)> {
        let (home, identity, calls) = match self.timelines.familiar_legacy(&self.link, raw, guest) {
            Some(home) => (home, Identity::Legacy, 0),
            None => {
                let found = guest.and_then(|_| self.timelines.familiar(&self.link, raw, guest));
                let (home, identity) = found.filter(|(home, _)| home.is_owner())?;
                (home, identity, Timelines::FAMILIAR_CALLS)
            }
        };
        Some((self.lanes.get(home.slot).filter(|_| home.is_in_order())?, identity, calls))
    }

    /// Runs a `change` that gives the heap `bytes` beside those that are due, unless that could
    /// record an event, or leave work to do afterwards.
    #[inline(always)]
    fn quietly<T>(
        &self,
        lane: &mut OpenLane,
        bytes: usize,
        change: impl FnOnce(&mut Heap, &mut OpenLane) -> Option<T>,
    ) -> Option<T> {
        (lane.books.bypass == 0 && !self.lanes.is_crowded()).then_some(())?;
        self.try_with_heap(|heap| {
            let records = heap.would_record(&lane.lane.timeline, bytes + lane.due_bytes());
            if records { None } else { change(heap, lane) }
        })?
    }

    #[inline]
    pub fn try_alloc(
        &self,
        stream: Stream,
        size: usize,
        library: Library,
    ) -> Option<(DevicePtr, Identity)> {
        let shape = Request::new(size).is_plain(self.unit()).then(|| self.shape(size))?;
        let (lane, identity, calls) = self.quick_lane(stream)?;
        // Finding the line is the larger cost, and runs under no lock.
        let to = (self.stacks != Some(false)).then(|| Attribution::here(library, size));
        let mut lane = lane.try_open()?;
        lane.books.driver_calls += calls;
        let take = |heap: &mut Heap, lane: &mut OpenLane| self.take_from(heap, lane, shape);
        let addr = lane.reuse(shape).or_else(|| self.quietly(&mut lane, 0, take))?;
        to.inspect(|&to| _ = lane.attribute(addr, to));
        Some((DevicePtr::new(addr), identity))
    }

    #[inline]
    pub fn try_free(&self, stream: Stream, ptr: DevicePtr) -> Option<()> {
        let (lane, _, calls) = self.quick_lane(stream)?;
        let (mut lane, epoch) = (lane.try_open()?, lane.timeline.open().epoch);
        lane.books.driver_calls += calls;
        let (id, &block) = lane.find(ptr.addr()).filter(|(_, block)| block.is_untied())?;
        if lane.has_room_for(id) {
            lane.retire(id);
            lane.keep(id, epoch);
            return Some(());
        }
        self.quietly(&mut lane, block.size, |heap, lane| {
            lane.retire(id);
            lane.overflow(heap, id, epoch);
            Some(())
        })
    }
}
