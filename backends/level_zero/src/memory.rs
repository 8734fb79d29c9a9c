//! Slabs of device, host and shared memory.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use streampool_pool::backend::{
    DriverError, DriverResult, MemoryInfo, MemorySpec, Pages, Provider, Sharing,
};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::driver::LevelZero;
use crate::hardware::Hardware;
use crate::pages::Virtual;
use crate::sharing::exportable;
use crate::status::{invalid, log_failure, output};
use crate::sys::*;

const ALIGNMENT: usize = 256;

/// One pool's source of memory.
pub(crate) struct Memory {
    pub device: LevelZero,
    spec: MemorySpec,
    resident: Mutex<Resident>,
    pub pages: Option<Virtual>,
}

/// Each of these slabs of device memory is resident on each of these peers.
#[derive(Default)]
struct Resident {
    slabs: BTreeMap<DevicePtr, usize>,
    peers: Vec<usize>,
}

impl LevelZero {
    /// The device with ordinal `peer`, if it can reach this one's memory of that kind.
    pub fn peer(&self, peer: usize, kind: MemoryKind) -> DriverResult<&Hardware> {
        const CALL: &str = "zeDeviceCanAccessPeer";
        let other =
            self.context.devices.get(peer).ok_or_else(|| invalid(CALL, "no such device"))?;
        let reaches = match kind {
            _ if peer == self.ordinal => true,
            MemoryKind::Host => other.host_memory,
            MemoryKind::Shared => other.cross_device_memory,
            _ => {
                // SAFETY: both devices are live.
                output(|out| unsafe {
                    self.context.api.zeDeviceCanAccessPeer(
                        other.handle,
                        self.hardware().handle,
                        out,
                    )
                })? != 0
            }
        };
        reaches.then_some(other).ok_or_else(|| {
            let why =
                format!("device {peer} cannot reach {kind} memory of device {}", self.ordinal);
            DriverError::unsupported(CALL, why)
        })
    }

    /// Makes memory resident on a device. A driver may back an allocation only at this point, and
    /// a kernel that reaches it through a stored pointer does not make it resident.
    ///
    /// # Safety
    ///
    /// The range is one live allocation or mapping, which the device can reach.
    pub unsafe fn make_resident(&self, on: usize, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        let (context, on) = (&self.context, self.context.devices[on].handle);
        // SAFETY: the caller's promise.
        unsafe { context.api.zeContextMakeMemoryResident(context.handle, on, ptr.as_ptr(), size) }
    }
}

impl Memory {
    pub fn new(device: LevelZero, mut spec: MemorySpec) -> DriverResult<Self> {
        spec.shareable = spec.shareable && spec.kind == MemoryKind::Device && device.shares()?;
        let pages = match spec.kind {
            MemoryKind::Device => Virtual::new(device.clone(), spec.shareable)?,
            MemoryKind::Host if device.hardware().host_memory => None,
            MemoryKind::Shared if device.hardware().shared_memory => None,
            kind => {
                let why = format!("the device has no {kind} memory");
                return Err(DriverError::unsupported("zeDeviceGetMemoryAccessProperties", why));
            }
        };
        Ok(Self { device, spec, resident: Mutex::default(), pages })
    }

