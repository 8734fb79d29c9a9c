//! Allocating a block that shares no page or slab: an isolated one, or any that is passed through.

use super::core::Core;
use super::request::Request;
use crate::base::{DevicePtr, Result, Tag};
use crate::cache::{LARGE, OpenLane, Shape};
use crate::order::{Fences, Site};
use crate::placement::Heap;
use crate::space::{Area, Label, Node, NodeId, Role, SpaceId, Wanted};

impl Core {
    /// Returns the block, and how many bytes from there on are real.
    #[cold]
    pub(super) fn alloc_isolated(
        &self,
        site: &Site,
        request: Request,
        tag: Tag,
    ) -> Result<(DevicePtr, usize)> {
        let space = self.heap().spaces.space_for(Label { tag, role: Role::Ordinary })?;
        let attempt = |_| self.isolate(site, request, space);
        self.isolate(site, request, space)?
            .map_or_else(|| self.under_pressure(site, request.size, request.size, attempt), Ok)
    }

    fn isolate(
        &self,
        site: &Site,
        request: Request,
        space: SpaceId,
    ) -> Result<Option<(DevicePtr, usize)>> {
        let mut lane = self.lane(site.home()).open();
        let mut heap = self.heap();
        let spaces = &mut heap.spaces;
        if spaces.store.is_paged() || !spaces.store.release_waits() {
            self.link.note(spaces.release_quarantined());
        }
        let (size, align) = (request.size + self.guard_bytes, request.align.max(self.unit()));
        let wanted = Wanted::new(size, align, Area { space, ..Area::default() });
        let node = match request.isolated {
            true => {
                spaces.isolate(Wanted { size: size.next_multiple_of(self.unit()), ..wanted })?
            }
            false => spaces.pass_through(wanted)?,
        };
        let Some(node) = node else { return Ok(None) };
        let block = spaces.ranges[node].range();
        if block.len() < size || !block.start.is_multiple_of(align) {
            // The provider aligned worse than before, which the next attempt allows for.
            spaces.put_back(node, Fences::default());
            return Ok(None);
        }
        spaces.loans.enter(block.clone()).isolated = true;
        heap.counts.growths += 1;
        self.admit_uncached(&mut lane, &mut heap, request.size, node);
        self.ask_for_visits();
        Ok(Some((
            DevicePtr::new(block.start),
            if request.isolated { block.len() } else { request.size },
        )))
    }

    /// Makes all of a taken range a block that no bucket will ever have.
    pub(super) fn admit_uncached(
        &self,
        lane: &mut OpenLane,
        heap: &mut Heap,
        requested: usize,
        node: NodeId,
    ) {
        heap.spaces.ranges.assign(node, lane.lane.timeline.slot);
        let Node { addr, size, area, .. } = heap.spaces.ranges[node];
        heap.spaces.count_live(area.space, size as isize);
        lane.admit(Shape { requested, size, class: LARGE }, addr, node);
        heap.note_used(self.used());
        let (id, _) = lane.find(addr).expect("it was just admitted");
        lane.tie(id).uncached = true;
    }
}
