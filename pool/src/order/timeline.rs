//! One source of ordered work, and how far it has got.

use crossbeam_utils::CachePadded;

use super::fence::{Fence, Fences, Slot};
use super::marks::{Marks, Signal};
use super::owners::Leaders;
use crate::backend::{Link, RawEvent, RawQueue};
use crate::base::{DriverResult, Order};
use crate::sync::{Arc, AtomicBool, AtomicU8, AtomicU64, Lock, Ordering};

/// How many looks must find a queue idle before it stops closing epochs early.
const CONTENTION_MEMORY: u8 = 4;

/// Who can close a timeline's open epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// A registered queue that anyone may fence when they want its memory.
    Late(RawQueue),
    /// As `Late`, but each event holds up other queues, so it is fenced only under pressure.
    Barrier(RawQueue),
    /// A registered queue that is fenced at each free, by the user's choice.
    Eager(RawQueue),
    /// A registered queue that only a call naming it may touch.
    InCall(RawQueue),
    /// A bare stream, which is fenced at each free since it may be gone afterwards.
    Bare,
    /// All work on the device.
    Device,
    /// An [owner](super::owners) of frees. Its epochs follow the whole device's.
    Owner,
    /// A stream in a graph. Nothing completes until the graph is released.
    Graph,
    /// A released graph's stream: everything completes with this fence.
    Follows(Fence),
    /// Its queue or graph is gone, and all its epochs are closed.
    Retired,
}

impl Source {
    pub fn queue(self) -> Option<RawQueue> {
        match self {
            Self::Late(raw) | Self::Barrier(raw) | Self::Eager(raw) | Self::InCall(raw) => {
                Some(raw)
            }
            _ => None,
        }
    }
}

/// Always `completed < open`, and `recorded < open`.
pub(crate) struct Timeline {
    pub slot: Slot,
    pub link: Arc<Link>,
    /// The epoch that frees are stamped with. It is raised before the closing event is recorded,
    /// so work that was enqueued before a stamp was read is always behind that event.
    open: AtomicU64,
    /// The latest epoch that has an event.
    recorded: AtomicU64,
    completed: AtomicU64,
    in_order: AtomicBool,
    is_graph: AtomicBool,
    is_owner: AtomicBool,
    /// Above 0 while other queues want this one's memory and find it still busy.
    contention: AtomicU8,
    pub(super) state: CachePadded<Lock<Progress>>,
}

pub(super) struct Progress {
    pub source: Source,
    /// The first epoch since it was last assigned.
    pub born: u64,
    /// Each free keeps its own event, since a later one might wait for future work.
    pub exact: bool,
    pub marks: Marks,
    pub leaders: Leaders,
    /// Other timelines' fences that all later work here is ordered after.
    pub known: Fences,
}

impl Timeline {
    pub(super) fn new(slot: Slot, link: Arc<Link>) -> Self {
        let (marks, leaders, known) = Default::default();
        let state =
            Progress { source: Source::Retired, born: 1, exact: false, marks, leaders, known };
        Self {
            slot,
            link,
            open: AtomicU64::new(1),
            recorded: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            in_order: AtomicBool::new(false),
            is_graph: AtomicBool::new(false),
            is_owner: AtomicBool::new(false),
            contention: AtomicU8::new(0),
            state: CachePadded::new(Lock::new(state)),
        }
    }

    /// Hands a new or finished timeline to a new source.
    pub(super) fn assign(&self, source: Source, order: Order, exact: bool) {
        let mut state = self.state.lock();
        (state.source, state.born, state.exact) = (source, self.open().epoch, exact);
        (state.known, state.leaders) = Default::default();
        self.in_order.store(order == Order::InOrder, Ordering::SeqCst);
        self.is_graph.store(source == Source::Graph, Ordering::SeqCst);
        self.is_owner.store(source == Source::Owner, Ordering::SeqCst);
        self.contention.store(0, Ordering::Relaxed);
    }

    #[inline]
    pub fn fence(&self, epoch: u64) -> Fence {
        Fence { slot: self.slot, epoch }
    }

    /// The fence for all work so far.
    #[inline]
    pub fn open(&self) -> Fence {
        self.fence(self.open.load(Ordering::SeqCst))
    }

    /// The latest fence that no new work can join.
    pub fn closed(&self) -> Fence {
        self.fence(self.open().epoch - 1)
    }

