//! Watching for work to finish from a background thread, which must never block in the driver.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::DriverResult;
use crate::order::{Fence, Slot, Timelines};

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// The time until the next look, which grows while the work goes on.
#[derive(Default)]
pub(super) struct Pause(Duration);

impl Pause {
    pub fn next(&mut self) -> Duration {
        self.0 = (self.0 * 5 / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.0
    }
}

/// One look at many fences, which asks the driver about each busy queue only once.
pub(super) struct Look<'a> {
    timelines: &'a Timelines,
    busy: Vec<Fence>,
}

impl<'a> Look<'a> {
    pub fn new(timelines: &'a Timelines) -> Self {
        Self { timelines, busy: Vec::new() }
    }

    /// Whether `fence` is complete. An error means that the driver cannot say.
    pub fn is_complete(&mut self, fence: Fence) -> DriverResult<bool> {
        if self.timelines.is_complete(fence) {
            return Ok(true);
        }
        if self.busy.iter().any(|busy| busy.slot == fence.slot && busy.epoch <= fence.epoch) {
            return Ok(false);
        }
        let signal = self.timelines.get(fence.slot).signal(fence.epoch);
        let complete = signal.map_or(Ok(true), |(signal, _)| signal.is_complete())?
            && self.timelines.poll(fence, true);
        self.busy.extend((!complete).then_some(fence));
        Ok(complete)
    }
}

/// Things that each wait for a fence. A look at them costs nothing for those behind a busy one.
pub(super) struct Waiting<T> {
    /// The number keeps those with one fence apart.
    items: BTreeMap<(Fence, u64), T>,
    inserted: u64,
}

impl<T> Default for Waiting<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), inserted: 0 }
    }
}

impl<T> Waiting<T> {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.values()
    }

    pub fn insert(&mut self, fence: Fence, item: T) {
        self.inserted += 1;
        self.items.insert((fence, self.inserted), item);
    }

    /// Takes out those whose fence is complete, or of which the driver cannot say that.
    pub fn take_over(&mut self, look: &mut Look) -> Vec<(T, DriverResult<()>)> {
        let start_of = |slot| (Fence { slot: Slot(slot), epoch: 0 }, 0);
        let (mut over, mut from) = (Vec::new(), start_of(0));
        while let Some((&key, _)) = self.items.range(from..).next() {
            match look.is_complete(key.0) {
                Ok(false) => from = start_of(key.0.slot.0 + 1),
                outcome => over.extend(self.items.remove(&key).map(|it| (it, outcome.map(drop)))),
            }
        }
        over
    }
}
