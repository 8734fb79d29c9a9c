//! What the PyTorch layer and the tests need of a pool, beyond the public calls.

use std::ops::Range;

use super::Pool;
use crate::Result;
use crate::internal::PoolInternals;

impl PoolInternals for Pool {
    fn validate(&self) -> Result<(), String> {
        self.core.validate()
    }

    fn segments(&self) -> Result<Vec<(Range<usize>, bool)>> {
        self.core.link.check_process()?;
        Ok(self.core.heap.lock().segments())
    }

    fn limit_growth(&self, limit: Option<usize>) -> Result<()> {
        self.trim(limit.unwrap_or(usize::MAX))?;
        self.core.heap.lock().budget.limit = limit;
        Ok(())
    }
}
