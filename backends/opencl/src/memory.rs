//! Shared virtual memory, as slabs.

use std::sync::Arc;

use opencl3::device::{CL_DEVICE_SVM_ATOMICS, CL_DEVICE_SVM_FINE_GRAIN_BUFFER};
use opencl3::error_codes::{CL_INVALID_VALUE, CL_MEM_OBJECT_ALLOCATION_FAILURE};
use opencl3::memory::{
    CL_MEM_READ_ONLY, CL_MEM_READ_WRITE, CL_MEM_SVM_ATOMICS, CL_MEM_SVM_FINE_GRAIN_BUFFER,
    svm_alloc, svm_free,
};
use opencl3::types::cl_svm_mem_flags;
use streampool_pool::backend::{
    DriverError, DriverResult, ForeignBlock, MemoryInfo, MemorySpec, Provider,
};
use streampool_pool::{DevicePtr, MemoryKind};

use crate::context::Context;
use crate::lock;
use crate::status::failed;

/// Drivers need not align to more than 128 bytes, so each slab is padded to reach this.
const ALIGNMENT: usize = 256;

pub(crate) struct Slab {
    pub block: ForeignBlock,
    /// What `clSVMAlloc` returned.
    allocation: DevicePtr,
}

pub(crate) struct Memory {
    context: Arc<Context>,
    device: usize,
    total: usize,
    kind: MemoryKind,
    flags: cl_svm_mem_flags,
}

impl Memory {
    pub fn new(
        context: Arc<Context>,
        device: usize,
        total: usize,
        spec: MemorySpec,
    ) -> DriverResult<Self> {
        let has = |capability| context.svm & capability != 0;
        let grain = match spec.kind {
            MemoryKind::Device => 0,
            _ if !has(CL_DEVICE_SVM_FINE_GRAIN_BUFFER) => {
                let why = format!("{} memory needs fine-grained buffer SVM", spec.kind);
                return Err(DriverError::unsupported("clSVMAlloc", why));
            }
            MemoryKind::Shared if has(CL_DEVICE_SVM_ATOMICS) => {
                CL_MEM_SVM_FINE_GRAIN_BUFFER | CL_MEM_SVM_ATOMICS
            }
            _ => CL_MEM_SVM_FINE_GRAIN_BUFFER,
        };
        let access = if spec.read_only { CL_MEM_READ_ONLY } else { CL_MEM_READ_WRITE };
        Ok(Self { context, device, total, kind: spec.kind, flags: grain | access })
    }
}

impl Context {
    /// # Safety
    ///
    /// `ptr` starts a slab that no work can still touch: `clSVMFree` does not wait.
    pub unsafe fn free(&self, ptr: DevicePtr) -> DriverResult<()> {
        let slab = lock(&self.slabs).remove(&ptr).ok_or(CL_INVALID_VALUE);
        let context = self.raw()?;
        // SAFETY: the caller's promise.
        slab.and_then(|slab| unsafe { svm_free(context, slab.allocation.as_ptr()) })
            .map_err(failed("clSVMFree"))
    }
}

// SAFETY: slabs are the driver's own allocations.
unsafe impl Provider for Memory {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        let padded = size.saturating_add(ALIGNMENT);
        // SAFETY: the context is live, and its devices have what the flags ask for.
        let ptr = match unsafe { svm_alloc(self.context.raw()?, self.flags, padded, 0) } {
            // That is the binding's word for null: the call has no status.
            Err(CL_INVALID_VALUE) => Err(CL_MEM_OBJECT_ALLOCATION_FAILURE),
            result => result,
        };
        let allocation = DevicePtr::from_ptr(ptr.map_err(failed("clSVMAlloc"))?);
        let base = DevicePtr::new(allocation.addr().next_multiple_of(ALIGNMENT));
        let block = ForeignBlock::new(base, size, self.kind, self.device);
        lock(&self.context.slabs).insert(base, Slab { block, allocation });
        Ok(base)
    }

    unsafe fn free(&self, ptr: DevicePtr, _size: usize) -> DriverResult<()> {
        // SAFETY: the slab is ours and idle.
        unsafe { self.context.free(ptr) }
    }

    /// OpenCL cannot say what is free, so this counts only what the platform's pools hold.
    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let slabs = lock(&self.context.slabs);
        let held = slabs.values().filter(|slab| slab.block.device == self.device);
        let held = held.map(|slab| slab.block.size);
        Ok(MemoryInfo::new(self.total.saturating_sub(held.sum()), self.total))
    }

    fn max_alloc(&self) -> usize {
        self.context.max_alloc.saturating_sub(ALIGNMENT)
    }

    /// Drivers may find the memory only on first use, and fail that command instead.
    fn overcommits(&self) -> bool {
        true
    }

    fn host_accessible(&self) -> bool {
        self.kind != MemoryKind::Device
    }

    /// Every device of the context reaches its memory already.
    fn allow_peer(&self, _peer: usize) -> DriverResult<()> {
        Ok(())
    }
}
