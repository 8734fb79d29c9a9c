//! CUDA's own handles: a `CUdevice`, the primary `CUcontext`, and `CUevent`s as they are.

use std::ffi::{c_int, c_uint};

use cudarc::driver::sys::{CUcontext, CUdeviceptr, CUmemorytype, CUpointer_attribute};
use streampool_pool::backend::{Driver, DriverResult, ForeignBlock, Natives, RawEvent};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::driver::{CudaDriver, address};
use crate::status::cu;

impl CudaDriver {
    /// The primary context of the device whose own memory `ptr` is in.
    pub(crate) fn owner_of(&self, ptr: DevicePtr) -> Option<CUcontext> {
        let block = Natives::query(self, ptr).ok()?.filter(|it| it.kind == MemoryKind::Device)?;
        self.library.contexts.get(block.device)?.primary().ok()
    }
}

// SAFETY: every answer is the driver's.
unsafe impl Natives for CudaDriver {
    fn device(&self) -> usize {
        self.context.device as usize
    }

    fn context(&self) -> DriverResult<usize> {
        Ok(self.context.primary()?.expose_provenance())
    }

    unsafe fn export_event(&self, event: RawEvent) -> DriverResult<usize> {
        Ok(event.0)
    }

    unsafe fn import_event(&self, native: usize) -> DriverResult<RawEvent> {
        Ok(RawEvent(native))
    }

    unsafe fn drop_imported_event(&self, event: RawEvent, owned: bool) -> DriverResult<()> {
        // SAFETY: the event is live.
        if owned { unsafe { self.destroy_event(event) } } else { Ok(()) }
    }

    fn query(&self, ptr: DevicePtr) -> DriverResult<Option<ForeignBlock>> {
        use CUpointer_attribute::*;
        let (mut place, mut managed, mut device): (c_uint, c_uint, c_int) = (0, 0, 0);
        let (mut base, mut size): (CUdeviceptr, usize) = (0, 0);
        let (mut names, mut values): (Vec<_>, Vec<_>) = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut place).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut device).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut base).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut size).cast::<std::ffi::c_void>()),
        ]
        .into_iter()
        .unzip();
        let (count, names, values) =
            (names.len() as c_uint, names.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: each value has its attribute's type. An unknown pointer gives a memory type of 0.
        self.context.enter_relaxed(|| unsafe {
            cu!(cuPointerGetAttributes(count, names, values, address(ptr)))
        })?;
        let kind = match place {
            0 => return Ok(None),
            _ if managed != 0 => MemoryKind::Shared,
            _ if place == CUmemorytype::CU_MEMORYTYPE_HOST as c_uint => MemoryKind::Host,
            _ => MemoryKind::Device,
        };
        // For mapped pages that range is the whole reservation, and this one only the mapping.
        if kind == MemoryKind::Device {
            // SAFETY: the driver writes only to the two locals.
            let range =
                || unsafe { cu!(cuMemGetAddressRange_v2(&mut base, &mut size, address(ptr))) };
            self.context.enter_relaxed(range)?;
        }
        // Host memory may belong to no device.
        let device = usize::try_from(device).unwrap_or(self.context.ordinal);
        Ok(Some(ForeignBlock::new(DevicePtr::new(base as usize), size, kind, device)))
    }

    unsafe fn free(&self, block: ForeignBlock) -> DriverResult<()> {
        // SAFETY: the block is a whole allocation, which the caller is done with.
        unsafe { self.free_slab(block.base, block.kind) }
    }
}
