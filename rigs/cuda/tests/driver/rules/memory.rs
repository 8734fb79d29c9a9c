//! Slabs, pages, pinned memory, and what the driver says about them.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::CUmemorytype::*;
use cudarc::driver::sys::CUpointer_attribute::*;

use super::rule;
use crate::calls::*;

fn address_range(ptr: usize) -> (usize, usize) {
    let mut size = 0usize;
    (get!(cuMemGetAddressRange_v2(&raw mut size, ptr)), size)
}

fn access(ptr: usize) -> usize {
    get!(cuMemGetAccess([1u32, 0].as_ptr(), ptr))
}

#[test]
fn a_free_waits_for_all_streams_and_an_unmap_for_none() {
    rule(|| {
        let slab = get!(cuMemAlloc_v2(8 * MIB));
        let mapped = map_and_grant(&[Properties::device(0).create(PAGE)], 0);
        let hold = Hold::new(new_stream());
        cu!(cuMemUnmap(mapped, PAGE));
        hold.blocks(|| cu!(cuMemFree_v2(slab)));
    });
}

#[test]
fn a_page_maps_whole_and_starts_with_no_access() {
    rule(|| {
        let device = Properties::device(0);
        assert_eq!(get!(cuMemGetAllocationGranularity(device.0.as_ptr(), 0)), PAGE);
        let (page, base) = (device.create(2 * PAGE), map(&[]));
        cu!(cuMemMap(base, PAGE, 0, page, 0) => CUDA_ERROR_NOT_SUPPORTED);
        was_found("maps whole");
        cu!(cuMemMap(base, 2 * PAGE, 0, page, 0));
        assert_eq!(access(base), 0);
        assert_eq!(grant(base, 3 * PAGE, 0), CUDA_ERROR_INVALID_VALUE);
        assert_eq!((grant(base, 2 * PAGE, 0), access(base + PAGE)), (CUDA_SUCCESS, 3));
        cu!(cuMemUnmap(base, PAGE) => CUDA_ERROR_INVALID_VALUE);
        was_found("not whole mappings");

        cu!(cuMemUnmap(base, 2 * PAGE));
        cu!(cuMemMap(base, 2 * PAGE, 0, page, 0));
        assert_eq!(access(base), 0);
    });
}

#[test]
fn a_page_has_several_addresses_and_lasts_as_long_as_any() {
    rule(|| {
        let page = Properties::device(0).create(PAGE);
        let (first, second) = (map_and_grant(&[page], 0), map_and_grant(&[page], 0));
        fill(first, 4, PAGE);
        cu!(cuMemRelease(page));
        cu!(cuMemUnmap(first, PAGE));
        assert_eq!(byte_at(second + PAGE - 1), 4);
        let before = free_memory();
        cu!(cuMemUnmap(second, PAGE));
        assert!(free_memory() >= before + PAGE);
    });
}

#[test]
fn host_pages_lie_beside_device_pages_and_take_none_of_the_device() {
    rule(|| {
        let before = free_memory();
        let large = Properties::HOST.create(256 * MIB);
        assert!(free_memory() + 32 * MIB > before);
        cu!(cuMemRelease(large));

        let pages = [Properties::device(0), Properties::HOST].map(|place| place.create(PAGE));
        let (mixed, slab) = (map_and_grant(&pages, 0), get!(cuMemAlloc_v2(2 * PAGE)));
        fill(mixed, 8, 2 * PAGE);
        cu!(cuMemcpyAsync(slab, mixed, 2 * PAGE, 0));
        assert_eq!((byte_at(slab), byte_at(slab + 2 * PAGE - 1)), (8, 8));
    });
}

#[test]
fn a_fill_may_span_host_pages_that_only_the_device_can_reach() {
    rule(|| {
        let base = map_and_grant(&[(); 2].map(|()| Properties::HOST.create(PAGE)), 0);
        fill(base, 2, 2 * PAGE);
        assert_eq!(address_range(base + PAGE + 1), (0, PAGE));
        assert_eq!((byte_at(base), byte_at(base + 2 * PAGE - 1)), (2, 2));
    });
}

