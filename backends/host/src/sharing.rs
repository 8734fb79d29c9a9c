//! Shareable memory: pages and slabs as pieces of memory files, whose descriptors can be passed on.
//!
//! One file serves a whole pool, since a descriptor for each page would soon use them all up. An
//! isolated block has a file of its own. No offset is ever used twice, so a mapping that outlasts a
//! piece sees no later one.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use streampool_pool::DevicePtr;
use streampool_pool::backend::{
    DriverError, DriverResult, Extent, MemoryInfo, Pages, Parcel, Provider, RawPage, Sharing,
};

use crate::memory::Memory;
use crate::os::{self, lock};
use crate::pages::PageFile;

pub(crate) struct SharedMemory {
    memory: Arc<Memory>,
    /// For its calls on addresses. Its own file is never made.
    addresses: PageFile,
    pieces: Mutex<Pieces>,
}

#[derive(Default)]
struct Pieces {
    /// The pool's file and its length, from the first piece on.
    common: Option<(Arc<File>, usize)>,
    /// By handle. An imported page leaves once it is mapped, so that it keeps no descriptor.
    all: HashMap<RawPage, Piece>,
    slabs: HashMap<DevicePtr, RawPage>,
    last_handle: usize,
}

#[derive(Clone)]
struct Piece {
    file: Arc<File>,
    offset: usize,
    imported: bool,
}

impl Pieces {
    fn add(&mut self, piece: Piece) -> RawPage {
        self.last_handle += 1;
        self.all.insert(RawPage(self.last_handle), piece);
        RawPage(self.last_handle)
    }
}

/// A file that no importer can cut short under our mappings.
fn new_file() -> DriverResult<Arc<File>> {
    let fd =
        fs::memfd_create(c"streampool-shared", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(|cause| os::error("memfd_create", cause.into()))?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL)
        .map_err(|cause| os::error("fcntl", cause.into()))?;
    Ok(Arc::new(fd.into()))
}

impl Piece {
    fn import(parcel: Parcel<BorrowedFd>, size: usize) -> DriverResult<Self> {
        let fd = parcel.fd_for("mmap")?.try_clone_to_owned();
        let file = File::from(fd.map_err(|cause| os::error("dup", cause))?);
        let offset = usize::from_le_bytes(*parcel.bytes.first_chunk().expect("it has 64"));
        let len = file.metadata().map_err(|cause| os::error("fstat", cause))?.len() as usize;
        if offset.checked_add(size).is_none_or(|end| end > len) {
            return Err(DriverError::unsupported("mmap", "the memory is not inside its file"));
        }
        Ok(Self { file: Arc::new(file), offset, imported: true })
    }

    /// # Safety
    ///
    /// `at` is null, or reserved with nothing mapped.
    unsafe fn map(&self, at: DevicePtr, size: usize) -> DriverResult<DevicePtr> {
        let flags = libc::MAP_SHARED | if at.is_null() { 0 } else { libc::MAP_FIXED };
        let file = (self.file.as_raw_fd(), self.offset);
        // SAFETY: as the caller promises.
        unsafe { os::mmap(at, size, os::READ_WRITE, flags, Some(file)) }
    }
}

impl SharedMemory {
    pub(crate) fn new(memory: Arc<Memory>) -> Self {
        Self { addresses: PageFile::new(memory.clone()), memory, pieces: Mutex::default() }
    }

    fn make(&self, size: usize, apart: bool) -> DriverResult<RawPage> {
        self.memory.take(size, || {
            let mut pieces = lock(&self.pieces);
            let common = pieces.common.clone().filter(|_| !apart);
            let (file, offset) = common.map_or_else(|| new_file().map(|file| (file, 0)), Ok)?;
            let end = offset + size.next_multiple_of(self.granularity());
            os::lengthen(&file, end)?;
            if !apart {
                pieces.common = Some((file.clone(), end));
            }
            Ok(pieces.add(Piece { file, offset, imported: false }))
        })
    }

    fn make_slab(&self, size: usize, apart: bool) -> DriverResult<DevicePtr> {
        let page = self.make(size, apart)?;
        // SAFETY: the mapping is not fixed.
        let mapped = unsafe { self.piece(page)?.map(DevicePtr::NULL, size) };
        let mut pieces = lock(&self.pieces);
        match mapped {
            Ok(base) => _ = pieces.slabs.insert(base, page),
            Err(_) => {
                pieces.all.remove(&page);
                self.memory.give_back(size);
            }
        }
        mapped
    }

