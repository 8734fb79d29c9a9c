//! One host device's queues and events.
//!
//! A queue handle points to an [`OpenStream`], and an event handle to an [`Event`].

use std::cell::RefCell;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use streampool_pool::backend::{
    DefaultQueue, DeviceInfo, Driver, DriverError, DriverErrorKind, DriverResult, Fencing,
    ForeignBlock, GateOpener, Identity, MemorySpec, Natives, Provider, QueueInfo, RawEvent,
    RawQueue,
};
use streampool_pool::{DevicePtr, Order};

use crate::memory::{HostProvider, Memory};
use crate::os::lock;
use crate::sharing::SharedMemory;
use crate::stream::{Job, Mark, OpenStream, Stream};

const LEGACY: RawQueue = RawQueue(1);
const PER_THREAD: RawQueue = RawQueue(2);

/// The work that an event's last record covers, less what had already finished.
type Event = Mutex<Vec<Mark>>;

thread_local! {
    /// This thread's default stream on each device that it has used.
    static THREAD_STREAMS: RefCell<Vec<(Weak<Memory>, OpenStream)>> =
        const { RefCell::new(Vec::new()) };
}

pub(crate) struct HostDriver {
    memory: Arc<Memory>,
    /// The memory of every device of the platform, by ordinal.
    platform: Arc<[Arc<Memory>]>,
    legacy: OnceLock<OpenStream>,
    /// Every stream that is open or still has work.
    streams: Mutex<Vec<Weak<Stream>>>,
}

/// # Safety
///
/// `handle` came from [`into_handle`] with the same type, and has not been destroyed.
unsafe fn borrow<'a, T>(handle: usize) -> &'a T {
    // SAFETY: as the caller promises.
    unsafe { &*std::ptr::with_exposed_provenance(handle) }
}

/// # Safety
///
/// As for [`borrow`], and the handle is not used again.
unsafe fn destroy<T>(handle: usize) {
    // SAFETY: as the caller promises.
    drop(unsafe { Box::<T>::from_raw(std::ptr::with_exposed_provenance_mut(handle)) });
}

fn into_handle<T>(value: T) -> usize {
    Box::into_raw(Box::new(value)).expose_provenance()
}

impl HostDriver {
    pub(crate) fn new(platform: Arc<[Arc<Memory>]>, ordinal: usize) -> Self {
        let memory = platform[ordinal].clone();
        Self { memory, platform, legacy: OnceLock::new(), streams: Mutex::default() }
    }

    /// Fails in a child that was forked after the device's first use.
    pub(crate) fn claim(&self) -> DriverResult<()> {
        self.memory.process.claim()
    }

    fn open(&self, order: Order) -> DriverResult<OpenStream> {
        self.claim()?;
        let open = OpenStream::new(self.memory.device, order);
        let mut streams = lock(&self.streams);
        if streams.len() == streams.capacity() {
            streams.retain(|stream| stream.strong_count() > 0);
        }
        streams.push(Arc::downgrade(&open.stream));
        Ok(open)
    }

    fn legacy_stream(&self) -> DriverResult<&Arc<Stream>> {
        if let Some(open) = self.legacy.get() {
            return Ok(&open.stream);
        }
        let open = self.open(Order::InOrder)?;
        Ok(&self.legacy.get_or_init(|| open).stream)
    }

    fn thread_stream(&self) -> DriverResult<Arc<Stream>> {
        let find = |streams: &RefCell<Vec<(Weak<Memory>, OpenStream)>>| {
            let mut streams = streams.borrow_mut();
            let device = Arc::as_ptr(&self.memory);
            if let Some((_, open)) = streams.iter().find(|(owner, _)| owner.as_ptr() == device) {
                return Ok(open.stream.clone());
            }
            streams.retain(|(owner, _)| owner.strong_count() > 0);
            let open = self.open(Order::InOrder)?;
            let stream = open.stream.clone();
            streams.push((Arc::downgrade(&self.memory), open));
            Ok(stream)
        };
        THREAD_STREAMS.try_with(find).unwrap_or_else(|_| {
            let why = "the thread is exiting, and its default queue is gone";
            Err(DriverError::new(DriverErrorKind::Other, "default_queue", 0, why))
        })
    }

    /// # Safety
    ///
    /// `queue` is live.
    unsafe fn with<T>(
        &self,
        queue: RawQueue,
        then: impl FnOnce(&Arc<Stream>) -> T,
    ) -> DriverResult<T> {
        Ok(match queue {
            RawQueue(0) | LEGACY => then(self.legacy_stream()?),
            PER_THREAD => then(&self.thread_stream()?),
            // SAFETY: any other live handle came from `create_queue`.
            RawQueue(handle) => then(&unsafe { borrow::<OpenStream>(handle) }.stream),
        })
    }

    /// # Safety
    ///
    /// `queue` is live.
    pub(crate) unsafe fn run(
        &self,
        queue: RawQueue,
        work: impl FnOnce() + Send + 'static,
    ) -> DriverResult<()> {
        // SAFETY: as the caller promises.
        unsafe { self.with(queue, |stream| stream.submit(Job::Run(Box::new(work)))) }?
    }

    fn unfinished_work(&self) -> Vec<Mark> {
        lock(&self.streams).iter().filter_map(|stream| stream.upgrade()?.mark()).collect()
    }
}

