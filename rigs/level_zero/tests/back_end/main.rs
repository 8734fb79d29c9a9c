//! The Level Zero back end, through the real loader, over the test driver.

/// Defines tests that each run in a process of their own, over a driver with the given settings.
macro_rules! rig_tests {
    ($(fn $name:ident($rig:pat_param $(, $field:ident: $value:expr)*) $body:block)*) => {$(
        #[test]
        #[ignore = "needs .ci/rigs/level-zero"]
        #[allow(unused_unsafe)]
        fn $name() {
            use streampool_level_zero_rig::{Config, run};
            // SAFETY: each test passes handles that it made itself, which the test driver checks.
            run(Config { $($field: $value,)* ..Config::default() }, |$rig| unsafe { $body });
        }
    )*};
}

mod checks;
mod events;
mod header;
mod hints;
mod intel;
mod memory;
mod natives;
mod pools;
mod queues;
mod quirks;
mod user;

use std::sync::Arc;

use streampool_pool::backend::{Driver, MemorySpec, Provider, RawEvent, RawQueue};
use streampool_pool::{MemoryKind, Order};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// The first `N` devices, in a new context.
fn devices<const N: usize>() -> [Arc<dyn Driver>; N] {
    let drivers = streampool_level_zero::internal::drivers().unwrap();
    std::array::from_fn(|ordinal| drivers[ordinal].clone())
}

fn provider(device: &Arc<dyn Driver>, kind: MemoryKind) -> Arc<dyn Provider> {
    device.provider(MemorySpec::new(kind)).unwrap()
}

/// A queue that is destroyed when dropped.
struct List<'a> {
    device: &'a Arc<dyn Driver>,
    raw: RawQueue,
}

impl<'a> List<'a> {
    fn new(device: &'a Arc<dyn Driver>) -> Self {
        Self::with(device, Order::InOrder)
    }

    fn with(device: &'a Arc<dyn Driver>, order: Order) -> Self {
        Self { device, raw: device.create_queue(order).unwrap() }
    }

    fn record(&self) -> Mark<'a> {
        let mark = Mark { device: self.device, raw: self.device.create_event().unwrap() };
        // SAFETY: a handle lives as long as its wrapper.
        unsafe { self.device.record(mark.raw, self.raw) }.unwrap();
        mark
    }

    fn wait(&self, mark: &Mark) {
        // SAFETY: a handle lives as long as its wrapper.
        unsafe { self.device.wait(self.raw, mark.raw) }.unwrap();
    }

    fn finish(&self) {
        // SAFETY: a handle lives as long as its wrapper.
        unsafe { self.device.synchronize_event(self.record().raw) }.unwrap();
    }
}

impl Drop for List<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { self.device.destroy_queue(self.raw) }.unwrap();
    }
}

/// An event that is destroyed when dropped.
struct Mark<'a> {
    device: &'a Arc<dyn Driver>,
    raw: RawEvent,
}

impl Mark<'_> {
    fn is_complete(&self) -> bool {
        // SAFETY: a handle lives as long as its wrapper.
        unsafe { self.device.is_complete(self.raw) }.unwrap()
    }
}

impl Drop for Mark<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { self.device.destroy_event(self.raw) }.unwrap();
    }
}
