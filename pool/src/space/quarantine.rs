//! Ranges that are never reused: they leave only with their page or slab, once that is empty.

use std::ops::Range;

use super::nodes::{NodeId, RangeState};
use super::regions::Detached;
use super::search::Scope;
use super::{Role, Spaces};
use crate::base::DriverResult;
use crate::order::{Fence, Fences};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// It was a block with an extent of its own, or the padding before one.
    Isolated,
    /// An importer went away without closing it, and its work may still be running.
    Abandoned,
}

#[derive(Default)]
pub(super) struct Quarantine {
    /// The ranges are taken, and so in no free list.
    entries: Vec<(NodeId, Fences, Cause)>,
    pub bytes: usize,
    pub abandoned_bytes: usize,
}

impl Quarantine {
    fn count(&mut self, change: isize, cause: Cause) {
        self.bytes = self.bytes.strict_add_signed(change);
        if cause == Cause::Abandoned {
            self.abandoned_bytes = self.abandoned_bytes.strict_add_signed(change);
        }
    }
}

impl Spaces {
    pub(super) fn quarantine(&mut self, node: NodeId, fences: Fences, cause: Cause) {
        self.quarantine.count(self.ranges[node].size as isize, cause);
        self.quarantine.entries.push((node, fences, cause));
    }

    pub fn has_quarantined(&self) -> bool {
        !self.quarantine.entries.is_empty()
    }

    /// The work that quarantined ranges wait for.
    pub fn quarantine_fences(&self) -> impl Iterator<Item = Fence> {
        self.quarantine.entries.iter().flat_map(|(_, fences, _)| fences.iter())
    }

    /// Releases each page or slab that has quarantined bytes, and nothing but idle ones beside them.
    pub fn release_quarantined(&mut self) -> DriverResult<()> {
        self.with_idle_quarantined(|spaces, extent, _| spaces.release_extent(extent).map(drop))
    }

    /// Takes out one such slab, for a release that may wait and so must not hold the lock.
    pub fn detach_quarantined(&mut self) -> DriverResult<Option<Detached>> {
        let mut detached = None;
        self.with_idle_quarantined(|spaces, slab, cause| {
            if detached.is_none() {
                let slab = spaces.detach_slab(slab.start);
                detached = slab.map(|slab| Detached { quarantined: Some(cause), ..slab });
            }
            Ok(())
        })?;
        Ok(detached)
    }

    /// Offers `release` each of those pages or slabs.
    fn with_idle_quarantined(
        &mut self,
        mut release: impl FnMut(&mut Self, Range<usize>, Cause) -> DriverResult<()>,
    ) -> DriverResult<()> {
        let (timelines, ranges) = (&self.timelines, &self.ranges);
        // A private space keeps all its addresses mapped.
        let is_idle = |(node, fences, _): &mut (NodeId, Fences, Cause)| {
            ranges.space(ranges[*node].area.space).label.role != Role::Private
                && fences.iter().all(|fence| timelines.poll(fence, false))
        };
        let idle: Vec<_> = self.quarantine.entries.extract_if(.., is_idle).collect();
        if idle.is_empty() {
            return Ok(());
        }
        // They pass for clean while the lock is held, so that they merge with their neighbours.
        let mut pieces = Vec::new();
        for (node, _, cause) in idle {
            let range = self.ranges[node].range();
            pieces.extend(self.extents(range.clone()).map(|(extent, id)| {
                let piece = range.start.max(extent.start)..range.end.min(extent.end);
                (piece, (!self.store[id].is_pinned()).then_some(extent), cause)
            }));
            self.quarantine.count(-(range.len() as isize), cause);
            self.ranges.put(node, RangeState::Clean);
        }
        let mut outcome = Ok(());
        for (_, extent, cause) in &pieces {
            if let Some(extent) = extent.clone().filter(|it| outcome.is_ok() && self.is_clean(it)) {
                outcome = release(self, extent, *cause);
            }
        }
        for (piece, _, cause) in pieces {
            if self.is_clean(&piece) {
                let node = self.ranges.carve_at(piece).node;
                self.quarantine(node, Fences::default(), cause);
            }
        }
        outcome.and_then(|()| self.unreserve_empty(Scope::Exhaustive))
    }

    fn is_clean(&mut self, range: &Range<usize>) -> bool {
        let node = self.ranges.find(range.start).map(|node| &self.ranges[node]);
        node.is_some_and(|node| node.state == RangeState::Clean && node.end() >= range.end)
    }
}
