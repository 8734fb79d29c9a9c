//! The trade between memory and time: how much slack to allow, and how large to make pages.
//!
//! The driver charges by the page and hardly by the byte, so large pages and spare memory both buy
//! time. A pool starts *tight*, which suits workloads that repeat. If it keeps moving pages it
//! becomes *wide*, with more slack and larger pages.

use crate::order::{Slot, Timeline};

const MIB: usize = 1 << 20;

/// The slack of a tight pool and of a wide one, as parts of the peak of live bytes.
const TIGHT: f64 = 0.045;
const WIDE: f64 = 0.18;

/// With less slack than this, buckets of large blocks would be emptied too often to pay.
const LAVISH: f64 = 2.0;

/// A wide pool has at least this much slack, so that a small one settles too.
const WIDE_FLOOR: usize = 64 * MIB;

/// One page move in this many allocations costs about as much again as the pool's own work.
const ALLOCS_PER_MOVE: f64 = 240.0;

/// A pool widens when the moves above that rate add up to this part of its pages, or to
/// `LEAST_PATIENCE`. One large request moves fewer, so a rare burst passes.
const PATIENCE: f64 = 0.6;
const LEAST_PATIENCE: f64 = 48.0;

/// Quiet spells pay in advance for up to this many moves of each page, as between prompts.
const CREDIT: f64 = 2.0;

/// A tight pool's pages are the geometric mean of this and its peak: 16 MiB at 2 GiB. Stranded
/// memory grows with the page size and driver time with the page count, and this balances them.
const PAGE_SCALE: f64 = 128.0 * 1024.0;

/// A request is given pages of this part of its size, even before the peak calls for them.
const EARLY_PAGES: usize = 12;

/// A pool that could fill its limit or device has at least this many pages when it does.
const PAGES_WHEN_FULL: usize = 2048;

/// Larger blocks are few, so their remnants matter less, and moving pages for them costs more.
const PACKED_PAGES: usize = 16;

/// By this many events that nobody has looked at, a queue has freed its peak some sixty times over.
const MOST_UNASKED: u32 = 256;

#[derive(Default)]
pub(crate) struct Tuning {
    /// The user's slack, if the default is not wanted.
    fixed: Option<f64>,
    wide: bool,
    /// Moves that allocations have not paid for, or below 0 their credit.
    debt: f64,
    allocs_at_last_move: u64,
    /// The peak when the debt was last eased.
    eased_at: usize,
    /// The peak of live bytes since the last trim.
    pub peak_live: usize,
    /// What the pool started with, and keeps without regard to slack.
    pub initial: usize,
    /// The first timeline that missed since the last trim, and whether another has.
    first_user: Option<Slot>,
    shared: bool,
}

impl Tuning {
    pub fn new(fixed: Option<f64>) -> Self {
        Self { fixed, ..Self::default() }
    }

    fn slack(&self) -> f64 {
        self.fixed.unwrap_or(if self.wide { WIDE } else { TIGHT })
    }

    /// Whether there is slack enough to keep blocks of every size in buckets, never merged.
    #[inline]
    pub fn is_lavish(&self) -> bool {
        self.fixed.is_some_and(|slack| slack >= LAVISH)
    }

    /// Up to here the heap grows rather than moves pages. `capacity` is the most it could hold.
    pub fn target(&self, capacity: usize) -> usize {
        let mut slack = (self.peak_live as f64 * self.slack()) as usize;
        if self.fixed.is_none() {
            // The fuller the device, the less of what is left goes to slack.
            let left = capacity.saturating_sub(self.peak_live);
            slack = slack.max(if self.wide { WIDE_FLOOR } else { 0 }).min(left / 4);
        }
        self.peak_live.saturating_add(slack).max(self.initial)
    }

    /// The size of new pages for a request of `size`.
    pub fn page_size(&self, size: usize, capacity: usize, granularity: usize) -> usize {
        let slack = self.slack().min(1.0);
        let by_peak = (self.peak_live.max(self.initial) as f64 * PAGE_SCALE * slack / TIGHT).sqrt();
        // Without this, a pool's first large blocks would leave it many small pages.
        let early = (size / EARLY_PAGES).min(16 * MIB) as f64 * (slack / TIGHT).min(1.0);
        let by_request = (size as f64 * (slack - TIGHT)).max(early);
        let size = (by_peak.max(by_request) as usize).min(capacity / PAGES_WHEN_FULL);
        1 << size.max(granularity).ilog2()
    }

