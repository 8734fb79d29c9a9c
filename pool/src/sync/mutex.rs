//! The lock for everything off the fast path.

use std::sync::PoisonError;

use super::primitives::{MutexGuard, RawMutex};

/// The standard library's lock, with no poisoning, since no user code runs under ours.
///
/// `parking_lot`'s would do, but in a forked child it can be handed to a thread that is gone.
#[derive(Default)]
pub(crate) struct Mutex<T>(RawMutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(RawMutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
