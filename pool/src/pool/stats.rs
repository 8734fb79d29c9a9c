//! Statistics, gathered when asked for so that no call has to write a shared counter.

use super::core::Core;
use crate::base::{OutOfMemory, Result};
use crate::sync::Ordering;

/// A pool's figures: exact when it is quiet, and each a recent value while threads are in it.
///
/// `reserved = used + pending + cached`, and the three hits, `moves` and `growths` add up to `allocs`.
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
}

impl Core {
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        let held = |fence| self.timelines.is_held_by_graph(fence);
        for lane in self.lanes.iter() {
            let lane = lane.open();
            stats.used += lane.lane.used();
            stats.requested += lane.books.requested;
            stats.peak_used = stats.peak_used.max(lane.books.peak_used);
            stats.allocs += lane.lane.allocs();
            stats.driver_calls += lane.books.driver_calls;
            stats.frees += lane.books.frees;
            stats.bucket_hits += lane.lane.allocs() - lane.books.misses;
            for (size, fence) in lane.bucketed().filter(|&(_, f)| !self.timelines.is_complete(f)) {
                stats.pending += size;
                stats.graph_owned += if held(fence) { size } else { 0 };
            }
            let in_graphs = lane.books.ties.iter().filter(|(_, ties)| ties.born.is_some_and(held));
            let blocks = in_graphs.filter_map(|(&addr, _)| lane.find(addr));
            stats.graph_owned += blocks.map(|(_, block)| block.size).sum::<usize>();
        }
        let mut heap = self.heap.lock();
        heap.note_used(self.used());
        let (pending, counts) = (heap.pending(), heap.counts);
        let lent = heap.lent();
        let in_arenas = self.in_arenas.held.load(Ordering::Relaxed).min(stats.used);
        let idle_in_arenas = in_arenas.saturating_sub(self.in_arenas.used.load(Ordering::Relaxed));
        stats.used -= idle_in_arenas;
        let pending_bytes = stats.pending + pending.bytes + lent.withheld + idle_in_arenas;
        Stats {
            requested: stats.requested.saturating_sub(idle_in_arenas),
            pending: pending_bytes,
            cached: heap.budget.reserved.saturating_sub(stats.used + pending_bytes),
            reserved: heap.budget.reserved,
            pinned: heap.pinned(),
            exported: lent.exported,
            graph_owned: stats.graph_owned + pending.graph_owned + in_arenas,
            peak_used: stats.peak_used.max(heap.budget.peak_used),
            peak_reserved: heap.budget.peak_reserved,
            own_range_hits: counts.own_range_hits,
            completed_hits: counts.completed_hits,
            moves: counts.moves,
            growths: counts.growths,
            inserted_waits: counts.inserted_waits,
            host_waits: counts.host_waits,
            driver_calls: stats.driver_calls
                + counts.driver_calls
                + self.driver_calls.load(Ordering::Relaxed),
            page_calls: heap.page_calls(),
            ..stats
        }
    }

    pub fn reset_peaks(&self) {
        for lane in self.lanes.iter() {
            let mut open = lane.open();
            open.books.peak_used = lane.used();
        }
        let budget = &mut self.heap.lock().budget;
        (budget.peak_used, budget.peak_reserved) = (self.used(), budget.reserved);
    }

    pub fn out_of_memory(&self, size: usize) -> OutOfMemory {
        let Stats { used, pending, cached, pinned, graph_owned, exported, reserved, .. } =
            self.stats();
        let capturing = self.timelines.may_be_capturing(&self.link);
        let mut heap = self.heap.lock();
        let provider = heap.provider().cloned();
        let info = provider.and_then(|provider| self.link.note(heap.budget.look(&*provider)));
        let (limit, device_free) = (heap.budget.limit, info.map(|info| info.free));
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
        }
    }

    /// Checks the invariants of a quiet pool.
    pub fn validate(&self) -> Result<(), String> {
        let in_lanes = self
            .lanes
            .iter()
            .map(|lane| lane.used() + lane.open().bucketed().map(|(size, _)| size).sum::<usize>());
        let (in_lanes, handed_out) = (in_lanes.sum::<usize>(), self.heap.lock().validate()?);
        let in_lanes = in_lanes + self.heap.lock().lent().withheld;
        if in_lanes != handed_out {
            return Err(format!("lanes hold {in_lanes} bytes, but the heap gave {handed_out}"));
        }
        Ok(())
    }
}
