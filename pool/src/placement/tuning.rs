//! The trade between memory and time: how much slack to allow, and how large to make pages.
//!
//! The driver charges by the page and hardly by the byte, so large pages and spare memory both buy
//! time. A pool starts *tight*, which suits workloads that repeat. If it keeps moving pages it
//! becomes *wide*, with more slack and larger pages.

use super::growth::Load;
use crate::backend::MemoryInfo;
use crate::order::{Slot, Timeline};
use crate::space::{Area, Role, SLAB_STEP, Wanted, Zone};
use crate::store::Staging;

const MIB: usize = 1 << 20;

/// Blocks up to this size are rounded to a class, and have pages of their own.
pub(crate) const SMALL: usize = MIB;

/// Blocks up to this size, such as scalars, are the likeliest to be kept from step to step. They
/// get pages of their own too, in a pool whose peak dwarfs one more page. So do larger ones, up to an
/// eighth of the blocks that fill most small pages.
const TINY: usize = 16 << 10;
const PEAK_FOR_TINY_ZONE: usize = 16 * MIB;

/// The pages of a large pool on a large device. Larger blocks are few, and what they leave of a
/// page is little beside them.
const LARGE_PAGE: usize = 32 * MIB;

/// A lower pile of blocks strands few pages, and keeping it apart would cost page moves.
pub(super) const LEAST_PILE: u32 = 128;

/// So many blocks of one class, each alone among free memory, show that the class lives long.
pub(super) const LEAST_STRANDED: usize = 8;

/// Ranges of two reservations never merge, so each is this many times all before it, and the first
/// holds a small pool. None has more than `GAP_FACTOR` times the most that the pool could hold.
const RESERVATION_GROWTH: usize = 16;
const FIRST_RESERVATION: usize = 1 << 30;
const GAP_FACTOR: usize = 4;

/// The slack of a tight pool and of a wide one, as parts of the peak of live bytes.
const TIGHT: f64 = 0.045;
const WIDE: f64 = 0.18;

/// With less slack than this, buckets of large blocks would be emptied too often to pay.
const BUCKETS_FOR_ALL: f64 = 2.0;

/// A wide pool has at least this much slack, so that a small one settles too.
const WIDE_FLOOR: usize = 64 * MIB;

/// One page move in this many allocations costs about as much again as the pool's own work.
const ALLOCS_PER_MOVE: f64 = 240.0;

/// A pool widens when the moves above that rate add up to this part of its pages, or to
/// `LEAST_PATIENCE`. One large request moves fewer, so a rare burst passes.
const PATIENCE: f64 = 0.6;
const LEAST_PATIENCE: f64 = 48.0;

/// Allocations that move nothing earn credit for later moves, up to this many for each page. So a
/// server that moves pages only at the start of each prompt stays tight.
const CREDIT: f64 = 2.0;

/// A pool *thrashes* if its zones or its queues keep taking the same memory from each other. It then
/// has at least this much slack, which is a few pages for each.
const THRASHING_FLOOR: usize = 16 * MIB;

/// A page that returns to an alias needs no driver call, so this many take the time of one move.
const RETURNS_PER_MOVE: f64 = 6.0;

/// A try to compact makes about this many page calls to gather pages, and as many to add new ones.
pub(super) const COMPACTION_CALLS: u64 = 32;

/// A tight pool's pages are the geometric mean of this and its peak: 16 MiB at 2 GiB. Stranded
/// memory grows with the page size and driver time with the page count, and this balances them.
const PAGE_SCALE: f64 = 128.0 * 1024.0;

/// A request is given pages of this part of its size, even before the peak calls for them.
const EARLY_PAGES: usize = 12;

/// A pool that could fill its limit or device has at least this many pages when it does.
const PAGES_WHEN_FULL: usize = 2048;

/// Blocks below this share a slab, so that a run of growing requests can reuse the earlier ones.
const LEAST_LARGE_SLAB: usize = 16 * MIB;

/// Larger blocks are few, so their remnants matter less, and moving pages for them costs more.
const PACKED_PAGES: usize = 16;

/// Packing ends when the pool has not been nearly full for this many allocations.
const PACKED_ALLOCS: u64 = 1 << 14;

/// By this many events that nobody has looked at, a queue has freed its peak some sixty times over.
const MOST_UNASKED: u32 = 256;

/// Each thread that copies a backup has this much of its stage. Eight keep the bus busy.
pub(crate) const STAGE_PER_THREAD: usize = 8 * MIB;
const MOST_STAGE: usize = 8 * STAGE_PER_THREAD;

