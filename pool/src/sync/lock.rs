//! A lock that costs no atomic instruction while one thread has it to itself.
//!
//! A thread that takes it many times in a row becomes its *favourite*, and from then on enters by
//! marking its *seat* with a plain store. Any other thread takes `held`, ends the favour, and waits
//! for that seat to be empty. The [barrier] makes sure that one of the two sees the other.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::primitives::UnsafeCell;
use super::{AtomicBool, AtomicUsize, Ordering, barrier, wait_until};

/// How many threads can ever be a lock's favourite. A seat is never passed on, because a thread
/// that was stopped on its way in may mark it at any later time.
const SEATS: usize = 8;

/// Ending a favour takes a few microseconds, which this many cheap entries repay. Tests need
/// favours to begin and end often.
pub(crate) const STREAK: usize = cfg_select! {
    streampool_loom => 2,
    debug_assertions => 32,
    _ => 4096,
};

/// Nobody is woken on release, so waiters poll: they spin, then yield, then sleep.
#[derive(Default)]
#[repr(C)]
pub struct Lock<T> {
    /// The favourite thread plus its seat's index, or 0. Written only under `held`.
    favourite: AtomicUsize,
    seats: [AtomicBool; SEATS],
    value: UnsafeCell<T>,
    held: AtomicBool,
    /// The rest is used only under `held`.
    last: AtomicUsize,
    streak: AtomicUsize,
    tenants: [AtomicUsize; SEATS],
}

// SAFETY: `lock` gives one thread at a time access to `value`.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    /// An open lock.
    pub fn new(value: T) -> Self {
        let (favourite, seats, held, last, streak, tenants) = Default::default();
        Self { favourite, seats, value: UnsafeCell::new(value), held, last, streak, tenants }
    }

    /// Waits for it.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_as_favourite().unwrap_or_else(|| self.lock_as_anyone())
    }

    /// Takes it, unless that could mean a wait: it is held, or another thread is its favourite.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.lock_as_favourite().or_else(|| self.try_lock_as_anyone())
    }

    /// The value as the parent left it, in a forked child, where the lock may never open.
    ///
    /// # Safety
    ///
    /// No thread of this process takes the lock. The parent may have been part of the way through a
    /// change, so the caller follows no pointer in the value.
    pub(crate) unsafe fn inherited(&self) -> &T {
        // SAFETY: nothing writes to it any more.
        unsafe { &*self.value.get() }
    }

    #[inline(always)]
    pub(crate) fn lock_as_favourite(&self) -> Option<Guard<'_, T>> {
        let favourite = self.favourite.load(Ordering::Relaxed);
        let seat = self.seats.get(favourite ^ barrier::this_thread())?;
        if seat.load(Ordering::Acquire) {
            return None;
        }
        seat.store(true, Ordering::Relaxed);
        let guard = Guard { lock: self, flag: seat, _not_sync: PhantomData };
        barrier::light();
        (self.favourite.load(Ordering::Relaxed) == favourite).then_some(guard)
    }

    #[inline(never)]
    fn lock_as_anyone(&self) -> Guard<'_, T> {
        if !self.take_held() {
            self.contend();
        }
        if self.favourite.load(Ordering::Relaxed) != 0 {
            self.end_favour();
        }
        self.enter_held()
    }

    #[inline(never)]
    fn try_lock_as_anyone(&self) -> Option<Guard<'_, T>> {
        self.take_held().then_some(())?;
        if self.favourite.load(Ordering::Relaxed) != 0 {
            self.held.store(false, Ordering::Release);
            return None;
        }
        Some(self.enter_held())
    }

    /// Counts the entry of the thread that has `held`, when there is no favourite.
    #[inline(always)]
    fn enter_held(&self) -> Guard<'_, T> {
        let thread = barrier::this_thread();
        let again = self.last.load(Ordering::Relaxed) == thread;
        let streak = if again { self.streak.load(Ordering::Relaxed).wrapping_add(1) } else { 1 };
        self.last.store(thread, Ordering::Relaxed);
        self.streak.store(streak, Ordering::Relaxed);
        let seat = (streak == STREAK).then(|| self.favour(thread)).flatten();
        Guard { lock: self, flag: seat.unwrap_or(&self.held), _not_sync: PhantomData }
    }

    /// Not a swap, whose write on failure loom cannot order against the holder's release.
    #[inline(always)]
    fn take_held(&self) -> bool {
        self.held.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn contend(&self) {
        wait_until(|| !self.held.load(Ordering::Relaxed) && self.take_held());
    }

    #[cold]
    fn end_favour(&self) {
        let seat = &self.seats[self.favourite.swap(0, Ordering::Relaxed) % SEATS];
        barrier::heavy();
        wait_until(|| !seat.load(Ordering::Acquire));
    }

    /// Makes `thread` the favourite, and trades its `held` for its seat.
    #[cold]
    fn favour(&self, thread: usize) -> Option<&AtomicBool> {
        let is_ours = |tenant: &AtomicUsize| [thread, 0].contains(&tenant.load(Ordering::Relaxed));
        let seat = self.tenants.iter().position(is_ours).filter(|_| barrier::is_available())?;
        self.tenants[seat].store(thread, Ordering::Relaxed);
        self.seats[seat].store(true, Ordering::Relaxed);
        self.favourite.store(thread + seat, Ordering::Relaxed);
        self.held.store(false, Ordering::Release);
        Some(&self.seats[seat])
    }
}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// `held`, or the favourite's seat.
    flag: &'a AtomicBool,
    /// A shared guard shares `T`, and a favourite's seat is its thread's own.
    _not_sync: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Ordering::Release);
    }
}

#[cfg(all(test, not(streampool_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_lock_excludes_other_threads_while_favours_begin_and_end() {
        barrier::prepare();
        let lock = Lock::new(0);
        std::thread::scope(|scope| {
            for _ in 0..SEATS + 2 {
                scope.spawn(|| (0..20_000).for_each(|_| *lock.lock() += 1));
            }
        });
        assert_eq!(*lock.lock(), (SEATS + 2) * 20_000);
    }

    #[test]
    fn a_try_fails_only_if_the_lock_is_held_or_has_another_favourite() {
        barrier::prepare();
        let lock = Lock::new(());
        let elsewhere = || {
            std::thread::scope(|scope| scope.spawn(|| lock.try_lock().is_some()).join().unwrap())
        };
        let guard = lock.try_lock().unwrap();
        assert!(!elsewhere());
        drop(guard);
        assert!(elsewhere());
        (0..STREAK).for_each(|_| drop(lock.try_lock().unwrap()));
        assert_eq!(elsewhere(), !barrier::is_available());
        assert!(lock.try_lock().is_some());
    }

    #[test]
    fn a_streak_makes_a_favourite_until_another_thread_comes() {
        barrier::prepare();
        let lock = Lock::new(());
        for _ in 0..2 {
            assert!(lock.lock_as_favourite().is_none());
            (0..STREAK).for_each(|_| drop(lock.lock()));
            let guard = lock.lock_as_favourite();
            assert_eq!(guard.is_some(), barrier::is_available());
            assert!(lock.lock_as_favourite().is_none(), "it must not be entered twice");
            drop(guard);
            std::thread::scope(|scope| _ = scope.spawn(|| drop(lock.lock())));
        }
    }
}
