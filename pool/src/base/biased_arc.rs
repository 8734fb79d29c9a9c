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

    /// Changes the count and returns it, unless this is a forked child.
    #[inline(never)]
    fn count_slowly(&self, change: isize) -> Option<usize> {
        let mut count = self.inner().process.is_current().then(|| self.inner().count.lock())?;
        *count = count.wrapping_add_signed(change);
        Some(*count)
    }
}

impl<T> Clone for BiasedArc<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        match self.inner().count.lock_as_favourite() {
            Some(mut count) => *count += 1,
            None => _ = self.count_slowly(1),
        }
        Self(self.0)
    }
}

impl<T> Drop for BiasedArc<T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_slowly<T>(this: &BiasedArc<T>) {
            if this.count_slowly(-1) == Some(0) {
                // SAFETY: it came from a box, and this was its last handle.
                drop(unsafe { Box::from_raw(this.0.as_ptr()) });
            }
        }
        match self.inner().count.lock_as_favourite().filter(|count| **count > 1) {
            Some(mut count) => *count -= 1,
            None => drop_slowly(self),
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
