//! Backups on the disk, for a host that has too little memory for them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::mm::{self, Advice, MapFlags, MsyncFlags, ProtFlags};
use streampool::backend::{DriverError, DriverErrorKind, DriverResult, MemoryInfo, Provider};
use streampool::{DevicePtr, Result, Slept, WakeOptions, internal};

/// The size of each file that is mapped, by its address.
fn mapped() -> MutexGuard<'static, BTreeMap<DevicePtr, usize>> {
    static MAPPED: Mutex<BTreeMap<DevicePtr, usize>> = Mutex::new(BTreeMap::new());
    MAPPED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
///
/// As for [`streampool::sleep`].
pub unsafe fn sleep(tags: &[&str], folder: PathBuf) -> Result<Slept> {
    let files = Arc::new(Files(folder));
    // SAFETY: the caller's promise.
    let slept = unsafe { internal::sleep_into(tags, &(files.clone() as _)) }?;
    match write_out() {
        Ok(()) => Ok(slept),
        // The bytes are still in memory, but may not stay there.
        Err(error) => {
            streampool::wake(tags, WakeOptions::new()).and(Err(files.failed(error).into()))
        }
    }
}

/// Puts all backups on the disk, and out of the process's memory.
fn write_out() -> io::Result<()> {
    for (ptr, &size) in mapped().iter() {
        // SAFETY: the lock keeps the mapping, and a file's pages come back as they were.
        unsafe {
            mm::msync(ptr.as_ptr(), size, MsyncFlags::SYNC)?;
            mm::madvise(ptr.as_ptr(), size, Advice::LinuxDontNeed)?;
        }
    }
    Ok(())
}

/// Maps unnamed files in a folder.
struct Files(PathBuf);

impl Files {
    fn map(&self, size: usize) -> io::Result<DevicePtr> {
        std::fs::create_dir_all(&self.0)?;
        let file = tempfile::tempfile_in(&self.0)?;
        // Without this, a full disk would end the process with a signal, in the middle of the copy.
        // SAFETY: the file is open.
        if let error @ 1.. = unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, size as _) } {
            return Err(io::Error::from_raw_os_error(error));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks addresses that nothing else has.
        let ptr = unsafe {
            let ptr = mm::mmap(null_mut(), size, access, MapFlags::SHARED, file, 0)?;
            // If this fails, a forked child only keeps the disk's space for longer.
            _ = mm::madvise(ptr, size, Advice::LinuxDontFork);
            DevicePtr::from_ptr(ptr)
        };
        mapped().insert(ptr, size);
        Ok(ptr)
    }

    fn failed(&self, error: io::Error) -> DriverError {
        let why = format!("{}: {error}", self.0.display());
        let code = error.raw_os_error().unwrap_or(0).into();
        DriverError::new(DriverErrorKind::Other, "a backup on the disk", code, why)
    }
}

// SAFETY: each slab is a mapping of a new file of zeros, which nobody else can open.
unsafe impl Provider for Files {
    fn alloc(&self, _size: usize) -> DriverResult<DevicePtr> {
        Err(DriverError::unsupported("alloc", "a file cannot be pinned"))
    }

    fn alloc_unpinned(&self, size: usize) -> DriverResult<Option<DevicePtr>> {
        self.map(size).map(Some).map_err(|error| self.failed(error))
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        mapped().remove(&ptr);
        // SAFETY: it is one of our mappings, and no longer used.
        unsafe { mm::munmap(ptr.as_ptr(), size) }.map_err(|error| self.failed(error.into()))
    }

    /// A folder such as `/tmp` may be in memory. A full disk fails the allocation, which names it.
    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let system = self.0.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
        match system.is_some_and(|it| it.f_type == libc::TMPFS_MAGIC) {
            true => MemoryInfo::of_host(),
            false => Ok(MemoryInfo::new(usize::MAX, usize::MAX)),
        }
    }
}
