//! Slabs and pages over the callbacks.

use std::ffi::c_void;
use std::ptr::null_mut;

use streampool::backend::*;
use streampool::{DevicePtr, MemoryKind};

use super::Runtime;
use crate::pool::{kind_for_c, streampool_kind_t};

pub(super) struct CallbackProvider {
    runtime: Runtime,
    kind: streampool_kind_t,
    has_pages: bool,
}

impl CallbackProvider {
    pub fn new(runtime: Runtime, kind: MemoryKind) -> Self {
        let has_pages = kind == MemoryKind::Device && runtime.table.granularity != 0;
        Self { runtime, kind: kind_for_c(kind), has_pages }
    }
}

/// Null is never a success: a callback that passes on what `malloc` gave has run out.
fn address(call: &'static str, ptr: *mut c_void) -> DriverResult<DevicePtr> {
    let null = || DriverError::new(DriverErrorKind::OutOfMemory, call, 0, "it gave a null pointer");
    Some(DevicePtr::from_ptr(ptr)).filter(|ptr| !ptr.is_null()).ok_or_else(null)
}

// SAFETY: the table's description asks of its author what this trait asks of us.
unsafe impl Provider for CallbackProvider {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        let mut ptr = null_mut();
        call!(self.runtime, alloc(self.kind, size, &mut ptr))?;
        address("alloc", ptr)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        call!(self.runtime, free(self.kind, ptr.as_ptr(), size))
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let mut info = MemoryInfo::new(0, 0);
        call!(self.runtime, memory_info(self.kind, &mut info.free, &mut info.total)).map(|()| info)
    }

    fn free_waits(&self) -> bool {
        self.runtime.table.free_waits
    }

    fn max_alloc(&self) -> usize {
        Some(self.runtime.table.max_alloc).filter(|&bytes| bytes != 0).unwrap_or(usize::MAX)
    }

    fn overcommits(&self) -> bool {
        self.runtime.table.overcommits
    }

    fn allow_peer(&self, peer: usize) -> DriverResult<()> {
        call!(self.runtime, allow_peer(self.kind, peer))
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.has_pages.then_some(self)
    }
}

// SAFETY: as for `Provider`.
unsafe impl Pages for CallbackProvider {
    fn granularity(&self) -> usize {
        self.runtime.table.granularity
    }

    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        let mut base = null_mut();
        call!(self.runtime, reserve(size, &mut base))?;
        address("reserve", base)
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        call!(self.runtime, unreserve(base.as_ptr(), size))
    }

    fn create(&self, size: usize) -> DriverResult<RawPage> {
        let mut page = 0;
        call!(self.runtime, create_page(size, &mut page)).map(|()| RawPage(page))
    }

    unsafe fn release(&self, page: RawPage, size: usize) -> DriverResult<()> {
        call!(self.runtime, release_page(page.0, size))
    }

    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()> {
        call!(self.runtime, map(at.as_ptr(), page.0, size))
    }

    unsafe fn grant(&self, at: DevicePtr, size: usize, peers: &[usize]) -> DriverResult<()> {
        call!(self.runtime, grant(at.as_ptr(), size, peers.as_ptr(), peers.len()))
    }

    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()> {
        call!(self.runtime, unmap(at.as_ptr(), size))
    }
}
