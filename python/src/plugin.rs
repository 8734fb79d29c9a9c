//! What the plug-ins that are written in Python are built on. They vouch for the streams they pass.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use pyo3::prelude::*;
use pyo3::{ffi, intern};
use streampool::backend::{Identity, RawQueue};
use streampool::internal::{
    DeviceInternals, Guest, Library, PoolInternals, attribute, try_alloc, try_free,
};
use streampool::{Capture, DevicePtr, Error, GraphMemory, On, Result};

use crate::device::Device;
use crate::errors::report;
use crate::gil::{Detached, call};
use crate::pool::{Pool, stats_object};

/// CUDA's and HIP's handle for the per-thread default stream.
pub const PER_THREAD: usize = 2;

/// Blocks whose free failed, as it does inside a host callback, where the driver takes no calls.
/// The next allocation tries again.
static ORPHANS: Mutex<Vec<(streampool::Pool, DevicePtr)>> = Mutex::new(Vec::new());
/// Written under that lock.
static HAS_ORPHANS: AtomicBool = AtomicBool::new(false);

/// Another library's block, which is freed with its last reference.
///
/// The garbage collector does not look inside it, so its stream outlives it even in a cycle, and
/// no finaliser runs after its free.
#[pyclass(module = "streampool._native")]
pub struct Block {
    pool: streampool::Pool,
    ptr: DevicePtr,
    after: After,
}

/// The work that a block's free must follow.
enum After {
    Nothing,
    Device,
    Stream(Stream),
}

struct Stream {
    raw: usize,
    guest: Guest,
    /// Stands for the stream at a free that cannot name it.
    identity: Identity,
    thread: ThreadId,
    /// Keeps the stream alive. Without one, it is known to live only while it is current.
    keeper: Option<Py<PyAny>>,
    /// Returns the calling thread's current stream, as an object with a `ptr`.
    current: Option<Py<PyAny>>,
}

impl Stream {
    fn new(
        raw: usize,
        guest: Guest,
        keeper: Option<Py<PyAny>>,
        current: Option<Py<PyAny>>,
    ) -> Self {
        let (identity, thread) = (Identity::Unknown, thread::current().id());
        Self { raw, guest, identity, thread, keeper, current }
    }

    /// Whether this thread can name it at all.
    fn is_in_reach(&self) -> bool {
        self.raw != PER_THREAD || self.thread == thread::current().id()
    }

    fn current(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        // SAFETY: the call has no conditions.
        let exiting = unsafe { ffi::Py_IsInitialized() } == 0;
        let Some(current) = self.current.as_ref().filter(|_| !exiting) else { return Ok(None) };
        // Objects are dropped while exceptions unwind, and a call must not see those.
        let (mut kind, mut value, mut traceback) = Default::default();
        // SAFETY: we have the GIL, and hand the references back below.
        #[allow(deprecated, reason = "its successor needs Python 3.12")]
        unsafe {
            ffi::PyErr_Fetch(&mut kind, &mut value, &mut traceback);
        }
        let raw = current.bind(py).call0().and_then(|s| s.getattr(intern!(py, "ptr"))?.extract());
        // SAFETY: as above.
        #[allow(deprecated, reason = "its successor needs Python 3.12")]
        unsafe {
            ffi::PyErr_Restore(kind, value, traceback);
        }
        raw.map(Some)
    }
}

impl Block {
    fn alloc(
        py: Python<'_>,
        pool: &Pool,
        size: usize,
        mut after: After,
        library: Library,
    ) -> PyResult<Self> {
        let pool = pool.get().clone();
        if let After::Stream(stream) = &mut after
            && !has_orphans()
            // SAFETY: the caller's stream is alive.
            && let on = unsafe { pool.device().guest_stream(RawQueue(stream.raw), stream.guest) }
            && let Some((ptr, identity)) = try_alloc(&pool, on, size, library)
        {
            stream.identity = identity;
            return Ok(Self { pool, ptr, after });
        }
        let mut alloc = || {
            has_orphans().then(adopt_orphans);
            let After::Stream(stream) = &mut after else {
                return pool.alloc_raw(On::no_queue(), size);
            };
            let (device, raw) = (pool.device(), RawQueue(stream.raw));
            if stream.keeper.is_none() || stream.raw == PER_THREAD {
                // SAFETY: the caller's stream is alive.
                stream.identity = unsafe { device.identify(raw) }?.unwrap_or(Identity::Unknown);
            }
            // SAFETY: as above.
            pool.alloc_raw(unsafe { device.guest_stream(raw, stream.guest) }, size)
        };
        let ptr = call(py, || alloc().inspect(|&ptr| attribute(&pool, None, ptr, size, library)))?;
        Ok(Self { pool, ptr, after })
    }

