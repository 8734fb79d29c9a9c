//! The steps before a request fails, and what each may cost.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use streampool_pool::backend::DriverErrorKind::OutOfMemory;
use streampool_pool::backend::{Driver, DriverResult, MemoryInfo, MemorySpec, Pages, Provider};
use streampool_pool::{Backing, Buffer, DevicePtr, Error, GraphMemory, MemoryKind, Pool, Request};
use streampool_sim::{Call, CaptureMode, Fault, Pace, Sim};

use crate::{GIB, MIB, Rig, stalled};

const PLAIN_AND_ISOLATED: [Request; 2] =
    [Request::new(32 * MIB), Request::new(32 * MIB).isolated()];

#[test]
fn another_pools_idle_memory_is_taken_before_the_handler_or_a_host_wait() {
    for request in PLAIN_AND_ISOLATED {
        let rig = Rig::new(stalled().memory(64 * MIB), |pool| {
            pool.on_out_of_memory(|figures| panic!("{figures:?}"))
        });
        let _idle = Pool::builder(&rig.device).initial_size(48 * MIB).build().unwrap();
        let [queue, busy] = rig.queues();
        rig.cycle(&busy, 8 * MIB);
        rig.pool.alloc(&queue, request).unwrap();
        assert_eq!((rig.sim.host_waits(), rig.pool.stats().host_waits), (0, 0));
    }
}

#[test]
fn the_handler_is_asked_while_it_frees_something_and_says_to_try_again() {
    let [plain, isolated] = PLAIN_AND_ISOLATED;
    // Only a plain block can reuse a pending free. The others need it to finish.
    let kinds = [
        ("", plain, Pace::Manual),
        ("", isolated, Pace::AtOnce),
        ("passthrough=true", plain, Pace::AtOnce),
    ];
    for (settings, request, pace) in kinds {
        // Its answer, the blocks that it can free, and how often it is then called.
        for (answer, blocks, calls) in [(true, 2, 2), (true, 1, 2), (true, 0, 1), (false, 1, 1)] {
            let spare = Arc::<Mutex<Vec<Buffer>>>::default();
            let called = Arc::<AtomicUsize>::default();
            let (kept, count) = (Arc::downgrade(&spare), called.clone());
            let rig = Rig::new(Sim::builder().pace(pace), |pool| {
                pool.settings(settings).unwrap().limit(32 * MIB).on_out_of_memory(move |_| {
                    assert!(count.fetch_add(1, Relaxed) < calls, "it was called once too often");
                    kept.upgrade().unwrap().lock().unwrap().pop();
                    answer
                })
            });
            let [queue] = rig.queues();
            let mut all = Vec::from([(); 2].map(|()| rig.pool.alloc(&queue, 16 * MIB).unwrap()));
            spare.lock().unwrap().extend(all.drain(..blocks));
            let outcome = (rig.pool.alloc(&queue, request).is_ok(), called.load(Relaxed));
            assert_eq!(outcome, (blocks == 2, calls), "{settings} {request:?}");
        }
    }
}

#[test]
fn a_driver_that_refuses_what_it_calls_free_is_out_of_memory() {
    for backing in [Backing::Pages, Backing::Slabs] {
        for request in PLAIN_AND_ISOLATED {
            let rig = Rig::new(stalled(), |pool| pool.backing(backing));
            let [queue] = rig.queues();
            rig.sim.inject(Fault::always().of([Call::Alloc, Call::Create]));
            let refused = rig.pool.alloc(&queue, request);
            assert!(matches!(refused, Err(Error::OutOfMemory(_))), "{refused:?}");
        }
    }
}

#[test]
fn scarce_addresses_are_reserved_in_smaller_pieces() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    rig.sim.inject(Fault::always().of([Call::Reserve]).kind(OutOfMemory));
    let refusal = rig.refusal(&queue, 8 * MIB);
    assert!(refusal.out_of_addresses && refusal.to_string().contains("ulimit -v"), "{refusal}");
    rig.sim.clear_faults();
    rig.sim.inject(Fault::nth(0).of([Call::Reserve]).kind(OutOfMemory));
    rig.alloc(&queue, 8 * MIB);
    assert!((8 * MIB..GIB).contains(&rig.sim.usage().addresses), "{:?}", rig.sim.usage());
    assert!(!rig.refusal(&queue, 100 * GIB).out_of_addresses);
}

