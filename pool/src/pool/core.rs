//! What a pool's handles and buffers share.

use crossbeam_utils::CachePadded;

use super::blocks::{Block, BlockId, Status};
use super::lane::{Lane, OpenLane};
use super::registry::Registry;
use super::request::Shape;
use super::threshold::Trimmer;
use crate::backend::{Link, counting_calls};
use crate::base::{Backing, DevicePtr, Diversion, MemoryKind, Misuse, OutOfMemory, PoolId, Result};
use crate::heap::{Heap, State};
use crate::order::{Timeline, Timelines};
use crate::sync::{Arc, AtomicBool, AtomicU64, AtomicUsize, Lock, Mutex, Ordering, Table};

pub(crate) type OutOfMemoryHandler = Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>;

/// What the checking mode is told of its pool's life.
pub(crate) trait Watcher: std::any::Any + Send + Sync {
    /// Some work is known to have finished.
    fn after_synchronize(&self, core: &Core);

    /// The pool has given back all that it can, for good.
    fn end(&self, core: &Core, may_wait: bool) -> Result<()>;

    fn dropped(&self, core: &Core);
}

pub(crate) struct Core {
    pub link: Arc<Link>,
    /// The pool's alignment is `1 << shift`.
    pub shift: u32,
    /// Blocks up to this size are rounded to a class, and kept in buckets.
    pub largest_class: usize,
    /// By slot.
    pub lanes: Table<Lane>,
    pub heap: CachePadded<Lock<Heap>>,
    /// Held while slabs are on their way out, so that a last attempt sees the room that they leave.
    /// It is taken before any other lock.
    pub freeing_slabs: Mutex<()>,
    pub timelines: Arc<Timelines>,
    pub registry: std::sync::Weak<Registry>,
    pub id: PoolId,
    pub kind: MemoryKind,
    /// Its provider's answer, if it has one.
    pub host_accessible: Option<bool>,
    pub backing: Backing,
    pub shareable: bool,
    pub release_threshold: usize,
    pub trimmer: Mutex<Option<Trimmer>>,
    /// Those of its blocks that arenas divide.
    pub in_arenas: Arc<ArenaBytes>,
    pub pending_budget: Option<usize>,
    pub on_out_of_memory: Option<OutOfMemoryHandler>,
    /// Its last handle is gone, so it gives back all that it can.
    pub closed: AtomicBool,
    /// Each block comes from the driver, and goes back there.
    pub passes_through: bool,
    /// What each block has after its end, for the checking mode.
    pub guard_bytes: usize,
    pub watcher: Option<Box<dyn Watcher>>,
    /// Keeps the fast paths shut while the pool is in a debugging mode.
    pub _diversion: Option<Diversion>,
    pub driver_calls: CachePadded<AtomicU64>,
}

impl Core {
    #[inline]
    pub fn unit(&self) -> usize {
        1 << self.shift
    }

    #[inline]
    pub fn shape(&self, size: usize) -> Shape {
        Shape::of(size, self.shift, self.largest_class)
    }

    #[inline]
    pub fn lane(&self, timeline: &Timeline) -> &Lane {
        let new = || Lane::new(self.timelines.get(timeline.slot).clone());
        self.lanes.get_or_insert(timeline.slot.index(), new)
    }

    /// Live bytes, which are exact while no other thread is in the pool.
    #[inline]
    pub fn used(&self) -> usize {
        self.lanes.iter().map(|lane| lane.used()).sum()
    }

    /// Allocations so far.
    pub fn allocs(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.allocs()).sum()
    }

    /// [`Link::enter`] for a call on this pool, which also counts its driver calls.
    #[inline]
    pub fn enter<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.link.enter(|| {
            let (result, calls) = counting_calls(call);
            if calls != 0 {
                self.driver_calls.fetch_add(calls, Ordering::Relaxed);
            }
            result
        })
    }

    /// [`Link::enter_drop`] for a call on this pool.
    pub fn enter_drop(&self, call: impl FnOnce() -> Result<()>) {
        self.link.enter_drop(|| self.enter(call));
    }

    /// The live block that holds `ptr`, with its lane locked. `likely` is tried first.
    #[inline]
    pub fn locate(
        &self,
        ptr: DevicePtr,
        likely: Option<&Timeline>,
    ) -> Result<(OpenLane<'_>, BlockId, Block), Misuse> {
        let look = |slot: usize, addr| {
            let lane = self.lanes.get(slot)?.open();
            let (id, &block) = lane.find(addr)?;
            Some((lane, id, block))
        };
        let found = match likely.and_then(|timeline| look(timeline.slot.index(), ptr.addr())) {
            Some(found) => Some(found),
            None => {
                let mut heap = self.heap.lock();
                let node =
                    heap.ranges.find(ptr.addr()).filter(|_| !heap.is_only_counted(ptr.addr()));
                let node = node.ok_or(Misuse::ForeignPointer(ptr))?;
                let (base, state) = (heap.ranges[node].addr, heap.ranges[node].state);
                drop(heap);
                if let State::Used(slot) = state { look(slot.index(), base) } else { None }
            }
        };
        let holds = |b: &Block| b.status != Status::Bucketed && ptr.addr() - b.addr < b.size;
        found.filter(|(_, _, block)| holds(block)).ok_or(Misuse::DoubleFree(ptr))
    }

    /// As [`Self::locate`], for calls that need the start of a block.
    #[inline]
    pub fn locate_start(
        &self,
        ptr: DevicePtr,
        likely: Option<&Timeline>,
    ) -> Result<(OpenLane<'_>, BlockId, Block), Misuse> {
        let found = self.locate(ptr, likely)?;
        let base = DevicePtr::new(found.2.addr);
        if base == ptr { Ok(found) } else { Err(Misuse::InteriorPointer { ptr, base }) }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if let Some(watcher) = self.watcher.as_ref().filter(|_| !self.link.is_forked()) {
            watcher.dropped(self);
        }
    }
}

/// The slabs that arenas have from one pool, so that its figures do not call them all live.
#[derive(Default)]
pub(crate) struct ArenaBytes {
    pub held: AtomicUsize,
    /// The part in blocks.
    pub used: AtomicUsize,
}