    /// Takes back a block of CuPy's on a stream that any thread can name, from [`Self::into_ptr`]
    /// or the pool.
    pub fn of_stream(
        pool: &Pool,
        ptr: DevicePtr,
        (raw, stream): (usize, Py<PyAny>),
        current: Py<PyAny>,
    ) -> Self {
        let stream = Stream::new(raw, Guest::CuPy, Some(stream), Some(current));
        Self { pool: pool.get().clone(), ptr, after: After::Stream(stream) }
    }

    /// Leaves the free to the caller.
    pub fn into_ptr(mut self) -> DevicePtr {
        std::mem::take(&mut self.ptr)
    }

    /// Frees it after the work on the live streams `home` and `also`. With no `home`, the block's
    /// stream is out of reach. If the streams refuse, the free follows all work on the device.
    fn free(&mut self, py: Python<'_>, home: Option<usize>, also: Option<usize>) {
        let (pool, ptr) = (&self.pool, std::mem::take(&mut self.ptr));
        if let (After::Stream(stream), Some(raw), None) = (&self.after, home, also)
            // SAFETY: the block is ours, the stream is alive, and the library's rules are kept.
            && unsafe { try_free(pool, pool.device().guest_stream(RawQueue(raw), stream.guest), ptr) }
        {
            return;
        }
        // SAFETY: the block is ours, the streams are alive, and the library's rules are kept. With
        // `After::Nothing` those say that all work on the block has finished.
        let free = || unsafe {
            let (Stream { guest, identity, .. }, device) = match &self.after {
                After::Nothing => return pool.free_idle(ptr),
                After::Device => return pool.free_raw(On::no_queue(), ptr),
                After::Stream(stream) => (stream, pool.device()),
            };
            let on = |raw| device.guest_stream(RawQueue(raw), *guest);
            also.map_or(Ok(()), |raw| pool.record_use(on(raw), ptr))?;
            pool.free_raw(home.map_or(device.absent_stream(identity, *guest), on), ptr)
        };
        py.detach(|| match free() {
            Ok(()) | Err(Error::Forked) => {}
            Err(_) => {
                let mut orphans = ORPHANS.lock().expect("nothing panics with it");
                orphans.push((pool.clone(), ptr));
                HAS_ORPHANS.store(true, Relaxed);
            }
        });
    }
}

#[inline]
pub fn has_orphans() -> bool {
    HAS_ORPHANS.load(Relaxed)
}

#[cold]
fn adopt_orphans() {
    // Not `lock`, which a forked child could wait on for ever.
    let orphans = ORPHANS.try_lock().map(|mut orphans| {
        HAS_ORPHANS.store(false, Relaxed);
        std::mem::take(&mut *orphans)
    });
    for (pool, ptr) in orphans.into_iter().flatten() {
        // SAFETY: nothing owns the block, and the free follows all work on the device.
        report(unsafe { pool.free_raw(On::no_queue(), ptr) });
    }
}

#[pymethods]
impl Block {
    /// Allocates on `stream`, for CuPy or else for `rmm`. That library may have the memory again on
    /// that stream, after the one that is `current` at the free. Others wait for the whole device.
    #[staticmethod]
    #[pyo3(signature = (pool, size, stream, keeper = None, current = None, *, rmm = false))]
    pub fn on_stream(
        py: Python<'_>,
        pool: &Pool,
        size: usize,
        stream: usize,
        keeper: Option<Py<PyAny>>,
        current: Option<Py<PyAny>>,
        rmm: bool,
    ) -> PyResult<Self> {
        let (guest, library) =
            if rmm { (Guest::Rmm, Library::Rmm) } else { (Guest::CuPy, Library::CuPy) };
        let stream = Stream::new(stream, guest, keeper, current);
        Self::alloc(py, pool, size, After::Stream(stream), library)
    }

