//! A host device's memory: its budget and its slabs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use streampool_pool::backend::{
    DriverError, DriverErrorKind, DriverResult, ForeignBlock, MemoryInfo, Pages, Provider,
};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::os::{self, Process, lock};
use crate::pages::PageFile;

/// What all of one device's providers share.
pub(crate) struct Memory {
    pub(crate) device: usize,
    pub(crate) capacity: usize,
    pub(crate) process: Process,
    /// Bytes in slabs and pages, touched or not; at most `capacity`. Linux would grant far more
    /// than it has, and kill the process later.
    held: AtomicUsize,
    slabs: Mutex<BTreeMap<DevicePtr, ForeignBlock>>,
}

impl Memory {
    pub(crate) fn new(device: usize, capacity: usize) -> Self {
        let (process, held, slabs) = Default::default();
        Self { device, capacity, process, held, slabs }
    }

    /// Calls `make` if the budget has room for `size` bytes, and counts them if it succeeds.
    pub(crate) fn take<T>(
        &self,
        size: usize,
        make: impl FnOnce() -> DriverResult<T>,
    ) -> DriverResult<T> {
        self.process.claim()?;
        let grow = |held: usize| held.checked_add(size).filter(|&sum| sum <= self.capacity);
        if self.held.fetch_update(Relaxed, Relaxed, grow).is_err() {
            let (code, why) = (libc::ENOMEM.into(), "the host device's memory is all in use");
            return Err(DriverError::new(DriverErrorKind::OutOfMemory, "alloc", code, why));
        }
        make().inspect_err(|_| self.give_back(size))
    }

    pub(crate) fn give_back(&self, size: usize) {
        self.held.fetch_sub(size, Relaxed);
    }

    pub(crate) fn info(&self) -> MemoryInfo {
        MemoryInfo::new(self.capacity - self.held.load(Relaxed), self.capacity)
    }

    pub(crate) fn find_slab(&self, ptr: DevicePtr) -> Option<ForeignBlock> {
        let slab = *lock(&self.slabs).range(..=ptr).next_back()?.1;
        (ptr < slab.base.offset(slab.size)).then_some(slab)
    }

    /// # Safety
    ///
    /// As for [`Provider::free`].
    pub(crate) unsafe fn free_slab(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        self.process.claim()?;
        // Locked first, or another thread could be given this address and lose its entry.
        let mut slabs = lock(&self.slabs);
        // SAFETY: the range is one of our slabs, and is no longer used.
        unsafe { os::munmap(base, size) }?;
        slabs.remove(&base);
        self.give_back(size);
        Ok(())
    }
}

/// All three kinds are the same memory here.
pub(crate) struct HostProvider {
    memory: Arc<Memory>,
    kind: MemoryKind,
    pages: PageFile,
}

impl HostProvider {
    pub(crate) fn new(memory: Arc<Memory>, kind: MemoryKind) -> Self {
        Self { pages: PageFile::new(memory.clone()), memory, kind }
    }
}

// SAFETY: a slab is a fresh anonymous mapping, which the kernel zeroes.
unsafe impl Provider for HostProvider {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        // SAFETY: the mapping is not fixed.
        let map =
            || unsafe { os::mmap(DevicePtr::NULL, size, os::READ_WRITE, os::ANONYMOUS, None) };
        let base = self.memory.take(size, map)?;
        let slab = ForeignBlock::new(base, size, self.kind, self.memory.device);
        lock(&self.memory.slabs).insert(base, slab);
        Ok(base)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.memory.free_slab(ptr, size) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        Ok(self.memory.info())
    }

    fn host_accessible(&self) -> bool {
        true
    }

    fn allow_peer(&self, _peer: usize) -> DriverResult<()> {
        Ok(())
    }

    fn pages(&self) -> Option<&dyn Pages> {
        Some(&self.pages)
    }
}
