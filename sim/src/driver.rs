//! A simulated device's queues and events, as the pool sees them.

use std::fmt;
use std::sync::Arc;

use streampool_pool::backend::{
    Captures, DefaultQueue, DeviceInfo, Driver, DriverResult, Fencing, GateOpener, Hints, Identity,
    MemorySpec, Natives, Provider, QueueInfo, RawEvent, RawQueue,
};
use streampool_pool::{DevicePtr, Order};

use crate::Call;
use crate::events::Event;
use crate::provider::SimProvider;
use crate::queues::{LEGACY, PER_THREAD, Sort};
use crate::work::{Task, Work};
use crate::world::{Guard, Shared};

/// One simulated device. A dead handle or a bad device address gives an error and a
/// [`Violation`](crate::Violation), never undefined behaviour.
#[derive(Clone)]
pub struct SimDriver {
    pub(crate) shared: Arc<Shared>,
    pub(crate) ordinal: usize,
}

impl SimDriver {
    pub(crate) fn enter(&self, call: Call) -> DriverResult<Guard<'_>> {
        self.shared.enter(self.ordinal, call)
    }

    pub(crate) fn submit(&self, call: Call, queue: RawQueue, work: Work) -> DriverResult<()> {
        let mut world = self.enter(call)?;
        let queue = world.resolve_own(self.ordinal, queue)?;
        world.submit(queue, work)
    }

    /// Blocks until all work on the device has finished.
    pub(crate) fn drain<'a>(&self, world: Guard<'a>) -> DriverResult<Guard<'a>> {
        let clock = world.queues.end_of_device(self.ordinal);
        self.shared.block_on(world, &clock)
    }
}

impl fmt::Debug for SimDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimDriver").field("ordinal", &self.ordinal).finish_non_exhaustive()
    }
}

