//! Events: records, queries and waits.

use std::collections::BTreeMap;

use streampool_pool::backend::{DriverResult, RawEvent};

use crate::ViolationKind::{BadCall, Capture, DeadHandle};
use crate::clock::{Clock, QueueId};
use crate::schedule::Action;
use crate::world::World;

#[derive(Clone, Default)]
pub(crate) struct Event {
    pub device: usize,
    /// What its last record covers.
    pub clock: Clock,
    /// The capture that its last record landed in.
    pub capture: Option<u64>,
}

/// Handles are never reused, so that every use of a dead one shows.
#[derive(Default)]
pub(crate) struct Events {
    pub all: BTreeMap<usize, Event>,
    /// The event behind each imported handle.
    pub imports: BTreeMap<usize, usize>,
}

impl World {
    pub fn new_event_handle(&mut self) -> usize {
        0x1_0000_0000 + 16 * self.next_id() as usize
    }

    pub fn event(&mut self, handle: RawEvent) -> DriverResult<Event> {
        let own = self.events.imports.get(&handle.0).unwrap_or(&handle.0);
        match self.events.all.get(own) {
            Some(event) => Ok(event.clone()),
            None => self.refuse(DeadHandle, format!("there is no event {:#x}", handle.0)),
        }
    }

    /// Checks that `device` may record or destroy an event.
    pub fn own_event(&mut self, device: usize, handle: RawEvent) -> DriverResult<()> {
        if self.event(handle)?.device != device || self.events.imports.contains_key(&handle.0) {
            let what = format!("device {device} did not make event {:#x}", handle.0);
            return self.refuse(BadCall, what);
        }
        Ok(())
    }

    pub fn record(&mut self, device: usize, handle: RawEvent, queue: QueueId) -> DriverResult<()> {
        self.own_event(device, handle)?;
        let queue = self.destination(queue)?;
        self.enqueue(queue, Clock::default(), Action::Mark);
        let (clock, capture) = (self.queues.end_of(queue), self.queues.capture_of(queue));
        self.events.all.insert(handle.0, Event { device, clock, capture });
        Ok(())
    }

    /// What an event covers, for the host to query or wait for.
    pub fn event_for_host(&mut self, handle: RawEvent) -> DriverResult<Clock> {
        let event = self.event(handle)?;
        match event.capture {
            None => Ok(event.clock),
            Some(capture) => self.invalidate(capture, "the event was recorded in the capture"),
        }
    }

    pub fn wait(&mut self, queue: QueueId, handle: RawEvent) -> DriverResult<()> {
        let event = self.event(handle)?;
        let mut target = self.destination(queue)?;
        match (self.queues.capture_of(target), event.capture) {
            (Some(own), other) if other != Some(own) => {
                return self.invalidate(own, "a capturing queue waited for an event from outside");
            }
            (None, Some(capture)) if !self.captures.contains_key(&capture) => {
                return self.refuse(Capture, "the event was recorded in a capture that has ended");
            }
            (None, Some(capture)) => target = self.join_capture(capture, queue)?,
            _ => {}
        }
        self.enqueue(target, event.clock, Action::Mark);
        Ok(())
    }

    /// Whether `clock` has finished, which the host then knows.
    pub fn poll(&mut self, clock: &Clock) -> bool {
        let done = self.queues.all_done(clock);
        if done {
            self.queues.observe(clock);
        }
        done
    }
}