/// Costly events that allocations have not paid for, or below 0 their credit.
#[derive(Default)]
struct Debt {
    owed: f64,
    allocs_at_last: u64,
}

impl Debt {
    /// Pays it down to no less than `floor`, now that the pool has served `allocs` allocations.
    /// `per_move` of these events cost as much as one move.
    fn pay(&mut self, allocs: u64, per_move: f64, floor: f64) {
        let since = allocs.saturating_sub(std::mem::replace(&mut self.allocs_at_last, allocs));
        self.owed = (self.owed - since as f64 / ALLOCS_PER_MOVE * per_move).max(floor);
    }
}

#[derive(Default)]
pub(crate) struct Tuning {
    /// The user's slack, if the default is not wanted.
    fixed: Option<f64>,
    pub(super) wide: bool,
    moves: Debt,
    moves_despite_compaction: Debt,
    compaction_failed: bool,
    /// The misses that are signs of thrashing, and whether there have been too many.
    signs: Debt,
    pub thrashes: bool,
    /// The peak when the debt of moves was last eased.
    eased_at: usize,
    /// The peak of live bytes since the last trim.
    pub peak_live: usize,
    packing: Packing,
    /// The most bytes that have been in small blocks since the last trim.
    pub peak_small: usize,
    /// A running mean of the small zone's requests that needed a page.
    typical_small: usize,
    /// The largest block of the tiny zone, as of the last miss.
    largest_tiny: usize,
    /// The driver charges by the byte, as it does to pin host memory.
    pins_memory: bool,
    /// The allocations so far at the last trim.
    allocs_at_trim: Option<u64>,
    /// The peak before the last trim, if trims come so often that making pages is the main cost.
    peak_to_regain: usize,
    /// What the pool started with, and keeps without regard to slack.
    pub initial: usize,
    /// The first timeline that missed since the last trim, and whether another has.
    first_user: Option<Slot>,
    shared: bool,
}

#[derive(Default)]
struct Packing {
    /// The largest block that is packed, and the bytes that must be handed out for that.
    largest: usize,
    above: usize,
    /// The count of allocations at which it ends.
    until: u64,
    /// The peak of live bytes when this was last decided.
    peak: usize,
}

impl Tuning {
    pub fn new(fixed: Option<f64>, pins_memory: bool) -> Self {
        Self { fixed, pins_memory, ..Self::default() }
    }

    fn slack(&self) -> f64 {
        self.fixed.unwrap_or(if self.wide { WIDE } else { TIGHT })
    }

    /// Whether there is slack enough to keep blocks of every size in buckets, never merged.
    #[inline]
    pub fn caches_all_sizes(&self) -> bool {
        self.fixed.is_some_and(|slack| slack >= BUCKETS_FOR_ALL)
    }

    /// The zone of a block of an ordinary space.
    #[inline]
    pub fn zone_for(&self, size: usize) -> Zone {
        match size {
            _ if size > SMALL => Zone::Large,
            _ if size > self.largest_tiny => Zone::Small,
            _ => Zone::Tiny,
        }
    }

    pub fn size_tiny_zone(&mut self) {
        let has_one = self.peak_live >= PEAK_FOR_TINY_ZONE;
        self.largest_tiny = if has_one { TINY.max(self.typical_small / 8) } else { 0 };
    }

    /// Whether a block of `size` may outlive those of `recent_size` round it, and strand their pages.
    /// It is on top of a `pile` of blocks, and so many piles before it were `misjudged`.
    #[inline(always)]
    pub fn may_survive(size: usize, recent_size: usize, pile: u32, misjudged: u32) -> bool {
        pile >= LEAST_PILE
            && size <= LARGE_PAGE.min(recent_size / 2)
            && pile >= LEAST_PILE << (2 * misjudged.min(4))
    }

    /// Whether a block of `size` that lies beside `free` bytes wastes much of its pages.
    pub fn is_stranded(size: usize, free: usize) -> bool {
        (TINY + 1..=LARGE_PAGE).contains(&size) && free >= 2 * size
    }

    /// Whether a pool that has grown to `reserved` holds much more than its slack explains.
    pub fn is_wasteful(&self, reserved: usize) -> bool {
        reserved > self.target(usize::MAX) + self.peak_live / 32 + LEAST_STRANDED * 2 * MIB
    }

    /// Whether a `pile` of blocks, of whose `height` some bytes are `left`, was only the scratch on
    /// top of a pile that is still rising.
    pub fn was_scratch(pile: u32, height: usize, left: usize) -> bool {
        pile < 8 && left > height / 8
    }

