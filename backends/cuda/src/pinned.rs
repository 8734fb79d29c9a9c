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

/// The slabs that are our own mappings, each with whether it is registered. The driver describes
/// those and its own alike.
fn mappings() -> MutexGuard<'static, BTreeMap<DevicePtr, (Mapping, bool)>> {
    static MAPPINGS: Mutex<BTreeMap<DevicePtr, (Mapping, bool)>> = Mutex::new(BTreeMap::new());
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unmap(ptr: DevicePtr) {
    // Unmapping takes a while, so it comes after the lock is released.
    let mapping = mappings().remove(&ptr);
    drop(mapping);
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

    /// A mapping that can be [registered](Self::register), unless none can.
    pub(crate) fn alloc_unpinned(&self, size: usize) -> DriverResult<Option<DevicePtr>> {
        // Touching more than there is would not fail: the kernel would kill a process.
        let free = MemoryInfo::of_host()?.free;
        if size > free {
            let why = format!(
                "the host, or the limit of this container, leaves {free} bytes and not {size}"
            );
            return Err(DriverError::new(DriverErrorKind::OutOfMemory, "pinning", 0, why));
        }
        if !self.can_register() {
            return Ok(None);
        }
        let mapping = Mapping::new(size)?;
        let ptr = mapping.ptr();
        mappings().insert(ptr, (mapping, false));
        Ok(Some(ptr))
    }

    /// # Safety
    ///
    /// It is a slab from [`alloc_unpinned`](Self::alloc_unpinned).
    pub(crate) unsafe fn register(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range stays mapped until it is unregistered.
        let register = || unsafe { cu!(cuMemHostRegister_v2(ptr.as_ptr(), size, flags)) };
        self.context.enter_relaxed(register)?;
        mappings().get_mut(&ptr).expect("the slab is ours").1 = true;
        Ok(())
    }

    pub(crate) fn alloc_pinned(&self, size: usize) -> DriverResult<DevicePtr> {
        if let Some(ptr) = self.alloc_unpinned(size)? {
            // SAFETY: it has just been made.
            match unsafe { self.register(ptr, size) } {
                Ok(()) => return Ok(ptr),
                Err(error) => log::debug!("{error}; trying cuMemHostAlloc"),
            }
            unmap(ptr);
        }
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut ptr = null_mut();
        // SAFETY: the driver writes only to `ptr`.
        self.context.enter_relaxed(|| unsafe { cu!(cuMemHostAlloc(&mut ptr, size, flags)) })?;
        Ok(DevicePtr::from_ptr(ptr))
    }

    /// # Safety
    ///
    /// `ptr` is a slab from here or from `cuMemHostAlloc`, and no work can still touch its memory.
    pub(crate) unsafe fn free_pinned(&self, ptr: DevicePtr) -> DriverResult<()> {
        let is_registered = mappings().get(&ptr).map(|&(_, is_registered)| is_registered);
        // SAFETY: as the caller promises.
        self.context.enter_relaxed(|| unsafe {
            match is_registered {
                Some(true) => cu!(cuMemHostUnregister(ptr.as_ptr())),
                Some(false) => Ok(()),
                None => cu!(cuMemFreeHost(ptr.as_ptr())),
            }
        })?;
        // The driver's own addresses may be in another thread's mapping by now.
        if is_registered.is_some() {
            unmap(ptr);
        }
        Ok(())
    }
}
