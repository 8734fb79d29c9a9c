//! Slabs of all three kinds.

use std::ffi::c_int;

use streampool_pool::backend::{
    DriverError, DriverResult, MemoryInfo, MemorySpec, Pages, Provider, Sharing,
};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::pages::HipPages;
use crate::runtime::{Runtime, call};
use crate::sharing::HipSharing;
use crate::sys::*;

pub(crate) struct Memory {
    hip: &'static Runtime,
    device: c_int,
    kind: MemoryKind,
    pages: Option<HipPages>,
    sharing: Option<HipSharing>,
}

impl Memory {
    pub fn new(
        hip: &'static Runtime,
        device: c_int,
        spec: MemorySpec,
        maps_pages: bool,
    ) -> DriverResult<Self> {
        let MemorySpec { kind, shareable, .. } = spec;
        let pages = match kind {
            MemoryKind::Device => {
                maps_pages.then(|| HipPages::new(hip, device, shareable)).transpose()?
            }
            MemoryKind::Host | MemoryKind::Shared => None,
            _ => return Err(DriverError::unsupported("hipMalloc", "HIP has no such memory")),
        };
        let sharing =
            (shareable && kind == MemoryKind::Device).then_some(HipSharing { hip, device });
        Ok(Self { hip, device, kind, pages, sharing })
    }
}

impl Runtime {
    /// Frees an allocation, after waiting for all work on its device.
    ///
    /// # Safety
    ///
    /// `ptr` starts a live allocation of that kind, which is not used again.
    pub unsafe fn free(&self, ptr: DevicePtr, kind: MemoryKind) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        self.relaxed(|| unsafe {
            match kind {
                MemoryKind::Host => call!(self, hipHostFree(ptr.addr())),
                _ => call!(self, hipFree(ptr.addr())),
            }
        })
    }
}

// SAFETY: slabs are the runtime's own allocations.
unsafe impl Provider for Memory {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        let (hip, mut ptr) = (self.hip, 0);
        let pinned = hipHostMallocPortable | hipHostMallocMapped;
        // SAFETY: the output is valid.
        let alloc = || unsafe {
            match self.kind {
                MemoryKind::Host => {
                    call!(hip, hipHostMalloc(&mut ptr, size, pinned))?;
                    hip.non_null("hipHostMalloc", ptr)
                }
                MemoryKind::Shared => {
                    call!(hip, hipMallocManaged(&mut ptr, size, hipMemAttachGlobal))?;
                    hip.non_null("hipMallocManaged", ptr)
                }
                _ => {
                    call!(hip, hipMalloc(&mut ptr, size))?;
                    hip.non_null("hipMalloc", ptr)
                }
            }
        };
        hip.on(self.device, || hip.relaxed(alloc)).map(DevicePtr::new)
    }

    unsafe fn free(&self, ptr: DevicePtr, _size: usize) -> DriverResult<()> {
        // SAFETY: the slab is ours and idle.
        self.hip.on(self.device, || unsafe { self.hip.free(ptr, self.kind) })
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        if self.kind == MemoryKind::Host {
            return MemoryInfo::of_host();
        }
        let (hip, mut free, mut total) = (self.hip, 0, 0);
        // SAFETY: the outputs are valid.
        hip.on(self.device, || unsafe { call!(hip, hipMemGetInfo(&mut free, &mut total)) })?;
        Ok(MemoryInfo::new(free, total))
    }

    /// Programs that were written for CUDA count on it, and PyTorch and CuPy give it here too.
    fn alignment(&self) -> usize {
        512
    }

    fn free_waits(&self) -> bool {
        true
    }

    fn host_accessible(&self) -> bool {
        self.kind != MemoryKind::Device
    }

    fn is_peer(&self, other: usize) -> DriverResult<Option<bool>> {
        let (other, mut can) = (c_int::try_from(other).unwrap_or(c_int::MAX), 0);
        // SAFETY: the output is valid, and the runtime checks ordinals.
        unsafe { call!(self.hip, hipDeviceCanAccessPeer(&mut can, other, self.device)) }?;
        Ok(Some(can != 0))
    }

    fn allow_peer(&self, peer: usize) -> DriverResult<()> {
        let (hip, other) = (self.hip, peer);
        let peer = c_int::try_from(other).unwrap_or(c_int::MAX);
        // Every device reaches pinned and managed memory already.
        if peer == self.device || self.kind != MemoryKind::Device {
            return Ok(());
        }
        if self.is_peer(other)? == Some(false) {
            return Err(hip.error("hipDeviceCanAccessPeer", hipErrorPeerAccessUnsupported));
        }
        let already = [hipErrorPeerAccessAlreadyEnabled];
        // SAFETY: the runtime checks ordinals.
        let enable =
            || unsafe { call!(hip, hipDeviceEnablePeerAccess(self.device, 0) except already) };
        hip.on(peer, || hip.relaxed(enable)).map(drop)
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.sharing.as_ref().map(|sharing| sharing as _)
    }
}
