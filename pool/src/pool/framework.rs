//! What a framework's own allocator interface needs of a pool, beyond the public calls.

use std::ops::Range;

use super::Pool;
use crate::Result;

#[doc(hidden)]
impl Pool {
    /// Each run of addresses with memory behind it, in order, and whether it is for small blocks.
    pub fn segments(&self) -> Result<Vec<(Range<usize>, bool)>> {
        self.core.link.check_process()?;
        Ok(self.core.heap.lock().segments())
    }

    /// As [`set_limit`](Self::set_limit), but a pool that cannot shrink so far just stops growing.
    pub fn limit_growth(&self, limit: Option<usize>) -> Result<()> {
        self.trim(limit.unwrap_or(usize::MAX))?;
        self.core.heap.lock().budget.limit = limit;
        Ok(())
    }
}
