//! Pages as ranges of one sparse memory file. A page's handle is its offset.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};

use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverErrorKind, DriverResult, Pages, RawPage};

use crate::memory::Memory;
use crate::os::{self, lock};

/// CUDA's, so that a pool behaves here as it does on a GPU.
const GRANULARITY: usize = 2 << 20;

pub(crate) struct PageFile {
    memory: Arc<Memory>,
    /// Opened for the first page.
    file: OnceLock<File>,
    extents: Mutex<Extents>,
}

#[derive(Default)]
struct Extents {
    /// The file's length.
    end: usize,
    /// The offsets of released pages, by size. They are holes, and cost no memory.
    holes: HashMap<usize, Vec<usize>>,
}

impl PageFile {
    pub(crate) fn new(memory: Arc<Memory>) -> Self {
        Self { memory, file: OnceLock::new(), extents: Mutex::default() }
    }

    fn file(&self) -> DriverResult<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        // SAFETY: the name is a C string, and nothing else owns the new descriptor.
        let file = unsafe {
            let fd = libc::memfd_create(c"streampool".as_ptr(), libc::MFD_CLOEXEC);
            File::from_raw_fd(os::check("memfd_create", fd)?)
        };
        Ok(self.file.get_or_init(|| file))
    }

    /// The file's descriptor, which a forked child is refused.
    fn fd(&self) -> DriverResult<RawFd> {
        self.memory.process.claim()?;
        Ok(self.file()?.as_raw_fd())
    }

    fn extent(&self, size: usize) -> DriverResult<RawPage> {
        let mut extents = lock(&self.extents);
        if let Some(offset) = extents.holes.get_mut(&size).and_then(Vec::pop) {
            return Ok(RawPage(offset));
        }
        let offset = extents.end;
        let end = offset.saturating_add(size);
        os::lengthen(self.file()?, end)?;
        extents.end = end;
        Ok(RawPage(offset))
    }
}

// SAFETY: live pages are disjoint ranges of the file, which reads as zero until written.
unsafe impl Pages for PageFile {
    fn granularity(&self) -> usize {
        GRANULARITY
    }

    /// Slabs need no file, so they serve where a file may not be as large as the memory.
    fn by_default(&self) -> bool {
        os::file_size_limit() >= self.memory.capacity
    }

    fn reserve(&self, size: usize) -> DriverResult<DevicePtr> {
        let padded = size.saturating_add(GRANULARITY);
        // SAFETY: the mapping is not fixed.
        let start =
            unsafe { os::mmap(DevicePtr::NULL, padded, libc::PROT_NONE, os::ANONYMOUS, None) }
                .map_err(|mut error| {
                    // Only the size can be wrong, which Valgrind reports as an invalid argument.
                    error.kind = DriverErrorKind::OutOfMemory;
                    error
                })?;
        let head = start.addr().next_multiple_of(GRANULARITY) - start.addr();
        let base = start.offset(head);
        // SAFETY: both ends are padding of the mapping just made.
        unsafe {
            os::munmap(start, head)?;
            os::munmap(base.offset(size), GRANULARITY - head)?;
        }
        Ok(base)
    }

    unsafe fn unreserve(&self, base: DevicePtr, size: usize) -> DriverResult<()> {
        // SAFETY: the range is a whole reservation, with nothing mapped.
        unsafe { os::munmap(base, size) }
    }

    fn create(&self, size: usize) -> DriverResult<RawPage> {
        self.memory.take(size, || self.extent(size))
    }

    fn has_host_pages(&self) -> bool {
        true
    }

    /// It is the same memory, so only a pool's limit gives a reason to spill.
    fn create_on_host(&self, size: usize) -> DriverResult<RawPage> {
        self.create(size)
    }

    unsafe fn release(&self, page: RawPage, size: usize) -> DriverResult<()> {
        let (fd, mode) = (self.fd()?, libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE);
        // SAFETY: the page has no mapping, so nobody sees its contents go.
        let status =
            unsafe { libc::fallocate(fd, mode, page.0 as libc::off_t, size as libc::off_t) };
        os::check("fallocate", status)?;
        lock(&self.extents).holes.entry(size).or_default().push(page.0);
        self.memory.give_back(size);
        Ok(())
    }

    unsafe fn map(&self, at: DevicePtr, page: RawPage, size: usize) -> DriverResult<()> {
        let (flags, file) = (libc::MAP_SHARED | libc::MAP_FIXED, (self.fd()?, page.0));
        // SAFETY: the range is reserved, with nothing mapped.
        unsafe { os::mmap(at, size, libc::PROT_NONE, flags, Some(file)) }.map(drop)
    }

    unsafe fn grant(&self, at: DevicePtr, size: usize, _peers: &[usize]) -> DriverResult<()> {
        // SAFETY: the range holds only our mappings.
        os::check("mprotect", unsafe { libc::mprotect(at.as_ptr(), size, os::READ_WRITE) })?;
        Ok(())
    }

    unsafe fn unmap(&self, at: DevicePtr, size: usize) -> DriverResult<()> {
        // Mapping over the page keeps its addresses reserved.
        let flags = os::ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range is one of our mappings, which no work can still touch.
        unsafe { os::mmap(at, size, libc::PROT_NONE, flags, None) }.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const SIZE: usize = 2 * GRANULARITY;

    /// A page that is mapped at two addresses.
    fn aliased_page() -> (PageFile, RawPage, [DevicePtr; 2]) {
        let pages = PageFile::new(Arc::new(Memory::new(0, SIZE)));
        let (base, page) = (pages.reserve(2 * SIZE).unwrap(), pages.create(SIZE).unwrap());
        let addresses = [base, base.offset(SIZE)];
        // SAFETY: the addresses were just reserved.
        unsafe {
            addresses.iter().for_each(|&at| pages.map(at, page, SIZE).unwrap());
            pages.grant(base, 2 * SIZE, &[]).unwrap();
        }
        (pages, page, addresses)
    }

    #[test]
    fn a_page_costs_memory_only_from_its_first_touch_to_its_release() {
        let (pages, page, [first, second]) = aliased_page();
        let resident = || pages.file().unwrap().metadata().unwrap().blocks() as usize * 512;
        assert_eq!((first.addr() % GRANULARITY, resident()), (0, 0));
        assert_eq!(pages.create(SIZE).unwrap_err().kind, DriverErrorKind::OutOfMemory);
        // SAFETY: both mappings are ours, and nothing uses them after the read.
        unsafe {
            first.as_ptr::<u8>().write_bytes(7, SIZE);
            assert_eq!(second.offset(SIZE - 1).as_ptr::<u8>().read_volatile(), 7);
            assert_eq!(resident(), SIZE);
            pages.unmap(first, SIZE).unwrap();
            pages.unmap(second, SIZE).unwrap();
            pages.release(page, SIZE).unwrap();
        }
        assert_eq!(resident(), 0);
        assert_eq!(pages.create(SIZE).unwrap(), page, "the file must not grow for ever");
    }

    #[test]
    fn a_forked_child_cannot_release_a_page() {
        let (pages, page, [first, _]) = aliased_page();
        // SAFETY: the mapping is ours, and the child takes no lock before it exits.
        unsafe {
            first.as_ptr::<u8>().write_volatile(7);
            let child = libc::fork();
            if child == 0 {
                libc::_exit(pages.release(page, SIZE).is_ok().into());
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            assert_eq!((status, first.as_ptr::<u8>().read_volatile()), (0, 7));
        }
    }
}
