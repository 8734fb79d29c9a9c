//! Watching for work to finish from a background thread, which must never block in the driver.

use std::time::Duration;

use crate::base::DriverResult;
use crate::order::{Fence, Timelines};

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
