//! The synchronisation that the pool uses, in one place so that a model checker can replace it.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};
pub(crate) use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_utils::Backoff;

/// A lock that costs one atomic instruction when free, where a mutex costs two.
///
/// Nobody is woken on release, so waiters poll: they spin, then yield, then sleep.
#[derive(Default)]
pub(crate) struct Lock<T> {
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `held` gives one thread at a time access to `value`.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.held.swap(true, Ordering::Acquire) {
            self.contend();
        }
        Guard { lock: self, _not_sync: std::marker::PhantomData }
    }

    #[cold]
    fn contend(&self) {
        wait_until(|| {
            !self.held.load(Ordering::Relaxed) && !self.held.swap(true, Ordering::Acquire)
        });
    }
}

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

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// A shared guard shares `T`, so it must be `Sync` only if `T` is.
    _not_sync: std::marker::PhantomData<&'a mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.held.store(false, Ordering::Release);
    }
}

/// Entries that sit in the table itself, one load away.
const INLINE: usize = 32;

/// A table that only gains entries, so that reading it takes no lock.
pub(crate) struct Table<T> {
    first: [OnceLock<Arc<T>>; INLINE],
    /// Chunk `n` holds the indices from `INLINE << n` up to twice that.
    rest: [OnceLock<Chunk<T>>; 27],
    end: AtomicUsize,
}

type Chunk<T> = Box<[OnceLock<Arc<T>>]>;

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { first: Default::default(), rest: Default::default(), end: AtomicUsize::new(0) }
    }
}

impl<T> Table<T> {
    #[inline]
    pub fn get(&self, index: usize) -> Option<&Arc<T>> {
        match self.first.get(index) {
            Some(entry) => entry.get(),
            None => {
                let chunk = (index / INLINE).ilog2();
                self.rest[chunk as usize].get()?[index - (INLINE << chunk)].get()
            }
        }
    }

    #[inline]
    pub fn get_or_insert(&self, index: usize, make: impl FnOnce() -> T) -> &Arc<T> {
        self.get(index).unwrap_or_else(|| self.insert(index, make))
    }

    #[cold]
    fn insert(&self, index: usize, make: impl FnOnce() -> T) -> &Arc<T> {
        self.end.fetch_max(index + 1, Ordering::AcqRel);
        let entry = self.first.get(index).unwrap_or_else(|| {
            let chunk = (index / INLINE).ilog2();
            let empty = || (0..INLINE << chunk).map(|_| OnceLock::new()).collect();
            &self.rest[chunk as usize].get_or_init(empty)[index - (INLINE << chunk)]
        });
        entry.get_or_init(|| Arc::new(make()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        (0..self.end.load(Ordering::Acquire)).filter_map(|index| self.get(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_sparse_entries_across_chunks() {
        let table = Table::default();
        let indices = [0, 31, 32, 63, 64, 5000];
        for index in indices {
            table.get_or_insert(index, || index);
        }
        assert_eq!(**table.get_or_insert(64, || 0), 64);
        assert!(table.get(65).is_none() && table.get(1 << 20).is_none());
        assert_eq!(table.iter().map(|entry| **entry).collect::<Vec<_>>(), indices);
    }

    #[test]
    fn a_lock_excludes_other_threads() {
        let lock = Lock::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..20_000).for_each(|_| *lock.lock() += 1));
            }
        });
        assert_eq!(*lock.lock(), 80_000);
    }
}
