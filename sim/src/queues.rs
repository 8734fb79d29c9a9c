//! Queues, their handles, and the order that holds between their operations.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

use streampool_pool::Order;
use streampool_pool::backend::{DriverResult, RawQueue};

use crate::ViolationKind::{BadCall, DeadHandle};
use crate::clock::{Clock, QueueId, Stamp};
use crate::schedule::Op;
use crate::world::World;

pub(crate) const LEGACY: RawQueue = RawQueue(1);
pub(crate) const PER_THREAD: RawQueue = RawQueue(2);
const FIRST_HANDLE: usize = 0x1000;

thread_local! {
    /// Identifies a thread, and shows when it has ended.
    static THREAD: Arc<()> = Arc::new(());
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    NonBlocking,
    /// Ordered both ways with the legacy stream.
    Blocking,
    Legacy,
    /// Stands in for a queue during the capture with this id. Its operations never run.
    Lane(u64),
}

pub(crate) struct Queue {
    pub device: usize,
    pub handle: RawQueue,
    pub order: Order,
    pub sort: Sort,
    /// Operations enqueued so far.
    pub seq: u64,
    /// The last operation that touched memory.
    pub last_use: u64,
    /// Operations that the host has seen finish.
    pub observed: u64,
    /// What the queue has been made to wait for.
    pub after: Clock,
    pub pending: VecDeque<Op>,
    /// Where its work goes while it is capturing.
    pub lane: Option<QueueId>,
    pub destroyed: bool,
}

/// A queue is forgotten once it is destroyed and can matter no more, so one that is missing counts
/// as finished and observed.
#[derive(Default)]
pub(crate) struct Queues {
    pub all: BTreeMap<QueueId, Queue>,
    pub handles: BTreeMap<usize, QueueId>,
    spare_handles: Vec<usize>,
    legacy: BTreeMap<usize, QueueId>,
    per_thread: Vec<(Weak<()>, usize, QueueId)>,
    blocking: BTreeSet<QueueId>,
}

impl Queues {
    pub fn get(&mut self, id: QueueId) -> &mut Queue {
        self.all.get_mut(&id).expect("a resolved queue exists")
    }

    pub fn is_done(&self, stamp: Stamp) -> bool {
        let front = self.all.get(&stamp.queue).and_then(|queue| queue.pending.front());
        front.is_none_or(|op| op.seq > stamp.seq)
    }

    pub fn all_done(&self, clock: &Clock) -> bool {
        clock.stamps().all(|stamp| self.is_done(stamp))
    }

    pub fn is_observed(&self, stamp: Stamp) -> bool {
        self.all.get(&stamp.queue).is_none_or(|queue| queue.observed >= stamp.seq)
    }

    /// Notes that the host knows `clock` to have finished.
    pub fn observe(&mut self, clock: &Clock) {
        for stamp in clock.stamps() {
            if let Some(queue) = self.all.get_mut(&stamp.queue) {
                queue.observed = queue.observed.max(stamp.seq);
            }
        }
        clock.stamps().for_each(|stamp| self.forget_if_spent(stamp.queue));
    }

    pub fn forget_if_spent(&mut self, id: QueueId) {
        let Some(queue) = self.all.get(&id).filter(|queue| queue.destroyed) else { return };
        // Synchronising its device tells the host of what it waited for on others.
        let is_news = |stamp: Stamp| {
            !self.is_observed(stamp) && self.all[&stamp.queue].device != queue.device
        };
        let is_idle = queue.pending.is_empty() && queue.observed >= queue.last_use;
        if is_idle && !queue.after.stamps().any(is_news) {
            self.all.remove(&id);
            self.blocking.remove(&id);
        }
    }

    /// The capture that a lane belongs to.
    pub fn capture_of(&self, id: QueueId) -> Option<u64> {
        match self.all.get(&id)?.sort {
            Sort::Lane(capture) => Some(capture),
            _ => None,
        }
    }

    /// Everything on a queue so far, and everything before that.
    pub fn end_of(&self, id: QueueId) -> Clock {
        let queue = &self.all[&id];
        let mut clock = queue.after.clone();
        clock.add(Stamp { queue: id, seq: queue.seq });
        clock
    }

    pub fn end_of_device(&self, device: usize) -> Clock {
        let mut clock = Clock::default();
        for (&id, queue) in &self.all {
            if queue.device == device && !matches!(queue.sort, Sort::Lane(_)) {
                clock.join(&self.end_of(id));
            }
        }
        clock
    }

    pub fn blocking_on(&self, device: usize) -> impl Iterator<Item = QueueId> {
        self.blocking.iter().copied().filter(move |id| self.all[id].device == device)
    }