#[test]
fn pointers_to_pages_are_described_unlike_those_to_slabs() {
    rule(|| {
        let slab = get!(cuMemAlloc_v2(2 * PAGE));
        let pages = map_and_grant(&[(); 2].map(|()| Properties::device(0).create(PAGE)), 0);
        let describe = |ptr| {
            let names = [
                CU_POINTER_ATTRIBUTE_CONTEXT,
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            ];
            let mut values = [0usize; 3];
            let outputs = values.each_mut().map(std::ptr::from_mut);
            cu!(cuPointerGetAttributes(3, names.as_ptr(), outputs.as_ptr(), ptr));
            values
        };
        let (context, device) = (get!(cuCtxGetCurrent()), CU_MEMORYTYPE_DEVICE as usize);
        assert_eq!(describe(slab + PAGE), [context, device, 2 * PAGE]);
        assert_eq!(describe(pages + PAGE), [0, device, 8 * PAGE]);
        assert_eq!(describe((&raw const context).addr())[..2], [0, 0]);
        assert_eq!(address_range(slab + PAGE), (slab, 2 * PAGE));
        assert_eq!(address_range(pages + PAGE + 1), (pages + PAGE, PAGE));

        let mut handle = [0u8; 64];
        cu!(cuIpcGetMemHandle(&raw mut handle, slab));
        cu!(cuIpcGetMemHandle(&raw mut handle, pages) => CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn a_page_exports_as_a_descriptor_if_it_was_made_for_that() {
    rule(|| {
        let (plain, mut fd) = (Properties::device(0), -1);
        let page = plain.create(PAGE);
        cu!(cuMemExportToShareableHandle(&raw mut fd, page, 1, 0) => CUDA_ERROR_INVALID_VALUE);
        was_found("not made for that");

        let page = plain.exportable().create(PAGE);
        let own = map_and_grant(&[page], 0);
        fill(own, 3, PAGE);
        cu!(cuMemExportToShareableHandle(&raw mut fd, page, 1, 0));
        // SAFETY: the export made it for us. Dropping it checks that the import left it open.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        let imported = map_and_grant(&[get!(cuMemImportFromShareableHandle(fd.as_raw_fd(), 1))], 0);
        drop(fd);
        fill(imported, 9, 1);
        assert_eq!([own, imported + 1].map(byte_at), [9, 3]);
    });
}

#[test]
fn registered_memory_is_pinned_memory_until_it_is_unregistered() {
    rule(|| {
        let mut memory = memmap2::MmapMut::map_anon(PAGE).unwrap();
        let ptr = memory.as_mut_ptr().expose_provenance();
        cu!(cuMemHostRegister_v2(ptr, PAGE, 3));
        cu!(cuMemHostRegister_v2(ptr + MIB, MIB, 3) => CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        cu!(cuMemFreeHost(ptr) => CUDA_ERROR_INVALID_VALUE);
        let described = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let expected = [CU_MEMORYTYPE_HOST as usize, ptr, PAGE];
        assert_eq!(described.map(|name| attribute(name, ptr + MIB)), expected);
        fill(ptr + 1, 6, PAGE - 1);
        assert_eq!(memory[..2], [0, 6]);

        cu!(cuMemHostUnregister(ptr));
        cu!(cuMemHostUnregister(ptr) => CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        was_found("overlaps known memory");
    });
}

#[test]
fn managed_memory_may_exceed_the_device_and_alone_takes_advice() {
    rule(|| {
        let (size, read_mostly, host) = (free_memory() + 64 * MIB, 1, 2);
        cu!(cuMemAlloc_v2(std::ptr::from_mut(&mut 0usize), size) => CUDA_ERROR_OUT_OF_MEMORY);
        let managed = get!(cuMemAllocManaged(size, 1));
        cu!(cuMemAdvise_v2(managed + 1, 1, read_mostly, host));
        let read = |len| get!(cuMemRangeGetAttribute(4, read_mostly, managed, len));
        assert_eq!((read(4096), read(MIB)), (1, 0));
        cu!(cuMemFree_v2(managed));

        for other in [get!(cuMemAlloc_v2(MIB)), get!(cuMemHostAlloc(MIB, 3))] {
            cu!(cuMemAdvise_v2(other, MIB, read_mostly, host) => CUDA_ERROR_INVALID_VALUE);
            was_found("not managed memory");
        }
    });
}
