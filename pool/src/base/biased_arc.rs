//! A shared pointer whose count costs no atomic instruction while one thread has it to itself.
//!
//! Each buffer holds its queue and its pool. With `Arc`, those counts would take twice as long as
//! the allocation and the free.

use std::ops::Deref;
use std::ptr::NonNull;

use super::fork::Process;
use crate::sync::Lock;

pub(crate) struct BiasedArc<T>(NonNull<Inner<T>>);

struct Inner<T> {
    count: Lock<usize>,
    /// A forked child may find the lock held for good. It skips counts, and so never frees.
    process: Process,
    value: T,
}

// SAFETY: as for `Arc`. The lock orders each handle's last use before the value's drop.
unsafe impl<T: Send + Sync> Send for BiasedArc<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for BiasedArc<T> {}

impl<T> BiasedArc<T> {
    pub fn new(value: T) -> Self {
        let inner = Inner { count: Lock::new(1), process: Process::current(), value };
        Self(Box::leak(Box::new(inner)).into())
    }

    #[inline(always)]
    fn inner(&self) -> &Inner<T> {
        // SAFETY: it lives until the last handle is dropped.
        unsafe { self.0.as_ref() }
    }

    /// Changes the count, and says whether that left no handle.
    #[inline(always)]
    fn add(&self, change: isize) -> bool {
        let add = |count: &mut usize| {
            *count = count.wrapping_add_signed(change);
            *count == 0
        };
        match self.inner().count.lock_as_favourite() {
            Some(mut count) => add(&mut count),
            None => self.inner().process.is_current() && add(&mut self.inner().count.lock()),
        }
    }

    #[cold]
    fn free(&mut self) {
        if self.inner().process.is_current() {
            // SAFETY: it came from a box, and this was its last handle.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

impl<T> Clone for BiasedArc<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        self.add(1);
        Self(self.0)
    }
}

impl<T> Drop for BiasedArc<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.add(-1) {
            self.free();
        }
    }
}

impl<T> Deref for BiasedArc<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner().value
    }
}

#[cfg(all(test, not(streampool_loom)))]
mod tests {
    use super::*;
    use crate::sync::{Arc, prepare};

    #[test]
    fn the_value_is_dropped_with_the_last_handle_of_any_thread() {
        prepare();
        let value = Arc::new(());
        let shared = BiasedArc::new(value.clone());
        let churn = || (0..20_000).map(|_| shared.clone()).reduce(|_, last| last).unwrap();
        let mut kept = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(churn)).map(|thread| thread.join().unwrap()).to_vec()
        });
        drop(shared);
        kept.truncate(1);
        assert_eq!(Arc::strong_count(&value), 2);
        std::thread::spawn(|| drop(kept)).join().unwrap();
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
