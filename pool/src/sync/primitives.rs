//! What the pool's synchronisation is built on. `loom.rs` has loom's counterparts.

pub(super) use std::cell::UnsafeCell;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, fence};
pub(super) use std::sync::{Mutex as RawMutex, MutexGuard, OnceLock as Entry};
use std::time::Duration;

pub(super) use boxcar::Vec as AppendOnly;
use crossbeam_utils::Backoff;

/// Polls until `done`, giving up the processor if that takes as long as a driver call.
pub(crate) fn wait_until(mut done: impl FnMut() -> bool) {
    let backoff = Backoff::new();
    let mut yields = 0;
    while !done() {
        if !backoff.is_completed() {
            backoff.snooze();
        } else if yields < 32 {
            yields += 1;
            std::thread::yield_now();
        } else {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}
