//! What a test does to the simulator.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::thread;

use streampool_pool::backend::{Driver, DriverErrorKind, DriverResult, RawQueue};
use streampool_pool::{DevicePtr, Order, Platform, Queue};

use crate::clock::{Clock, QueueId, Stamp};
use crate::queues::Sort;
use crate::schedule::Action;
use crate::work::{Task, Work};
use crate::world::{Shared, Site, World};
use crate::{CaptureMode, Fault, Pace, SimBuilder, SimDriver};

/// Names a queue to the simulator. A bare handle of a default stream means device 0's; pair it
/// with an ordinal for another's.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    device: usize,
    raw: RawQueue,
}

impl From<RawQueue> for Stream {
    fn from(raw: RawQueue) -> Self {
        Self { device: 0, raw }
    }
}

impl From<&Queue> for Stream {
    fn from(queue: &Queue) -> Self {
        Self { device: queue.device().ordinal(), raw: queue.raw() }
    }
}

impl From<(usize, RawQueue)> for Stream {
    fn from((device, raw): (usize, RawQueue)) -> Self {
        Self { device, raw }
    }
}

/// Simulated devices and their checker. Clones share them.
///
/// Its own methods are not counted as driver calls and take no injected faults. Misuse of them is
/// a violation, which [`check`](Self::check) reports.
#[derive(Clone)]
pub struct Sim {
    pub(crate) shared: Arc<Shared>,
}

impl Default for Sim {
    fn default() -> Self {
        Self::builder().build()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.shared.config).finish()
    }
}

/// Devices and streams.
impl Sim {
    /// One 80 GiB device with CUDA's capabilities, whose work completes at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts to describe other devices.
    pub fn builder() -> SimBuilder {
        SimBuilder::default()
    }

    pub(crate) fn from_builder(config: SimBuilder) -> Self {
        Self { shared: Arc::new(Shared::new(config)) }
    }

    /// Makes a platform over these devices. Call it once and keep the result: each platform has
    /// default pools and queue records of its own.
    pub fn platform(&self) -> Platform {
        // SAFETY: the devices are of one simulator.
        unsafe { Platform::new("sim", self.drivers()) }
    }

    /// One device's driver.
    ///
    /// # Panics
    ///
    /// Here and wherever a method takes an ordinal, if there is no such device.
    pub fn driver(&self, device: usize) -> Arc<SimDriver> {
        Arc::new(SimDriver { shared: self.shared.clone(), ordinal: self.ordinal(device) })
    }

    /// Every device's driver, by ordinal.
    pub fn drivers(&self) -> Vec<Arc<dyn Driver>> {
        (0..self.shared.config.devices).map(|device| self.driver(device) as _).collect()
    }

    /// Makes a non-blocking stream, as a runtime would behind the pool's back.
    pub fn create_stream(&self, device: usize) -> RawQueue {
        self.shared.lock().create_queue(self.ordinal(device), Order::InOrder, Sort::NonBlocking)
    }

    /// Makes a stream that is ordered both ways with the legacy default stream.
    pub fn create_blocking_stream(&self, device: usize) -> RawQueue {
        self.shared.lock().create_queue(self.ordinal(device), Order::InOrder, Sort::Blocking)
    }

    /// Destroys a stream. Its work still runs, and the next stream gets its handle.
    ///
    /// # Safety
    ///
    /// No registered queue that works on host or shared memory still stands for the stream.
    #[track_caller]
    pub unsafe fn destroy_stream(&self, stream: RawQueue) {
        self.act("destroy_stream", |world| world.destroy_queue(stream));
    }

    #[track_caller]
    pub(crate) fn ordinal(&self, device: usize) -> usize {
        assert!(device < self.shared.config.devices, "there is no simulated device {device}");
        device
    }

