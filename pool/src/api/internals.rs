//! What the plug-ins and the tests need of a pool, beyond the public calls.

use std::ops::Range;

use super::arena::Arena;
use super::device::Device;
use super::on::On;
use super::pool::Pool;
use crate::backend::{Driver, Identity, RawQueue};
use crate::base::{Error, Misuse, Result, has_undeclared_uses};
use crate::order::Guest;

/// What the plug-ins and the tests need of a pool.
pub trait PoolInternals {
    /// Checks the invariants of a quiet pool.
    fn validate(&self) -> Result<(), String>;

    /// Each run of addresses with memory behind it, in order, and whether it is for small blocks.
    fn segments(&self) -> Result<Vec<(Range<usize>, bool)>>;

    /// How many pieces its free memory is in.
    fn free_blocks(&self) -> Result<usize>;

    /// As `catch_up`, but asks the driver nothing unless the pool holds more than it should.
    fn release_excess(&self) -> Result<()>;

    /// Gives the driver all that is free. It waits for the device only if that frees more, as
    /// PyTorch's and CuPy's allocators do, and never during a capture.
    fn empty_cache(&self) -> Result<()>;

    /// An arena for slabs that are blocks of this pool, whose figures then tell its idle bytes.
    fn arena(&self, undivided: bool) -> Arena;

    /// As `set_limit`, but a pool that cannot shrink so far just stops growing.
    fn limit_growth(&self, limit: Option<usize>) -> Result<()>;
}

/// What the plug-ins and the tests need of a device.
pub trait DeviceInternals {
    /// Its driver, for tests that work behind the pool's back.
    fn dyn_driver(&self) -> &dyn Driver;

    /// A bare stream as `guest` uses it. Its frees may have undeclared uses, unless the
    /// `STREAMPOOL` variable says otherwise.
    ///
    /// # Safety
    ///
    /// As for [`On::bare`].
    unsafe fn guest_stream(&self, raw: RawQueue, guest: Guest) -> On<'_>;

    /// The same for a free on a stream that may be gone, by what [`Self::identify`] said of it.
    fn absent_stream<'a>(&'a self, stream: &'a Identity, guest: Guest) -> On<'a>;

    /// Whether a guest's free loses nothing by naming an absent stream: frees may have undeclared
    /// uses, and the stream cannot be in a capture that the pool knows of.
    fn frees_need_no_stream(&self) -> Result<bool>;

    /// Which stream `raw` is, or `None` during its capture. The pool learns of a capture's end too.
    ///
    /// # Safety
    ///
    /// `raw` is a live stream of this device.
    unsafe fn identify(&self, raw: RawQueue) -> Result<Option<Identity>>;
}

impl DeviceInternals for Device {
    fn dyn_driver(&self) -> &dyn Driver {
        &*self.link().driver
    }

    #[inline]
    unsafe fn guest_stream(&self, raw: RawQueue, guest: Guest) -> On<'_> {
        // SAFETY: the caller's promise.
        unsafe { On::bare(self, raw) }.for_guest(guest)
    }

    fn absent_stream<'a>(&'a self, stream: &'a Identity, guest: Guest) -> On<'a> {
        On::absent(self, stream, guest)
    }

    fn frees_need_no_stream(&self) -> Result<bool> {
        Ok(has_undeclared_uses(true)? && !self.timelines().may_be_capturing(self.link()))
    }

    unsafe fn identify(&self, raw: RawQueue) -> Result<Option<Identity>> {
        let link = self.link();
        link.enter(|| {
            if self.timelines().capture_of(link, raw)?.is_some() {
                return Ok(None);
            }
            // SAFETY: the stream is alive, and is not capturing.
            Ok(Some(unsafe { link.driver.identify_queue(raw) }?))
        })
    }
}

impl PoolInternals for Pool {
    fn validate(&self) -> Result<(), String> {
        self.core.validate()
    }

    fn segments(&self) -> Result<Vec<(Range<usize>, bool)>> {
        self.core.enter(|| Ok(self.core.heap.lock().segments()))
    }

    fn free_blocks(&self) -> Result<usize> {
        let core = &self.core;
        core.enter(|| {
            let bucketed: usize =
                core.lanes.iter().map(|lane| lane.open().bucketed().count()).sum();
            Ok(bucketed + core.heap.lock().free_ranges())
        })
    }

    fn release_excess(&self) -> Result<()> {
        self.core.enter(|| self.core.release_excess())
    }

    fn empty_cache(&self) -> Result<()> {
        let core = &self.core;
        let worth_a_wait = core.enter(|| {
            core.flush();
            Ok(core.heap.lock().has_pending_extent())
        })?;
        match worth_a_wait.then(|| self.device().synchronize()) {
            Some(Err(Error::Misuse(Misuse::Capturing(_)))) | None => {}
            Some(waited) => waited?,
        }
        self.trim(0).map(drop)
    }

    fn arena(&self, undivided: bool) -> Arena {
        Arena::counted(self.device(), undivided, self.core.in_arenas.clone())
    }

    fn limit_growth(&self, limit: Option<usize>) -> Result<()> {
        self.trim(limit.unwrap_or(usize::MAX))?;
        self.core.heap.lock().budget.limit = limit;
        Ok(())
    }
}
