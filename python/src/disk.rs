//! Backups on the disk, for a host that has too little memory for them.

use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use streampool::DevicePtr;
use streampool::backend::{DriverError, DriverErrorKind, DriverResult, MemoryInfo, Provider};

/// Maps unnamed files in a folder. Linux writes their pages out when it needs the memory.
pub struct Files(pub PathBuf);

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
        Ok(DevicePtr::from_ptr(unsafe {
            mmap(null_mut(), size, access, MapFlags::SHARED, file, 0)
        }?))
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
        // SAFETY: it is one of our mappings, and no longer used.
        unsafe { munmap(ptr.as_ptr(), size) }.map_err(|error| self.failed(error.into()))
    }

    /// An allocation finds out, and its error names the folder.
    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        Ok(MemoryInfo::new(usize::MAX, usize::MAX))
    }
}