    /// Changes the world. An error has been noted as a violation, so only `None` is left of it.
    #[track_caller]
    fn act<T>(
        &self,
        name: &'static str,
        act: impl FnOnce(&mut World) -> DriverResult<T>,
    ) -> Option<T> {
        let mut world = self.shared.lock();
        world.site = Site { name, location: Some(Location::caller()) };
        let result = act(&mut world).ok();
        // Only here, because a driver call may not call back into its caller.
        let callbacks = world.take_due_callbacks();
        drop(world);
        callbacks.into_iter().for_each(|callback| callback());
        result
    }

    #[track_caller]
    fn act_on<T>(
        &self,
        name: &'static str,
        stream: Stream,
        act: impl FnOnce(&mut World, QueueId) -> DriverResult<T>,
    ) -> Option<T> {
        let device = self.ordinal(stream.device);
        self.act(name, |world| world.resolve(device, stream.raw).and_then(|id| act(world, id)))
    }

    fn advance<T: Default>(&self, run: impl FnOnce(&mut World) -> T) -> T {
        self.act("advance", |world| Ok(run(world))).unwrap_or_default()
    }
}

/// Telling the checker about blocks.
impl Sim {
    /// Declares a block that later work on `stream` may use. Call it after the allocator returns.
    #[track_caller]
    pub fn allocated(&self, stream: impl Into<Stream>, ptr: DevicePtr, len: usize) {
        self.act_on("allocated", stream.into(), |world, id| world.allocated(Some(id), ptr, len));
    }

    /// Declares a block that the host and every queue may use at once.
    #[track_caller]
    pub fn allocated_sync(&self, ptr: DevicePtr, len: usize) {
        self.act("allocated_sync", |world| world.allocated(None, ptr, len));
    }

    /// Enqueues a kernel that uses a range, and changes nothing in it. `len` may be 0.
    #[track_caller]
    pub fn kernel(&self, stream: impl Into<Stream>, ptr: DevicePtr, len: usize) {
        let work = Work { ptr, len, task: Task::Kernel };
        self.act_on("kernel", stream.into(), |world, id| world.submit(id, work));
    }

    /// Declares that the host touches a range now, so all work on it must be known to be done.
    #[track_caller]
    pub fn host_access(&self, ptr: DevicePtr, len: usize) {
        self.act("host_access", |world| world.touch_from_host(ptr, len));
    }

    /// Ends a block. Call it before the allocator's free.
    #[track_caller]
    pub fn freed(&self, ptr: DevicePtr) {
        self.act("freed", |world| {
            world.freed(ptr);
            Ok(())
        });
    }

    /// Lets the pages under a block be replaced, as in a sleep, until it is [restored](Self::restore)
    /// or freed. It does nothing if no block is declared at `ptr`.
    #[track_caller]
    pub fn set_aside(&self, ptr: DevicePtr) {
        self.act("set_aside", |world| {
            world.set_aside(ptr);
            Ok(())
        });
    }

    /// Takes a block that was set aside to be on the memory that is now at its addresses.
    #[track_caller]
    pub fn restore(&self, ptr: DevicePtr) {
        self.act("restore", |world| world.restore(ptr));
    }
}

/// Time. Running work tells the host nothing: only a query or a blocking call does.
impl Sim {
    /// Changes when work runs.
    pub fn set_pace(&self, pace: Pace) {
        self.advance(|world| {
            world.config.pace = pace;
            world.tick(0);
        });
    }

    /// Counts one host operation, for [`Pace::Lag`].
    pub fn tick(&self) {
        self.advance(|world| world.tick(1));
    }

    /// Runs a stream's next operation, if it has one that waits for nothing.
    #[track_caller]
    pub fn step(&self, stream: impl Into<Stream>) -> bool {
        self.act_on("step", stream.into(), |world, id| Ok(world.step(id))) == Some(true)
    }

    /// Runs up to `steps` operations, each on a random queue that can go on; returns how many.
    pub fn step_random(&self, steps: usize) -> usize {
        self.advance(|world| (0..steps).take_while(|_| world.step_random()).count())
    }

