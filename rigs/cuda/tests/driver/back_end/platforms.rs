//! WSL2, integrated GPUs, managed memory beyond the device, and green contexts.

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
use streampool_cuda_rig::run_test;
use streampool_pool::backend::{MemoryInfo, MemorySpec, RawQueue};
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{Backing, Error, MemoryKind, On, Ownership, Pool, QueueOptions};

use super::{device, exercise};
use crate::calls::*;

fn pool(kind: MemoryKind) -> Pool {
    Pool::builder(&device(0)).kind(kind).build().unwrap()
}

fn memory_info(kind: MemoryKind) -> MemoryInfo {
    device(0).dyn_driver().provider(MemorySpec::new(kind)).unwrap().memory_info().unwrap()
}

/// The backing of a pool that works, and whether its memory is fit for RDMA.
fn try_out(pool: &Pool) -> (Backing, bool) {
    let mut block = pool.alloc_sync(3 * MIB).unwrap();
    exercise(&mut block);
    let rdma = attribute(CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, block.ptr().addr());
    (pool.backing(), rdma != 0)
}

/// Checks what pools use, shareable or not, and that finding that out kept no memory.
fn expect_pools(backing: Backing, rdma: bool) {
    enter(0);
    let before = free_memory();
    let pools =
        [false, true].map(|shareable| Pool::builder(&device(0)).shareable(shareable).build());
    assert_eq!(free_memory(), before);
    assert_eq!(pools.map(|pool| try_out(&pool.unwrap())), [(backing, rdma); 2]);
}

#[test]
fn pages_are_marked_for_rdma_where_that_works() {
    run_test("", || expect_pools(Backing::Pages, true));
}

#[test]
fn pages_lose_the_mark_where_it_denies_access() {
    run_test("rdma-fails", || expect_pools(Backing::Pages, false));
}

#[test]
fn slabs_serve_where_no_page_gets_access() {
    run_test("access-fails", || expect_pools(Backing::Slabs, true));
}

#[test]
fn slabs_serve_where_there_are_no_pages() {
    run_test("no-pages", || expect_pools(Backing::Slabs, true));
}

#[test]
fn a_full_device_is_not_taken_for_one_without_pages() {
    run_test("rdma-fails", || {
        enter(0);
        let everything = get!(cuMemAlloc_v2(free_memory()));
        let pool = pool(MemoryKind::Device);
        assert!(matches!(pool.alloc_sync(MIB), Err(Error::OutOfMemory(_))));
        cu!(cuMemFree_v2(everything));
        assert_eq!(try_out(&pool), (Backing::Pages, false));
    });
}

#[test]
fn an_integrated_device_has_the_page_cache_to_give() {
    run_test("integrated,memory=256", || {
        for kind in [MemoryKind::Device, MemoryKind::Shared] {
            assert_eq!(memory_info(kind).total, 256 * MIB);
            let pool = pool(kind);
            let mut block = pool.alloc_sync(160 * MIB).unwrap();
            exercise(&mut block);
            if kind == MemoryKind::Device {
                assert!(matches!(pool.alloc_sync(160 * MIB), Err(Error::OutOfMemory(_))));
            }
        }
    });
}

#[test]
fn managed_memory_may_exceed_the_device_but_not_the_machine() {
    run_test("memory=64", || {
        let (pool, host) = (pool(MemoryKind::Shared), memory_info(MemoryKind::Host));
        assert_eq!(memory_info(MemoryKind::Shared).total, host.total + 64 * MIB);
        exercise(&mut pool.alloc_sync(128 * MIB).unwrap());
        assert!(matches!(pool.alloc_sync(host.total + 128 * MIB), Err(Error::OutOfMemory(_))));
    });
}

#[test]
fn managed_memory_that_cannot_migrate_must_fit_the_device() {
    run_test("memory=64,no-migration", || {
        assert_eq!(memory_info(MemoryKind::Shared), MemoryInfo::new(64 * MIB, 64 * MIB));
        assert!(matches!(
            pool(MemoryKind::Shared).alloc_sync(128 * MIB),
            Err(Error::OutOfMemory(_))
        ));
    });
}

#[test]
fn a_green_contexts_stream_is_ordered_like_any_other() {
    run_test("", || {
        enter(1);
        let (device, (green, stream)) = (device(1), green_stream(1));
        let context = get!(cuCtxFromGreenCtx(green));
        cu!(cuCtxSetCurrent(context));
        let pool = Pool::builder(&device).limit(4 * MIB).build().unwrap();
        // SAFETY: the stream is never destroyed, and the block's one use is on it.
        let (queue, bare) = unsafe {
            let queue =
                device.wrap_queue(RawQueue(stream), Ownership::Borrowed, QueueOptions::new());
            (queue.unwrap(), On::bare(&device, RawQueue(stream)))
        };
        for on in [On::queue(&queue), bare] {
            let (ptr, hold) = (pool.alloc_raw(on, 4 * MIB).unwrap(), Hold::new(stream));
            cu!(cuMemsetD8Async(ptr.addr(), 1, 4 * MIB, stream));
            // SAFETY: as above.
            unsafe { pool.free_raw(on, ptr) }.unwrap();
            let mut next = pool.alloc(&device.create_queue().unwrap(), 4 * MIB).unwrap();
            hold.blocks(|| exercise(&mut next));
        }
        assert_eq!(get!(cuCtxGetCurrent()), context);
    });
}

#[test]
fn a_stream_of_a_separate_context_is_refused() {
    run_test("", || {
        let device = device(0);
        get!(cuCtxCreate_v2(0, 0));
        // SAFETY: the stream is never destroyed.
        let queue = unsafe {
            device.wrap_queue(RawQueue(new_stream()), Ownership::Borrowed, QueueOptions::new())
        };
        assert!(queue.unwrap_err().to_string().contains("primary context"));
    });
}