// SAFETY: an event is the vector clock of its last record, and is complete only when all of that
// has run. A wait copies the clock into the queue.
unsafe impl Driver for SimDriver {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("Simulated accelerator", self.shared.config.memory);
        let mut uuid = *b"streampool-sim\0\0";
        uuid[15] = self.ordinal as u8;
        info.uuid = Some(uuid);
        info
    }

    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        Ok(Arc::new(SimProvider::new(self.clone(), spec)))
    }

    fn create_queue(&self, order: Order) -> DriverResult<RawQueue> {
        Ok(self.enter(Call::CreateQueue)?.create_queue(self.ordinal, order, Sort::NonBlocking))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> DriverResult<()> {
        let mut world = self.enter(Call::DestroyQueue)?;
        world.resolve_own(self.ordinal, queue)?;
        world.destroy_queue(queue)
    }

    unsafe fn describe_queue(&self, queue: RawQueue) -> DriverResult<QueueInfo> {
        let mut world = self.enter(Call::DescribeQueue)?;
        let id = world.resolve(self.ordinal, queue)?;
        world.forbid_capturing(id)?;
        let queue = world.queues.get(id);
        let fencing = match queue.handle {
            LEGACY => Fencing::Barrier,
            PER_THREAD => Fencing::PerThread,
            _ if self.shared.config.late_fences => Fencing::Late,
            _ => Fencing::InCall,
        };
        Ok(QueueInfo::new(queue.device, queue.order, fencing))
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        let mut world = self.enter(Call::CreateEvent)?;
        let handle = world.new_event_handle();
        world.events.all.insert(handle, Event { device: self.ordinal, ..Event::default() });
        Ok(RawEvent(handle))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        let mut world = self.enter(Call::DestroyEvent)?;
        world.own_event(self.ordinal, event)?;
        world.events.all.remove(&event.0);
        Ok(())
    }

    unsafe fn record(&self, event: RawEvent, queue: RawQueue) -> DriverResult<()> {
        let mut world = self.enter(Call::Record)?;
        let queue = world.resolve_own(self.ordinal, queue)?;
        world.record(self.ordinal, event, queue)
    }

    unsafe fn is_complete(&self, event: RawEvent) -> DriverResult<bool> {
        let mut world = self.enter(Call::IsComplete)?;
        let clock = world.event_for_host(event)?;
        Ok(world.poll(&clock))
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> DriverResult<()> {
        let mut world = self.enter(Call::Wait)?;
        let queue = world.resolve_own(self.ordinal, queue)?;
        world.wait(queue, event)
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult<()> {
        let mut world = self.enter(Call::SynchronizeEvent)?;
        let clock = world.event_for_host(event)?;
        self.shared.block_on(world, &clock).map(drop)
    }

    fn synchronize(&self) -> DriverResult<()> {
        let mut world = self.enter(Call::Synchronize)?;
        world.forbid_captures_on(self.ordinal)?;
        self.drain(world).map(drop)
    }

    unsafe fn fill(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        byte: u8,
        len: usize,
    ) -> DriverResult<()> {
        self.submit(Call::Fill, queue, Work { ptr: dst, len, task: Task::Fill(byte) })
    }

    unsafe fn copy(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        self.submit(Call::Copy, queue, Work { ptr: dst, len, task: Task::CopyFrom(src) })
    }

    unsafe fn upload(
        &self,
        queue: RawQueue,
        dst: DevicePtr,
        src: *const u8,
        len: usize,
    ) -> DriverResult<()> {
        let task = Task::UploadFrom(src.expose_provenance());
        self.submit(Call::Upload, queue, Work { ptr: dst, len, task })
    }

    unsafe fn download(
        &self,
        queue: RawQueue,
        dst: *mut u8,
        src: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        let task = Task::DownloadTo(dst.expose_provenance());
        self.submit(Call::Download, queue, Work { ptr: src, len, task })
    }

    unsafe fn identify_queue(&self, queue: RawQueue) -> DriverResult<Identity> {
        let mut world = self.enter(Call::IdentifyQueue)?;
        let id = world.resolve(self.ordinal, queue)?;
        world.forbid_capturing(id)?;
        Ok(match world.queues.get(id).sort {
            Sort::Legacy => Identity::Legacy,
            _ if self.shared.config.stream_ids => Identity::Unique(id),
            _ => Identity::Unknown,
        })
    }

    fn default_queue(&self, which: DefaultQueue) -> Option<RawQueue> {
        self.shared.config.default_streams.then_some(match which {
            DefaultQueue::Legacy => LEGACY,
            DefaultQueue::PerThread => PER_THREAD,
        })
    }

    unsafe fn is_idle(&self, queue: RawQueue) -> DriverResult<bool> {
        let mut world = self.enter(Call::IsIdle)?;
        let id = world.resolve_own(self.ordinal, queue)?;
        if world.capture_on(id).or(world.blocking_capture(self.ordinal)).is_some() {
            return Ok(false);
        }
        let clock = world.queues.end_of(id);
        Ok(world.poll(&clock))
    }

    unsafe fn record_device(&self, event: RawEvent) -> DriverResult<bool> {
        if !self.shared.config.device_events {
            return Ok(false);
        }
        let mut world = self.enter(Call::RecordDevice)?;
        world.own_event(self.ordinal, event)?;
        world.forbid_captures_on(self.ordinal)?;
        let clock = world.queues.end_of_device(self.ordinal);
        world.events.all.insert(event.0, Event { device: self.ordinal, clock, capture: None });
        Ok(true)
    }

    fn is_simulated(&self) -> bool {
        true
    }

    unsafe fn gate(&self, queue: RawQueue) -> DriverResult<GateOpener> {
        self.close_gate(queue)
    }

    fn captures(&self) -> Option<&dyn Captures> {
        self.shared.config.captures.then_some(self)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        self.shared.config.hints.then_some(self)
    }

    fn natives(&self) -> Option<&dyn Natives> {
        Some(self)
    }
}
