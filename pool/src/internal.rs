//! What streampool's own crates and tests need beyond the public interface. It may change in any
//! release, which is why those crates depend on each other's exact version.

use std::ops::Range;

use crate::backend::{Driver, Identity, RawQueue};
pub use crate::debug::describe_origins_with;
pub use crate::heap::Arena;
pub use crate::order::Guest;
use crate::settings::has_undeclared_uses;
pub use crate::settings::{expect_unannounced_captures, prefer_sharing};
pub use crate::share::check_message;
use crate::{Device, On, Result};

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
        link.check_process()?;
        if self.timelines().capture_of(link, raw)?.is_some() {
            return Ok(None);
        }
        // SAFETY: the stream is alive, and is not capturing.
        Ok(Some(unsafe { link.driver.identify_queue(raw) }?))
    }
}
