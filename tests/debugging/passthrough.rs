//! Blocks as the driver's own allocations.

use std::sync::Arc;

use streampool::backend::{Driver, DriverResult, MemoryInfo, MemorySpec, Provider};
use streampool::sim::{CaptureMode, Sim};
use streampool::{Advice, DevicePtr, Error, GraphMemory, MemoryKind, On, Pool, Request, host};

use crate::{Rig, apart};

const PASS: &str = "passthrough=true,backing=pages,initial_size=8MiB";

#[test]
fn each_block_is_an_allocation_of_its_exact_size_until_its_free() {
    for settings in [PASS, "passthrough=true,check=true"] {
        let rig = Rig::stalled(Sim::builder(), settings);
        let ([queue], sim) = (rig.queues(), rig.sim());
        let mut sizes = vec![1, 1000, 256, (3 << 20) + 1];
        let alloc = |&size: &usize| rig.pool.alloc(&queue, Request::new(size).zeroed()).unwrap();
        let mut buffers: Vec<_> = sizes.iter().map(alloc).collect();
        assert_eq!(sim.host_waits(), 0);
        while !buffers.is_empty() {
            assert_eq!(sim.held(0, MemoryKind::Device), sizes.iter().sum());
            let stats = rig.pool.stats();
            assert_eq!((stats.reserved, stats.requested), (stats.used, sizes.iter().sum()));
            buffers.pop().unwrap().fill(1).unwrap();
            sizes.pop();
        }
        assert_eq!((sim.held(0, MemoryKind::Device), rig.pool.stats().host_waits), (0, 4));
        drop((buffers, queue));
        rig.finish();
    }
}

#[test]
fn a_checker_sees_what_pooling_hides() {
    for (settings, seen) in [("", false), (PASS, true)] {
        for after_free in [false, true] {
            let rig = Rig::stalled(Sim::builder(), settings);
            let [queue] = rig.queues();
            let buffer = rig.pool.alloc(&queue, 1000).unwrap();
            let (ptr, _kept) = (buffer.ptr(), (!after_free).then_some(buffer));
            // SAFETY: the simulator reports this planted fault, and touches nothing.
            _ = unsafe { queue.fill(ptr, 0, if after_free { 4 } else { 1001 }) };
            rig.sim().run_all();
            assert_eq!(!rig.sim().take_violations().is_empty(), seen, "{settings} {after_free}");
        }
    }
}

#[test]
fn a_free_waits_for_declared_uses() {
    for rig in Rig::both(PASS) {
        let [own, user] = rig.queues();
        let [mut block, copy] = [&own, &user].map(|it| rig.pool.alloc(it, 8 << 20).unwrap());
        block.fill(7).unwrap();
        user.wait(&own.record().unwrap()).unwrap();
        block.record_use(&user).unwrap();
        // SAFETY: both blocks are live, and the use is declared.
        unsafe { user.copy(copy.ptr(), block.ptr(), 8 << 20) }.unwrap();
        drop(block);
        let mut last = [0];
        copy.read((8 << 20) - 1, &mut last).unwrap();
        assert_eq!((last, rig.pool.stats().reserved), ([7], 8 << 20));
        drop((copy, own, user));
        rig.finish();
    }
}

#[test]
fn alignments_limits_and_frees_with_no_queue_work_as_usual() {
    for rig in Rig::both("passthrough=true,limit=8MiB") {
        for align in [1, 512, 4096, 1 << 20] {
            let request = Request::new(100).alignment(align);
            let buffers = [(); 3].map(|()| rig.pool.alloc_sync(request).unwrap());
            assert!(buffers.iter().all(|it| it.ptr().addr().is_multiple_of(align.max(256))));
        }
        let ptr = rig.pool.alloc_raw(On::no_queue(), 8 << 20).unwrap();
        assert!(matches!(rig.pool.alloc_sync(1), Err(Error::OutOfMemory(_))));
        // SAFETY: the block is live, and has no work.
        unsafe { rig.pool.free_idle(ptr) }.unwrap();
        assert_eq!(rig.pool.stats().reserved, 0);
        rig.finish();
    }
}