    /// What the legacy stream's barrier puts before a queue's next operation.
    pub fn barrier(&self, id: QueueId) -> Clock {
        let queue = &self.all[&id];
        let mut clock = Clock::default();
        let join = |other| clock.join(&self.end_of(other));
        match queue.sort {
            Sort::Legacy => self.blocking_on(queue.device).for_each(join),
            Sort::Blocking => self.legacy.get(&queue.device).copied().into_iter().for_each(join),
            Sort::NonBlocking | Sort::Lane(_) => {}
        }
        clock
    }

    /// All that happens before a queue's next operation.
    pub fn before_next(&self, id: QueueId) -> Clock {
        let queue = &self.all[&id];
        let mut clock = match queue.order {
            Order::InOrder => self.end_of(id),
            Order::OutOfOrder => queue.after.clone(),
        };
        clock.join(&self.barrier(id));
        clock
    }
}

impl World {
    pub fn add_queue(
        &mut self,
        device: usize,
        handle: RawQueue,
        order: Order,
        sort: Sort,
    ) -> QueueId {
        let id = self.next_id();
        let queue = Queue {
            device,
            handle,
            order,
            sort,
            seq: 0,
            last_use: 0,
            observed: 0,
            after: Clock::default(),
            pending: VecDeque::new(),
            lane: None,
            destroyed: false,
        };
        self.queues.all.insert(id, queue);
        if sort == Sort::Blocking {
            self.queues.blocking.insert(id);
        }
        id
    }

    /// Makes a queue, with the handle that was last destroyed if there is one.
    pub fn create_queue(&mut self, device: usize, order: Order, sort: Sort) -> RawQueue {
        let fresh = FIRST_HANDLE + 16 * self.queues.handles.len();
        let handle = RawQueue(self.queues.spare_handles.pop().unwrap_or(fresh));
        let id = self.add_queue(device, handle, order, sort);
        self.queues.handles.insert(handle.0, id);
        handle
    }

    pub fn destroy_queue(&mut self, handle: RawQueue) -> DriverResult<()> {
        let Some(&id) = self.queues.handles.get(&handle.0) else {
            return self
                .refuse(DeadHandle, format!("there is no queue {:#x} to destroy", handle.0));
        };
        self.forbid_capturing(id)?;
        self.queues.handles.remove(&handle.0);
        self.queues.spare_handles.push(handle.0);
        self.retire(id);
        Ok(())
    }

    fn retire(&mut self, id: QueueId) {
        self.queues.get(id).destroyed = true;
        self.queues.forget_if_spent(id);
    }

    /// The queue that a handle means on this thread. `device` is that of a default stream.
    pub fn resolve(&mut self, device: usize, handle: RawQueue) -> DriverResult<QueueId> {
        let defaults = self.config.default_streams;
        match handle {
            RawQueue(0) | LEGACY if defaults => Ok(self.legacy_queue(device)),
            PER_THREAD if defaults => Ok(self.per_thread_queue(device)),
            _ => match self.queues.handles.get(&handle.0) {
                Some(&id) => Ok(id),
                None => self.refuse(DeadHandle, format!("there is no queue {:#x}", handle.0)),
            },
        }
    }

    /// As `resolve`, for a queue that must be on `device`.
    pub fn resolve_own(&mut self, device: usize, handle: RawQueue) -> DriverResult<QueueId> {
        let id = self.resolve(device, handle)?;
        if self.queues.get(id).device != device {
            return self
                .refuse(BadCall, format!("queue {:#x} is not on device {device}", handle.0));
        }
        Ok(id)
    }

    fn legacy_queue(&mut self, device: usize) -> QueueId {
        self.queues.legacy.get(&device).copied().unwrap_or_else(|| {
            let id = self.add_queue(device, LEGACY, Order::InOrder, Sort::Legacy);
            self.queues.legacy.insert(device, id);
            id
        })
    }

    fn per_thread_queue(&mut self, device: usize) -> QueueId {
        let thread = THREAD.try_with(Arc::downgrade).unwrap_or_default();
        let streams = &mut self.queues.per_thread;
        if let Some(own) = streams.iter().find(|own| own.0.ptr_eq(&thread) && own.1 == device) {
            return own.2;
        }
        let ended: Vec<_> = streams.extract_if(.., |stream| stream.0.strong_count() == 0).collect();
        ended.into_iter().for_each(|stream| self.retire(stream.2));
        let id = self.add_queue(device, PER_THREAD, Order::InOrder, Sort::Blocking);
        self.queues.per_thread.push((thread, device, id));
        id
    }
}
