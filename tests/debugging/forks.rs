//! A child that is forked while the pool's locks are held.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use streampool::backend::{Driver, DriverResult, MemoryInfo, MemorySpec, Provider};
use streampool::sim::Sim;
use streampool::{Buffer, DevicePtr, Error, MemoryKind, Pool, Queue, Request};

use crate::{Rig, apart};

const MIB: usize = 1 << 20;
const LIMIT: usize = 256 * MIB;

/// The simulator's memory. A large allocation stops inside the driver until it is let go.
struct Paused {
    memory: Arc<dyn Provider>,
    entered: SyncSender<()>,
    let_go: Mutex<Receiver<()>>,
}

// SAFETY: each allocation is one of the simulator's.
unsafe impl Provider for Paused {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        if size >= LIMIT / 2 {
            self.entered.send(()).unwrap();
            self.let_go.lock().unwrap().recv().unwrap();
        }
        self.memory.alloc(size)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.memory.free(ptr, size) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        self.memory.memory_info()
    }
}

fn call_everything(pool: &Pool, queue: &Queue, mut buffer: Buffer) {
    let (device, ptr) = (pool.device(), buffer.ptr());
    assert_eq!(pool.limit(), Some(LIMIT));
    assert_eq!((pool.stats().used, pool.find(ptr), device.find(ptr)), (0, None, None));
    assert!(!buffer.is_exported());
    pool.reset_peaks();
    device.platform().on_error(|_| ());
    device.platform().on_warning(|_| ());
    let refusals = [
        pool.alloc(queue, MIB).err(),
        pool.alloc_sync(MIB).err(),
        pool.alloc_after(queue, MIB, &[]).err(),
        pool.record_use(queue, ptr).err(),
        pool.pin(ptr).err(),
        pool.allow_peer(device).err(),
        pool.trim(0).err(),
        pool.set_limit(None).err(),
        pool.catch_up().err(),
        buffer.fill(0).err(),
        buffer.read(0, &mut [0]).err(),
        buffer.bytes().err(),
        buffer.record_use(queue).err(),
        buffer.export().err(),
        queue.record().err(),
        queue.synchronize().err(),
        device.pool_of(ptr).err(),
        device.default_pool(MemoryKind::Device).err(),
        device.create_queue().err(),
        device.synchronize().err(),
        Pool::builder(device).build().err(),
    ];
    for (index, refusal) in refusals.iter().enumerate() {
        assert!(matches!(refusal, Some(Error::Forked)), "call {index}: {refusal:?}");
    }
    buffer.free().unwrap();
}

#[test]
fn no_call_waits_for_a_lock_that_the_parent_held() {
    let body = || {
        let rig = Rig::stalled(Sim::builder(), "");
        let memory = rig.sim().driver(0).provider(MemorySpec::new(MemoryKind::Device)).unwrap();
        let ((entered, has_entered), (release, let_go)) = (sync_channel(0), sync_channel(0));
        let paused = Arc::new(Paused { memory, entered, let_go: let_go.into() });
        // SAFETY: it is the device's own memory.
        let builder = unsafe { Pool::builder(&rig.device).provider(paused) };
        let (pool, [queue]) = (builder.limit(LIMIT).build().unwrap(), rig.queues());
        let buffer = pool.alloc(&queue, MIB).unwrap();
        std::thread::scope(|scope| {
            // An isolated block is made under both its queue's lock and the heap's.
            scope.spawn(|| pool.alloc(&queue, Request::new(LIMIT / 2).isolated()).unwrap());
            has_entered.recv().unwrap();
            let mut status = -1;
            // SAFETY: the child leaves without running a handler, and an alarm ends it if it hangs.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(30);
                    let calls = || call_everything(&pool, &queue, buffer);
                    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(calls));
                    libc::_exit(outcome.is_err().into());
                }
                libc::waitpid(child, &mut status, 0);
            }
            release.send(()).unwrap();
            assert_eq!(status, 0, "the child hung or got a wrong answer");
        });
    };
    apart("", body).inspect(|ended| assert_eq!(ended.said(), ""));
}