    /// Whether a zone that `gained` bytes in a pile, and has `lost` some since, is mostly rid of it.
    pub fn has_gone(lost: usize, gained: usize) -> bool {
        lost > gained / 2 + LARGE_PAGE
    }

    /// Whether a block of `size` leaves a remnant of `pages` bytes that is worth avoiding.
    #[inline]
    pub fn strands(size: usize, pages: usize) -> bool {
        size <= LARGE_PAGE && pages - size > size / 8
    }

    /// The size of a new reservation that has at least `least` addresses. Its area has the first of
    /// `so_far` already, and its pool the second. The process may have `limit` in all.
    pub fn reservation(
        role: Role,
        zone: Zone,
        least: usize,
        so_far: [usize; 2],
        capacity: usize,
        limit: Option<usize>,
    ) -> usize {
        let capacity = capacity.min(1 << 40);
        let floor = match role {
            // A program may have many private spaces, and few addresses.
            Role::Private if limit.is_some() => 0,
            _ if zone.is_small() => FIRST_RESERVATION / 4,
            // Its pages never move, so a block that outgrew the reservation would strand them all.
            Role::Private if so_far[1] < 64 * capacity => capacity,
            _ => FIRST_RESERVATION,
        };
        let ample = least.max(so_far[0]).saturating_mul(RESERVATION_GROWTH).max(floor);
        // The rest of the program needs addresses too.
        let allowed = limit.map_or(usize::MAX, |limit| limit / 16 / least * least);
        ample.min(GAP_FACTOR * capacity).min(allowed).max(least)
    }

    /// The size of a slab for a request that needs less, in a space whose zones have `so_far`.
    pub fn slab_size(&self, wanted: Wanted, so_far: [usize; Zone::ALL.len()]) -> usize {
        let all: usize = so_far.iter().sum();
        match wanted.area.zone {
            // Larger slabs would save no time, and the host has other uses for its memory.
            Zone::Large if self.pins_memory => LEAST_LARGE_SLAB / wanted.size * wanted.size,
            Zone::Large => (all / 8).clamp(LEAST_LARGE_SLAB, 1 << 30),
            zone => (so_far[zone as usize] / 8).min(32 * MIB),
        }
    }

    /// The slab for a request of `size`, when an `idle` one is too small and cannot be released. If it
    /// was only a little too small, requests are rising, and each would otherwise leave another.
    pub fn slab_after_outgrowing(idle: usize, size: usize) -> usize {
        if idle > size - size / 4 { size + size / 2 } else { 0 }
    }

    /// The size of slab to ask a user's allocator for. No block shares an `undivided` one.
    pub fn supplied_slab_size(request: usize, undivided: bool) -> usize {
        let least = if request > SMALL && !undivided { LEAST_LARGE_SLAB } else { 1 };
        request.max(least).next_multiple_of(SLAB_STEP)
    }

    /// Past this, a pool on slabs releases idle ones before it makes another.
    pub fn most_on_slabs(&self, demand: usize) -> usize {
        let peak = self.peak_live.max(demand);
        self.target(usize::MAX).max(peak + peak / 4 + WIDE_FLOOR)
    }

    /// How many more turns of other queues a request of `size` asks before it takes pages. One turn
    /// costs less than one page.
    pub fn extra_turns(size: usize) -> usize {
        size / (4 * MIB)
    }

    /// How many mappings a pool keeps for this many pages. Two of three are aliases.
    pub fn most_mappings(pages: usize) -> usize {
        3 * pages + 64
    }

    /// What the pool may hold before a request for `area` takes a page of an awkward size. A small
    /// block would keep a large page from everyone, so it may pass the `target` a little.
    pub fn tolerated(area: Area, target: usize) -> usize {
        if !area.zone.is_small() { 0 } else { target + target / 128 }
    }

    /// Past this, a miss empties the buckets before it looks further.
    pub fn tight_above(&self, demand: usize) -> usize {
        self.target(usize::MAX).max(demand + demand / 32)
    }

