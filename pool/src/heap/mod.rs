//! A pool's memory below the buckets: ranges, and the pages or slabs behind them.
//!
//! `reserved = handed out to lanes + free ranges`, except for the few bytes that aligning a slab
//! can cost.

mod bins;
mod budget;
mod condemned;
mod extents;
mod growth;
mod isolated;
mod layout;
mod loans;
mod nodes;
mod pages;
mod plan;
mod ranges;
mod search;
mod settle;
mod slabs;
mod tuning;
mod validate;

pub(crate) use budget::Budget;
pub(crate) use growth::{Effort, Supplied};
pub(crate) use loans::Loan;
pub(crate) use nodes::{NodeId, State};
pub(crate) use ranges::{Ranges, Taken};
pub(crate) use search::{Reach, Wanted};
pub(crate) use slabs::{Leaving, SLAB_STEP};
pub(crate) use tuning::Tuning;

use self::pages::PageStore;
use self::slabs::SlabStore;
use crate::backend::Provider;
use crate::order::Timelines;
use crate::sync::Arc;

/// Small blocks have memory of their own, so that they never hold a large range in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Zone {
    Small,
    Large,
}

impl Zone {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];
}

/// Where a heap's memory comes from.
pub(crate) enum Supply {
    Pages(PageStore),
    Slabs(SlabStore),
    /// The user's own memory, which never grows or shrinks.
    Fixed,
}

impl Supply {
    pub fn pages(provider: Arc<dyn Provider>) -> Self {
        Self::Pages(PageStore::new(provider))
    }

    pub fn slabs(provider: Arc<dyn Provider>) -> Self {
        Self::Slabs(SlabStore::new(provider))
    }
}

pub(crate) struct Heap {
    pub ranges: Ranges,
    pub budget: Budget,
    pub tuning: Tuning,
    pub counts: Counts,
    /// All blocks share the large zone, where the memory was given as one piece.
    one_zone: bool,
    /// The largest block that is [packed](Self::packs). It is 0 unless a small limit is near.
    pub packed_up_to: usize,
    pub loans: loans::Loans,
    condemned: Vec<condemned::Condemned>,
    supply: Supply,
    /// For each pinned page or slab, by address: its size, and how many pins hold it.
    pins: hashbrown::HashMap<usize, (usize, usize)>,
    timelines: Arc<Timelines>,
}

/// How requests that reached the heap were served.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub own_range_hits: u64,
    pub completed_hits: u64,
    pub moves: u64,
    pub growths: u64,
    pub inserted_waits: u64,
    pub host_waits: u64,
    pub driver_calls: u64,
}

/// The one source that a miss is counted under.
#[derive(Clone, Copy)]
pub(crate) enum Served {
    InPlace,
    Moved,
    Grown,
}

impl Counts {
    pub fn note(&mut self, served: Served) {
        *match served {
            Served::InPlace => &mut self.completed_hits,
            Served::Moved => &mut self.moves,
            Served::Grown => &mut self.growths,
        } += 1;
    }
}

impl Heap {
    pub fn new(supply: Supply, budget: Budget, tuning: Tuning, timelines: Arc<Timelines>) -> Self {
        let (ranges, counts, pins, loans, condemned) = Default::default();
        Self {
            ranges,
            budget,
            tuning,
            counts,
            one_zone: false,
            packed_up_to: 0,
            loans,
            condemned,
            supply,
            pins,
            timelines,
        }
    }

    /// Takes the user's memory as all that there is.
    pub fn adopt(&mut self, memory: std::ops::Range<usize>) {
        self.budget.add(memory.len());
        self.budget.limit = Some(memory.len());
        self.ranges.add_region(memory, Zone::Large, State::Clean);
        self.one_zone = true;
    }

    /// Where a block that belongs in `zone` goes.
    #[inline]
    pub fn zone_for(&self, zone: Zone) -> Zone {
        if self.one_zone { Zone::Large } else { zone }
    }

    /// Whether a block is placed to use up the remnants of pages, rather than by best fit.
    #[inline]
    pub fn packs(&self, zone: Zone, size: usize) -> bool {
        size <= self.packed_up_to && zone == Zone::Large
    }

    /// Notes how many bytes are live, for the peaks.
    #[inline]
    pub fn note_used(&mut self, used: usize) {
        self.budget.peak_used = self.budget.peak_used.max(used);
        self.tuning.peak_live = self.tuning.peak_live.max(used);
    }

    /// Creates, maps, unmaps and releases so far.
    pub fn page_calls(&self) -> u64 {
        match &self.supply {
            Supply::Pages(pages) => pages.calls,
            _ => 0,
        }
    }
}
