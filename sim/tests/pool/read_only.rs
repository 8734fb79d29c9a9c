//! The read-only hint reaches the driver with the kind.

use std::sync::{Arc, Mutex};

use streampool_pool::backend::{
    DeviceInfo, Driver, DriverResult, MemorySpec, Provider, QueueInfo, RawEvent, RawQueue,
};
use streampool_pool::{DevicePtr, MemoryKind, Order, Platform, Pool};
use streampool_sim::Sim;

/// A driver that notes what memory it is asked for.
struct Asked(Arc<dyn Driver>, Mutex<Vec<(MemoryKind, bool)>>);

macro_rules! forward {
    ($($([$unsafe:tt])? $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $($unsafe)? fn $name(&self, $($argument: $type),*) -> $output {
            // SAFETY: the caller's promises are the same.
            $($unsafe)? { self.0.$name($($argument),*) }
        }
    )*};
}

// SAFETY: every call goes to the simulator.
unsafe impl Driver for Asked {
    fn provider(&self, spec: MemorySpec) -> DriverResult<Arc<dyn Provider>> {
        self.1.lock().unwrap().push((spec.kind, spec.read_only));
        self.0.provider(spec)
    }

    forward! {
        info() -> DeviceInfo;
        create_queue(order: Order) -> DriverResult<RawQueue>;
        create_event() -> DriverResult<RawEvent>;
        synchronize() -> DriverResult<()>;
        [unsafe] destroy_queue(queue: RawQueue) -> DriverResult<()>;
        [unsafe] describe_queue(queue: RawQueue) -> DriverResult<QueueInfo>;
        [unsafe] destroy_event(event: RawEvent) -> DriverResult<()>;
        [unsafe] record(event: RawEvent, queue: RawQueue) -> DriverResult<()>;
        [unsafe] is_complete(event: RawEvent) -> DriverResult<bool>;
        [unsafe] wait(queue: RawQueue, event: RawEvent) -> DriverResult<()>;
        [unsafe] synchronize_event(event: RawEvent) -> DriverResult<()>;
        [unsafe] fill(queue: RawQueue, dst: DevicePtr, byte: u8, len: usize) -> DriverResult<()>;
        [unsafe] copy(queue: RawQueue, to: DevicePtr, from: DevicePtr, len: usize) -> DriverResult<()>;
    }
}

#[test]
fn a_pool_asks_for_read_only_memory_only_when_told() {
    let driver = Arc::new(Asked(Sim::new().driver(0), Mutex::default()));
    // SAFETY: it has one device.
    let device = unsafe { Platform::new("asked", vec![driver.clone()]) }.device(0).unwrap();
    for kind in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared] {
        device.default_pool(kind).unwrap();
        Pool::builder(&device).kind(kind).read_only(true).build().unwrap();
        assert_eq!(std::mem::take(&mut *driver.1.lock().unwrap()), [(kind, false), (kind, true)]);
    }
}