    /// Up to here the heap grows rather than moves pages. `capacity` is the most it could hold.
    pub fn target(&self, capacity: usize) -> usize {
        let mut slack = (self.peak_live as f64 * self.slack()) as usize;
        if self.fixed.is_none() {
            // The fuller the device, the less of what is left goes to slack.
            // Rounding small blocks to their classes has taken a part of it already.
            slack = slack.saturating_sub(if self.wide { self.peak_small / 12 } else { 0 });
            let left = capacity.saturating_sub(self.peak_live);
            let is_wide = self.wide || self.peak_to_regain > 0;
            let floor = if self.thrashes { THRASHING_FLOOR } else { 0 };
            slack = slack.max(if is_wide { WIDE_FLOOR } else { floor }).min(left / 4);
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
        let size = (by_peak.max(by_request) as usize)
            .max((self.peak_to_regain / 8).min(LARGE_PAGE))
            .min(capacity / PAGES_WHEN_FULL);
        1 << size.max(granularity).ilog2()
    }

    /// The largest new page for a request of `size`. A wide pool of one queue that has `reserved` more
    /// than its target has lost the rest to partly used pages, and large ones would lose it more.
    pub fn page_limit(&self, size: usize, reserved: usize, capacity: usize) -> usize {
        let is_stranding = self.wide && !self.shared && reserved > self.target(capacity);
        if is_stranding { 1 << (size / 8).max(1).ilog2() } else { usize::MAX }
    }

    /// Whether a tag with `backed` bytes is too small for the part of such a page that would be left.
    pub fn cannot_afford_remnant(backed: usize, page_size: usize) -> bool {
        backed < 8 * page_size
    }

    /// The size of the pages of a zone that wakes or spills, in a pool of this `capacity`.
    pub fn largest_page(zone: Zone, capacity: usize, granularity: usize) -> usize {
        let size = if zone.is_small() { 0 } else { LARGE_PAGE.min(capacity / PAGES_WHEN_FULL) };
        1 << size.max(granularity).ilog2()
    }

    /// For a backup of `size` bytes, with so many `cores`. Pinning and unpinning each take longer
    /// than the copy, and a few threads that pass it through a stage keep up with the bus.
    pub fn staging(size: usize, cores: usize) -> Staging {
        let most = MOST_STAGE.min(cores * STAGE_PER_THREAD);
        let pays = size >= 8 * most && 2 * most >= MOST_STAGE;
        Staging { size: size.next_multiple_of(STAGE_PER_THREAD).min(most), pays }
    }

    /// What a pool may spill to a `host`, whose other users need some of its memory too.
    pub fn spare_on_host(host: MemoryInfo) -> usize {
        host.free.saturating_sub(host.total / 32)
    }

    /// How many allocations the device must serve in a row before free ones among these host `pages`
    /// are released. Making one takes as long as ten passes over it, so a long batch keeps them.
    pub fn allocs_until_unspill(pages: usize) -> usize {
        pages.max(64)
    }

    /// Decides whether blocks are *packed*: pages move to keep them beside each other. That pays only
    /// in a `capacity` for which even the smallest pages are large, and that may soon be full.
    pub fn note_load(&mut self, load: Load, capacity: usize, granularity: usize) {
        let is_new_peak = load.demand > std::mem::replace(&mut self.packing.peak, self.peak_live);
        let has_no_room = self.peak_live > capacity - capacity / 32;
        if load.demand > capacity / 8 * 7 && (is_new_peak || has_no_room) {
            self.packing.until = load.allocs + PACKED_ALLOCS;
        }
        let packs = capacity / PAGES_WHEN_FULL < granularity && load.allocs < self.packing.until;
        self.packing.largest = if packs { PACKED_PAGES * granularity } else { 0 };
        // A spike is over once half of the pool is free, but irregular work soon fills it again.
        self.packing.above = if self.wide { 0 } else { capacity / 2 };
    }

    /// Whether a block of `size` is packed, when `handed_out` says how many bytes are in blocks.
    #[inline]
    pub fn packs(&self, size: usize, handed_out: impl FnOnce() -> usize) -> bool {
        size <= self.packing.largest && handed_out() > self.packing.above
    }

    /// How much a pool with this `target` may hold by compacting, unless it should not compact.
    ///
    /// With little slack, pages would have to leave the run again at once. A pool that has `reserved`
    /// less than its peak has been trimmed, and must not take that memory back unasked.
    pub fn compacts_up_to(&self, target: usize, reserved: usize) -> Option<usize> {
        let has_slack = target > self.peak_live + self.peak_live / 8 && target > self.initial;
        (self.wide && has_slack && reserved >= self.peak_live && !self.compaction_failed)
            .then(|| target.saturating_sub(THRASHING_FLOOR))
    }

    /// Notes that a miss `moved` some of the `pages` of a pool that compacts. Some work keeps tearing
    /// the run apart, and settles sooner if it is left alone until the next trim.
    pub fn judge_compaction(&mut self, moved: usize, pages: usize, allocs: u64) {
        let debt = &mut self.moves_despite_compaction;
        debt.pay(allocs, 1.0, 0.0);
        debt.owed += moved as f64;
        self.compaction_failed |= debt.owed > pages as f64;
    }

    /// The smallest page that a run of pages of `page_size` takes in. Blocks strand less of a mix.
    pub fn smallest_compacted(page_size: usize) -> usize {
        page_size / 2
    }

    /// The large blocks until the next try to compact, when so many pages are `away`. Temporaries go
    /// within a few, but after a `fruitless` interval the pages are likely to be held for long.
    pub fn compaction_interval(fruitless: Option<usize>, away: usize) -> usize {
        fruitless.map_or(8, |last| 2 * last).max(away / 8)
    }

    /// The smallest page that is worth moving, rather than replacing, when new ones are this size.
    pub fn smallest_moved(&self, page_size: usize) -> usize {
        if self.slack() > TIGHT { page_size } else { 0 }
    }

    /// Notes that `moved` of the pool's `pages` moved when it had served `allocs` allocations.
    pub fn note_moves(&mut self, moved: usize, pages: usize, allocs: u64) {
        let debt = &mut self.moves;
        debt.pay(allocs, 1.0, -CREDIT * pages as f64);
        debt.owed += moved as f64;
        // Moves on the way to a new peak say less about whether they will recur.
        if self.peak_live > self.eased_at + self.eased_at / 16 {
            (self.eased_at, debt.owed) = (self.peak_live, debt.owed.min(debt.owed * 0.75));
        }
        self.wide |= debt.owed > LEAST_PATIENCE.max(pages as f64 * PATIENCE);
    }

    /// Notes a miss that was served by `returned` pages, or else by emptying buckets, when the pool
    /// had served `allocs` allocations. One whose slack is above the floor gains less by the cure.
    pub fn note_sign_of_thrashing(&mut self, returned: bool, allocs: u64) {
        let is_small = self.peak_live as f64 * TIGHT < THRASHING_FLOOR as f64;
        if is_small || returned {
            self.signs.pay(allocs, if is_small { 1.0 } else { RETURNS_PER_MOVE }, 0.0);
            self.signs.owed += 1.0;
            self.thrashes |= self.signs.owed > LEAST_PATIENCE;
        }
    }

    /// Notes a request of the small zone that needs a page.
    pub fn note_small_miss(&mut self, size: usize) {
        // Where small blocks are few, they cannot strand much.
        if self.peak_small > self.peak_live / 8 {
            self.typical_small = (7 * self.typical_small + size) / 8;
        }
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

    /// Whether a busy queue that has `own` bytes should fence its frees finely, for others that want
    /// `wanted` in all. That scatters its blocks, which costs more than a small rival's own memory.
    pub fn is_rivalled(own: usize, wanted: usize) -> bool {
        wanted > own / 16
    }

    /// Whether the queues that found an owner busy are gone, after `unasked` events for them. They
    /// seldom see it idle before they go, since it seems busy whenever any queue is.
    pub fn has_no_rival(&self, unasked: u32) -> bool {
        !self.shared || unasked >= MOST_UNASKED
    }

    /// Starts afresh from `live` bytes, after a trim that released `pages` pages when the pool had
    /// served `allocs` allocations.
    pub fn restart(&mut self, live: usize, pages: usize, allocs: u64) {
        let since = self.allocs_at_trim.map(|then| allocs - then);
        let is_often = since.is_some_and(|since| (since as f64) < pages as f64 * ALLOCS_PER_MOVE);
        let peak_to_regain = if is_often { self.peak_live.saturating_sub(live) } else { 0 };
        let allocs_at_trim = Some(allocs);
        *self = Self {
            peak_live: live,
            peak_to_regain,
            allocs_at_trim,
            ..Self::new(self.fixed, self.pins_memory)
        };
        self.size_tiny_zone();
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
    pub fn backed_off(bytes: usize, unasked: u32) -> usize {
        bytes.saturating_mul(1 << (unasked / 4).min(6))
    }

    /// How many free bytes a busy queue must have before a request of `size` asks how far it is.
    pub fn worth_asking(size: usize) -> usize {
        size.saturating_mul(32).min(8 * MIB)
    }

    /// How many bytes a queue may keep in its buckets, when `small` bytes are in small blocks.
    #[inline]
    pub fn bucket_bytes(&self, small: usize, limit: Option<usize>) -> usize {
        if self.caches_all_sizes() {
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
