//! Where each block goes: which range it gets, and when pages move or the pool grows.
//!
//! The [`Heap`] decides, and its spaces carry that out. `tuning.rs` has every figure.

mod compaction;
mod fit;
mod frees;
mod growth;
mod movable;
mod plan;
mod slabs;
mod spill;
mod survivors;
mod tuning;
mod wake;

pub(crate) use growth::{Effort, Load};
pub(crate) use tuning::{SMALL, STAGE_PER_THREAD, Tuning};
pub(crate) use wake::Remapped;

use self::compaction::Compaction;
use self::survivors::Survivors;
use crate::backend::Extent;
use crate::base::{DevicePtr, DriverResult};
use crate::space::{Area, SpaceId, Spaces, Zone};

/// A pool's memory below the buckets, and all that placement knows of its use.
pub(crate) struct Heap {
    pub spaces: Spaces,
    pub tuning: Tuning,
    pub counts: Counts,
    pub peak_used: usize,
    survivors: Survivors,
    compaction: Option<Compaction>,
    /// One more than the large blocks until it next compacts, or 0 if it has nothing to do.
    until_compaction: usize,
    /// All blocks share the large zone, where the memory was given as one piece.
    one_zone: bool,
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
    pub fn new(spaces: Spaces, tuning: Tuning) -> Self {
        let (counts, peak_used, survivors, compaction, until_compaction, one_zone) =
            Default::default();
        Self {
            spaces,
            tuning,
            counts,
            peak_used,
            survivors,
            compaction,
            until_compaction,
            one_zone,
        }
    }

    /// As [`Tuning::restart`].
    pub fn restart(&mut self, live: usize, pages: usize, allocs: u64) {
        self.tuning.restart(live, pages, allocs);
        self.stop_compacting();
    }

    /// Takes the user's memory as all that there is.
    pub fn adopt_whole(&mut self, memory: std::ops::Range<usize>) -> DriverResult<()> {
        self.spaces.store.budget.limit = Some(memory.len());
        self.one_zone = true;
        self.adopt(memory, Area::default())
    }

    /// Adds a slab of the user's.
    pub fn adopt(&mut self, memory: std::ops::Range<usize>, area: Area) -> DriverResult<()> {
        let slab =
            self.spaces.store.adopt(Extent::Slab(DevicePtr::new(memory.start)), memory.len());
        self.spaces.add_slab(slab, area).map(drop)
    }

    #[inline]
    pub fn reserved(&self) -> usize {
        self.spaces.reserved()
    }

    /// Where a block of an ordinary space goes.
    #[inline]
    pub fn area_for(&self, space: SpaceId, size: usize) -> Area {
        let zone = match self.tuning.zone_for(size) {
            _ if self.one_zone => Zone::Large,
            zone if self.spaces.store.is_paged() => self.survivors.zone_for(zone, size),
            zone => zone,
        };
        Area { space, zone }
    }

    /// Notes a new block that has no class.
    #[inline(always)]
    pub fn note_large_block(&mut self, area: Area, size: usize) {
        let [.., medium, large] = self.spaces.ranges.space(area.space).handed_out;
        self.until_compaction -= usize::from(self.until_compaction > 1);
        self.survivors.note(area.zone, size, [medium, large]);
    }

    /// The bytes of the device that no new ordinary block can have, when `used` are live.
    #[inline]
    pub fn demand(&self, used: usize) -> usize {
        (used + self.spaces.private_free()).saturating_sub(self.spaces.off_device())
    }

    /// Whether the ranges handed out could make a new peak, so that the live bytes must be counted.
    /// Of those ranges, `cached` bytes are known to be in buckets.
    #[inline]
    pub fn may_be_at_peak(&self, cached: usize) -> bool {
        let handed_out: usize = self.spaces.ranges.space(SpaceId::MAIN).handed_out.iter().sum();
        handed_out - cached + self.spaces.beside_main > self.peak_used.min(self.tuning.peak_live)
    }

    /// Notes how many bytes are live, for the peaks.
    #[inline]
    pub fn note_used(&mut self, used: usize) {
        self.peak_used = self.peak_used.max(used);
        self.tuning.peak_live = self.tuning.peak_live.max(self.demand(used));
    }

    #[inline]
    fn in_small_blocks(&self) -> usize {
        let [tiny, small, ..] = self.spaces.ranges.space(SpaceId::MAIN).handed_out;
        tiny + small
    }

    /// Whether most small blocks have gone, but for `cached` bytes. Those would then hold pages
    /// that are otherwise free.
    pub fn has_fewer_small_blocks(&self, cached: usize) -> bool {
        self.in_small_blocks().saturating_sub(cached) < self.tuning.peak_small / 2
    }

    /// How many bytes a lane may keep in its buckets.
    #[inline]
    pub fn bucket_bytes(&self) -> usize {
        self.tuning.bucket_bytes(self.in_small_blocks(), self.spaces.store.budget.limit)
    }
}
