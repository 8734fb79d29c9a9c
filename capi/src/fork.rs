//! Keeps a forked child away from this library's own locks, and from the driver.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use streampool::{Error, Result};

static FORKS: AtomicUsize = AtomicUsize::new(0);
/// Threads that are starting a back end.
static STARTING: AtomicUsize = AtomicUsize::new(0);
/// This process was forked while that went on, so the locks of start-up may be held for good.
static FORKED_IN_START: AtomicBool = AtomicBool::new(false);

/// A number that differs in a child that is forked after [`starting`] has been called.
#[inline]
pub(crate) fn process() -> usize {
    FORKS.load(SeqCst)
}

/// Runs `start`, which may wait for other threads that start a back end.
#[cold]
pub(crate) fn starting<T>(start: impl FnOnce() -> Result<T>) -> Result<T> {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, SeqCst);
        FORKED_IN_START.store(STARTING.load(SeqCst) != 0, SeqCst);
    }
    // No `Once`, which a child could inherit half run. A second handler does no harm.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(SeqCst) {
        // SAFETY: the handler only touches atomics, which is allowed after a fork.
        let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        assert_eq!(status, 0, "no host memory left for a fork handler");
        WATCHING.store(true, SeqCst);
    }
    if FORKED_IN_START.load(SeqCst) {
        return Err(Error::Forked);
    }
    STARTING.fetch_add(1, SeqCst);
    let started = start();
    STARTING.fetch_sub(1, SeqCst);
    started
}
