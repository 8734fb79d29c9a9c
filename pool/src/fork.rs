//! Tells a forked child from its parent, so that it touches no inherited lock, page or driver.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(usize);

impl Process {
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        #[cfg(unix)]
        WATCH.call_once(|| {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            // SAFETY: the handler only touches an atomic, which is allowed after a fork.
            let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            assert_eq!(status, 0, "no host memory left for a fork handler");
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}
