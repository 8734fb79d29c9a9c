//! The system calls behind host memory, and the guard that keeps a forked child away from it.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource, getrlimit};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

/// Flags for addresses that cost nothing until they are touched.
pub(crate) const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
pub(crate) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// No user code runs under our locks, so a poisoned one still holds good data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn error(call: &'static str, cause: io::Error) -> DriverError {
    let code = cause.raw_os_error().unwrap_or(0);
    let kind = match code {
        libc::ENOMEM | libc::ENOSPC | libc::EFBIG => DriverErrorKind::OutOfMemory,
        libc::ENOSYS | libc::EOPNOTSUPP => DriverErrorKind::Unsupported,
        _ => DriverErrorKind::Other,
    };
    DriverError::new(kind, call, code.into(), cause.to_string())
}

/// Turns a system call's return value into a result.
pub(crate) fn check(call: &'static str, status: c_int) -> DriverResult<c_int> {
    if status < 0 { Err(error(call, io::Error::last_os_error())) } else { Ok(status) }
}

/// Maps `size` bytes of `file` (a descriptor and an offset), or of nothing.
///
/// # Safety
///
/// With `MAP_FIXED`, the caller owns the range at `at`, and nothing uses what is there.
pub(crate) unsafe fn mmap(
    at: DevicePtr,
    size: usize,
    protection: c_int,
    flags: c_int,
    file: Option<(c_int, usize)>,
) -> DriverResult<DevicePtr> {
    let (fd, offset) = file.unwrap_or((-1, 0));
    // SAFETY: only a fixed mapping replaces anything, and the caller answers for that.
    match unsafe { libc::mmap(at.as_ptr(), size, protection, flags, fd, offset as libc::off_t) } {
        libc::MAP_FAILED => Err(error("mmap", io::Error::last_os_error())),
        ptr => Ok(DevicePtr::from_ptr(ptr)),
    }
}

/// # Safety
///
/// The caller owns the range, and nothing uses it.
pub(crate) unsafe fn munmap(at: DevicePtr, size: usize) -> DriverResult<()> {
    if size > 0 {
        // SAFETY: as the caller promises.
        check("munmap", unsafe { libc::munmap(at.as_ptr(), size) })?;
    }
    Ok(())
}

/// The length past which this process may not make a file, even one in memory.
pub(crate) fn file_size_limit() -> usize {
    getrlimit(Resource::Fsize).current.map_or(usize::MAX, |bytes| bytes as usize)
}

/// Makes a memory file longer. Past the limit Linux would kill the process, so that comes first.
pub(crate) fn lengthen(file: &File, len: usize) -> DriverResult<()> {
    let limit = file_size_limit();
    if len > limit {
        let why = format!(
            "host pages and shareable memory lie in a file, which needs {len} bytes, \
             but `ulimit -f` allows {limit}"
        );
        return Err(DriverError::new(DriverErrorKind::Other, "ftruncate", libc::EFBIG.into(), why));
    }
    file.set_len(len as u64).map_err(|cause| error("ftruncate", cause))
}

/// Bytes of memory and swap in this machine.
pub(crate) fn machine_memory() -> DriverResult<usize> {
    // SAFETY: the struct is plain integers, and the call only writes to it.
    let info = unsafe {
        let mut info = std::mem::zeroed::<libc::sysinfo>();
        check("sysinfo", libc::sysinfo(&mut info))?;
        info
    };
    Ok((info.totalram as usize + info.totalswap as usize).saturating_mul(info.mem_unit as usize))
}

/// The process that first used a device. Its forked children share the memory file with it, but
/// have none of its threads, and perhaps copies of locks that will never open.
#[derive(Default)]
pub(crate) struct Process(AtomicU32);

impl Process {
    /// Fails unless this is the first process to call.
    pub(crate) fn claim(&self) -> DriverResult<()> {
        let me = std::process::id();
        match self.0.compare_exchange(0, me, Relaxed, Relaxed) {
            Err(first) if first != me => Err(DriverError::new(
                DriverErrorKind::DeviceLost,
                "fork",
                0,
                "this device belongs to the parent process",
            )),
            _ => Ok(()),
        }
    }
}
