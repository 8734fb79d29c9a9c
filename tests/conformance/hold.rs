//! A held queue, with a watchdog so that a call that waits for it fails instead of hanging.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::rigs::Release;

/// Long enough for work that is free to run to have done so.
pub const A_MOMENT: Duration = Duration::from_millis(20);

/// Dropping it releases the queue.
pub struct Hold {
    /// How long the watchdog is to wait before it releases the queue.
    delay: Sender<Duration>,
    /// Returns whether it ran out of patience.
    watchdog: JoinHandle<bool>,
}

impl Hold {
    pub fn new(release: Release, patience: Duration) -> Self {
        let (delay, told) = mpsc::channel();
        let watchdog = thread::spawn(move || {
            let outcome = told.recv_timeout(patience).map(thread::sleep);
            release();
            outcome == Err(RecvTimeoutError::Timeout)
        });
        Self { delay, watchdog }
    }

    /// Releases the queue in a moment, for a call that is allowed to wait for it.
    pub fn release_soon(&self) {
        self.delay.send(A_MOMENT).expect("the host waited for a held queue");
    }

    #[track_caller]
    pub fn release(self) {
        drop(self.delay);
        assert!(!self.watchdog.join().unwrap(), "the host waited for a held queue");
    }
}
