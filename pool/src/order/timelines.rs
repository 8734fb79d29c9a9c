//! A platform's timelines: their slots, and questions that span several.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::bare::BareStreams;
use super::capture::CaptureTable;
use super::device_wide::Sweeper;
use super::fence::{Fence, Fences, Slot};
use super::owners::Guest;
use super::timeline::{Source, Timeline};
use crate::backend::{Link, QueueInfo, RawQueue, count_call};
use crate::base::{DriverResult, Order, Result};
use crate::sync::{Arc, Mutex, Ordering, Table, fence};

pub(crate) struct Timelines {
    /// Slot `n` is the device-wide timeline of device `n`.
    table: Table<Timeline>,
    slots: Mutex<Slots>,
    pub(super) devices: Vec<DeviceOrder>,
}

struct Slots {
    next: u32,
    /// For each device, slots whose queues are gone, oldest first.
    retired: Vec<VecDeque<Slot>>,
}

#[derive(Default)]
pub(super) struct DeviceOrder {
    pub bare: BareStreams,
    pub captures: Mutex<CaptureTable>,
    pub sweeper: Sweeper,
    /// These are made on first use and never retired.
    pub legacy: Mutex<Option<Slot>>,
    pub owners_by_handle: Mutex<HashMap<(RawQueue, Option<Guest>), Slot>>,
    pub unowned: Mutex<Option<Slot>>,
    /// The device-wide timelines of the other devices that may touch this one's memory.
    pub peers: Mutex<Vec<Slot>>,
}

impl Timelines {
    pub fn new(links: &[Arc<Link>]) -> Self {
        let table = Table::default();
        for (index, link) in links.iter().enumerate() {
            let new = || Timeline::new(Slot(index as u32), link.clone());
            table.get_or_insert(index, new).assign(Source::Device, Order::OutOfOrder, false);
        }
        let retired = vec![VecDeque::new(); links.len()];
        let slots = Mutex::new(Slots { next: links.len() as u32, retired });
        Self { table, slots, devices: links.iter().map(|_| DeviceOrder::default()).collect() }
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> &Arc<Timeline> {
        self.table.get(slot.index()).expect("a slot has a timeline")
    }

    /// The timeline of all work on a device.
    pub fn whole(&self, link: &Link) -> &Arc<Timeline> {
        self.get(Slot(link.ordinal as u32))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<Timeline>> {
        self.table.iter()
    }

    pub(super) fn on_device(&self, link: &Link) -> impl Iterator<Item = &Arc<Timeline>> {
        self.all().filter(|timeline| timeline.link.ordinal == link.ordinal)
    }

    /// A timeline for a new source of work.
    pub fn acquire(
        &self,
        link: &Arc<Link>,
        source: Source,
        order: Order,
        exact: bool,
    ) -> &Arc<Timeline> {
        // Two looks for each new source drain the list faster than it can fill.
        let finished = (0..2).find_map(|_| {
            let oldest = self.get(self.slots.lock().retired[link.ordinal].pop_front()?);
            if self.poll(oldest.closed(), false) {
                return Some(oldest.slot);
            }
            self.recycle(oldest);
            None
        });
        let slot = finished.unwrap_or_else(|| {
            let mut slots = self.slots.lock();
            slots.next += 1;
            Slot(slots.next - 1)
        });
        let timeline = self.table.get_or_insert(slot.index(), || Timeline::new(slot, link.clone()));
        if finished.is_none() {
            // An announcement that has missed the new entry is seen by its late fences.
            fence(Ordering::SeqCst);
        }
        timeline.assign(source, order, exact);
        timeline
    }

    /// Gives up a timeline whose source is gone. A registered queue gets a last event.
    pub fn retire(&self, timeline: &Timeline) {
        let mut state = timeline.state.lock();
        let link = &timeline.link;
        match state.source.queue() {
            Some(raw) if link.note(link.capture_of(raw)) == Some(None) => {
                link.note(timeline.close(&mut state, raw, false));
            }
            // With no event, only synchronising the device completes the last epoch.
            Some(_) => _ = timeline.advance(),
            None => {}
        }
        state.source = Source::Retired;
        drop(state);
        self.recycle(timeline);
    }

    pub(super) fn recycle(&self, timeline: &Timeline) {
        self.slots.lock().retired[timeline.link.ordinal].push_back(timeline.slot);
    }

    /// The timeline of the legacy default queue.
    pub fn legacy(&self, link: &Arc<Link>, raw: RawQueue) -> &Arc<Timeline> {
        let mut slot = self.devices[link.ordinal].legacy.lock();
        let acquire = || self.acquire(link, Source::Barrier(raw), Order::InOrder, false).slot;
        self.get(*slot.get_or_insert_with(acquire))
    }

    /// Gives `fence` its event before anyone asks, so that this does not also cover later work.
    pub fn fence_early(&self, fence: Fence) {
        match self.get(fence.slot) {
            owner if owner.is_owner() => self.fence_owner(owner, fence.epoch),
            timeline => timeline.fence_early(fence.epoch),
        }
    }

    /// Whether `fence` is known to be complete, without asking the driver.
    #[inline]
    pub fn is_complete(&self, fence: Fence) -> bool {
        fence.epoch <= self.get(fence.slot).completed()
    }

    /// Whether `fence` is complete, asking the driver if that is not known.
    pub fn poll(&self, fence: Fence, under_pressure: bool) -> bool {
        let timeline = self.get(fence.slot);
        if fence.epoch <= timeline.completed() {
            return true;
        }
        if timeline.is_owner() {
            self.fence_owner(timeline, fence.epoch);
            self.settle_owner(timeline, |leader| self.poll(leader, false));
        } else {
            let closed = timeline.closed();
            let leader = timeline.poll(fence.epoch, under_pressure);
            if leader.is_some_and(|leader| self.poll(leader, under_pressure)) {
                timeline.complete(closed.epoch);
            }
        }
        fence.epoch <= timeline.completed()
    }

    /// Blocks until `fence` is complete. Returns `false` at once if it has no event to wait for.
    pub fn block_on(&self, fence: Fence) -> DriverResult<bool> {
        if self.poll(fence, true) {
            return Ok(true);
        }
        let timeline = self.get(fence.slot);
        if let Some((_, leaders)) = self.leaders(timeline, fence.epoch) {
            leaders.iter().try_for_each(|leader| self.block_on(leader).map(drop))?;
            self.settle_owner(timeline, |leader| self.is_complete(leader));
            return Ok(self.is_complete(fence));
        }
        let source = timeline.state.lock().source;
        if let Source::Follows(leader) = source {
            return Ok(self.block_on(leader)? && self.poll(fence, true));
        }
        if let Some((signal, closed)) = timeline.signal(fence.epoch) {
            signal.synchronize()?;
            timeline.complete(closed.epoch);
        }
        Ok(self.is_complete(fence))
    }

    /// The fence that `fence` completes with: that of its graph's release, or else itself.
    pub fn followed(&self, fence: Fence) -> Fence {
        let source = self.get(fence.slot).state.lock().source;
        if let Source::Follows(leader) = source { self.followed(leader) } else { fence }
    }

    /// Whether only the release of a graph can complete `fence`.
    pub fn is_held_by_graph(&self, fence: Fence) -> bool {
        let timeline = self.get(fence.slot);
        timeline.is_graph()
            && !self.is_complete(fence)
            && timeline.state.lock().source == Source::Graph
    }

    /// Remembers that later work on `timeline` is ordered after `fences`.
    pub fn learn(&self, timeline: &Timeline, fences: impl IntoIterator<Item = Fence>) {
        let known = &mut timeline.state.lock().known;
        known.extend(fences);
        known.retain(|fence| !self.is_complete(fence));
    }

    /// What `timeline` is ordered after as of now, when it allocates for `home`.
    pub(super) fn view(&self, timeline: &Timeline, home: &Timeline) -> View<'_> {
        let own = [timeline, home].map(|it| it.is_in_order().then_some(it.slot));
        View { timelines: self, own, known: timeline.state.lock().known.clone() }
    }

    /// What a queue that is ordered after nothing can rely on.
    pub fn completed_view(&self) -> View<'_> {
        View { timelines: self, own: [None; 2], known: Fences::default() }
    }
}

