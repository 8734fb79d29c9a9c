//! The synchronisation that the pool uses, in one place so that a model checker can replace it.

mod barrier;
mod lock;
mod table;

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};
pub(crate) use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use barrier::prepare;
use crossbeam_utils::Backoff;
pub(crate) use lock::{Guard, Lock};
pub(crate) use table::Table;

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
