//! Descriptors that a forked child closes at once.
//!
//! A child that kept a socket would hide its parent's death from the other side, and one that kept
//! a page would keep its memory.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use super::lock;
use crate::base::Process;

type Open = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: Cell<Option<Open>> = const { Cell::new(None) };
}

pub(crate) struct Descriptor {
    fd: RawFd,
    process: Process,
}

/// Puts off forks, so that none comes between making a descriptor and listing it.
pub(crate) struct NoFork(Open, Process);

impl NoFork {
    pub fn new() -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the child's handler only closes descriptors and opens a lock that it holds.
            let status = unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
            assert_eq!(status, 0, "no host memory left for a fork handler");
        });
        let process = Process::current();
        Self(lock(&OPEN), process)
    }

    pub fn adopt(&mut self, fd: OwnedFd) -> Descriptor {
        let fd = fd.into_raw_fd();
        self.0.insert(fd);
        Descriptor { fd, process: self.1 }
    }
}

extern "C" fn before() {
    _ = FORKING.try_with(|forking| forking.set(Some(lock(&OPEN))));
}

extern "C" fn parent() {
    drop(FORKING.try_with(Cell::take));
}

extern "C" fn child() {
    let Ok(Some(mut open)) = FORKING.try_with(Cell::take) else { return };
    // The list is leaked, since freeing may not be safe yet.
    let inherited = std::mem::ManuallyDrop::new(std::mem::take(&mut *open));
    // SAFETY: their owners see that the process has changed, and never use them again.
    inherited.iter().for_each(|&fd| unsafe { rustix::io::close(fd) });
}

impl Descriptor {
    /// `None` if the process has no room for another.
    pub fn try_clone(&self) -> Option<Self> {
        let mut no_fork = NoFork::new();
        self.as_fd().try_clone_to_owned().ok().map(|fd| no_fork.adopt(fd))
    }

    /// Whether a fork has closed it.
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(!self.is_inherited(), "a forked child uses no inherited descriptor");
        // SAFETY: in this process it stays open until the drop.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let mut open = lock(&OPEN);
            open.remove(&self.fd);
            // SAFETY: it is ours, and this is its last use.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}
