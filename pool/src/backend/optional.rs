//! Features that only some drivers have.

use super::driver::{RawEvent, RawQueue};
use crate::base::{Advice, Destination, DevicePtr, DriverResult, MemoryKind};

/// Graph capture: work put on a capturing queue is stored, and runs at each replay.
///
/// # Safety
///
/// Answers must be true and must not disturb the capture. Callers must pass live queues.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Captures: Send + Sync {
    /// The capture that `queue` is part of, as a number that is never reused.
    unsafe fn capture_id(&self, queue: RawQueue) -> DriverResult<Option<u64>>;

    /// Arranges to call `gone` once the graph that `queue` is capturing and all that was made from
    /// it are destroyed, and its last replay has finished. `gone` makes no driver call. On failure
    /// it is dropped without being called.
    unsafe fn on_graph_gone(
        &self,
        queue: RawQueue,
        gone: Box<dyn FnOnce() + Send>,
    ) -> DriverResult<()>;
}

/// Why a hint cannot be applied to shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lack {
    /// The vendor's interface has no such hint.
    Backend,
    /// This device lacks the named capability.
    Device(&'static str),
}

/// Advice and prefetching for shared memory.
///
/// # Safety
///
/// A hint must not change any contents. Callers must pass a live queue, a range inside shared
/// memory, and only hints that are not lacking.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Hints: Send + Sync {
    /// Why one flag, never [`Advice::DEFAULT`], cannot be applied, if it cannot.
    fn lacks_advice(&self, flag: Advice) -> Option<Lack>;

    /// Those of `flags`, each possible alone, that must give way to the others, and why.
    fn lacks_together(&self, _flags: Advice) -> Option<(Advice, Lack)> {
        None
    }

    /// Applies one flag, never [`Advice::DEFAULT`], at once or in queue order.
    unsafe fn advise(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        flag: Advice,
    ) -> DriverResult<()>;

    /// Why memory cannot be prefetched to `to`, if it cannot.
    fn lacks_prefetch(&self, to: Destination) -> Option<Lack>;

    /// Enqueues a migration.
    unsafe fn prefetch(
        &self,
        queue: RawQueue,
        ptr: DevicePtr,
        len: usize,
        to: Destination,
    ) -> DriverResult<()>;
}

/// An allocation as the driver describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ForeignBlock {
    /// Its first byte.
    pub base: DevicePtr,
    /// Its size in bytes.
    pub size: usize,
    /// Where it lives.
    pub kind: MemoryKind,
    /// The ordinal of its device.
    pub device: usize,
}

impl ForeignBlock {
    /// Describes an allocation.
    pub fn new(base: DevicePtr, size: usize, kind: MemoryKind, device: usize) -> Self {
        Self { base, size, kind, device }
    }
}

/// The vendor's own handles. A [`RawQueue`] already is one.
///
/// # Safety
///
/// Answers must be true. Callers must pass live handles.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Natives: Send + Sync {
    /// The device's handle or ordinal.
    fn device(&self) -> usize;

    /// The context that the device's queues and memory belong to.
    fn context(&self) -> DriverResult<usize>;

    /// The vendor's event for the last record of `event`.
    unsafe fn export_event(&self, event: RawEvent) -> DriverResult<usize>;

    /// Wraps a vendor's event, which is then only queried and waited for.
    unsafe fn import_event(&self, native: usize) -> DriverResult<RawEvent>;

    /// Undoes [`import_event`](Self::import_event), destroying the vendor's event if `owned`.
    unsafe fn drop_imported_event(&self, event: RawEvent, owned: bool) -> DriverResult<()>;

    /// The driver's allocation that holds `ptr`, on any device of the platform, if it knows one.
    fn query(&self, ptr: DevicePtr) -> DriverResult<Option<ForeignBlock>>;

    /// Frees an allocation that [`query`](Self::query) described. May wait for the device.
    unsafe fn free(&self, block: ForeignBlock) -> DriverResult<()>;
}
