//! Slabs of pinned host memory. Registering a mapping of huge pages is several times as fast as
//! `cuMemHostAlloc`, which serves where that cannot be done.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::sys;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
    CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED,
};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult, MemoryInfo};

use crate::driver::CudaDriver;
use crate::host::{self, Mapping};
use crate::status::cu;

/// The slabs that are our own mappings. The driver describes both sorts alike.
fn registered() -> MutexGuard<'static, BTreeMap<DevicePtr, Mapping>> {
    static REGISTERED: Mutex<BTreeMap<DevicePtr, Mapping>> = Mutex::new(BTreeMap::new());
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CudaDriver {
    /// A block has one address, for the host and for every device.
    fn can_register(&self) -> bool {
        static CAN: OnceLock<bool> = OnceLock::new();
        let needed = [
            CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED,
            CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
        ];
        let suits =
            |context| needed.iter().all(|&it| Self { context, ..*self }.has(it) == Ok(true));
        *CAN.get_or_init(|| host::pins_survive_forks() && self.library.contexts.iter().all(suits))
    }

    fn register(&self, size: usize) -> DriverResult<DevicePtr> {
        let mapping = Mapping::new(size)?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let ptr = mapping.ptr();
        // SAFETY: the range stays mapped until it is unregistered.
        let register = || unsafe { cu!(cuMemHostRegister_v2(ptr.as_ptr(), size, flags)) };
        self.context.enter_relaxed(register)?;
        registered().insert(ptr, mapping);
        Ok(ptr)
    }

    pub(crate) fn alloc_pinned(&self, size: usize) -> DriverResult<DevicePtr> {
        // Touching more than there is would not fail: the kernel would kill a process.
        let free = MemoryInfo::of_host()?.free;
        if size > free {
            let why = format!("{size} bytes cannot be pinned, as the host has {free} available");
            return Err(DriverError::new(DriverErrorKind::OutOfMemory, "/proc/meminfo", 0, why));
        }
        if self.can_register() {
            match self.register(size) {
                Ok(ptr) => return Ok(ptr),
                Err(error) => log::debug!("{error}; trying cuMemHostAlloc"),
            }
        }
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut ptr = null_mut();
        // SAFETY: the driver writes only to `ptr`.
        self.context.enter_relaxed(|| unsafe { cu!(cuMemHostAlloc(&mut ptr, size, flags)) })?;
        Ok(DevicePtr::from_ptr(ptr))
    }

    /// # Safety
    ///
    /// `ptr` is from [`alloc_pinned`](Self::alloc_pinned) or `cuMemHostAlloc`, and no work can
    /// still touch its memory.
    pub(crate) unsafe fn free_pinned(&self, ptr: DevicePtr) -> DriverResult<()> {
        let ours = registered().contains_key(&ptr);
        // SAFETY: as the caller promises.
        self.context.enter_relaxed(|| unsafe {
            if ours {
                cu!(cuMemHostUnregister(ptr.as_ptr()))
            } else {
                cu!(cuMemFreeHost(ptr.as_ptr()))
            }
        })?;
        // The driver's own addresses may be in another thread's mapping by now.
        if ours {
            // Unmapping takes a while, so it comes after the lock is released.
            let mapping = registered().remove(&ptr);
            drop(mapping);
        }
        Ok(())
    }
}
