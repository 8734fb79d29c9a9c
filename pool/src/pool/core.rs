//! What a pool's handles and buffers share.

use std::ops::{Deref, DerefMut};

use crossbeam_utils::CachePadded;

use super::registry::Registry;
use super::spill::Spilling;
use super::threshold::Trimmer;
use crate::backend::{Link, counting_calls};
use crate::base::{
    Backing, DevicePtr, Diversion, Error, MemoryKind, Misuse, OutOfMemory, PoolId, Result,
};
use crate::cache::{Block, BlockId, Lane, Lanes, OpenLane, Shape, Status};
use crate::order::{Slot, Timeline, Timelines};
use crate::placement::Heap;
use crate::space::{Node, RangeState};
use crate::store::Backups;
use crate::sync::{
    Arc, AtomicBool, AtomicU64, AtomicUsize, Guard, Lock, Mutex, OnceLock, Ordering,
};

pub(crate) type OutOfMemoryHandler = Arc<dyn Fn(&OutOfMemory) -> bool + Send + Sync>;

/// What the checking mode is told of its pool's life.
pub(crate) trait Watcher: std::any::Any + Send + Sync {
    /// Some work is known to have finished.
    fn after_synchronize(&self, core: &Core);

    /// These blocks have gone to sleep with no backup.
    fn discarded(&self, blocks: &[usize]);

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
    pub lanes: Lanes,
    pub heap: CachePadded<Lock<Heap>>,
    /// Set by a panic under the heap's lock. It shuts the fast paths, and the guard refuses the rest.
    pub broken: OnceLock<Diversion>,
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
    pub private_backing: Backing,
    pub shareable: bool,
    /// Tags and sleep apply to it: it takes device memory from a provider.
    pub has_tags: bool,
    pub backups: Backups,
    /// If it may spill.
    pub spilling: Option<Mutex<Spilling>>,
    pub release_threshold: usize,
    pub trimmer: Mutex<Option<Trimmer>>,
    pub pending_budget: Option<usize>,
    /// The user's, and those of the frameworks on the pool.
    pub handlers: Mutex<Vec<OutOfMemoryHandler>>,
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
    /// Unset, the plug-ins' blocks are attributed. With `true` native callers' are too, and with
    /// `false` none.
    pub stacks: Option<bool>,
    /// The slot of the lane in which to look first for a block to attribute. It is set with the first.
    pub last_attributed: OnceLock<AtomicUsize>,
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
        self.lanes.get_or_add(&self.timelines, timeline.slot)
    }

    /// The heap, locked. A panic may leave it half changed, so that breaks the pool for good.
    pub fn heap(&self) -> OpenHeap<'_> {
        // The thread may be unwinding already, as when it drops a buffer on the way.
        let broken = (!std::thread::panicking()).then_some(&self.broken);
        OpenHeap { _on_panic: BreakOnPanic(broken), heap: self.heap.lock() }
    }

    /// The same for the fast paths. It asks nothing about panics unless there is one.
    #[inline(always)]
    pub fn with_heap<T>(&self, change: impl FnOnce(&mut Heap) -> T) -> T {
        self.change_heap(self.heap.lock(), change)
    }

    /// Does nothing if that could mean a wait for the lock.
    #[inline(always)]
    pub fn try_with_heap<T>(&self, change: impl FnOnce(&mut Heap) -> T) -> Option<T> {
        Some(self.change_heap(self.heap.try_lock()?, change))
    }

    #[inline(always)]
    fn change_heap<T>(&self, mut heap: Guard<Heap>, change: impl FnOnce(&mut Heap) -> T) -> T {
        let unwinding = BreakOnPanic(Some(&self.broken));
        let result = change(&mut heap);
        std::mem::forget(unwinding);
        result
    }

    /// Live bytes, which are exact while no other thread is in the pool.
    #[inline]
    pub fn used(&self) -> usize {
        self.lanes.sum().0
    }

    /// [`Link::enter`] for a call on this pool, which also refuses a broken pool, and counts driver
    /// calls.
    #[inline]
    pub fn enter<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.link.enter(|| {
            if self.broken.get().is_some() {
                return Err(Error::Broken);
            }
            self.counting(call)
        })
    }

    /// Counts the driver calls of `work` as this pool's.
    #[inline]
    pub(super) fn counting<T>(&self, work: impl FnOnce() -> T) -> T {
        let (result, calls) = counting_calls(work);
        if calls != 0 {
            self.driver_calls.fetch_add(calls, Ordering::Relaxed);
        }
        result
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
        let look = |slot: Slot, addr| {
            let lane = self.lanes.get(slot)?.open();
            let (id, &block) = lane.find(addr)?;
            Some((lane, id, block))
        };
        let found = match likely.and_then(|timeline| look(timeline.slot, ptr.addr())) {
            Some(found) => Some(found),
            None => {
                let mut heap = self.heap();
                let node = heap.spaces.ranges.find(ptr.addr());
                let node = node
                    .filter(|_| !(self.passes_through && heap.spaces.is_only_counted(ptr.addr())));
                let node = node.ok_or(Misuse::ForeignPointer(ptr))?;
                let Node { addr: base, state, .. } = heap.spaces.ranges[node];
                let holder = match (heap.spaces.growable_lane(ptr.addr()), state) {
                    (Some(slot), _) => Some((slot, ptr.addr())),
                    (None, RangeState::Used(slot)) => Some((slot, base)),
                    _ => None,
                };
                drop(heap);
                holder.and_then(|(slot, base)| look(slot, base))
            }
        };
        let holds = |b: &Block| b.status != Status::Bucketed && ptr.addr() - b.addr < b.size.max(1);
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

pub(crate) struct OpenHeap<'a> {
    /// First, so that the pool is broken before the lock opens.
    _on_panic: BreakOnPanic<'a>,
    heap: Guard<'a, Heap>,
}

struct BreakOnPanic<'a>(Option<&'a OnceLock<Diversion>>);

impl Deref for OpenHeap<'_> {
    type Target = Heap;

    #[inline(always)]
    fn deref(&self) -> &Heap {
        &self.heap
    }
}

impl DerefMut for OpenHeap<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Heap {
        &mut self.heap
    }
}

impl Drop for BreakOnPanic<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.inspect(|broken| _ = broken.get_or_init(Diversion::new));
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if let Some(watcher) =
            self.watcher.as_ref().filter(|_| !self.link.is_forked() && self.broken.get().is_none())
        {
            watcher.dropped(self);
        }
    }
}
