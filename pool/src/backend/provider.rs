//! Sources of coarse memory.

use std::any::Any;

use super::sharing::Sharing;
use crate::base::{DevicePtr, DriverError, DriverResult, MemoryKind};

pub(crate) const DEFAULT_ALIGNMENT: usize = 256;

/// A piece of physical memory, which has no address until it is mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawPage(pub usize);

/// The memory that a pool wants from its provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemorySpec {
    /// Where it lives.
    pub kind: MemoryKind,
    /// A hint that kernels never write it. Fills and copies still may.
    pub read_only: bool,
    /// Whether other processes may map it. A provider that cannot do that has no
    /// [`sharing`](Provider::sharing).
    pub shareable: bool,
}

impl MemorySpec {
    /// Writable memory of one kind.
    pub fn new(kind: MemoryKind) -> Self {
        Self { kind, read_only: false, shareable: false }
    }
}

/// How much of a provider's memory there is, for all processes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Bytes that could still be allocated.
    pub free: usize,
    /// Bytes in all.
    pub total: usize,
}

impl MemoryInfo {
    /// `free` bytes of `total`.
    pub fn new(free: usize, total: usize) -> Self {
        Self { free, total }
    }
}

/// Supplies one kind of memory as slabs, and perhaps as pages.
///
/// # Safety
///
/// Memory must be valid for its size, overlap nothing else and hold initialised bytes of any
/// value. A failed call must change nothing.
pub unsafe trait Provider: Any + Send + Sync {
    /// Allocates a slab, best aligned to 256 bytes or more. Must not disturb a graph capture.
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr>;

    /// Frees a slab. May wait for the device if [`free_waits`](Self::free_waits) says so.
    ///
    /// # Safety
    ///
    /// `ptr` and `size` are those of one `alloc`, and no work can still touch the slab.
    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()>;

    /// For pinned host memory: a slab that is not pinned yet, if that is much quicker to get and to
    /// [`free`](Self::free). Only the host touches it until it is [pinned](Self::pin).
    fn alloc_unpinned(&self, _size: usize) -> DriverResult<Option<DevicePtr>> {
        Ok(None)
    }

    /// Makes such a slab like one from [`alloc`](Self::alloc).
    ///
    /// # Safety
    ///
    /// `ptr` and `size` are those of one `alloc_unpinned`, and it has not been pinned.
    unsafe fn pin(&self, _ptr: DevicePtr, _size: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("pin", "this memory is never unpinned"))
    }

    /// Free and total bytes. Must not disturb a graph capture.
    fn memory_info(&self) -> DriverResult<MemoryInfo>;

    /// The bytes of this memory that the calling process holds, in pools or not, if the driver can
    /// tell. Must not disturb a graph capture.
    fn used_by_process(&self) -> Option<usize> {
        None
    }

    /// Whether [`free`](Self::free) waits for unrelated work, as `cuMemFree` does.
    fn free_waits(&self) -> bool {
        false
    }

    /// The alignment that programs expect of the vendor's own allocations, and so a pool's default.
    /// It is a power of two from 16 B to 2 MiB.
    fn alignment(&self) -> usize {
        DEFAULT_ALIGNMENT
    }

    /// The largest slab or page that the driver allows.
    fn max_alloc(&self) -> usize {
        usize::MAX
    }

    /// The largest slab for one block that needs more than [`max_alloc`](Self::max_alloc), where
    /// the driver allows that at some cost.
    fn max_oversize_slab(&self) -> usize {
        self.max_alloc()
    }

    /// Whether the driver grants more than it has. The pool then keeps within
    /// [`memory_info`](Self::memory_info) by itself.
    fn overcommits(&self) -> bool {
        false
    }

    /// Whether the host can read and write this memory through its pointers.
    fn host_accessible(&self) -> bool {
        false
    }

    /// Whether the device with ordinal `other` could reach this memory as a peer. Given an answer,
    /// default pools open their pages to each other unasked.
    fn is_peer(&self, _other: usize) -> DriverResult<Option<bool>> {
        Ok(None)
    }

    /// Lets the device with ordinal `peer` reach all slabs, present and future. Pages are opened
    /// to it by [`Pages::grant`], once this has succeeded.
    fn allow_peer(&self, _peer: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("allow_peer", "this memory has no peer access"))
    }

    /// Virtual memory, if the driver has it for this kind.
    fn pages(&self) -> Option<&dyn Pages> {
        None
    }

    /// Export and import, if this memory was asked for as shareable and the driver can do that.
    fn sharing(&self) -> Option<&dyn Sharing> {
        None
    }
}

/// Physical pages that can be mapped at any reserved address, and at several at once.
///
/// Every size and address is a multiple of the granularity. A page maps and unmaps whole. No call
/// waits for the device or disturbs a graph capture.
///
/// # Safety
///
/// As for [`Provider`]. Callers of the `unsafe` methods must pass live pages and reserved
/// addresses, map only where nothing is mapped, unmap only what no work can still touch, and
/// release or unreserve only what has no mapping.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Pages: Send + Sync {
    /// The smallest page, a power of two.
    fn granularity(&self) -> usize;

    /// Whether pools use pages without being told to.
    fn by_default(&self) -> bool {
        true
    }

    /// Whether a page can be at several addresses at once. If not, the pool never moves one: it
    /// releases idle pages and makes new ones.
    fn aliases(&self) -> bool {
        true
    }

    /// Whether pages of different sizes can lie in one reservation. If not, the pool makes only
    /// the smallest, except for a block that has a reservation to itself.
    fn mixes_sizes(&self) -> bool {
        true
    }

    /// Reserves addresses, with no memory behind them.
    fn reserve(&self, size: usize) -> DriverResult<DevicePtr>;

    /// Gives back one whole reservation.
    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()>;

    /// Makes a page of `size` bytes.
    fn create(&self, size: usize) -> DriverResult<RawPage>;

    /// Whether it has [`create_on_host`](Self::create_on_host).
    fn has_host_pages(&self) -> bool {
        false
    }

    /// Makes a page of the host's memory, for a pool that spills. It is then used as any other.
    fn create_on_host(&self, _size: usize) -> DriverResult<RawPage> {
        Err(DriverError::unsupported("create_on_host", "this driver maps no pages of the host's"))
    }

    /// Returns a page's memory to the driver.
    unsafe fn release(&self, page: RawPage, size: usize) -> DriverResult<()>;

    /// Maps a page. Before [`grant`](Self::grant), nothing touches it there, and none of its other
    /// mappings is removed.
    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()>;

    /// Opens a run of whole mappings to the provider's device, and to the devices in `peers`.
    unsafe fn grant(&self, at: DevicePtr, size: usize, peers: &[usize]) -> DriverResult<()>;

    /// Removes one mapping.
    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()>;
}
