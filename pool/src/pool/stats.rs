//! Statistics, gathered when asked for so that no call has to write a shared counter.

use super::core::Core;
use crate::base::{OutOfMemory, Result};
use crate::cache::{Lane, OpenLane};
use crate::placement::Heap;
use crate::space::{Pending, Spaces};
use crate::sync::Ordering;

/// A pool's figures: exact when it is quiet, and each a recent value while threads are in it.
///
/// `reserved + asleep + spilled = used + pending + cached`, and the three hits, `moves` and `growths`
/// add up to `allocs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes in live blocks, as rounded.
    pub used: usize,
    /// Bytes in live blocks, as asked for.
    pub requested: usize,
    /// Freed bytes that the pool has not yet seen complete. Their own queue can reuse them.
    pub pending: usize,
    /// Free bytes that any queue can have.
    pub cached: usize,
    /// All bytes held from the back end.
    pub reserved: usize,
    /// Bytes in pinned pages or slabs, whatever they hold.
    pub pinned: usize,
    /// The part of `used` and `pending` that graphs hold, or PyTorch's private pools.
    pub graph_owned: usize,
    /// The part of `used` and `pending` in exported blocks. A freed one is pending until it is
    /// closed, or if its importer was killed, until its pages are released.
    pub exported: usize,
    /// The most that `used` has been. It is exact for one queue. For several it is sampled at each
    /// allocation that no bucket serves, so it may miss a peak that buckets alone made.
    pub peak_used: usize,
    /// The most that `reserved` has been. It is always exact.
    pub peak_reserved: usize,
    /// Allocations of more than 0 bytes.
    pub allocs: u64,
    /// Their frees.
    pub frees: u64,
    /// Allocations served by their queue's buckets.
    pub bucket_hits: u64,
    /// Allocations served by their queue's own free ranges.
    pub own_range_hits: u64,
    /// Allocations served by other frees: complete, ordered before their queue, or waited for.
    pub completed_hits: u64,
    /// Allocations for which pages moved.
    pub moves: u64,
    /// Allocations for which the pool grew, and no page moved.
    pub growths: u64,
    /// Times that the pool made one queue wait for another.
    pub inserted_waits: u64,
    /// Times that an allocation blocked the host: as a last attempt, or to zero with no queue.
    pub host_waits: u64,
    /// All driver calls made for this pool, but for the questions of [`catch_up`](crate::Pool::catch_up).
    pub driver_calls: u64,
    /// Those that created, mapped, unmapped or released a page.
    pub page_calls: u64,
    /// The part of `used` and `pending` that is [asleep](crate::sleep), and so not in `reserved`.
    pub asleep: usize,
    /// Bytes of host memory for the backups of sleeps.
    pub backup: usize,
    /// Bytes of the host pages that it has [spilled](crate::PoolBuilder::spill) to. They are not in
    /// `reserved`.
    pub spilled: usize,
}

/// Buckets are emptied, rather than counted again and again, if they have this many more blocks than
/// have been freed since the last count.
const MOST_COUNTED: usize = 256;

impl Core {
    /// Opens a lane whose buckets are short enough to walk. Makes no driver call.
    pub fn open_for_count<'a>(&self, lane: &'a Lane) -> OpenLane<'a> {
        let mut lane = lane.open();
        if lane.bucketed().nth(MOST_COUNTED + lane.uncounted_frees()).is_some() {
            lane.flush_quietly(&mut self.heap());
        }
        lane
    }

    pub fn stats(&self) -> Stats {
        self.park_idle_lanes();
        let ((active, mut lanes), mut cached) = (self.lanes.split(), Pending::default());
        for lane in active {
            let mut lane = self.open_for_count(lane);
            lane.note_counted();
            lanes.add(lane.figures());
            for (size, fence) in lane.bucketed().filter(|&(_, it)| !self.timelines.is_complete(it))
            {
                cached.bytes += size;
                cached.graph_owned += if self.timelines.is_held_by_graph(fence) { size } else { 0 };
            }
        }
        let in_graphs = self.lanes.in_graphs(&self.timelines);
        let backup = self.backups.sizes().into_iter().map(|(_, size)| size).sum();
        let mut heap = self.heap();
        heap.note_used(self.used());
        let free = heap.spaces.pending();
        let Heap { spaces, counts, .. } = &*heap;
        let pending = cached.bytes
            + free.bytes
            + spaces.withheld()
            + spaces.private_free()
            + spaces.sleepers.held;
        let (asleep, spilled) =
            (spaces.sleepers.live + spaces.sleepers.held, spaces.store.spilled.bytes);
        Stats {
            used: lanes.used,
            requested: lanes.requested,
            pending,
            cached: (spaces.reserved() + asleep + spilled).saturating_sub(lanes.used + pending),
            reserved: spaces.reserved(),
            pinned: spaces.store.pinned,
            exported: spaces.exported(),
            graph_owned: in_graphs
                + cached.graph_owned
                + free.graph_owned
                + spaces.private_bytes
                + spaces.sleepers.held_in_public,
            peak_used: lanes.peak_used.max(heap.peak_used),
            peak_reserved: spaces.store.budget.peak_reserved,
            allocs: lanes.allocs,
            frees: lanes.frees,
            bucket_hits: lanes.allocs - lanes.misses,
            own_range_hits: counts.own_range_hits,
            completed_hits: counts.completed_hits,
            moves: counts.moves,
            growths: counts.growths,
            inserted_waits: counts.inserted_waits,
            host_waits: counts.host_waits,
            driver_calls: lanes.driver_calls
                + counts.driver_calls
                + self.driver_calls.load(Ordering::Relaxed),
            page_calls: spaces.store.page_calls,
            asleep,
            backup,
            spilled,
        }
    }

    pub fn reset_peaks(&self) {
        self.lanes.reset_peaks();
        let mut heap = self.heap();
        heap.peak_used = self.used();
        heap.spaces.store.budget.peak_reserved = heap.reserved();
    }

    pub fn out_of_memory(&self, size: usize) -> OutOfMemory {
        let Stats {
            used, pending, cached, pinned, graph_owned, exported, reserved, spilled, ..
        } = self.stats();
        let capturing = self.timelines.may_be_capturing(&self.link);
        let Spaces { store, out_of_addresses, .. } = &mut self.heap().spaces;
        let provider = store.provider().cloned();
        let info = provider.and_then(|provider| self.link.note(store.budget.look(&*provider)));
        let (limit, device_free, out_of_addresses) =
            (store.budget.limit, info.map(|info| info.free), *out_of_addresses);
        OutOfMemory {
            size,
            used,
            pending,
            cached,
            pinned,
            graph_owned,
            exported,
            reserved,
            limit,
            device_free,
            capturing,
            out_of_addresses,
            spilled,
            for_backup: false,
            host_is_full: false,
            holders: Default::default(),
        }
    }

    /// Checks the invariants of a quiet pool.
    pub fn validate(&self) -> Result<(), String> {
        let cached = |lane: &Lane| lane.open().bucketed().map(|(size, _)| size).sum::<usize>();
        let in_lanes = self.used() + self.lanes.active().into_iter().map(cached).sum::<usize>();
        let spaces = &self.heap().spaces;
        let (in_lanes, handed_out) =
            (in_lanes + spaces.withheld() + spaces.sleepers.freed, spaces.validate()?);
        if in_lanes != handed_out {
            return Err(format!("lanes hold {in_lanes} bytes, but the heap gave {handed_out}"));
        }
        Ok(())
    }
}
