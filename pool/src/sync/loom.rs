//! What loom runs in place of the standard library's parts and the kernel's barrier.

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, fence};
pub(super) use loom::sync::{Mutex as RawMutex, MutexGuard};

use super::Ordering;

pub(crate) fn wait_until(mut done: impl FnMut() -> bool) {
    while !done() {
        loom::thread::yield_now();
    }
}

/// Counts every access as a write.
#[derive(Default)]
pub(super) struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    pub fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}

/// A `boxcar::Vec` whose order loom can see: a push comes before every read that finds its value.
#[derive(Default)]
pub(super) struct AppendOnly<T>(boxcar::Vec<T>, AtomicUsize);

impl<T> AppendOnly<T> {
    pub fn push(&self, value: T) -> usize {
        self.1.fetch_add(1, Ordering::Release);
        self.0.push(value)
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index).inspect(|_| _ = self.1.fetch_add(0, Ordering::Acquire))
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        (0..).map_while(|index| Some((index, self.get(index)?)))
    }
}

/// A `OnceLock` whose order loom can see.
pub(super) struct Entry<T> {
    value: std::sync::OnceLock<T>,
    is_set: AtomicBool,
    setting: loom::sync::Mutex<()>,
}

impl<T> Default for Entry<T> {
    fn default() -> Self {
        let (value, is_set, setting) = Default::default();
        Self { value, is_set, setting }
    }
}

impl<T> Entry<T> {
    pub fn get(&self) -> Option<&T> {
        self.is_set.load(Ordering::Acquire).then(|| self.value.get()).flatten()
    }

    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let _turn = self.setting.lock();
        let value = self.value.get_or_init(make);
        self.is_set.store(true, Ordering::Release);
        value
    }
}

/// Each half is the fence that it stands for.
pub(crate) mod barrier {
    use super::{Ordering, fence};

    /// A fence needs nothing of the kernel.
    pub fn prepare() {}

    thread_local! {
        /// Favours multiply the interleavings, so each model says whether it wants them. All of
        /// loom's threads share this.
        pub static AVAILABLE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
    }

    pub fn is_available() -> bool {
        AVAILABLE.get()
    }

    pub fn light() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy() {
        fence(Ordering::SeqCst);
    }

    pub fn this_thread() -> usize {
        static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(8);
        loom::thread_local!(static THREAD: usize = NEXT.fetch_add(8, Ordering::Relaxed));
        THREAD.with(|thread| *thread)
    }
}
