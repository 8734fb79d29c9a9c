//! A device for models, which panics at a use out of order or a call that would end a capture.
//!
//! Work finishes only as far as the pool has proved it to: up to an event that it asks about.

use loom::cell::UnsafeCell;
use loom::sync::{Mutex, MutexGuard};

use crate::backend::{
    Captures, DeviceInfo, Driver, DriverError, DriverResult, Fencing, Identity, MemorySpec,
    Provider, QueueInfo, RawEvent, RawQueue,
};
use crate::internal::PoolInternals;
use crate::sync::Arc;
use crate::{Device, DevicePtr, Error, On, Order, Platform, Pool, Queue};

const MOST_QUEUES: usize = 4;
const MOST_BLOCKS: usize = 2;
const BASE: usize = 1 << 30;
pub const BLOCK: usize = 256;

/// For each queue, how many of its kernels come before some point.
type Clock = [u32; MOST_QUEUES];

fn join(clock: &mut Clock, other: Clock) {
    clock.iter_mut().zip(other).for_each(|(ours, theirs)| *ours = theirs.max(*ours));
}

/// What a query finds.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// The event has just finished, and nothing after it.
    Prompt,
    /// Nothing finishes unless the host waits for it.
    Stalled,
}

#[derive(Default)]
struct Stream {
    clock: Clock,
    destroyed: bool,
}

#[derive(Default)]
struct State {
    streams: Vec<Stream>,
    events: Vec<Clock>,
    finished: Clock,
    /// For each block, all the kernels that have used it.
    uses: [Clock; MOST_BLOCKS],
    /// The queues that are part of the capture, if there is one.
    captured: Vec<RawQueue>,
    device_events: usize,
}

impl State {
    fn stream(&mut self, queue: RawQueue) -> &mut Stream {
        assert!(!self.streams[queue.0].destroyed, "a destroyed queue was used");
        &mut self.streams[queue.0]
    }

    fn everything(&self) -> Clock {
        assert!(self.captured.is_empty(), "a call about the whole device ended a capture");
        let mut all = Clock::default();
        self.streams.iter().for_each(|stream| join(&mut all, stream.clock));
        all
    }
}

pub struct Model {
    pace: Pace,
    state: Mutex<State>,
    /// Written as kernels finish, so that loom checks whether the host is ordered after that.
    memory: UnsafeCell<()>,
}

// SAFETY: loom checks each access to `memory`, which has no bytes.
unsafe impl Sync for Model {}

impl Model {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn finish(&self, state: &mut State, clock: Clock) {
        let before = state.finished;
        join(&mut state.finished, clock);
        if state.finished != before {
            self.memory.with_mut(|_| ());
        }
    }
}

/// A pool with room for very few blocks, so that each request needs an earlier one's memory.
pub struct Rig {
    pub pool: Pool,
    pub device: Device,
    pub queues: [Queue; 2],
    model: Arc<Model>,
}

impl Rig {
    pub fn new(pace: Pace, blocks: usize) -> Arc<Self> {
        let model = Arc::new(Model { pace, state: Mutex::default(), memory: UnsafeCell::new(()) });
        // SAFETY: it has one device.
        let device = unsafe { Platform::new("model", vec![model.clone()]) }.device(0).unwrap();
        // SAFETY: nothing reads or writes the addresses.
        let pool = unsafe { Pool::builder(&device).over(DevicePtr::new(BASE), blocks * BLOCK) };
        let queues = [(); 2].map(|()| device.create_queue().unwrap());
        Arc::new(Self { pool: pool.build().unwrap(), device, queues, model })
    }

    /// Enqueues a kernel on a block, which must be ordered after every earlier one.
    pub fn kernel(&self, queue: &Queue, ptr: DevicePtr) {
        let (state, raw) = (&mut *self.model.state(), queue.raw());
        state.stream(raw).clock[raw.0] += 1;
        let (clock, uses) =
            (state.streams[raw.0].clock, &mut state.uses[(ptr.addr() - BASE) / BLOCK]);
        let is_after = |at: usize| uses[at] <= clock[at].max(state.finished[at]);
        assert!((0..MOST_QUEUES).all(is_after), "{ptr} was reused before its work was done");
        uses[raw.0] = clock[raw.0];
    }

