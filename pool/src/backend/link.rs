//! The pool's connection to one device's driver: counts calls and collects stray failures.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::driver::{Driver, RawQueue};
use super::optional::Hints;
use crate::base::{DevicePtr, DriverResult, Error, Hint, Misuse, Process, Result, tell};
use crate::sync::{Arc, AtomicBool, AtomicUsize, Mutex, Ordering};

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// Notes that this thread is about to enter a driver.
#[inline]
pub(crate) fn count_call() {
    CALLS.set(CALLS.get() + 1);
}

/// Runs `work`, and takes the count of the driver calls that it made.
#[inline]
pub(crate) fn counting_calls<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let outer = CALLS.replace(0);
    let result = work();
    (result, CALLS.replace(outer))
}

pub(crate) struct Link {
    pub driver: Arc<dyn Driver>,
    pub ordinal: usize,
    /// Announced captures in progress. While there is one, no late fence is recorded.
    pub announced: AtomicUsize,
    /// Streams in captures that nobody announced, until those are seen to have ended.
    pub unannounced: AtomicUsize,
    /// Calls in progress that would end a capture.
    pub device_waits: AtomicUsize,
    pub reports: Arc<Reports>,
    process: Process,
}

impl Link {
    pub fn new(driver: Arc<dyn Driver>, ordinal: usize, reports: Arc<Reports>) -> Self {
        let process = Process::current();
        let (announced, unannounced, device_waits) = Default::default();
        Self { driver, ordinal, announced, unannounced, device_waits, reports, process }
    }

    /// The driver, for one counted call.
    #[inline]
    pub fn call(&self) -> &dyn Driver {
        count_call();
        &*self.driver
    }

    #[inline]
    pub fn is_forked(&self) -> bool {
        !self.process.is_current()
    }

    /// Whether fast paths are open: this is no forked child, and nothing is recorded or checked.
    #[inline]
    pub fn is_undisturbed(&self) -> bool {
        self.process.is_undisturbed()
    }

    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.announced.load(Ordering::SeqCst) != 0
    }

    /// Checks that `other` is a device of the same platform.
    #[inline]
    pub fn check_platform(&self, other: &Link) -> Result<()> {
        if Arc::ptr_eq(&self.reports, &other.reports) {
            return Ok(());
        }
        let (expected, found) = (self.reports.platform.clone(), other.reports.platform.clone());
        Err(Misuse::WrongPlatform { expected, found }.into())
    }

    /// Checks that `other` is this very device.
    #[inline]
    pub fn check_device(&self, other: &Link) -> Result<()> {
        self.check_platform(other)?;
        self.check_ordinal(other.ordinal)
    }

    #[inline]
    pub fn check_ordinal(&self, found: usize) -> Result<()> {
        if found == self.ordinal {
            return Ok(());
        }
        Err(Misuse::WrongDevice { expected: self.ordinal, found }.into())
    }

    /// The guard round every call of the user's. It refuses a forked child, whose inherited locks
    /// may never open, and afterwards reports the failures that had no caller.
    #[inline]
    pub fn enter<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_forked() {
            return Err(Error::Forked);
        }
        let result = call();
        self.reports.deliver();
        result
    }

    /// The same for a drop, which does nothing in a forked child and has no caller to fail to.
    #[inline]
    pub fn enter_drop(&self, call: impl FnOnce() -> Result<()>) {
        _ = self.enter(|| {
            self.reports.note(call());
            Ok(())
        });
    }

    /// Gives the driver a hint that it has, about shared memory, on a live queue of this device.
    pub fn apply(&self, raw: RawQueue, range: Range<usize>, hint: Hint) -> DriverResult<()> {
        let call = || -> &dyn Hints {
            count_call();
            self.driver.hints().expect("the driver has the hint")
        };
        let (ptr, len) = (DevicePtr::new(range.start), range.len());
        match hint {
            // SAFETY: callers have checked the queue, the range and the hint.
            Hint::Prefetch(to) => unsafe { call().prefetch(raw, ptr, len, to) },
            Hint::Advice(advice) => {
                // SAFETY: as above.
                advice.steps().try_for_each(|flag| unsafe { call().advise(raw, ptr, len, flag) })
            }
        }
    }

    /// Keeps a failure that has no caller to return to.
    pub fn note<T>(&self, result: DriverResult<T>) -> Option<T> {
        result.map_err(|error| self.reports.keep(error.into())).ok()
    }
}

type Handler = Arc<dyn Fn(&Error) + Send + Sync>;

/// One platform's failures that have no caller. They are kept until no lock is held.
pub(crate) struct Reports {
    pub platform: String,
    any: AtomicBool,
    kept: Mutex<Vec<Error>>,
    handler: Mutex<Option<Handler>>,
}

impl Reports {
    pub fn new(platform: &str) -> Self {
        let (any, kept, handler) = Default::default();
        Self { platform: platform.to_owned(), any, kept, handler }
    }

    pub fn set_handler(&self, handler: Handler) {
        let previous = self.handler.lock().replace(handler);
        drop(previous);
    }

    /// Keeps the failure, if there is one.
    pub fn note<T>(&self, result: Result<T>) {
        result.map(drop).unwrap_or_else(|error| self.keep(error));
    }

    pub fn keep(&self, error: Error) {
        if !error.is_after_the_end() {
            self.kept.lock().push(error);
            self.any.store(true, Ordering::Release);
        }
    }

    /// Hands the kept failures to the user. Call it with no lock held.
    #[inline]
    pub fn deliver(&self) {
        if self.any.load(Ordering::Acquire) {
            self.deliver_now();
        }
    }

    #[cold]
    fn deliver_now(&self) {
        self.any.store(false, Ordering::Release);
        let errors = std::mem::take(&mut *self.kept.lock());
        let handler = self.handler.lock().clone();
        for error in &errors {
            // A panic must not unwind through a call that has freed a block or enqueued a copy, but
            // has yet to note that. It has been printed, and dropping its payload could panic again.
            let outcome = catch_unwind(AssertUnwindSafe(|| match &handler {
                Some(handler) => handler(error),
                None if matches!(error, Error::Misuse(Misuse::Overrun { .. })) => tell(error),
                None => log::error!(target: "streampool", "{}: {error}", self.platform),
            }));
            std::mem::forget(outcome);
        }
        // This may be the last reference to a handler that was replaced meanwhile.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(handler))));
    }
}

impl Drop for Reports {
    fn drop(&mut self) {
        self.deliver();
    }
}
