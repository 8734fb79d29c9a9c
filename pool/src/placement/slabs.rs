//! Growing on slabs, each of which can serve only what fits inside it.

use std::ops::Range;

use super::growth::{Effort, Load};
use super::{Heap, Served};
use crate::backend::DEFAULT_ALIGNMENT;
use crate::base::{Error, Result};
use crate::space::{Area, Reach, Role, SLAB_STEP, Scope, SpaceId, Taken, Wanted, Zone};

impl Heap {
    pub(super) fn supply_slab(
        &mut self,
        wanted: Wanted,
        reach: Reach,
        effort: Effort,
        load: Load,
    ) -> Result<Option<(Taken, Served)>> {
        // Only a provider that turns out to align worse than it did needs another try.
        while let Some(size) = self.slab_size(wanted, effort, load)? {
            let slab = self.spaces.store.create_slab(size, false)?;
            let Some(region) = self.spaces.add_slab(slab, wanted.area)? else { continue };
            let start = region.start.next_multiple_of(wanted.align);
            let fresh = (start + wanted.size <= region.end).then_some(start..start + wanted.size);
            let taken = fresh.map(|block| self.spaces.ranges.carve(region.first, block));
            if let Some(taken) = taken.or_else(|| self.spaces.ranges.take_run(wanted, reach)) {
                return Ok(Some((taken, Served::Grown)));
            }
        }
        Ok(None)
    }

    /// The size of the next slab for `wanted`, if there is room for one.
    fn slab_size(&mut self, wanted: Wanted, effort: Effort, load: Load) -> Result<Option<usize>> {
        let spaces = &mut self.spaces;
        // Two units hold a whole one, even if the slab is aligned worse than any before it.
        let two_units = if spaces.unit > DEFAULT_ALIGNMENT { 2 * spaces.unit } else { 0 };
        let least = (wanted.size + spaces.slab_padding(wanted.align)).max(two_units);
        let largest = spaces.store.max_extent_for(least);
        if least > largest {
            return Err(Error::Unsupported(format!(
                "{least} bytes is more than the device allows in one allocation ({largest}); \
                 a pool on pages can build it from pieces"
            )));
        }
        let so_far = spaces.ranges.space(wanted.area.space).addresses;
        let ahead =
            if effort == Effort::Normal { self.tuning.slab_size(wanted, so_far) } else { 0 };
        let room = spaces.store.room(least.max(ahead))?;
        let is_ordinary = spaces.label(wanted.area.space).role == Role::Ordinary;
        let asked =
            if is_ordinary && wanted.area.zone == Zone::Large { load.least_slab } else { 0 };
        let size = least.max(ahead.min(room / 8)).max(asked).next_multiple_of(SLAB_STEP);
        Ok([size, least].into_iter().find(|&size| size <= room.min(largest)))
    }

    /// The idle slabs that cannot serve `wanted`, and should go before the pool grows for it.
    pub fn slabs_to_replace(&mut self, wanted: Wanted, load: Load) -> Vec<Range<usize>> {
        let store = &self.spaces.store;
        let is_lean = self.reserved() + wanted.size <= self.tuning.most_on_slabs(load.demand);
        if store.slabs == 0 || store.provider().is_none() || is_lean && !store.is_paged() {
            return Vec::new();
        }
        let is_leftover = |space: &SpaceId| self.spaces.label(*space).role == Role::Leftover;
        let spaces = match store.is_paged() {
            true => self.spaces.public().into_iter().filter(is_leftover).collect(),
            false => self.spaces.sources(wanted.area.space),
        };
        // Nothing else asks about the frees of the very queue that allocates.
        spaces.iter().for_each(|&space| self.poll(space, None, Scope::Bounded));
        let below = |area| if area == wanted.area { wanted.size } else { usize::MAX };
        let zones = Zone::ALL.into_iter().rev();
        let areas = zones.flat_map(|zone| spaces.iter().map(move |&space| Area { space, zone }));
        let idle = areas.flat_map(|area| self.spaces.idle_slabs_below(area, below(area)));
        let (mut slabs, mut bytes) = (Vec::new(), 0);
        for region in idle {
            if bytes >= wanted.size {
                break;
            }
            bytes += region.end - region.start;
            slabs.push(region.start..region.end);
        }
        slabs
    }
}
