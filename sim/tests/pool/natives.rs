//! Who destroys a wrapped handle, and when the host is refused a buffer's bytes.

use std::sync::Arc;

use streampool_pool::backend::{Driver, DriverResult, MemoryInfo, MemorySpec, Provider};
use streampool_pool::{
    DevicePtr, Error, GraphMemory, MemoryKind, Misuse, Native, Order, Ownership, Pool, QueueOptions,
};
use streampool_sim::CaptureMode;

use crate::{MIB, Rig, replay, stalled};

#[test]
fn only_an_owned_handle_is_destroyed() {
    let rig = Rig::new(stalled(), |pool| pool);
    let (driver, name) = (rig.sim.driver(0), rig.device.platform().name());
    assert_eq!(rig.device.platform().wrap_device(Native::new(name, 0)).unwrap(), rig.device);
    let (queue, event) = (driver.create_queue(Order::InOrder), driver.create_event());
    let (queue, event) = (queue.unwrap(), event.unwrap());
    // SAFETY: both handles are live.
    unsafe { driver.record(event, queue) }.unwrap();
    let slab = driver.provider(MemorySpec::default()).unwrap().alloc(MIB).unwrap();
    for (ownership, left) in [(Ownership::Borrowed, 1), (Ownership::Owned, 0)] {
        let events = rig.sim.usage().events;
        // SAFETY: the event is recorded, and is given away only the last time.
        drop(unsafe { rig.device.wrap_event(Native::new(name, event.0), ownership) }.unwrap());
        assert_eq!(rig.sim.usage().events + 1 - events, left);
        // SAFETY: likewise for the queue.
        let queue = unsafe { rig.device.wrap_queue(queue, ownership, QueueOptions::new()) };
        // SAFETY: likewise for the slab, which is idle.
        let buffer = unsafe { rig.device.wrap_buffer(slab, ownership, Some(&queue.unwrap())) };
        buffer.unwrap().fill(1).unwrap();
        assert_eq!((rig.sim.usage().queues, rig.sim.usage().slabs), (left, left));
    }
}

/// Shared memory as on a device without concurrent access.
struct Exclusive(Arc<dyn Provider>);

// SAFETY: it passes on the simulator's memory, and claims less for it.
unsafe impl Provider for Exclusive {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        self.0.alloc(size)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.0.free(ptr, size) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        self.0.memory_info()
    }
}

#[test]
fn memory_without_concurrent_access_is_only_copied() {
    let rig = Rig::new(stalled(), |pool| pool);
    let provider = rig.sim.driver(0).provider(MemorySpec::new(MemoryKind::Shared)).unwrap();
    let builder = Pool::builder(&rig.device).kind(MemoryKind::Shared);
    // SAFETY: it is the device's own shared memory.
    let pool = unsafe { builder.provider(Arc::new(Exclusive(provider))) }.build().unwrap();
    let (mut buffer, mut found) = (pool.alloc_sync(100).unwrap(), [0]);
    assert!(matches!(buffer.bytes(), Err(Error::Misuse(Misuse::NoHostAccess(MemoryKind::Shared)))));
    buffer.write(0, &[7]).and_then(|()| buffer.read(0, &mut found)).unwrap();
    assert_eq!(found, [7]);
}

#[test]
fn the_host_is_refused_a_graphs_block_until_the_release() {
    let rig = Rig::new(stalled(), |pool| pool.kind(MemoryKind::Host));
    let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    let announced = memory.announce(&queue).unwrap();
    rig.begin_capture(&queue, CaptureMode::Global);
    let mut buffer = rig.pool.alloc(&queue, 100).unwrap();
    buffer.fill(7).unwrap();
    assert!(matches!(buffer.bytes(), Err(Error::Misuse(Misuse::Capturing(_)))));
    let graph = rig.sim.end_capture(&queue).unwrap();
    drop(announced);
    let [elsewhere] = rig.queues();
    replay(&graph, &elsewhere);
    assert!(matches!(buffer.bytes(), Err(Error::Misuse(Misuse::HeldByGraph(_)))));
    memory.release(&elsewhere).unwrap();
    assert_eq!(buffer.bytes().unwrap(), [7; 100]);
}