/// What one queue is ordered after.
pub(crate) struct View<'a> {
    pub timelines: &'a Timelines,
    own: [Option<Slot>; 2],
    known: Fences,
}

impl View<'_> {
    pub fn is_after(&self, fence: Fence) -> bool {
        self.own.contains(&Some(fence.slot))
            || self.timelines.is_complete(fence)
            || self.known.covers(fence)
    }

    /// The timelines that it is ordered after some pending work of, its own first.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.own.into_iter().flatten().chain(self.known.iter().map(|fence| fence.slot))
    }

    /// Whether it has waited for other timelines' work that may still be running.
    pub fn follows_others(&self) -> bool {
        self.known.iter().any(|fence| !self.timelines.is_complete(fence))
    }

    /// Whether the first epoch of `timeline` that this is not ordered after is still pending, and
    /// so all later ones. That takes one query, however many there are.
    pub fn next_is_pending(&self, timeline: &Timeline) -> bool {
        let known = self.known.iter().find(|fence| fence.slot == timeline.slot);
        let next = timeline.completed().max(known.map_or(0, |fence| fence.epoch)) + 1;
        self.timelines.fence_early(timeline.fence(next));
        (timeline.signal(next))
            .is_some_and(|(signal, _)| timeline.link.note(signal.is_complete()) == Some(false))
    }

    /// How many epochs a wait for `fence` would cover, if it has an event to wait for. An owner's
    /// fence stands behind the whole device, so it is waited for only as a `last_resort`.
    pub fn distance(&self, fence: Fence, last_resort: bool) -> Option<u64> {
        let timeline = self.timelines.get(fence.slot);
        ((last_resort || !timeline.is_owner()) && self.timelines.has_event(fence))
            .then(|| fence.epoch.saturating_sub(timeline.completed()))
    }
}

impl Link {
    /// The capture that a live queue of this device is part of.
    #[inline]
    pub(crate) fn capture_of(&self, raw: RawQueue) -> DriverResult<Option<u64>> {
        let Some(captures) = self.driver.captures() else { return Ok(None) };
        count_call();
        // SAFETY: callers hold the queue alive.
        unsafe { captures.capture_id(raw) }
    }

    /// Checks that a live queue is on this device, and describes it.
    pub(crate) fn describe(&self, raw: RawQueue) -> Result<QueueInfo> {
        // SAFETY: callers hold the queue alive.
        let info = unsafe { self.call().describe_queue(raw) }?;
        self.check_ordinal(info.device)?;
        Ok(info)
    }
}