    /// Allocates for any stream. The free follows all work on the device, as Numba needs, unless
    /// the block is kept until it is `idle`, as CuPy keeps its pinned ones.
    #[staticmethod]
    #[pyo3(signature = (pool, size, *, idle = false))]
    fn synchronous(py: Python<'_>, pool: &Pool, size: usize, idle: bool) -> PyResult<Self> {
        let (after, library) =
            if idle { (After::Nothing, Library::CuPy) } else { (After::Device, Library::Numba) };
        Self::alloc(py, pool, size, after, library)
    }

    #[getter]
    pub fn ptr(&self) -> usize {
        self.ptr.addr()
    }

    /// Frees it now, on a stream that is ordered after its work.
    fn free_on(&mut self, py: Python<'_>, stream: usize) {
        // The caller means the stream of the allocation, which is not this thread's.
        let lost =
            stream == PER_THREAD && matches!(&self.after, After::Stream(own) if !own.is_in_reach());
        self.free(py, Some(stream).filter(|_| !lost), None);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.ptr.is_null() {
            return;
        }
        Python::try_attach(|py| {
            let (home, also) = match &self.after {
                After::Stream(stream) => match stream.current(py) {
                    Ok(now) if !stream.is_in_reach() => (None, now),
                    Ok(now) if now == Some(stream.raw) => (now, None),
                    Ok(now) => (stream.keeper.as_ref().map(|_| stream.raw), now),
                    Err(_) => (None, None),
                },
                _ => (None, None),
            };
            self.free(py, home, also);
        });
    }
}

/// While it lasts, the pool makes no call that would end a capture on the device in error.
///
/// It claims no capture as its own, so memory still returns when the driver destroys the graph.
#[pyclass(module = "streampool._native", frozen)]
pub struct Announcement {
    device: streampool::Device,
    _capture: Detached<Capture>,
}

#[pymethods]
impl Announcement {
    #[new]
    fn new(py: Python<'_>, device: &Device) -> PyResult<Self> {
        // The legacy default stream can never be captured.
        let announce =
            || -> Result<_> { GraphMemory::new(&device.0).announce(&device.0.default_queue()?) };
        Ok(Self { device: device.0.clone(), _capture: Detached::new(call(py, announce)?) })
    }

    /// Shows the pool a live stream. Seen in a capture and then outside, it tells of the end.
    fn show(&self, py: Python<'_>, stream: usize) {
        // SAFETY: the caller's stream is alive. One whose capture has failed tells nothing.
        py.detach(|| drop(unsafe { self.device.identify(RawQueue(stream)) }));
    }
}

/// The pool's figures, as libraries report them. The driver is not asked what has finished, which
/// could end a capture that nobody announced, unless the pool holds more than it should.
#[pyfunction]
pub fn figures<'py>(py: Python<'py>, pool: &Pool) -> PyResult<Bound<'py, PyAny>> {
    let pool = pool.get();
    stats_object(py, call(py, || pool.release_excess().map(|()| pool.stats()))?)
}

/// How many pieces the pool's free memory is in.
#[pyfunction]
pub fn free_blocks(py: Python<'_>, pool: &Pool) -> PyResult<usize> {
    call(py, || pool.get().free_blocks())
}

/// As `Pool.set_limit`, but a pool that cannot shrink so far just stops growing.
#[pyfunction]
pub fn limit_growth(py: Python<'_>, pool: &Pool, limit: Option<usize>) -> PyResult<()> {
    call(py, || pool.get().limit_growth(limit))
}

/// Gives the driver all that is free, waiting for the device only if that frees more.
#[pyfunction]
pub fn empty_cache(py: Python<'_>, pool: &Pool) -> PyResult<()> {
    call(py, || pool.get().empty_cache())
}

/// From now on, a graph capture that the pool knows nothing of may be open at any time.
#[pyfunction]
pub fn expect_unannounced_captures() {
    streampool::internal::expect_unannounced_captures();
}

/// From now on, a library may copy between devices with the driver's plain copy.
#[pyfunction]
pub fn expect_plain_copies() {
    streampool::internal::expect_plain_copies();
}

/// The blocks of later private pools may be given to the driver's legacy IPC.
#[pyfunction]
pub fn expect_legacy_ipc() {
    streampool::internal::expect_legacy_ipc();
}

/// Makes this process's later pools of device memory shareable, where they can be.
#[pyfunction]
pub fn prefer_sharing() {
    streampool::internal::prefer_sharing();
}