    fn call(&self) -> &'static str {
        match self.spec.kind {
            MemoryKind::Host => "zeMemAllocHost",
            MemoryKind::Shared => "zeMemAllocShared",
            _ => "zeMemAllocDevice",
        }
    }

    fn allocate(&self, size: usize) -> DriverResult<DevicePtr> {
        let (api, context) = (self.device.context.api, self.device.context.handle);
        let device = self.device.hardware().handle;
        let mut on_device = ze_device_mem_alloc_desc_t::default();
        let mut on_host = ze_host_mem_alloc_desc_t::default();
        // Level Zero's own read-only flags would forbid fills and copies too.
        if self.spec.read_only {
            on_device.flags = ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_CACHED;
            on_host.flags = ZE_HOST_MEM_ALLOC_FLAG_BIAS_CACHED;
        }
        let ptr = exportable(self.spec.shareable, |export| {
            let mut relaxed = ze_relaxed_allocation_limits_exp_desc_t {
                pNext: export,
                flags: ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE,
                ..Default::default()
            };
            let next = if size > self.max_alloc() { (&raw mut relaxed).cast() } else { export };
            match self.spec.kind {
                MemoryKind::Host => on_host.pNext = next,
                _ => on_device.pNext = next,
            }
            // SAFETY: the device is one of the context's, and the extensions outlive the call.
            output(|out| unsafe {
                match self.spec.kind {
                    MemoryKind::Host => api.zeMemAllocHost(context, &on_host, size, ALIGNMENT, out),
                    MemoryKind::Shared => api.zeMemAllocShared(
                        context, &on_device, &on_host, size, ALIGNMENT, device, out,
                    ),
                    _ => api.zeMemAllocDevice(context, &on_device, size, ALIGNMENT, device, out),
                }
            })
        })?;
        let slab = DevicePtr::from_ptr(ptr);

        if self.spec.kind == MemoryKind::Device {
            let mut resident = self.resident.lock();
            for &on in std::iter::once(&self.device.ordinal).chain(&resident.peers) {
                // SAFETY: the slab is new, so nothing uses it, and `allow_peer` checked the peers.
                unsafe {
                    self.device
                        .make_resident(on, slab, size)
                        .inspect_err(|_| log_failure(api.zeMemFree(context, ptr)))?;
                }
            }
            resident.slabs.insert(slab, size);
        }
        Ok(slab)
    }
}

// SAFETY: slabs are the driver's allocations, and each failure undoes the steps before it.
unsafe impl Provider for Memory {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        let hardware = self.device.hardware();
        if !hardware.relaxes_limits {
            hardware.check_size(self.call(), size)?;
        }
        if self.overcommits() {
            hardware.within_budget(self.call(), size, || self.allocate(size))
        } else {
            self.allocate(size)
        }
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        let mut resident = self.resident.lock();
        // SAFETY: the caller gives up an idle slab.
        unsafe { self.device.context.api.zeMemFree(self.device.context.handle, ptr.as_ptr())? };
        resident.slabs.remove(&ptr);
        if self.overcommits() {
            self.device.hardware().refund(size);
        }
        Ok(())
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        if self.overcommits() {
            self.device.hardware().memory_info()
        } else {
            MemoryInfo::of_host()
        }
    }

    fn max_alloc(&self) -> usize {
        self.device.hardware().max_alloc
    }

    fn max_oversize_slab(&self) -> usize {
        if self.device.hardware().relaxes_limits { usize::MAX } else { self.max_alloc() }
    }

    /// Shared memory counts too: a device that cannot fault pages in needs all of it at once.
    fn overcommits(&self) -> bool {
        self.spec.kind != MemoryKind::Host
    }

    fn host_accessible(&self) -> bool {
        match self.spec.kind {
            MemoryKind::Host => true,
            MemoryKind::Shared => self.device.hardware().concurrent_shared_access,
            _ => false,
        }
    }

    fn allow_peer(&self, peer: usize) -> DriverResult<()> {
        let handle = self.device.peer(peer, self.spec.kind)?.handle;
        let mut resident = self.resident.lock();
        if peer == self.device.ordinal || resident.peers.contains(&peer) {
            return Ok(());
        }
        let (api, context) = (self.device.context.api, self.device.context.handle);
        for (&slab, &size) in &resident.slabs {
            // SAFETY: the lock keeps the slabs live, and the peer can reach them.
            if let Err(error) = unsafe { self.device.make_resident(peer, slab, size) } {
                for (slab, &size) in resident.slabs.range(..slab) {
                    // SAFETY: the peer has not been told that it may use them.
                    log_failure(unsafe {
                        api.zeContextEvictMemory(context, handle, slab.as_ptr(), size)
                    });
                }
                return Err(error);
            }
        }
        resident.peers.push(peer);
        Ok(())
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.spec.shareable.then_some(self)
    }
}
