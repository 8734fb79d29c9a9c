//! What the plug-ins and the tests need of a pool, beyond the public calls.

use std::ops::Range;

use super::Pool;
use crate::internal::{Arena, PoolInternals};
use crate::{Error, Misuse, Result};

impl PoolInternals for Pool {
    fn validate(&self) -> Result<(), String> {
        self.core.validate()
    }

    fn segments(&self) -> Result<Vec<(Range<usize>, bool)>> {
        self.core.link.check_process()?;
        Ok(self.core.heap.lock().segments())
    }

    fn free_blocks(&self) -> Result<usize> {
        let core = &self.core;
        core.link.check_process()?;
        let bucketed: usize = core.lanes.iter().map(|lane| lane.open().bucketed().count()).sum();
        Ok(bucketed + core.heap.lock().free_ranges())
    }

    fn release_excess(&self) -> Result<()> {
        self.core.link.check_process()?;
        self.core.release_excess()
    }

    fn empty_cache(&self) -> Result<()> {
        let core = &self.core;
        core.link.check_process()?;
        core.flush();
        let worth_a_wait = core.heap.lock().has_pending_extent();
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
