//! Fresh mappings of the host's memory that are quick to pin.

use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::LazyLock;
use std::thread;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;
use streampool_pool::DevicePtr;
use streampool_pool::backend::{DriverError, DriverErrorKind, DriverResult};

/// The kernel zeroes each page at its first touch, which is most of what a mapping costs. A thread
/// is worth starting for this much, and eight of them reach the memory's bandwidth.
const BYTES_PER_THREAD: usize = 32 << 20;
const MOST_THREADS: usize = 8;
/// Freeing a page takes a small part of that time.
const FREED_BY_THREADS: usize = 1 << 30;

/// Whether pinned pages of a private mapping stay with the parent at a fork. Before Linux 5.12,
/// its next write could move it to a copy, while the device went on using the original.
pub(crate) fn pins_survive_forks() -> bool {
    is_at_least(&rustix::system::uname().release().to_string_lossy(), [5, 12])
}

fn is_at_least(release: &str, wanted: [u32; 2]) -> bool {
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok());
    numbers.take(2).cmp(wanted).is_ge()
}

/// 2 MiB where pages are 4 KiB, and 512 MiB where they are 64 KiB.
static HUGE_PAGE: LazyLock<usize> = LazyLock::new(|| {
    let text = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(page_size())
});

fn failed(call: &'static str) -> impl Fn(Errno) -> DriverError {
    move |errno| {
        let exhausted = errno == Errno::NOMEM;
        let kind = if exhausted { DriverErrorKind::OutOfMemory } else { DriverErrorKind::Other };
        DriverError::new(kind, call, errno.raw_os_error().into(), errno.to_string())
    }
}

/// Whole host pages, all present, and huge where the kernel allows.
pub(crate) struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    pub(crate) fn new(size: usize) -> DriverResult<Self> {
        // Only aligned stretches get huge pages, so map more than is needed and cut off the ends.
        let len = size.next_multiple_of(page_size());
        let alignment = if len >= *HUGE_PAGE { *HUGE_PAGE } else { page_size() };
        let (padded, access) = (len + alignment - page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks addresses that nothing else has.
        let first = unsafe { mm::mmap_anonymous(null_mut(), padded, access, MapFlags::PRIVATE) };
        let first = first.map_err(failed("mmap"))?.expose_provenance();
        let start = first.next_multiple_of(alignment);
        drop(Self { start: first, len: start - first });
        drop(Self { start: start + len, len: first + padded - (start + len) });

        let mapping = Self { start, len };
        // SAFETY: the range is ours, and this advice changes no contents.
        let advised = unsafe { mm::madvise(mapping.ptr().as_ptr(), len, Advice::LinuxHugepage) };
        if let Err(errno) = advised {
            log::debug!("pinned memory has no huge pages: {errno}");
        }
        mapping.touch(alignment);
        Ok(mapping)
    }

    pub(crate) fn ptr(&self) -> DevicePtr {
        DevicePtr::new(self.start)
    }

    fn touch(&self, unit: usize) {
        self.in_shares(unit, |share| {
            for at in share.step_by(page_size()) {
                // SAFETY: the byte is in the mapping, which nobody else has yet.
                unsafe { with_exposed_provenance_mut::<u8>(at).write_volatile(0) };
            }
        });
    }

    /// Runs `work` side by side on all its addresses, in shares of whole `unit`s.
    fn in_shares(&self, unit: usize, work: impl Fn(Range<usize>) + Sync) {
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        let wanted = (self.len / BYTES_PER_THREAD).min(MOST_THREADS);
        let threads = if wanted > 1 { wanted.min(cores()) } else { 1 };
        let share = self.len.div_ceil(threads).next_multiple_of(unit);
        let work = |from: usize| work(self.start + from..self.start + self.len.min(from + share));
        thread::scope(|scope| {
            for from in (share..self.len).step_by(share) {
                let helper = thread::Builder::new().name("streampool-pin".into());
                if helper.spawn_scoped(scope, move || work(from)).is_err() {
                    work(from);
                }
            }
            work(0);
        });
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Unmapping would free the pages one by one. Whatever this leaves, that still frees.
        if self.len >= FREED_BY_THREADS {
            self.in_shares(*HUGE_PAGE, |share| {
                let start = with_exposed_provenance_mut(share.start);
                // SAFETY: the range is ours, and its owner is done with it.
                _ = unsafe { mm::madvise(start, share.len(), Advice::LinuxDontNeed) };
            });
        }
        if self.len > 0 {
            // SAFETY: the range is ours, and its owner is done with it.
            if let Err(errno) = unsafe { mm::munmap(self.ptr().as_ptr(), self.len) } {
                log::error!("{}", failed("munmap")(errno));
            }
        }
    }
}

#[test]
fn kernel_releases_compare_as_numbers() {
    let releases =
        ["4.18.0-553.el8", "5.4.0", "5.12", "5.15.90.1-microsoft", "6.1-rc1", "10.0", ""];
    let recent = releases.map(|release| is_at_least(release, [5, 12]));
    assert_eq!(recent, [false, false, true, true, true, true, false]);
}
