//! Tells a forked child from its parent, so that it touches no inherited lock, page or driver.
//!
//! The fast path must ask that anyway, so the same question also diverts it for debugging and tags.

use std::marker::PhantomData;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

/// What a fork adds to both counts. It is more than there can be diversions.
const FORK: usize = 1 << 32;

static FORKS: AtomicUsize = AtomicUsize::new(0);
static FORKS_AND_DIVERSIONS: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(usize);

impl Process {
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        #[cfg(unix)]
        WATCH.call_once(|| {
            extern "C" fn in_child() {
                let forks = FORKS.fetch_add(FORK, Ordering::Relaxed) + FORK;
                FORKS_AND_DIVERSIONS.store(forks, Ordering::Relaxed);
            }
            // SAFETY: the handler only touches atomics, which is allowed after a fork.
            let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            assert_eq!(status, 0, "no host memory left for a fork handler");
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    /// Whether it is current and has no [`Diversion`].
    #[inline]
    pub fn is_undisturbed(self) -> bool {
        self.0 == FORKS_AND_DIVERSIONS.load(Ordering::Relaxed)
    }
}

/// While one lives, no pool of its process takes a fast path.
pub(crate) struct Diversion(Process);

impl Diversion {
    pub fn new() -> Self {
        let process = Process::current();
        FORKS_AND_DIVERSIONS.fetch_add(1, Ordering::Relaxed);
        Self(process)
    }

    /// A forked child inherits none.
    pub fn is_in_force(&self) -> bool {
        self.0.is_current()
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        if self.is_in_force() {
            FORKS_AND_DIVERSIONS.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

#[inline]
pub(crate) fn is_diverted() -> bool {
    !FORKS_AND_DIVERSIONS.load(Ordering::Relaxed).is_multiple_of(FORK)
}

/// A static that starts afresh in a forked child, where the parent's may be locked for good.
pub(crate) struct PerProcess<T>(AtomicPtr<(Process, T)>, PhantomData<T>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&self) -> &T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: it is null or a box that is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|it| it.0.is_current()) {
                return value;
            }
            let new = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.0.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: nobody else has seen the box.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