#[test]
fn an_alignment_far_above_the_limit_costs_only_addresses() {
    let rig = Rig::new(stalled(), |pool| pool.limit(2 * MIB));
    let [queue] = rig.queues();
    let ptr = rig.pool.alloc_raw(&queue, Request::new(2 * MIB).alignment(GIB)).unwrap();
    assert!(ptr.addr().is_multiple_of(GIB));
    assert!(rig.pool.alloc_raw(&queue, Request::new(0).alignment(1 << 62)).is_err());
}

#[test]
fn memory_that_others_have_taken_since_the_last_growth_is_not_counted_on() {
    for (overcommit, headroom) in [(true, 0), (false, 64 * MIB)] {
        let sim = stalled().memory(8 * GIB).overcommits(overcommit);
        let rig = Rig::new(sim, |pool| pool.headroom(headroom).backing(Backing::Slabs));
        let [queue] = rig.queues();
        rig.alloc(&queue, 16 * MIB);
        let other = Pool::builder(&rig.device).backing(Backing::Slabs).build().unwrap();
        let _rest = other.alloc(&queue, 8 * GIB - 16 * MIB - headroom).unwrap();
        rig.refusal(&queue, 16 * MIB);
    }
}

#[test]
fn small_and_large_blocks_use_each_others_slabs_at_the_limit() {
    let rig = Rig::new(stalled(), |pool| pool.backing(Backing::Slabs).limit(8 * MIB));
    let [queue] = rig.queues();
    rig.cycle(&queue, 8 * MIB);
    rig.alloc(&queue, 4 * MIB);
    rig.alloc(&queue, 256);
}

#[test]
fn frees_with_declared_uses_count_against_the_budget() {
    let rig = Rig::new(stalled(), |pool| pool.pending_budget(32 * MIB));
    let [home, user] = rig.queues();
    for round in 0..20 {
        let block = rig.alloc(&home, 8 * MIB);
        rig.pool.record_use(&user, block.ptr).unwrap();
        rig.sim.kernel(&user, block.ptr, 0);
        rig.free(&home, block);
        assert_eq!(rig.pool.stats().inserted_waits > 0, round > 4, "round {round}");
    }
    assert!(rig.sim.usage().peak_held <= 48 * MIB, "{:?}", rig.sim.usage());
}

#[test]
fn a_slab_is_freed_for_room_only_as_a_last_attempt() {
    let asked = Arc::<AtomicUsize>::default();
    let count = asked.clone();
    let rig = Rig::new(stalled(), |pool| {
        let handler = move |_: &_| count.fetch_add(1, Relaxed) > 0;
        pool.backing(Backing::Slabs).limit(64 * MIB).on_out_of_memory(handler)
    });
    let [queue] = rig.queues();
    rig.cycle(&queue, 32 * MIB);
    rig.device.synchronize().unwrap();
    rig.alloc(&queue, 48 * MIB);
    assert_eq!((asked.load(Relaxed), rig.pool.stats().host_waits), (1, 1));
}

#[test]
fn a_request_with_no_queue_never_takes_what_a_graph_may_touch() {
    let rig = Rig::new(stalled(), |pool| pool.limit(8 * MIB));
    let ([queue], memory) = (rig.queues(), GraphMemory::new(&rig.device));
    rig.capture(&memory, &queue, CaptureMode::Global, || _ = rig.cycle(&queue, 8 * MIB));
    assert!(matches!(rig.pool.alloc_sync(8 * MIB), Err(Error::OutOfMemory(_))));
    assert_eq!((rig.sim.host_waits(), rig.pool.stats().host_waits), (0, 0));
}

/// Says that a tenth of what is free is, as a driver does that leaves out the page cache.
struct Modest(Arc<dyn Provider>);

// SAFETY: it passes on the simulator's memory.
unsafe impl Provider for Modest {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        self.0.alloc(size)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.0.free(ptr, size) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        self.0.memory_info().map(|info| MemoryInfo::new(info.free / 10, info.total))
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.0.pages()
    }
}

#[test]
fn the_driver_is_asked_for_more_than_it_says_is_free() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let mut rig = Rig::new(stalled().memory(GIB), |pool| pool);
        let memory = rig.sim.driver(0).provider(MemorySpec::new(MemoryKind::Device)).unwrap();
        // SAFETY: it is the device's own memory.
        let builder = unsafe { Pool::builder(&rig.device).provider(Arc::new(Modest(memory))) };
        rig.pool = builder.backing(backing).build().unwrap();
        let [queue] = rig.queues();
        let blocks = [500, 300, 200].map(|mib| rig.alloc(&queue, mib * MIB));
        rig.refusal(&queue, 100 * MIB);
        assert_eq!(rig.pool.stats().reserved, 1000 * MIB);
        blocks.into_iter().for_each(|block| rig.free(&queue, block));
    }
}
