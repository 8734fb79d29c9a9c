//! Private spaces, for frameworks whose graphs replay without telling the pool.
//!
//! A freed block goes back only to the stream that allocated it, whose order alone decides reuse. So
//! a capture looks like any other work, and a block can be had again at its old address. Each such
//! stream is a timeline of one graph, which is released when the space is closed.

use std::ops::Range;

use super::core::Core;
use super::miss::Miss;
use super::pressure::Attempt;
use crate::backend::RawQueue;
use crate::base::{Backing, DevicePtr, Misuse, Result, Tag, expects_legacy_ipc};
use crate::order::{Graph, Site, Use};
use crate::placement::SMALL;
use crate::space::{Area, NodeId, Reach, Scope, SpaceId, Taken, Wanted, Zone};
use crate::sync::Arc;

/// Dropping it gives a public space of its tag all that it has, after the work then on the device.
pub(crate) struct PrivateSpace {
    pub core: Arc<Core>,
    pub id: SpaceId,
    pub tag: Tag,
    graph: Graph,
    /// Each block has a page or slab to itself.
    pub undivided: bool,
}

impl PrivateSpace {
    pub fn new(core: &Arc<Core>, name: (u64, u64), tag: Tag, undivided: bool) -> Result<Self> {
        let on_slabs = match core.private_backing {
            // A tag is for sleeping, which needs pages.
            Backing::Auto => expects_legacy_ipc() && tag == Tag::NONE,
            backing => backing == Backing::Slabs,
        };
        let id = core.heap().spaces.open(tag, name, on_slabs)?;
        Ok(Self { core: core.clone(), id, tag, graph: Graph::default(), undivided })
    }

    /// The site of `stream`'s blocks.
    pub fn site(&self, stream: RawQueue) -> Site<'_> {
        let Core { timelines, link, .. } = &*self.core;
        Site::private(timelines, timelines.in_graph(link, &self.graph, stream))
    }

    /// A request for `size` bytes, which are not rounded to a class.
    pub fn wanted(&self, size: usize) -> Wanted {
        let zone = if size > SMALL { Zone::Large } else { Zone::Small };
        let (align, area) = (self.core.unit(), Area { space: self.id, zone });
        Wanted::new(size.max(1).next_multiple_of(align), align, area)
    }

    /// A block from what the space already has, if that has room.
    pub fn reuse(&self, site: &Site, size: usize) -> Option<Range<usize>> {
        let (wanted, home, mut heap) = (self.wanted(size), site.home(), self.core.heap());
        if heap.spaces.waiting(self.id) > 0 {
            heap.spaces.pass_turn(self.id, home.slot);
            heap.poll(self.id, Some(home), Scope::Bounded);
        }
        let ranges = &mut heap.spaces.ranges;
        let fits = ranges.best_fits(wanted.area, wanted.size, home.slot).into_iter().flatten();
        let node = match fits.min_by_key(|&(_, size)| size) {
            Some((id, whole)) if self.undivided => ranges.take(wanted.area, id, whole, home.slot),
            Some((id, _)) => ranges.take(wanted.area, id, wanted.size, home.slot),
            None if self.undivided => return None,
            None => ranges.take_run(wanted, Reach::ready(&site.view()))?.node,
        };
        heap.counts.own_range_hits += 1;
        drop(heap);
        Some(self.admit(site, size, node))
    }

    /// A block for which the space takes free pages from the public ones, or new memory.
    pub fn grow(&self, site: &Site, size: usize) -> Result<Range<usize>> {
        let (core, wanted) = (&self.core, self.wanted(size));
        if !self.undivided {
            return Ok(self.admit(site, size, Miss::new(core, site, wanted).serve(size)?));
        }
        let isolate = |_| core.heap().spaces.isolate(wanted);
        let node = isolate(Attempt::WithoutWait)?;
        let node =
            node.map_or_else(|| core.under_pressure(site, size, wanted.size, isolate), Ok)?;
        core.heap().counts.growths += 1;
        Ok(self.admit(site, size, node))
    }

    /// Whether `addr` is one of its addresses.
    pub fn holds(&self, addr: usize) -> bool {
        let ranges = &self.core.heap().spaces.ranges;
        ranges.region_of(addr).is_some_and(|region| ranges[region.first].area.space == self.id)
    }

    /// Makes a block of exactly this free range, which a replayed graph has filled.
    pub fn take_at(&self, site: &Site, block: Range<usize>) -> Result<Range<usize>> {
        let (core, ptr) = (&self.core, DevicePtr::new(block.start));
        let mut heap = core.heap();
        if heap.spaces.ranges.find(block.start).is_some_and(|id| heap.spaces.is_asleep(id)) {
            return Err(Misuse::Asleep(ptr).into());
        }
        let ranges = &mut heap.spaces.ranges;
        let is_whole = !block.is_empty() && (block.start | block.end).is_multiple_of(core.unit());
        let first =
            ranges.find(block.start).filter(|&id| is_whole && ranges[id].area.space == self.id);
        let first = first.ok_or(Misuse::ForeignPointer(ptr))?;
        let nodes = ranges.onward(first).map(|id| &ranges[id]);
        let free = nodes.take_while(|node| node.is_free() && node.addr < block.end).last();
        Misuse::check_range(0, block.len(), free.map_or(0, |node| node.end() - block.start))?;
        let Taken { node, fences } = ranges.carve(first, block.clone());
        heap.counts.own_range_hits += 1;
        drop(heap);
        self.admit(site, block.len(), node);
        // The uses of freed blocks that lay here pass to the new one.
        let uses: Vec<_> = fences.iter().filter(|fence| !self.graph.owns(fence.slot)).collect();
        let (mut lane, id, _) = core.locate(ptr, Some(site.home()))?;
        lane.tie(id).uses.extend(uses.into_iter().map(|fence| Use { fence, until_free: false }));
        Ok(block)
    }

    fn admit(&self, site: &Site, requested: usize, node: NodeId) -> Range<usize> {
        let mut lane = self.core.lane(site.home()).open();
        let mut heap = self.core.heap();
        self.core.admit_uncached(&mut lane, &mut heap, requested, node);
        heap.spaces.ranges[node].range()
    }
}

impl Drop for PrivateSpace {
    fn drop(&mut self) {
        let Core { timelines, link, .. } = &*self.core;
        self.core.enter_drop(|| {
            self.core.heap().spaces.close(self.id);
            timelines.release(&self.graph, Some(timelines.unowned(link).open()));
            self.core.heap().spaces.review_sleepers();
            Ok(())
        });
    }
}

impl Core {
    /// The site for the free of a block that was allocated in a private space. If that is none of the
    /// `open` ones, it has been closed, and no stream owns the block any more.
    pub fn site_of_private(&self, ptr: DevicePtr, open: &[Arc<PrivateSpace>]) -> Result<Site<'_>> {
        let (lane, _, block) = self.locate_start(ptr, None)?;
        let space = self.heap().spaces.ranges[block.node].area.space;
        Ok(match open.iter().any(|open| open.core.id == self.id && open.id == space) {
            true => Site::private(&self.timelines, &lane.lane.timeline),
            false => Site::unowned(&self.timelines, &self.link),
        })
    }
}
