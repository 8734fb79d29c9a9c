//! Pinned host memory.

use std::fs;
use std::sync::Arc;

use streampool_cuda_rig::run_test;
use streampool_pool::backend::{DriverErrorKind, MemorySpec, Provider};
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{DevicePtr, MemoryKind, Pool};

use super::{device, exercise};
use crate::calls::*;

fn provider() -> Arc<dyn Provider> {
    device(0).dyn_driver().provider(MemorySpec::new(MemoryKind::Host)).unwrap()
}

fn pool() -> Pool {
    Pool::builder(&device(0)).kind(MemoryKind::Host).build().unwrap()
}

/// A field of the kernel's description of the mapping that starts at `ptr`, if there is one.
fn mapping(ptr: DevicePtr, field: &str) -> Option<String> {
    let (all, start) =
        (fs::read_to_string("/proc/self/smaps").unwrap(), format!("{:x}-", ptr.addr()));
    let mut lines = all.lines().skip_while(|line| !line.starts_with(&start));
    lines.find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}

fn address_space() -> usize {
    let figures = fs::read_to_string("/proc/self/statm").unwrap();
    figures.split(' ').next().unwrap().parse::<usize>().unwrap() * host_page()
}

fn host_page() -> usize {
    // SAFETY: `sysconf` takes any name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[test]
fn a_slab_is_a_registered_mapping_with_every_page_present() {
    run_test("", || {
        let (provider, device) = (provider(), device(1));
        let natives = device.dyn_driver().natives().unwrap();
        let huge = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let huge = huge.ok().map(|text| text.trim().parse::<usize>().unwrap());
        for size in [1, PAGE, 131 * MIB + 1] {
            let ptr = provider.alloc(size).unwrap();
            if let Some(huge) = huge.filter(|&huge| size >= huge) {
                assert!(ptr.addr().is_multiple_of(huge));
                assert!(mapping(ptr, "VmFlags:").unwrap().contains("hg"));
                let kib = size.next_multiple_of(host_page()) / 1024;
                assert_eq!(mapping(ptr, "Rss:").unwrap(), format!("{kib} kB"));
            }
            let found = natives.query(ptr.offset(size - 1)).unwrap().unwrap();
            assert_eq!((found.base, found.size, found.kind), (ptr, size, MemoryKind::Host));
            // SAFETY: the slab is ours and idle. The rig checks which call frees it.
            unsafe { natives.free(found) }.unwrap();
            assert_eq!(natives.query(ptr).unwrap(), None);
        }
    });
}

#[test]
fn the_driver_allocates_where_it_cannot_register() {
    run_test("no-register", falls_back);
}

#[test]
fn the_driver_allocates_where_the_device_needs_another_address() {
    run_test("no-host-pointer", falls_back);
}

#[test]
fn the_driver_allocates_when_registering_fails() {
    run_test("register-fails", falls_back);
}

fn falls_back() {
    let pool = pool();
    exercise(&mut pool.alloc_sync(3 * MIB).unwrap());
    device(0).synchronize().unwrap();
    assert!(pool.trim(0).unwrap() >= 3 * MIB);
    let ptr = provider().alloc(PAGE).unwrap();
    enter(0);
    cu!(cuMemFreeHost(ptr.addr()));
}

#[test]
fn neither_a_free_nor_a_refusal_leaves_addresses_mapped() {
    run_test("host-memory=16", || {
        let provider = provider();
        let round = || {
            // SAFETY: the slab is ours and idle.
            unsafe { provider.free(provider.alloc(5 * MIB).unwrap(), 5 * MIB) }.unwrap();
            for size in [17 * MIB, 1 << 50] {
                assert_eq!(provider.alloc(size).unwrap_err().kind, DriverErrorKind::OutOfMemory);
            }
        };
        round();
        let before = address_space();
        (0..20).for_each(|_| round());
        assert!(address_space() < before + MIB);
    });
}

/// Checkpointing code stages tensors in pinned memory, and forks a child to write them out.
#[test]
fn a_forked_child_reads_the_block_and_its_drop_leaves_the_parent_alone() {
    run_test("", || {
        let mut block = pool().alloc_sync(3 * MIB).unwrap();
        block.bytes_mut().unwrap().fill(9);
        let (last, mut status) = (block.ptr().offset(3 * MIB - 1).as_ptr::<u8>(), 0);
        // SAFETY: the child only reads mapped memory and uses the library, which allows for forks.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let byte = last.read_volatile();
                drop(block);
                libc::_exit(byte.into());
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
        }
        assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == 9, "{status:#x}");
        exercise(&mut block);
    });
}

#[test]
fn a_slab_for_a_backup_is_pinned_only_when_asked() {
    run_test("host-memory=4", || {
        let provider = provider();
        let slabs = [(); 2].map(|()| provider.alloc_unpinned(2 * PAGE).unwrap().unwrap());
        // SAFETY: the slabs are ours, and no work uses them.
        unsafe {
            provider.pin(slabs[0], 2 * PAGE).unwrap();
            assert_eq!(
                provider.pin(slabs[1], 2 * PAGE).unwrap_err().kind,
                DriverErrorKind::OutOfMemory
            );
            for slab in slabs {
                provider.free(slab, 2 * PAGE).unwrap();
                assert_eq!(mapping(slab, "Size:"), None);
            }
        }
        provider.alloc(2 * PAGE).unwrap();
    });
}

#[test]
fn there_is_no_such_slab_where_it_could_not_be_pinned() {
    run_test("no-register", || assert_eq!(provider().alloc_unpinned(PAGE), Ok(None)));
}
