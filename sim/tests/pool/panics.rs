//! Which panics break a pool, and which leave it usable.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use streampool_pool::backend::{DriverResult, MemoryInfo, MemorySpec, Provider};
use streampool_pool::internal::DeviceInternals;
use streampool_pool::{DevicePtr, Error, MemoryKind, Pool};

use crate::{GIB, MIB, Rig, stalled};

/// Panics when it is asked for a gibibyte, in the middle of the pool's growth.
struct Faulty(Arc<dyn Provider>);

// SAFETY: it passes on the simulator's memory.
unsafe impl Provider for Faulty {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        assert!(size < GIB, "a planted bug");
        self.0.alloc(size)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises.
        unsafe { self.0.free(ptr, size) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        self.0.memory_info()
    }
}

#[test]
fn a_panic_inside_a_pool_ends_its_work_and_no_other_pools() {
    let rig = Rig::new(stalled(), |pool| pool);
    let provider = rig.device.dyn_driver().provider(MemorySpec::new(MemoryKind::Device)).unwrap();
    // SAFETY: it is the device's own memory.
    let pool = unsafe { Pool::builder(&rig.device).provider(Arc::new(Faulty(provider))) };
    let (pool, [queue]) = (pool.build().unwrap(), rig.queues());
    let kept = pool.alloc(&queue, 4096).unwrap();
    drop(pool.alloc(&queue, 4096).unwrap());
    assert!(catch_unwind(AssertUnwindSafe(|| pool.alloc(&queue, GIB))).is_err());

    assert!(matches!(pool.alloc(&queue, 4096), Err(Error::Broken)), "not even from a bucket");
    assert!(matches!(pool.trim(0), Err(Error::Broken)));
    assert!(matches!(kept.free(), Err(Error::Broken)));
    rig.cycle(&queue, 8 * MIB);
    rig.device.synchronize().unwrap();
}

#[test]
fn a_panic_of_the_users_own_leaves_the_pool_usable() {
    let rig = Rig::new(stalled(), |pool| pool.limit(16 * MIB).on_out_of_memory(|_| panic!("mine")));
    let [queue] = rig.queues();
    let unwind = || {
        let _dropped_on_the_way = [(); 2].map(|()| rig.pool.alloc(&queue, 8 * MIB).unwrap());
        rig.pool.alloc(&queue, 8 * MIB)
    };
    assert!(catch_unwind(AssertUnwindSafe(unwind)).is_err());
    rig.cycle(&queue, 16 * MIB);
}
