//! The trade between memory and time: how much slack to allow, and how large to make pages.
//!
//! The driver charges by the page and hardly by the byte, so large pages and spare memory both buy
//! time. Both are sized against the peak of live bytes, so their cost in memory is a fraction.

const MIB: usize = 1 << 20;

/// The slack that the default starts at, and the most that it widens to.
const TIGHT: f64 = 0.04;
const WIDE: f64 = 0.18;
const WIDENING: f64 = 0.02;

/// One page move in this many allocations costs about what the pool's own work does.
const ALLOCS_PER_MOVE: f64 = 120.0;

/// Moves beyond that rate which pass before the slack widens by a step.
const PATIENCE: f64 = 48.0;

/// A widened slack is at least this much, so that a small pool settles too.
const WIDE_FLOOR: usize = 64 * MIB;

const LARGEST_PAGE: usize = 64 * MIB;

#[derive(Default)]
pub(crate) struct Tuning {
    /// The user's slack, if the default is not wanted.
    fixed: Option<f64>,
    widened: f64,
    /// Moves that the allocations since have not paid for.
    debt: f64,
    allocs_at_last_move: u64,
    /// The peak of live bytes since the last trim.
    pub peak_live: usize,
    /// What the pool started with, and keeps without regard to slack.
    pub initial: usize,
}

impl Tuning {
    pub fn new(fixed: Option<f64>) -> Self {
        Self { fixed, ..Self::default() }
    }

    /// Up to here the heap grows rather than moves pages. `capacity` is the most it could hold.
    pub fn target(&self, capacity: usize) -> usize {
        let peak = self.peak_live as f64;
        let slack = match self.fixed {
            Some(fraction) => peak * fraction,
            None => {
                let floor = WIDE_FLOOR as f64 * self.widened / (WIDE - TIGHT);
                // The fuller the device, the less of what is left goes to slack.
                let left = capacity.saturating_sub(self.peak_live) as f64;
                (peak * (TIGHT + self.widened)).max(floor).min(left / 4.0)
            }
        };
        self.peak_live.saturating_add(slack as usize).max(self.initial)
    }

    /// The size of new pages for a request of `size`.
    pub fn page_size(&self, size: usize, capacity: usize, granularity: usize) -> usize {
        let slack = self.fixed.unwrap_or(TIGHT + self.widened).min(1.0);
        let _ = size;
        // Free ranges strand about a page each, and a peak has about a dozen of them.
        let by_slack = (self.peak_live.max(self.initial) as f64 * slack / 8.0) as usize;
        let by_capacity = capacity / 2048;
        1 << by_slack.min(by_capacity).min(LARGEST_PAGE).max(granularity).ilog2()
    }

    /// Notes that `pages` were moved when the pool had served `allocs` allocations.
    pub fn note_moves(&mut self, pages: usize, allocs: u64) {
        let since = allocs.saturating_sub(std::mem::replace(&mut self.allocs_at_last_move, allocs));
        self.debt = (self.debt - since as f64 / ALLOCS_PER_MOVE).max(0.0) + pages as f64;
        if self.debt > PATIENCE {
            self.debt = 0.0;
            self.widened = (self.widened + WIDENING).min(WIDE - TIGHT);
        }
    }

    /// Starts afresh from `live` bytes, as after a trim.
    pub fn restart(&mut self, live: usize) {
        *self = Self { peak_live: live, ..Self::new(self.fixed) };
    }

    /// How many freed bytes close an epoch of a queue whose memory others are waiting for.
    pub fn epoch_bytes(&self) -> usize {
        (self.peak_live / 256).max(MIB / 4)
    }

    /// How many bytes of small blocks each of `lanes` queues may keep in its buckets.
    #[inline]
    pub fn bucket_bytes(&self) -> usize {
        (self.peak_live / 32).clamp(4 * MIB, 64 * MIB)
    }

    /// How many bytes may be pending on other queues before a request waits rather than grows.
    pub fn default_pending_budget(&self) -> usize {
        self.peak_live.max(256 * MIB)
    }
}