    /// Starts a new epoch, and returns the one that ends.
    #[inline]
    pub(super) fn advance(&self) -> u64 {
        self.open.fetch_add(1, Ordering::SeqCst)
    }

    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Acquire)
    }

    pub fn recorded(&self) -> u64 {
        self.recorded.load(Ordering::Acquire)
    }

    /// Notes that the host has seen `epoch` finish.
    pub fn complete(&self, epoch: u64) {
        // Not `fetch_max`, whose ordering ThreadSanitizer does not see.
        let later = |seen: u64| Some(seen.max(epoch));
        _ = self.completed.fetch_update(Ordering::AcqRel, Ordering::Relaxed, later);
    }

    /// Whether later work here is ordered after earlier work with no event.
    #[inline]
    pub fn is_in_order(&self) -> bool {
        self.in_order.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn is_graph(&self) -> bool {
        self.is_graph.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn is_owner(&self) -> bool {
        self.is_owner.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn is_contended(&self) -> bool {
        self.contention.load(Ordering::Relaxed) != 0
    }

    /// Notes whether another queue that wanted this one's memory found it busy.
    pub fn note_contention(&self, busy: bool) {
        let calmer = self.contention.load(Ordering::Relaxed).saturating_sub(1);
        self.contention.store(if busy { CONTENTION_MEMORY } else { calmer }, Ordering::Relaxed);
    }

    /// Closes the open epoch with an event that `record` records, unless it returns `false`.
    #[inline]
    pub(super) fn close_with(
        &self,
        state: &mut Progress,
        movable: bool,
        record: impl FnOnce(RawEvent) -> DriverResult<bool>,
    ) -> DriverResult<Option<Fence>> {
        if state.marks.is_crowded() {
            self.refresh(state);
            if state.marks.is_crowded() && !state.exact {
                state.marks.thin();
            }
        }
        let epoch = if matches!(state.source, Source::Bare) {
            // Nobody stamps a bare stream's open epoch, so the lock is order enough.
            let epoch = self.open.load(Ordering::Relaxed);
            self.open.store(epoch + 1, Ordering::Release);
            epoch
        } else {
            self.advance()
        };
        if !state.marks.push(&self.link, epoch, movable && !state.exact, record)? {
            return Ok(None);
        }
        self.recorded.store(epoch, Ordering::Release);
        Ok(Some(self.fence(epoch)))
    }

    /// Closes the open epoch on `raw`, which is this timeline's live queue and is not capturing.
    #[inline]
    pub(super) fn close(
        &self,
        state: &mut Progress,
        raw: RawQueue,
        movable: bool,
    ) -> DriverResult<Fence> {
        // SAFETY: the marks own the event, and the caller vouches for the queue.
        let record = |event| unsafe { self.link.call().record(event, raw) }.map(|()| true);
        Ok(self.close_with(state, movable, record)?.expect("queues always record"))
    }

    pub(super) fn fence_early(&self, epoch: u64) {
        self.fence_late(&mut self.state.lock(), epoch, false);
    }

    /// Gives `epoch` an event that stays put, if that can be done from here.
    fn fence_late(&self, state: &mut Progress, epoch: u64, under_pressure: bool) {
        state.marks.seal();
        // An announcement takes this lock after raising the count, so no event lands in a capture.
        if epoch <= self.recorded().max(self.completed()) || self.link.is_capturing() {
            return;
        }
        match state.source {
            Source::Barrier(raw) if !under_pressure => {
                let epoch = self.advance();
                // SAFETY: a registered queue lives until it is retired, under this lock.
                if self.link.note(unsafe { self.link.call().is_idle(raw) }) == Some(true) {
                    self.complete(epoch);
                }
            }
            Source::Late(raw) | Source::Barrier(raw) | Source::Eager(raw) => {
                self.link.note(self.close(state, raw, false));
            }
            _ => {}
        }
    }

    /// Learns how far the work has got, fencing `epoch` late if need be. Returns the fence that
    /// this timeline follows, if it has no events of its own.
    pub(super) fn poll(&self, epoch: u64, under_pressure: bool) -> Option<Fence> {
        let mut state = self.state.lock();
        if let Source::Follows(leader) = state.source {
            return Some(leader);
        }
        self.fence_late(&mut state, epoch, under_pressure);
        self.refresh(&mut state);
        None
    }

    fn refresh(&self, state: &mut Progress) {
        state.marks.forget(self.completed());
        if let Some(finished) = self.link.note(state.marks.latest_finished()) {
            self.complete(finished);
            state.marks.forget(finished);
        }
    }

    /// The earliest event that covers `epoch`, and the fence that it closes.
    pub fn signal(&self, epoch: u64) -> Option<(Arc<Signal>, Fence)> {
        let (signal, epoch) = self.state.lock().marks.covering(epoch)?;
        Some((signal, self.fence(epoch)))
    }
}
