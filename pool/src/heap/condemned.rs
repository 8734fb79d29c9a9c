//! Ranges that are never reused: they leave only with their page or slab, once that is empty.

use std::ops::Range;

use super::nodes::{NodeId, State};
use super::slabs::Leaving;
use super::{Heap, Supply};
use crate::base::DriverResult;
use crate::order::{Fence, Fences};

pub(crate) struct Condemned {
    /// Taken, and so in no free list.
    pub node: NodeId,
    fences: Fences,
    /// Left by an importer that went away, rather than by an isolated block.
    pub abandoned: bool,
}

impl Heap {
    pub fn condemn(&mut self, node: NodeId, fences: Fences, abandoned: bool) {
        self.condemned.push(Condemned { node, fences, abandoned });
    }

    pub fn has_condemned(&self) -> bool {
        !self.condemned.is_empty()
    }

    /// The work that condemned ranges wait for.
    pub fn condemned_fences(&self) -> impl Iterator<Item = Fence> {
        self.condemned.iter().flat_map(|condemned| condemned.fences.iter())
    }

    /// Releases each page or slab that has condemned bytes, and nothing but idle ones beside them.
    pub fn release_condemned(&mut self) -> DriverResult<()> {
        self.with_idle_condemned(|heap, extent, _| heap.release_extent(extent))
    }

    /// Takes out one such slab, for a free that may wait and so must not hold the lock.
    pub fn detach_condemned(&mut self) -> DriverResult<Option<Leaving>> {
        let mut leaving = None;
        self.with_idle_condemned(|heap, slab, abandoned| {
            if leaving.is_none() {
                leaving = heap.detach_slab(slab.start).map(|it| it.condemned(abandoned));
            }
            Ok(())
        })?;
        Ok(leaving)
    }

    /// Offers `release` each of those pages or slabs, and whether an importer abandoned it.
    fn with_idle_condemned(
        &mut self,
        mut release: impl FnMut(&mut Self, Range<usize>, bool) -> DriverResult<()>,
    ) -> DriverResult<()> {
        let timelines = &self.timelines;
        let is_idle = |it: &mut Condemned| it.fences.iter().all(|f| timelines.poll(f, false));
        let idle: Vec<_> = self.condemned.extract_if(.., is_idle).collect();
        if idle.is_empty() {
            return Ok(());
        }
        // They pass for clean while the lock is held, so that they merge with their neighbours.
        let mut pieces = Vec::new();
        for Condemned { node, abandoned, .. } in idle {
            let range = self.ranges[node].addr..self.ranges[node].end();
            pieces.extend(self.extents(range.clone()).into_iter().map(|extent| {
                (range.start.max(extent.start)..range.end.min(extent.end), extent, abandoned)
            }));
            self.ranges.put(node, State::Clean);
        }
        let mut outcome = Ok(());
        for (_, extent, abandoned) in &pieces {
            if outcome.is_ok() && self.is_clean(extent) && !self.pins.contains_key(&extent.start) {
                outcome = release(self, extent.clone(), *abandoned);
            }
        }
        for (piece, _, abandoned) in pieces {
            if self.is_clean(&piece) {
                let node = self.ranges.carve_at(piece).node;
                self.condemn(node, Fences::default(), abandoned);
            }
        }
        outcome.and_then(|()| self.unreserve_empty())
    }

    fn is_clean(&mut self, range: &Range<usize>) -> bool {
        let node = self.ranges.find(range.start).map(|node| &self.ranges[node]);
        node.is_some_and(|node| node.state == State::Clean && node.end() >= range.end)
    }

    /// Releases a clean page or slab, unless work can still reach it through an old address.
    pub fn release_extent(&mut self, extent: Range<usize>) -> DriverResult<()> {
        if let Supply::Slabs(slabs) = &mut self.supply {
            return slabs.release(&mut self.ranges, &mut self.budget, extent.start);
        }
        let page = self.store().mappings[&extent.start].page;
        if self.has_idle_aliases(page) {
            let node = self.ranges.carve_at(extent).node;
            self.release_page(page, node)?;
        }
        Ok(())
    }
}
