//! Backups that are not pinned, whose bytes pass through a stage.

use std::sync::{Arc, Mutex};

use streampool_pool::backend::{DriverResult, MemoryInfo, MemorySpec, Provider};
use streampool_pool::internal::{DeviceInternals, sleep_into};
use streampool_pool::{Buffer, DevicePtr, MemoryKind, WakeOptions, tag};
use streampool_sim::{Call, Fault};

use crate::{MIB, Rig, stalled};

/// Gives the simulator's host memory as if it were not pinned, and lists the slabs that it pins.
struct Unpinned(Arc<dyn Provider>, Mutex<Vec<DevicePtr>>);

// SAFETY: the slabs are the simulator's.
unsafe impl Provider for Unpinned {
    fn alloc(&self, _: usize) -> DriverResult<DevicePtr> {
        unreachable!("the stage comes from the pool's device")
    }

    fn alloc_unpinned(&self, size: usize) -> DriverResult<Option<DevicePtr>> {
        self.0.alloc(size).map(Some)
    }

    unsafe fn pin(&self, ptr: DevicePtr, _: usize) -> DriverResult<()> {
        self.1.lock().unwrap().push(ptr);
        Ok(())
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.free(ptr, size) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        self.0.memory_info()
    }
}

/// Blocks with gaps between them, which fill several stages and end at odd places.
struct Tagged {
    name: &'static str,
    blocks: Vec<Buffer>,
    unpinned: Arc<Unpinned>,
    rig: Rig,
}

/// The offsets of some bytes of a block, each with the value that it is given.
fn marks(block: &Buffer) -> impl Iterator<Item = (usize, [u8; 1])> + use<> {
    let size = block.size();
    (0..size)
        .step_by(700_001)
        .chain([size - 1])
        .map(move |at| (at, [((size + at) % 251) as u8 | 1]))
}

impl Tagged {
    fn new(name: &'static str) -> Self {
        let (rig, _tag) = (Rig::new(stalled(), |pool| pool), tag(name));
        let [queue] = rig.queues();
        let sizes = [300, 700, 3 * MIB + 512, 2 * MIB, 19 * MIB + 1, 5 * MIB, 6 * MIB];
        let all = sizes.map(|size| rig.pool.alloc(&queue, size).unwrap());
        let mut blocks: Vec<_> = all.into_iter().step_by(2).collect();
        for block in &mut blocks {
            marks(block).for_each(|(at, byte)| block.write(at, &byte).unwrap());
        }
        let host = rig.device.dyn_driver().provider(MemorySpec::new(MemoryKind::Host)).unwrap();
        Self { name, blocks, unpinned: Arc::new(Unpinned(host, Mutex::default())), rig }
    }

    fn sleep(&self) -> bool {
        // SAFETY: no other test has this tag, and this one launches no work meanwhile.
        unsafe { sleep_into(&[self.name], &(self.unpinned.clone() as _)) }.is_ok()
    }

    fn wake(&self, keep: bool) -> bool {
        self.rig.pool.wake(&[], WakeOptions::new().keep_backup(keep)).is_ok()
    }

    fn check(&self) {
        for block in &self.blocks {
            for (at, expected) in marks(block) {
                let mut found = [0];
                block.read(at, &mut found).unwrap();
                assert_eq!(found, expected, "at offset {at} of {block:?}");
            }
        }
    }
}

#[test]
fn a_backup_is_pinned_only_once_it_is_kept() {
    let it = Tagged::new("staged");
    let cycle = |keep| {
        let before = it.rig.sim.calls(Call::Copy);
        assert!(it.sleep() && it.wake(keep));
        let copies = it.rig.sim.calls(Call::Copy) - before;
        it.check();
        (it.unpinned.1.lock().unwrap().len(), copies)
    };
    let (pins, staged) = cycle(false);
    assert_eq!((pins, it.rig.on_host()), (0, 0));
    assert_eq!(cycle(true).0, 1);
    let (pins, direct) = cycle(true);
    assert!(pins == 1 && direct < staged, "{pins} pins; {direct} copies against {staged}");
    cycle(false);
    assert_eq!(it.rig.on_host(), 0);
}

#[test]
fn any_failed_call_loses_nothing() {
    for nth in 0.. {
        let mut it = Tagged::new("staged and failing");
        it.rig.device.platform().on_error(|_| {});
        it.rig.sim.inject(Fault::nth(nth));
        if it.sleep() && !it.wake(false) {
            assert!(it.wake(false));
        }
        it.rig.sim.clear_faults();
        it.check();
        it.blocks.clear();
        it.rig.drain_and_trim();
        assert_eq!(it.rig.sim.usage().held, 0, "after call {nth} failed");
        if it.rig.sim.failed_calls() == 0 {
            return assert!(nth > 20);
        }
    }
}