#[test]
fn a_widely_aligned_pool_does_not_claim_the_allocation_after_its_own() {
    let rig = Rig::stalled(Sim::builder(), PASS);
    let wide = Pool::builder(&rig.device).settings("passthrough=true,alignment=2MiB").unwrap();
    let wide = wide.build().unwrap();
    let (first, second) = (wide.alloc_sync(200_000).unwrap(), rig.pool.alloc_sync(256).unwrap());
    assert!(second.ptr() < first.ptr().offset(4 << 20), "the simulator packs allocations");
    assert_eq!(rig.device.pool_of(second.ptr()).unwrap().unwrap().id(), rig.pool.id());
    assert!(wide.find(second.ptr()).is_none() && wide.find(first.ptr().offset(199_999)).is_some());
}

#[test]
fn advice_covers_a_whole_block() {
    let rig = Rig::stalled(Sim::builder(), "");
    let pool = Pool::builder(&rig.device).kind(MemoryKind::Shared).settings(PASS).unwrap();
    let buffer = pool.build().unwrap().alloc_sync(100).unwrap();
    assert_eq!(buffer.advise(0, 100, Advice::SET_READ_MOSTLY, &[]).unwrap().warning, None);
    assert_eq!(rig.sim().advice(buffer.ptr().offset(99)), Advice::SET_READ_MOSTLY);
}

/// The simulator's memory, 16 bytes on.
struct Askew(Arc<dyn Provider>);

// SAFETY: each allocation is the end of one of the simulator's.
unsafe impl Provider for Askew {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        Ok(self.0.alloc(size + 16)?.offset(16))
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: this is the allocation that `ptr` came from.
        unsafe { self.0.free(DevicePtr::new(ptr.addr() - 16), size + 16) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        self.0.memory_info()
    }
}

#[test]
fn a_block_lies_within_a_badly_aligned_allocation() {
    for size in [10, 250, 256, 1000] {
        let rig = Rig::stalled(Sim::builder(), "");
        let provider = rig.sim().driver(0).provider(MemorySpec::new(MemoryKind::Device)).unwrap();
        // SAFETY: it is the device's own memory.
        let builder = unsafe { Pool::builder(&rig.device).provider(Arc::new(Askew(provider))) };
        let pool = builder.settings("passthrough=true").unwrap().build().unwrap();
        pool.alloc_sync(size).unwrap().fill(1).unwrap();
        drop(pool);
        rig.finish();
    }
}

#[test]
fn a_capture_survives_and_keeps_its_blocks() {
    let rig = Rig::stalled(Sim::builder(), PASS);
    let ([queue, beside], sim, memory) = (rig.queues(), rig.sim(), GraphMemory::new(&rig.device));
    let capture = memory.announce(&queue).unwrap();
    // SAFETY: the test has only device memory.
    unsafe { sim.begin_capture(&queue, CaptureMode::Global) };
    rig.pool.alloc(&queue, 1000).unwrap().fill(1).unwrap();
    rig.pool.alloc(&beside, 24).unwrap().fill(1).unwrap();
    let graph = sim.end_capture(&queue).unwrap_or_else(|| panic!("{:?}", sim.check()));
    drop(capture);
    drop(rig.pool.alloc(&beside, 8).unwrap());
    assert_eq!(sim.held(0, MemoryKind::Device), 1000);
    // SAFETY: the graph touches only device memory, which it still holds.
    unsafe { graph.replay(&queue) };
    memory.release(&queue).unwrap();
    drop((graph, memory, queue, beside));
    rig.finish();
}

#[test]
fn the_environment_passes_every_kind_through_but_not_the_user_s_memory() {
    let body = || {
        let device = host::platform().unwrap().device(0).unwrap();
        for kind in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared] {
            let pool = device.default_pool(kind).unwrap();
            let buffer = pool.alloc_sync(5000).unwrap();
            assert_eq!(pool.stats().reserved, 5120);
            // SAFETY: the buffer outlives the pool over it.
            let over = || unsafe { Pool::builder(&device).over(buffer.ptr(), 5000) };
            over().build().unwrap();
            over().settings("passthrough=true").unwrap().build().unwrap_err();
        }
    };
    apart("passthrough=true", body).inspect(|ended| assert_eq!(ended.said(), ""));
}