// SAFETY: a record copies the queue's position and a wait copies the record, which gives CUDA's
// rules. Stream ids come from one counter.
unsafe impl Driver for HostDriver {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("Host processor", self.memory.capacity);
        info.accelerator = false;
        info
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        self.claim()?;
        if spec.shareable {
            return Ok(Arc::new(SharedMemory::new(self.memory.clone())));
        }
        Ok(Arc::new(HostProvider::new(self.memory.clone(), spec.kind)))
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        Ok(RawQueue(into_handle(self.open(order)?)))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        if queue.0 <= PER_THREAD.0 {
            return Err(DriverError::unsupported("destroy_queue", "this is a default queue"));
        }
        // SAFETY: the handle is live, so it came from `create_queue`.
        unsafe { destroy::<OpenStream>(queue.0) };
        Ok(())
    }

    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo> {
        // The legacy queue is no barrier here, since no queue is tied to it.
        let fencing = if queue == PER_THREAD { Fencing::PerThread } else { Fencing::Late };
        // SAFETY: the queue is live.
        unsafe { self.with(queue, |stream| QueueInfo::new(stream.device, stream.order, fencing)) }
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        Ok(RawEvent(into_handle(Event::default())))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        unsafe { destroy::<Event>(event.0) };
        Ok(())
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        // SAFETY: both handles are live.
        let (event, mark) = unsafe { (borrow::<Event>(event.0), self.with(queue, Stream::mark)?) };
        let mut marks = lock(event);
        marks.clear();
        marks.extend(mark);
        Ok(())
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is live.
        Ok(lock(unsafe { borrow::<Event>(event.0) }).iter().all(Mark::is_reached))
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        let event = unsafe { borrow::<Event>(event.0) };
        let enqueue = |stream: &Arc<Stream>| {
            let marks: Vec<_> =
                lock(event).iter().filter(|mark| !mark.precedes(stream)).cloned().collect();
            if marks.is_empty() { Ok(()) } else { stream.submit(Job::Wait(marks)) }
        };
        // SAFETY: the queue is live.
        unsafe { self.with(queue, enqueue) }?
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        let marks = lock(unsafe { borrow::<Event>(event.0) }).clone();
        marks.iter().try_for_each(Mark::synchronize)
    }

    fn synchronize(&self) -> DriverResult<()> {
        self.unfinished_work().iter().try_for_each(Mark::synchronize)
    }

    unsafe fn fill(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        byte: u8,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the queue is live, and the range stays valid until the work has run.
        unsafe { self.run(queue, move || dst.as_ptr::<u8>().write_bytes(byte, len)) }
    }

    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        // SAFETY: the queue is live, and the ranges stay valid until the work has run.
        unsafe { self.run(queue, move || dst.as_ptr::<u8>().copy_from(src.as_ptr(), len)) }
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        if queue.0 <= LEGACY.0 {
            return Ok(Identity::Legacy);
        }
        // SAFETY: the queue is live.
        unsafe { self.with(queue, |stream| Identity::Unique(stream.id)) }
    }

    fn default_queue(&self, which: DefaultQueue) -> Option<RawQueue> {
        Some(match which {
            DefaultQueue::Legacy => LEGACY,
            DefaultQueue::PerThread => PER_THREAD,
        })
    }

    unsafe fn is_idle(&self, queue: RawQueue) -> DriverResult<bool> {
        // SAFETY: the queue is live.
        unsafe { self.with(queue, |stream| stream.is_idle()) }
    }

    unsafe fn record_device(&self, event: RawEvent) -> DriverResult<bool> {
        let marks = self.unfinished_work();
        // SAFETY: the event is live.
        *lock(unsafe { borrow::<Event>(event.0) }) = marks;
        Ok(true)
    }

    unsafe fn gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        let (opener, opened) = std::sync::mpsc::channel::<()>();
        // SAFETY: the queue is live.
        unsafe { self.with(queue, |stream| stream.submit(Job::Gate(opened))) }??;
        Ok(Box::new(move || {
            drop(opener);
            Ok(())
        }))
    }

    fn natives(&self) -> Option<&dyn Natives> {
        Some(self)
    }
}

// SAFETY: the host's native handles are its raw ones, and slabs are looked up where they are made.
unsafe impl Natives for HostDriver {
    fn device(&self) -> usize {
        self.memory.device
    }

    fn context(&self) -> DriverResult<usize> {
        Ok(Arc::as_ptr(&self.memory).addr())
    }

    unsafe fn export_event(&self, event: RawEvent) -> DriverResult<usize> {
        Ok(event.0)
    }

    unsafe fn import_event(&self, native: usize) -> DriverResult<RawEvent> {
        Ok(RawEvent(native))
    }

    unsafe fn drop_imported_event(&self, event: RawEvent, owned: bool) -> DriverResult<()> {
        // SAFETY: the event is live.
        if owned { unsafe { self.destroy_event(event) } } else { Ok(()) }
    }

    fn query(&self, ptr: DevicePtr) -> DriverResult<Option<ForeignBlock>> {
        Ok(self.platform.iter().find_map(|memory| memory.find_slab(ptr)))
    }

    unsafe fn free(&self, block: ForeignBlock) -> DriverResult<()> {
        // SAFETY: `query` describes only whole slabs, and the caller is done with this one.
        unsafe { self.platform[block.device].free_slab(block.base, block.size) }
    }
}
