//! The devices that the program has used, each with its pools.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use streampool_pool::internal::{expect_plain_copies, prefer_sharing, show_in_top};
use streampool_pool::{Device, DevicePtr, MemoryKind, Native, Pool, Queue, Result};

use crate::driver::{self, ask, within};
use crate::status::{Outcome, say, status_of};
use crate::{calls, captures};

pub(crate) struct Gpu {
    pub device: Device,
    /// Its `CUdevice`.
    pub handle: c_int,
    pub primary: usize,
    pub pool: Pool,
    pub legacy: Queue,
    /// Made at the first pinned allocation.
    pinned: OnceLock<Pool>,
    /// Whether other devices may work on its memory.
    has_peers: AtomicBool,
    /// Whether its primary context has been reset, and not used by us since.
    was_reset: AtomicBool,
}

static GPUS: OnceLock<Vec<OnceLock<Gpu>>> = OnceLock::new();

/// None of our locks guards anything that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn started() -> impl Iterator<Item = &'static Self> {
        GPUS.get().into_iter().flatten().filter_map(OnceLock::get)
    }

    pub fn get(handle: c_int) -> Outcome<&'static Self> {
        match Self::started().find(|gpu| gpu.handle == handle) {
            Some(gpu) => Ok(gpu),
            None => Self::start(handle).map_err(status_of),
        }
    }

    #[cold]
    fn start(handle: c_int) -> Result<&'static Self> {
        calls::watch_for_forks();
        // Any block may be asked for an IPC handle.
        prefer_sharing();
        expect_plain_copies();
        show_in_top();
        let platform = streampool_cuda::platform()?;
        let device = platform.wrap_device(Native::new("cuda", handle as usize))?;
        let gpu = Self {
            handle,
            primary: device.native_context()?.raw(),
            pool: device.default_pool(MemoryKind::Device)?,
            legacy: device.default_queue()?,
            pinned: OnceLock::new(),
            has_peers: AtomicBool::new(false),
            was_reset: AtomicBool::new(false),
            device,
        };
        let all = GPUS.get_or_init(|| {
            if crate::lookup::is_only_copy() {
                platform.on_error(|error| say(format_args!("{error}")));
            }
            platform.devices().iter().map(|_| OnceLock::new()).collect()
        });
        let gpu = all[gpu.device.ordinal()].get_or_init(|| gpu);
        captures::tell_newcomers().map(|()| gpu)
    }

    /// The device of a live context.
    pub unsafe fn of(context: usize) -> Outcome<&'static Self> {
        let gpu = match Self::started().find(|gpu| gpu.primary == context) {
            Some(gpu) => gpu,
            None => Self::get(within(context, || ask(|to| driver::cuCtxGetDevice(to)))?)?,
        };
        gpu.revive().map(|()| gpu)
    }

    /// The thread's device, and the context that would own its allocations, if it has one.
    pub unsafe fn current() -> Outcome<Option<(&'static Self, usize)>> {
        let Ok(context @ 1..) = ask(|to| driver::cuCtxGetCurrent(to)) else { return Ok(None) };
        let gpu = Self::of(context)?;
        Ok(Some((gpu, if context == gpu.primary { context } else { driver::context_of(0)? })))
    }

    pub fn pinned(&self) -> Outcome<&Pool> {
        if let Some(pool) = self.pinned.get() {
            return Ok(pool);
        }
        let pool = self.device.default_pool(MemoryKind::Host).map_err(status_of)?;
        Ok(self.pinned.get_or_init(|| pool))
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        [&self.pool].into_iter().chain(self.pinned.get())
    }

    /// Whether `ptr` is among some pool's addresses, live or not.
    pub fn is_pooled(ptr: usize) -> bool {
        Self::started().any(|gpu| matches!(gpu.device.pool_of(DevicePtr::new(ptr)), Ok(Some(_))))
    }

    pub fn open_to(&self, peer: &Self) -> Outcome {
        self.has_peers.store(true, Relaxed);
        self.pool.allow_peer(&peer.device).map_err(status_of)
    }

    pub fn note_reset(&self) {
        self.was_reset.store(true, Relaxed);
    }

    /// The runtime revives a context when a call fails for want of it, but ours might not fail.
    pub fn revive(&self) -> Outcome {
        if self.was_reset.load(Relaxed) {
            // SAFETY: the driver writes only the context.
            ask(|to| unsafe { driver::cuDevicePrimaryCtxRetain(to, self.handle) })?;
            self.was_reset.store(false, Relaxed);
        }
        Ok(())
    }

    pub fn has_peers(&self) -> bool {
        self.has_peers.load(Relaxed)
    }
}