    /// Runs all of a stream's work and what that waits for. Returns `false` if a hold stopped it.
    #[track_caller]
    pub fn run(&self, stream: impl Into<Stream>) -> bool {
        let run = |world: &mut World, queue| {
            let seq = world.queues.get(queue).seq;
            Ok(world.run_until(Stamp { queue, seq }).is_ok())
        };
        self.act_on("run", stream.into(), run) == Some(true)
    }

    /// Runs everything that is not behind a hold.
    pub fn run_all(&self) {
        self.advance(|world| world.run_enqueued_by(u64::MAX));
    }

    /// Enqueues a kernel that runs until the result is dropped, at any pace.
    #[track_caller]
    pub fn hold(&self, stream: impl Into<Stream>) -> Hold {
        let id = self.act_on("hold", stream.into(), |world, queue| {
            world.forbid_capturing(queue)?;
            let id = world.next_id();
            world.schedule.holds.insert(id, Some(thread::current().id()));
            world.enqueue(queue, Clock::default(), Action::Gate(id));
            Ok(id)
        });
        Hold { sim: self.clone(), id }
    }
}

/// A kernel that runs until this is dropped. See [`Sim::hold`].
#[derive(Debug)]
#[must_use = "the stream goes on as soon as this is dropped"]
pub struct Hold {
    sim: Sim,
    id: Option<u64>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.sim.advance(|world| {
            self.id.and_then(|id| world.schedule.holds.remove(&id));
            world.tick(0);
        });
        self.sim.shared.released.notify_all();
    }
}

/// Graphs.
impl Sim {
    /// Starts to capture a stream. Others join by waiting for an event recorded in the capture.
    ///
    /// # Safety
    ///
    /// If a registered queue that works on host or shared memory takes part, the capture has been
    /// announced. Otherwise the pool would take captured work for work that has run.
    #[track_caller]
    pub unsafe fn begin_capture(&self, stream: impl Into<Stream>, mode: CaptureMode) {
        self.act_on("begin_capture", stream.into(), |world, id| world.begin_capture(id, mode));
    }

    /// Ends the capture that a stream began. Gives `None`, and a violation, if it was invalidated.
    #[track_caller]
    pub fn end_capture(&self, stream: impl Into<Stream>) -> Option<Graph> {
        let id = self.act_on("end_capture", stream.into(), World::end_capture)?;
        Some(Graph { sim: self.clone(), id })
    }
}

/// Captured work. Dropping it destroys the graph; replays already enqueued still run.
#[derive(Debug)]
pub struct Graph {
    sim: Sim,
    id: u64,
}

impl Graph {
    /// Enqueues the work, after this graph's previous replay, and checks all that it touches.
    ///
    /// # Safety
    ///
    /// Until the replay has run, no reference covers host or shared memory that the graph fills or
    /// copies. A graph of kernels and device memory alone needs nothing.
    #[track_caller]
    pub unsafe fn replay(&self, stream: impl Into<Stream>) {
        self.sim.act_on("replay", stream.into(), |world, queue| world.replay(self.id, queue));
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.sim.advance(|world| world.graphs.dying.extend(world.graphs.live.remove(&self.id)));
    }
}

/// Faults.
impl Sim {
    /// Makes driver calls fail, on any device, beside the faults already injected.
    pub fn inject(&self, fault: Fault) {
        self.shared.lock().faults.push(fault);
    }

    /// Removes the injected faults. A lost device stays lost.
    pub fn clear_faults(&self) {
        self.shared.lock().faults.clear();
    }

    /// Makes every later call on a device fail with `DeviceLost`.
    pub fn lose_device(&self, device: usize) {
        self.shared.lock().broken[self.ordinal(device)] = Some(DriverErrorKind::DeviceLost);
    }

    /// Makes every later call fail with `ShutDown`, as at process exit.
    pub fn shut_down(&self) {
        self.shared.lock().broken.fill(Some(DriverErrorKind::ShutDown));
    }
}