    /// A block with a kernel on it, unless all are live.
    pub fn take_on(&self, on: On, queue: &Queue) -> Option<DevicePtr> {
        match self.pool.alloc_raw(on, BLOCK) {
            Err(Error::OutOfMemory(_)) => None,
            ptr => Some(ptr.unwrap()).inspect(|&ptr| self.kernel(queue, ptr)),
        }
    }

    pub fn take(&self, queue: &Queue) -> Option<DevicePtr> {
        self.take_on(queue.into(), queue)
    }

    pub fn free<'a>(&self, on: impl Into<On<'a>>, ptr: DevicePtr) {
        // SAFETY: the models keep a free's promises, and `kernel` finds out if they do not.
        unsafe { self.pool.free_raw(on, ptr) }.unwrap();
    }

    /// Checks that `queue` can have, in order, exactly this many more blocks.
    pub fn take_the_rest(&self, queue: &Queue, count: usize) {
        assert_eq!(std::iter::from_fn(|| self.take(queue)).count(), count);
        self.pool.validate().unwrap();
    }

    /// Reads memory on the host, with no call to the driver.
    pub fn read_on_the_host(&self) {
        self.model.memory.with(|_| ());
    }

    /// Begins and ends a capture of `queue`, or with `None`, of all that there are.
    pub fn capture(&self, queue: Option<&Queue>) {
        let mut state = self.model.state();
        let all = (0..state.streams.len()).map(RawQueue);
        state.captured = all.filter(|&raw| queue.is_none_or(|queue| queue.raw() == raw)).collect();
        drop(state);
        self.model.state().captured.clear();
    }

    pub fn device_events(&self) -> usize {
        self.model.state().device_events
    }
}

// SAFETY: clocks give CUDA's rules for events.
unsafe impl Driver for Model {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("model", MOST_BLOCKS * BLOCK)
    }

    fn provider(&self, _: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        Err(DriverError::unsupported("provider", "models bring their own memory"))
    }

    fn create_queue(&self, _: Order) -> DriverResult<RawQueue> {
        let streams = &mut self.state().streams;
        streams.push(Stream::default());
        Ok(RawQueue(streams.len() - 1))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        self.state().stream(queue).destroyed = true;
        Ok(())
    }

    unsafe fn describe_queue(&self, _: RawQueue) -> DriverResult<QueueInfo> {
        Ok(QueueInfo::new(0, Order::InOrder, Fencing::Late))
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        Ok(Identity::Unique(queue.0 as u64))
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        let events = &mut self.state().events;
        events.push(Clock::default());
        Ok(RawEvent(events.len() - 1))
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        let mut state = self.state();
        assert!(!state.captured.contains(&queue), "an event landed in a capture");
        state.events[event.0] = state.stream(queue).clock;
        Ok(())
    }

    unsafe fn record_device(&self, event: RawEvent) -> DriverResult<bool> {
        let mut state = self.state();
        state.events[event.0] = state.everything();
        state.device_events += 1;
        Ok(true)
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        let state = &mut *self.state();
        let clock = state.events[event.0];
        if self.pace == Pace::Prompt {
            self.finish(state, clock);
        }
        Ok(clock.iter().zip(state.finished).all(|(&needed, finished)| needed <= finished))
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        let mut state = self.state();
        let clock = state.events[event.0];
        join(&mut state.stream(queue).clock, clock);
        Ok(())
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        let state = &mut *self.state();
        self.finish(state, state.events[event.0]);
        Ok(())
    }

    fn synchronize(&self) -> DriverResult<()> {
        let state = &mut *self.state();
        self.finish(state, state.everything());
        Ok(())
    }

    unsafe fn fill(&self, _: RawQueue, _: DevicePtr, _: u8, _: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("fill", "models have no bytes"))
    }

    unsafe fn copy(&self, _: RawQueue, _: DevicePtr, _: DevicePtr, _: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("copy", "models have no bytes"))
    }

    fn captures(&self) -> Option<&dyn Captures> {
        Some(self)
    }
}

// SAFETY: there is one capture at a time, and it is announced.
unsafe impl Captures for Model {
    unsafe fn capture_id(&self, queue: RawQueue) -> DriverResult<Option<u64>> {
        Ok(self.state().captured.contains(&queue).then_some(1))
    }

    unsafe fn on_graph_gone(&self, _: RawQueue, _: Box<dyn FnOnce() + Send>) -> DriverResult<()> {
        Err(DriverError::unsupported("on_graph_gone", "models announce their captures"))
    }
}