    /// The largest block that is worth a page move to keep it beside another. That is so only when
    /// the pool nearly fills a `capacity` for which even the smallest pages are large.
    pub fn packed_up_to(&self, capacity: usize, granularity: usize) -> usize {
        let cramped = capacity / PAGES_WHEN_FULL < granularity && self.peak_live > capacity / 8 * 7;
        if cramped { PACKED_PAGES * granularity } else { 0 }
    }

    /// The smallest page that is worth moving, rather than replacing, when new ones are this size.
    pub fn smallest_mover(&self, page_size: usize) -> usize {
        if self.slack() > TIGHT { page_size } else { 0 }
    }

    /// Notes that `moved` of the pool's `pages` moved when it had served `allocs` allocations.
    pub fn note_moves(&mut self, moved: usize, pages: usize, allocs: u64) {
        let since = allocs.saturating_sub(std::mem::replace(&mut self.allocs_at_last_move, allocs));
        let paid = self.debt - since as f64 / ALLOCS_PER_MOVE;
        self.debt = paid.max(-CREDIT * pages as f64) + moved as f64;
        // Moves on the way to a new peak say less about whether they will recur.
        if self.peak_live > self.eased_at + self.eased_at / 16 {
            (self.eased_at, self.debt) = (self.peak_live, self.debt.min(self.debt * 0.75));
        }
        self.wide |= self.debt > LEAST_PATIENCE.max(pages as f64 * PATIENCE);
    }

    pub fn note_miss(&mut self, user: Slot) {
        self.shared |= *self.first_user.get_or_insert(user) != user;
    }

    /// Whether a timeline should use up its own free memory before it takes any that is clean.
    ///
    /// Nobody waits for an owner's frees, so whatever it touches is lost to the others for as long
    /// as the device is busy. They would grow, and it would take that memory in its turn.
    #[inline]
    pub fn spares_clean(&self, timeline: &Timeline) -> bool {
        self.shared && timeline.is_owner()
    }

    /// Whether the queues that found an owner busy are gone, after `unasked` events for them. They
    /// seldom see it idle before they go, since it seems busy whenever any queue is.
    pub fn has_no_rival(&self, unasked: u32) -> bool {
        !self.shared || unasked >= MOST_UNASKED
    }

    /// Starts afresh from `live` bytes, as after a trim.
    pub fn restart(&mut self, live: usize) {
        *self = Self { peak_live: live, ..Self::new(self.fixed) };
    }

    /// How many freed bytes close an epoch of a queue whose memory others are waiting for.
    pub fn epoch_bytes(&self) -> usize {
        (self.peak_live / 256).max(MIB / 4)
    }

    /// The same for a consumer that frees blocks of `size`, and with its producer has `held` free
    /// bytes. An event and a query cost far more than a free, so its blocks go back in batches.
    pub fn batch_bytes(&self, size: usize, held: usize) -> usize {
        self.epoch_bytes().max(Self::worth_asking(size) / 2).max(held / 2)
    }

    /// Either of those, after `unasked` events that nobody has looked at: misses have become rare.
    pub fn eased(bytes: usize, unasked: u32) -> usize {
        bytes.saturating_mul(1 << (unasked / 4).min(6))
    }

    /// How many free bytes a busy queue must have before a request of `size` asks how far it is.
    pub fn worth_asking(size: usize) -> usize {
        size.saturating_mul(32).min(8 * MIB)
    }

    /// How many bytes a queue may keep in its buckets, when `small` bytes are in small blocks.
    #[inline]
    pub fn bucket_bytes(&self, small: usize, limit: Option<usize>) -> usize {
        if self.is_lavish() {
            return (self.peak_live as f64 * self.slack()) as usize;
        }
        // Cached blocks spread live ones over more pages, which a small limit cannot afford.
        let floor = limit.map_or(4 * MIB, |limit| (limit / 4096).min(4 * MIB));
        (small / 2).clamp(floor, 64 * MIB)
    }

    /// How many bytes may be pending on other queues before a request waits rather than grows.
    pub fn default_pending_budget(&self) -> usize {
        self.peak_live.max(256 * MIB)
    }
}
