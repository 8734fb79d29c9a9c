//! Allocating a block that shares no page or slab: an isolated one, or any that is passed through.

use super::checked::Checker;
use super::core::Core;
use super::request::{LARGE, Shape};
use crate::order::{Fences, Site};
use crate::{DevicePtr, Error, Request, Result};

impl Core {
    /// Returns the block, and how many bytes from there on are real.
    #[cold]
    pub(super) fn alloc_isolated(
        &self,
        site: &Site,
        request: Request,
    ) -> Result<(DevicePtr, usize)> {
        let attempt = || self.isolate(site, request);
        let relieve = |step| match step {
            0 => self.reclaim(site, false).map(drop),
            1 => {
                let handler = self.on_out_of_memory.as_ref();
                handler.map(|handler| handler(&self.out_of_memory(request.size)));
                self.reclaim(site, false).map(drop)
            }
            _ => self.reclaim(site, true).map(drop),
        };
        for step in 0..3 {
            if let Some(found) = attempt()? {
                return Ok(found);
            }
            relieve(step)?;
            self.heap.lock().budget.forget();
        }
        attempt()?.ok_or_else(|| Error::OutOfMemory(Box::new(self.out_of_memory(request.size))))
    }

    fn isolate(&self, site: &Site, request: Request) -> Result<Option<(DevicePtr, usize)>> {
        let mut lane = self.lane(site.home()).open();
        let mut heap = self.heap.lock();
        if !heap.release_waits() {
            self.link.note(heap.release_condemned());
        }
        let (unit, align) = (self.unit(), request.align.max(self.unit()));
        let least = request.size + self.checker().map_or(0, Checker::guard_bytes);
        let node = match request.isolated {
            true => heap.isolate(least.next_multiple_of(unit), align, unit, &self.link)?,
            false => heap.pass_through(least, align, unit)?,
        };
        let Some(node) = node else { return Ok(None) };
        let (addr, size) = (heap.ranges[node].addr, heap.ranges[node].size);
        if size < least || !addr.is_multiple_of(align) {
            // The provider aligned worse than before, which the next attempt allows for.
            heap.give_back_after(node, Fences::default());
            return Ok(None);
        }
        heap.counts.growths += 1;
        heap.ranges.assign(node, site.home().slot);
        heap.loans.enter(addr..addr + size).isolated = true;
        lane.admit(Shape { requested: request.size, size, class: LARGE }, addr, node);
        self.note_admission(&mut lane, &mut heap);
        let (id, _) = lane.find(addr).expect("it was just admitted");
        lane.tie(id).lent = true;
        Ok(Some((DevicePtr::new(addr), if request.isolated { size } else { request.size })))
    }
}
