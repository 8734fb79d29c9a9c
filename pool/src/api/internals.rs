//! What the plug-ins and the tests need of a pool, beyond the public calls.

use super::device::Device;
use super::on::On;
use super::pool::Pool;
use crate::backend::{Driver, Identity, RawQueue};
use crate::base::{DevicePtr, Error, Misuse, Result, has_undeclared_uses};
use crate::order::Guest;
use crate::space::Segment;

/// What the plug-ins and the tests need of a pool.
pub trait PoolInternals {
    /// Checks the invariants of a quiet pool.
    fn validate(&self) -> Result<(), String>;

    /// Makes it act as after much irregular work: it has more slack, and soon compacts its pages.
    fn hasten_compaction(&self);

    /// Each run of addresses with memory behind it, in order.
    fn segments(&self) -> Result<Vec<Segment>>;

    /// How many pieces its free memory is in.
    fn free_blocks(&self) -> Result<usize>;

    /// As `catch_up`, but asks the driver nothing unless the pool holds more than it should.
    fn release_excess(&self) -> Result<()>;

    /// Gives the driver all that is free. It waits for the device only if that frees more, as
    /// PyTorch's and CuPy's allocators do, and never during a capture.
    fn empty_cache(&self) -> Result<()>;

    /// As `set_limit`, but a pool that cannot shrink so far just stops growing.
    fn limit_growth(&self, limit: Option<usize>) -> Result<()>;

    /// Changes the device memory that growth leaves free.
    fn set_headroom(&self, bytes: usize) -> Result<()>;

    /// Where the host has `len` bytes of a block that is asleep, or that woke with its backup kept.
    fn backup_of(&self, ptr: DevicePtr, len: usize) -> Result<Option<DevicePtr>>;
}

/// What the plug-ins and the tests need of a device.
pub trait DeviceInternals {
    /// Its driver, for tests that work behind the pool's back.
    fn dyn_driver(&self) -> &dyn Driver;

    /// Fails if `ptr` is in a block that is asleep.
    fn check_awake(&self, ptr: DevicePtr) -> Result<()>;

    /// Waits for the device, and destroys the events that are kept for reuse, as a reset would.
    fn destroy_events(&self) -> Result<()>;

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

    fn check_awake(&self, ptr: DevicePtr) -> Result<()> {
        self.link().enter(|| self.platform().check_awake(ptr))
    }

    fn destroy_events(&self) -> Result<()> {
        self.synchronize()?;
        self.link().enter(|| {
            self.timelines().destroy_events(self.link());
            Ok(())
        })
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

impl Pool {
    /// Waits for the device if a page or slab would then be idle, or the next graph of a private
    /// pool could reuse more. It does not where a capture forbids that.
    pub(super) fn wait_if_worthwhile(&self) -> Result<()> {
        let worth_a_wait = self.core.enter(|| {
            self.core.wait_for_closes();
            self.core.flush();
            let spaces = &self.core.heap().spaces;
            Ok(spaces.has_pending_extent() || spaces.has_pending_private())
        })?;
        match worth_a_wait.then(|| self.device().synchronize()) {
            Some(Err(Error::Misuse(Misuse::Capturing(_)))) | None => Ok(()),
            Some(waited) => waited,
        }
    }
}

impl PoolInternals for Pool {
    fn validate(&self) -> Result<(), String> {
        self.core.validate()
    }

    fn hasten_compaction(&self) {
        self.core.heap().hasten_compaction();
    }

    fn segments(&self) -> Result<Vec<Segment>> {
        self.core.enter(|| Ok(self.core.heap().spaces.segments()))
    }

    fn free_blocks(&self) -> Result<usize> {
        let core = &self.core;
        core.enter(|| {
            let bucketed: usize =
                core.lanes.active().iter().map(|lane| lane.open().bucketed().count()).sum();
            let spaces = &core.heap().spaces;
            let ranges = spaces.public().into_iter().flat_map(|it| spaces.ranges.free_ranges(it));
            Ok(bucketed + ranges.count())
        })
    }

    fn release_excess(&self) -> Result<()> {
        self.core.enter(|| self.core.release_excess())
    }

    fn empty_cache(&self) -> Result<()> {
        self.wait_if_worthwhile()?;
        self.trim(0).map(drop)
    }

    fn limit_growth(&self, limit: Option<usize>) -> Result<()> {
        self.trim(limit.unwrap_or(usize::MAX))?;
        self.core.heap().spaces.store.budget.limit = limit;
        Ok(())
    }

    fn set_headroom(&self, bytes: usize) -> Result<()> {
        self.core.enter(|| {
            self.core.heap().spaces.store.budget.headroom = bytes;
            Ok(())
        })
    }

    fn backup_of(&self, ptr: DevicePtr, len: usize) -> Result<Option<DevicePtr>> {
        let range = ptr.addr()..ptr.addr().saturating_add(len);
        self.core.enter(|| Ok(self.core.backup_of(range)))
    }
}
