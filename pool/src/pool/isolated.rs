//! Allocating a block that shares no page or slab: an isolated one, or any that is passed through.

use super::core::Core;
use super::request::{LARGE, Request, Shape};
use crate::base::{DevicePtr, Error, Result};
use crate::order::{Fences, Site};

impl Core {
    /// Returns the block, and how many bytes from there on are real.
    #[cold]
    pub fn alloc_isolated(&self, site: &Site, request: Request) -> Result<(DevicePtr, usize)> {
        if let Some(found) = self.isolate(site, request)? {
            return Ok(found);
        }
        let retry = |wait| {
            self.reclaim(site, wait)?;
            self.heap.lock().budget.forget();
            self.isolate(site, request)
        };
        if let Some(found) = retry(false)? {
            return Ok(found);
        }
        if let Some(found) = self.ask_handler(request.size, || retry(false))? {
            return Ok(found);
        }
        retry(true)?.ok_or_else(|| Error::OutOfMemory(Box::new(self.out_of_memory(request.size))))
    }

    fn isolate(&self, site: &Site, request: Request) -> Result<Option<(DevicePtr, usize)>> {
        let mut lane = self.lane(site.home()).open();
        let mut heap = self.heap.lock();
        if !heap.release_waits() {
            self.link.note(heap.release_condemned());
        }
        let (unit, align) = (self.unit(), request.align.max(self.unit()));
        let least = request.size + self.guard_bytes;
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
