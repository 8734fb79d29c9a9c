//! Plain values shared by users, the pool and back ends.

use std::fmt;

/// An address in a device's memory. The pool never reads or writes through it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct DevicePtr(usize);

impl DevicePtr {
    /// What an allocation of zero bytes returns. Freeing it does nothing.
    pub const NULL: Self = Self(0);

    /// Wraps an address.
    pub const fn new(addr: usize) -> Self {
        Self(addr)
    }

    /// Wraps a pointer, exposing its provenance.
    pub fn from_ptr<T>(ptr: *const T) -> Self {
        Self(ptr.expose_provenance())
    }

    /// The address as an integer.
    pub const fn addr(self) -> usize {
        self.0
    }

    /// The address as a pointer, which the host can follow only for memory that it can reach.
    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// Whether this is [`DevicePtr::NULL`].
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The address `bytes` further on.
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl fmt::Debug for DevicePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for DevicePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Where memory lives, and who can reach it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On the device.
    #[default]
    Device,
    /// Pinned on the host, and reachable from the device.
    Host,
    /// Managed: the driver migrates it between host and device.
    Shared,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "device",
            Self::Host => "host",
            Self::Shared => "shared",
        })
    }
}

/// Whether a queue runs its work in the order of submission.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// Each piece of work starts after the one before has finished.
    #[default]
    InOrder,
    /// Only events order work.
    OutOfOrder,
}

/// Where a prefetch moves shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// The queue's device.
    Device,
    /// The host.
    Host,
}

bitflags::bitflags! {
    /// Hints about shared memory, with Unified Runtime's meanings and bit values.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Advice: u32 {
        /// Clears all earlier advice.
        const DEFAULT = 1;
        /// Mostly read, so each reader may keep a copy.
        const SET_READ_MOSTLY = 1 << 1;
        /// Undoes `SET_READ_MOSTLY`.
        const CLEAR_READ_MOSTLY = 1 << 2;
        /// Best kept on the queue's device.
        const SET_PREFERRED_LOCATION = 1 << 3;
        /// Undoes `SET_PREFERRED_LOCATION`.
        const CLEAR_PREFERRED_LOCATION = 1 << 4;
        /// Mostly accessed without atomics.
        const SET_NON_ATOMIC_MOSTLY = 1 << 5;
        /// Undoes `SET_NON_ATOMIC_MOSTLY`.
        const CLEAR_NON_ATOMIC_MOSTLY = 1 << 6;
        /// Best cached.
        const BIAS_CACHED = 1 << 7;
        /// Best not cached.
        const BIAS_UNCACHED = 1 << 8;
        /// The queue's device will access it, so keep it mapped there.
        const SET_ACCESSED_BY_DEVICE = 1 << 9;
        /// Undoes `SET_ACCESSED_BY_DEVICE`.
        const CLEAR_ACCESSED_BY_DEVICE = 1 << 10;
        /// The host will access it, so keep it mapped there.
        const SET_ACCESSED_BY_HOST = 1 << 11;
        /// Undoes `SET_ACCESSED_BY_HOST`.
        const CLEAR_ACCESSED_BY_HOST = 1 << 12;
        /// Best kept on the host.
        const SET_PREFERRED_LOCATION_HOST = 1 << 13;
        /// Undoes `SET_PREFERRED_LOCATION_HOST`.
        const CLEAR_PREFERRED_LOCATION_HOST = 1 << 14;
        /// Needs to be coherent only at synchronisation points.
        const SET_NON_COHERENT_MEMORY = 1 << 15;
        /// Undoes `SET_NON_COHERENT_MEMORY`.
        const CLEAR_NON_COHERENT_MEMORY = 1 << 16;
    }
}

/// Tells a pool from all others in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolId(u64);

impl PoolId {
    /// The id as a number, for other languages.
    pub const fn get(self) -> u64 {
        self.0
    }

    pub(crate) fn next() -> Self {
        use std::sync::atomic::{AtomicU64, Ordering};
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
