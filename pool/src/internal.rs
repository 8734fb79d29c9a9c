//! What streampool's own crates and tests need beyond the public interface. It may change in any
//! release, which is why those crates depend on each other's exact version.

use std::ops::Range;

use crate::backend::Driver;
pub use crate::debug::describe_origins_with;
pub use crate::heap::Arena;
pub use crate::share::check_message;
use crate::{Device, Result};

pub trait PoolInternals {
    /// Checks the invariants of a quiet pool.
    fn validate(&self) -> Result<(), String>;

    /// Each run of addresses with memory behind it, in order, and whether it is for small blocks.
    fn segments(&self) -> Result<Vec<(Range<usize>, bool)>>;

    /// As `set_limit`, but a pool that cannot shrink so far just stops growing.
    fn limit_growth(&self, limit: Option<usize>) -> Result<()>;
}

pub trait DeviceInternals {
    /// Its driver, for tests that work behind the pool's back.
    fn dyn_driver(&self) -> &dyn Driver;
}

impl DeviceInternals for Device {
    fn dyn_driver(&self) -> &dyn Driver {
        &*self.link().driver
    }
}
