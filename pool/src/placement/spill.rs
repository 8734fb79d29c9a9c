//! Serving a request with host pages, once the device has no room for it.

use super::plan::Terms;
use super::tuning::Tuning;
use super::{Heap, Served};
use crate::base::Result;
use crate::space::{Fill, Reach, Taken, Wanted};

impl Heap {
    /// As [`Self::supply`], within what the pool may spill and what the host has `free`. No page
    /// moves.
    pub fn supply_spilled(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        free: usize,
    ) -> Result<Option<(Taken, Served)>> {
        let store = &self.spaces.store;
        let room = free.min(store.spilled.room());
        if wanted.size > store.spilled.limit {
            return Ok(None);
        }
        let terms = Terms {
            slack: 0,
            room,
            page_size: Tuning::largest_page(wanted.area.zone, usize::MAX, store.granularity)
                .min(store.largest_page()),
            frugal: true,
            avoids_returns: false,
            packing: false,
            exact: true,
            smallest_moved: 0,
            largest_moved: 0,
        };
        let mut supply = || {
            let Some(mut plan) = self.plan_with(Vec::new(), wanted, reach, terms)? else {
                return Ok(None);
            };
            let served = plan.served();
            plan.steps.iter_mut().for_each(|step| step.fill = Fill::Spilled);
            self.spaces.fill_gaps(&plan.steps)?;
            Ok(Some((self.spaces.ranges.carve_at(plan.start..plan.start + wanted.size), served)))
        };
        let supplied = supply();
        self.spaces.unless_refused(supplied)
    }
}
