//! A pool with `malloc`'s interface, since nothing in UMF's table takes a queue.

use std::cell::Cell;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use streampool::{BlockInfo, DevicePtr, Error, Misuse, On, Pool, Queue, Request, Result, host};

use super::provider::{Calls, UmfProvider};
use crate::args::{choose, read_struct, text};
use crate::device::streampool_device_t;
use crate::pool::{KINDS, streampool_kind_t};
use crate::status::Outcome;

/// `malloc`'s own.
const HOST_ALIGNMENT: usize = 16;

/// Threads beyond this many share a lock.
const LANES: usize = 16;

/// `streampool_umf_params_t`.
#[repr(C)]
pub(super) struct Params {
    struct_size: usize,
    device: Option<&'static streampool_device_t>,
    kind: MaybeUninit<streampool_kind_t>,
    idle_frees: bool,
    settings: *const c_char,
}

pub(super) struct UmfPool {
    pub pool: Pool,
    provider: Arc<UmfProvider>,
    users: Users,
}

/// Who may be using a block when it is freed.
enum Users {
    /// Nobody: the pool has a host device to itself. These queues never get work, and only give
    /// threads the pool's fast path and buckets of their own.
    Host(Vec<Queue>),
    /// Any work on the device.
    Device,
    /// Nobody, as the caller promises.
    IdleDevice,
}

/// This thread's queue.
#[inline]
fn lane(queues: &[Queue]) -> &Queue {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static LANE: Cell<Option<usize>> = const { Cell::new(None) };
    }
    let lane = LANE.get().unwrap_or_else(|| THREADS.fetch_add(1, Ordering::Relaxed) % LANES);
    LANE.set(Some(lane));
    &queues[lane]
}

impl UmfPool {
    /// `calls` are as for [`UmfProvider::new`], and `params` is null or valid.
    pub unsafe fn new(calls: *const Calls, params: *const Params) -> Outcome<Self> {
        // SAFETY: the caller passes such a struct, whose default is all zeros.
        let params = unsafe {
            if params.is_null() { std::mem::zeroed() } else { read_struct(params, "params")? }
        };
        let kind = choose(&params.kind, &KINDS, "kind")?;
        let (device, users) = match params.device {
            Some(named) if params.idle_frees => (named.device.clone(), Users::IdleDevice),
            Some(named) => (named.device.clone(), Users::Device),
            None => {
                let device = host::Options::new().platform()?.device(0)?;
                let queues = (0..LANES).map(|_| device.create_queue()).collect::<Result<_>>()?;
                (device, Users::Host(queues))
            }
        };
        // SAFETY: UMF keeps the provider alive until `close`.
        let provider = Arc::new(unsafe { UmfProvider::new(calls, &device, kind) }?);
        // SAFETY: the caller says which device and kind the provider's memory is of.
        let mut builder = unsafe { Pool::builder(&device).kind(kind).provider(provider.clone()) };
        if let Users::Host(_) = users {
            // Waiting for an empty queue is free, so that comes before growing.
            builder = builder.alignment(HOST_ALIGNMENT).pending_budget(0);
        }
        if !params.settings.is_null() {
            // SAFETY: the caller passes a C string.
            builder = builder.settings(&unsafe { text(params.settings, "settings") }?)?;
        }
        Ok(Self { pool: builder.build()?, provider, users })
    }

    #[inline]
    pub fn alloc(&self, request: Request) -> Result<DevicePtr> {
        match &self.users {
            Users::Host(queues) => self.pool.alloc_raw(lane(queues), request),
            _ => self.pool.alloc_raw(On::no_queue(), request),
        }
    }

    pub fn alloc_zeroed(&self, size: usize) -> Result<DevicePtr> {
        let Users::Host(_) = self.users else { return self.alloc(Request::new(size).zeroed()) };
        let ptr = self.alloc(size.into())?;
        // SAFETY: the block is new, this large, and host memory.
        unsafe { ptr.as_ptr::<u8>().write_bytes(0, size) };
        Ok(ptr)
    }

    /// The block is used no more, but by work that [`Users`] allows for.
    #[inline]
    pub unsafe fn free(&self, ptr: DevicePtr) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            match &self.users {
                Users::Host(queues) => self.pool.free_raw(lane(queues), ptr),
                Users::Device => self.pool.free_raw(On::no_queue(), ptr),
                Users::IdleDevice => self.pool.free_idle(ptr),
            }
        }
    }

    /// The block that starts at `ptr`.
    pub fn block(&self, ptr: DevicePtr) -> Result<BlockInfo> {
        match self.pool.find(ptr) {
            Some(block) if block.base == ptr => Ok(block),
            Some(block) => Err(Misuse::InteriorPointer { ptr, base: block.base }.into()),
            None => Err(Misuse::ForeignPointer(ptr).into()),
        }
    }

    /// As C's `realloc`, with the promises of [`free`](Self::free).
    pub unsafe fn resize(&self, old: DevicePtr, size: usize) -> Result<DevicePtr> {
        if old.is_null() {
            return self.alloc(size.into());
        }
        let usable = self.block(old)?.usable_size;
        if size <= usable && size > usable / 2 {
            return Ok(old);
        }
        let new = self.alloc(size.into())?;
        // SAFETY: both blocks are live and this large, and the one that is freed is not returned.
        unsafe {
            match self.copy(new, old, size.min(usable)).and_then(|()| self.free(old)) {
                Ok(()) => Ok(new),
                Err(error) => self.pool.free_raw(On::no_queue(), new).and(Err(error)),
            }
        }
    }

    /// Copies between two of its blocks, after the work that may still write the source.
    unsafe fn copy(&self, dst: DevicePtr, src: DevicePtr, len: usize) -> Result<()> {
        let device = self.pool.device();
        match self.users {
            _ if len == 0 => return Ok(()),
            Users::Host(_) => {
                // SAFETY: the blocks are distinct host memory.
                unsafe { dst.as_ptr::<u8>().copy_from_nonoverlapping(src.as_ptr(), len) };
                return Ok(());
            }
            Users::Device => device.synchronize()?,
            Users::IdleDevice => {}
        }
        let queue = device.create_queue()?;
        // SAFETY: the blocks are distinct, and nothing else touches them.
        unsafe { queue.copy(dst, src, len) }?;
        queue.record()?.synchronize()
    }

    pub fn trim(&self, keep: usize) -> Result<()> {
        if let Users::Host(_) = self.users {
            // It has no work, but the pool does not know that yet.
            self.pool.device().synchronize()?;
        }
        self.pool.trim(keep).map(drop)
    }

    /// Gives the provider its memory back, since UMF may destroy it next.
    ///
    /// A named device goes on knowing the blocks that were never freed, so their slabs stay
    /// allocated rather than have their addresses reused.
    pub fn close(self) -> Result<()> {
        let is_pending = matches!(self.users, Users::Device) && self.pool.stats().pending > 0;
        let waited = if is_pending { self.pool.device().synchronize() } else { Ok(()) };
        let trimmed = self.trim(0);
        if let Err(Error::Forked) = trimmed {
            // The slabs are the parent's, and one of its threads may have held the provider's lock.
            return Ok(());
        }
        // SAFETY: a destroyed pool's blocks are not used, and a device of its own has no work.
        let closed = unsafe { self.provider.close(matches!(self.users, Users::Host(_))) };
        waited.and(trimmed).and(closed.map_err(Error::from))
    }
}
