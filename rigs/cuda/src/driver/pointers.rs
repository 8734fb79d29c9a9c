//! What the driver says about an address.

use std::ffi::{c_int, c_uint, c_void};

use cudarc::driver::sys::CUmemorytype::*;
use cudarc::driver::sys::CUpointer_attribute::*;

use super::allocations::Details;
use super::contexts::current;
use super::slabs::{Kind, Place};
use super::state::*;

/// The attributes of a pointer. Those of one that the driver does not know are the defaults.
#[derive(Default)]
struct Attributes {
    /// Null for pages, which belong to no context.
    context: usize,
    memory_type: c_uint,
    managed: bool,
    device: Option<usize>,
    /// The start and size of the slab, or of the whole reservation round a page.
    range: (usize, usize),
    legacy_ipc: bool,
    rdma_capable: bool,
    details: Details,
}

fn attributes(addr: usize) -> Option<Attributes> {
    let tables = tables();
    let memory_type = |host| if host { CU_MEMORYTYPE_HOST } else { CU_MEMORYTYPE_DEVICE } as c_uint;
    if let Some((base, slab)) = tables.slab_at(addr) {
        return Some(Attributes {
            context: if slab.details.pool == 0 { slab.context.family } else { 0 },
            details: slab.details,
            memory_type: memory_type(matches!(slab.kind, Kind::Pinned | Kind::Registered)),
            managed: slab.kind == Kind::Managed,
            device: Some(slab.context.device),
            range: (base, slab.size),
            legacy_ipc: slab.kind == Kind::Device && slab.details.pool == 0,
            rdma_capable: slab.kind == Kind::Device,
        });
    }
    let page = &tables.pages[&tables.mapping_at(addr)?.1.page];
    let (&base, &size) = tables.reservations.range(..=addr).next_back()?;
    Some(Attributes {
        memory_type: memory_type(page.place == Place::Host),
        device: GPUS.iter().position(|&gpu| page.place == Place::Gpu(gpu)),
        range: (base, size),
        rdma_capable: page.rdma_capable,
        ..Attributes::default()
    })
}

impl Attributes {
    unsafe fn write(&self, attribute: c_uint, to: *mut c_void) -> Outcome {
        let words = [
            (CU_POINTER_ATTRIBUTE_CONTEXT, self.context),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, self.range.0),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, self.range.1),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, self.details.id),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, self.details.pool),
        ];
        let numbers: [(_, c_int); _] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, self.memory_type as _),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, self.managed.into()),
            (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, self.details.sync_memops.into()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, self.device.map_or(-2, |device| device as _)),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, self.legacy_ipc.into()),
            (CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, self.rdma_capable.into()),
        ];
        if let Some(&(_, word)) = words.iter().find(|(name, _)| *name as c_uint == attribute) {
            *to.cast() = word;
            return Ok(());
        }
        let found = numbers.iter().find(|(name, _)| *name as c_uint == attribute);
        *to.cast() = found.ok_or(Failure::Finding("the rig lacks that attribute"))?.1;
        Ok(())
    }
}

api! {
    fn cuPointerGetAttribute(value: *mut c_void, attribute: c_uint, ptr: usize) {
        attributes(ptr).ok_or(status(CUDA_ERROR_INVALID_VALUE))?.write(attribute, value)?;
    }

    fn cuPointerGetAttributes(
        count: c_uint,
        names: *const c_uint,
        values: *const *mut c_void,
        ptr: usize,
    ) {
        let attributes = attributes(ptr).unwrap_or_default();
        (0..count as usize).try_for_each(|at| attributes.write(*names.add(at), *values.add(at)))?;
    }

    // For pages this is one mapping, and not the reservation. Driver 580 gives a host page no base.
    fn cuMemGetAddressRange_v2(base: *mut usize, size: *mut usize, ptr: usize) {
        current()?;
        let tables = tables();
        let slab = tables.slab_at(ptr).map(|(start, slab)| [start, slab.size]);
        let page = tables.mapping_at(ptr).map(|(start, mapping)| {
            let on_host = tables.pages[&mapping.page].place == Place::Host;
            [if on_host { 0 } else { start }, mapping.size]
        });
        let range = slab.or(page);
        for (to, value) in [base, size].into_iter().zip(range.ok_or(status(CUDA_ERROR_NOT_FOUND))?)
        {
            if !to.is_null() {
                *to = value;
            }
        }
    }
}