    fn piece(&self, page: RawPage) -> DriverResult<Piece> {
        self.memory.process.claim()?;
        let piece = lock(&self.pieces).all.get(&page).cloned();
        piece.ok_or_else(|| DriverError::unsupported("mmap", "an imported page maps only once"))
    }
}

// SAFETY: a slab is a mapping of a piece that nothing else has had, which reads as zero.
unsafe impl Provider for SharedMemory {
    fn alloc(&self, size: usize) -> DriverResult<DevicePtr> {
        self.make_slab(size, false)
    }

    unsafe fn free(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        self.memory.process.claim()?;
        let page = lock(&self.pieces).slabs[&ptr];
        // SAFETY: the slab is ours and idle. Its entry goes first, as the address may be reused.
        unsafe {
            self.release(page, size)?;
            lock(&self.pieces).slabs.remove(&ptr);
            os::munmap(ptr, size)
        }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        Ok(self.memory.info())
    }

    fn host_accessible(&self) -> bool {
        true
    }

    fn allow_peer(&self, _peer: usize) -> DriverResult<()> {
        Ok(())
    }

    fn pages(&self) -> Option<&dyn Pages> {
        Some(self)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }
}

// SAFETY: pages are disjoint ranges of files, and addresses are handled as for any other page.
unsafe impl Pages for SharedMemory {
    fn granularity(&self) -> usize {
        self.addresses.granularity()
    }

    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        self.addresses.reserve(size)
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.addresses.unreserve(base, size) }
    }

    fn create(&self, size: usize) -> DriverResult<RawPage> {
        self.make(size, false)
    }

    unsafe fn release(&self, page: RawPage, size: usize) -> DriverResult<()> {
        self.memory.process.claim()?;
        let own = lock(&self.pieces).all.get(&page).filter(|piece| !piece.imported).cloned();
        if let Some(Piece { file, offset, .. }) = own {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fs::fallocate(file, hole, offset as u64, size as u64)
                .map_err(|cause| os::error("fallocate", cause.into()))?;
            self.memory.give_back(size);
        }
        lock(&self.pieces).all.remove(&page);
        Ok(())
    }

    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()> {
        let piece = self.piece(page)?;
        // SAFETY: the range is reserved, with nothing mapped.
        unsafe { piece.map(at, size) }?;
        if piece.imported {
            lock(&self.pieces).all.remove(&page);
        }
        Ok(())
    }

    unsafe fn grant(&self, _at: DevicePtr, _size: usize, _peers: &[usize]) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.addresses.unmap(at, size) }
    }
}

// SAFETY: a parcel is the piece's file and offset, and mappings of those are the same memory.
unsafe impl Sharing for SharedMemory {
    unsafe fn export(&self, extent: Extent, _size: usize) -> DriverResult<Parcel> {
        let page = match extent {
            Extent::Page(page) => page,
            Extent::Slab(ptr) => lock(&self.pieces).slabs[&ptr],
        };
        let Piece { file, offset, .. } = self.piece(page)?;
        let mut parcel = Parcel::of_fd(file.try_clone().map_err(|e| os::error("dup", e))?.into());
        parcel.bytes[..size_of::<usize>()].copy_from_slice(&offset.to_le_bytes());
        Ok(parcel)
    }

    unsafe fn import_page(&self, parcel: Parcel<BorrowedFd>, size: usize) -> DriverResult<RawPage> {
        Ok(lock(&self.pieces).add(Piece::import(parcel, size)?))
    }

    unsafe fn import_slab(
        &self,
        parcel: Parcel<BorrowedFd>,
        size: usize,
    ) -> DriverResult<DevicePtr> {
        // SAFETY: the mapping is not fixed.
        unsafe { Piece::import(parcel, size)?.map(DevicePtr::NULL, size) }
    }

    unsafe fn close_slab(&self, ptr: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the range is one of our mappings, which no work can still touch.
        unsafe { os::munmap(ptr, size) }
    }

    fn create_apart(&self, size: usize) -> DriverResult<Option<RawPage>> {
        self.make(size, true).map(Some)
    }

    fn alloc_apart(&self, size: usize) -> DriverResult<Option<DevicePtr>> {
        self.make_slab(size, true).map(Some)
    }
}
