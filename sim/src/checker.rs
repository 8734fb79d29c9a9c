//! Who owns each physical byte, who used it last, and whether a new use comes after that.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use rangemap::RangeMap;
use smallvec::SmallVec;
use streampool_pool::DevicePtr;
use streampool_pool::backend::DriverResult;

use crate::ViolationKind::{BadAccess, DeadHandle, EarlyRelease, Overlap, Race};
use crate::clock::{Clock, QueueId, Stamp};
use crate::contents::clip;
use crate::demand::Demand;
use crate::memory::{Region, Span, Spans};
use crate::queues::Queues;
use crate::work::Task;
use crate::world::{Site, World};

/// One operation's touch of a range.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Use {
    stamp: Stamp,
    handle: usize,
    site: Site,
    ptr: DevicePtr,
    len: usize,
    /// Made for an earlier owner, so that every later use must be ordered after it.
    former: bool,
    replay: bool,
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stamp: Stamp { queue, seq }, handle, site, ptr, len, .. } = self;
        write!(f, "`{}` of {len} bytes at {ptr}", site.name)?;
        write!(f, ", operation {seq} of queue {handle:#x} (id {queue})")?;
        site.location.map_or(Ok(()), |location| write!(f, ", from {location}"))
    }
}

/// The latest use of each sort by each queue, less those that the host has seen finish.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Uses(Vec<Use>);

impl Uses {
    fn add(&mut self, new: Use, queues: &Queues) {
        let sort = |it: &Use| (it.stamp.queue, it.former, it.replay);
        match self.0.iter_mut().find(|old| sort(old) == sort(&new)) {
            Some(old) if old.stamp.seq > new.stamp.seq => {}
            Some(old) => *old = new,
            None => {
                self.0.push(new);
                self.0.retain(|old| !queues.is_observed(old.stamp));
            }
        }
    }
}

/// A live block, as seen from one of its spans.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Owner {
    id: u64,
    ptr: DevicePtr,
    len: usize,
    site: Site,
    shift: usize,
    captured: bool,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the live block of {} bytes at {}", self.len, self.ptr)?;
        self.site.location.map_or(Ok(()), |location| write!(f, ", from {location}"))
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
struct Cell {
    owner: Option<Owner>,
    uses: Uses,
}

/// Work that is about to be the next operation on `queue`.
pub(crate) struct Access<'a> {
    pub queue: QueueId,
    pub ptr: DevicePtr,
    pub len: usize,
    pub task: Task,
    pub before: &'a Clock,
    /// For a replay, an id from the moment when the work was captured.
    pub captured: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Checker {
    /// By physical address.
    cells: RangeMap<usize, Cell>,
    /// The id and memory of each live block.
    pub blocks: BTreeMap<DevicePtr, (u64, Spans)>,
    /// The blocks that are set aside, since their pages may be replaced.
    aside: BTreeMap<DevicePtr, Owner>,
    pub demand: Demand,
    /// Whether any block was ever declared. Until then there are no owners to tell apart.
    active: bool,
}

impl Checker {
    pub fn forget(&mut self, physical: Range<usize>) {
        self.cells.remove(physical.clone());
        self.demand.forget(physical, None);
    }

    /// Copies of the cells that cover a range, with empty ones in its gaps.
    fn cover(&self, physical: &Range<usize>) -> SmallVec<[(Range<usize>, Cell); 2]> {
        let known = self.cells.overlapping(physical);
        let known = known.map(|(range, cell)| (clip(range, physical), cell.clone()));
        known.chain(self.cells.gaps(physical).map(|gap| (gap, Cell::default()))).collect()
    }
}

impl World {
    /// Reports a race unless `old` is among `before`, for the next operation on `queue` or for the
    /// host. Between a capture and what is outside it, the question waits for a replay.
    fn check_order(
        &mut self,
        old: &Use,
        queue: Option<QueueId>,
        before: &Clock,
        ptr: DevicePtr,
        len: usize,
    ) {
        let capture = queue.and_then(|queue| self.queues.capture_of(queue));
        let deferred = match self.queues.capture_of(old.stamp.queue) {
            None => capture.is_some() && old.replay,
            theirs => theirs != capture,
        };
        if deferred || before.covers(old.stamp) || self.queues.is_observed(old.stamp) {
            return;
        }
        let place = queue.map_or("the host".to_owned(), |id| {
            format!("queue {:#x} (id {id})", self.queues.get(id).handle.0)
        });
        self.report(
            Race,
            format_args!("{len} bytes at {ptr} on {place} are not ordered after {old}"),
        );
    }

    /// Starts a block that `queue`'s next operation may use, or anyone if there is no queue.
    pub fn allocated(
        &mut self,
        queue: Option<QueueId>,
        ptr: DevicePtr,
        len: usize,
    ) -> DriverResult<()> {
        if len == 0 {
            return Ok(());
        }
        self.checker.active = true;
        let queue = queue.map(|id| self.queues.get(id).lane.unwrap_or(id));
        let device = queue.map(|id| self.queues.get(id).device);
        let spans = self.translate(ptr, len, device)?;
        let before = queue.map(|id| self.queues.before_next(id)).unwrap_or_default();
        let captured = queue.is_some_and(|id| self.queues.capture_of(id).is_some());
        let (id, site) = (self.next_id(), self.site);
        for span in &spans {
            let mut uses = Uses::default();
            for (_, cell) in self.checker.cover(&span.physical) {
                if let Some(owner) = cell.owner {
                    self.report(
                        Overlap,
                        format_args!("{len} bytes at {ptr} share memory with {owner}"),
                    );
                }
                for old in &cell.uses.0 {
                    self.check_order(old, queue, &before, ptr, len);
                    uses.add(Use { former: true, ..*old }, &self.queues);
                }
            }
            let owner = Some(Owner { id, ptr, len, site, shift: span.shift(), captured });
            self.checker.cells.insert(span.physical.clone(), Cell { owner, uses });
        }
        self.checker.demand.start(id, &spans, &self.queues);
        self.checker.blocks.insert(ptr, (id, spans));
        Ok(())
    }

    pub fn freed(&mut self, ptr: DevicePtr) {
        let Some((id, spans)) = self.checker.blocks.remove(&ptr) else {
            if !ptr.is_null() && self.checker.aside.remove(&ptr).is_none() {
                self.report(DeadHandle, format_args!("there is no live block at {ptr}"));
            }
            return;
        };
        let mut last_uses = Clock::default();
        for span in &spans {
            for (range, cell) in self.checker.cover(&span.physical) {
                let mut uses = Uses::default();
                for old in cell.uses.0 {
                    last_uses.add(old.stamp);
                    uses.add(Use { former: true, ..old }, &self.queues);
                }
                if cell.owner.is_some_and(|owner| owner.id == id) {
                    self.checker.cells.insert(range, Cell { owner: None, uses });
                }
            }
        }
        self.checker.demand.end(id, spans, last_uses, &self.queues);
    }

    /// Takes a block off its memory, if there is one at `ptr`. The uses so far stay.
    pub fn set_aside(&mut self, ptr: DevicePtr) {
        let Some((id, spans)) = self.checker.blocks.remove(&ptr) else { return };
        for (range, mut cell) in
            spans.iter().flat_map(|it| self.checker.cover(&it.physical)).collect::<Vec<_>>()
        {
            if let Some(owner) = cell.owner.take_if(|owner| owner.id == id) {
                self.checker.aside.insert(ptr, owner);
                self.checker.cells.insert(range, cell);
            }
        }
        self.checker.demand.end(id, spans, Clock::default(), &self.queues);
    }

    /// Puts a block that was set aside on the memory that is now at its addresses.
    pub fn restore(&mut self, ptr: DevicePtr) -> DriverResult<()> {
        let Some(owner) = self.checker.aside.remove(&ptr) else { return Ok(()) };
        let spans = self.translate(ptr, owner.len, None)?;
        for span in &spans {
            for (range, mut cell) in self.checker.cover(&span.physical) {
                if let Some(other) = cell.owner.replace(Owner { shift: span.shift(), ..owner }) {
                    self.report(Overlap, format_args!("{owner} shares memory with {other}"));
                }
                self.checker.cells.insert(range, cell);
            }
        }
        self.checker.demand.start(owner.id, &spans, &self.queues);
        self.checker.blocks.insert(ptr, (owner.id, spans));
        Ok(())
    }

    pub fn touch(&mut self, access: &Access, spans: &Spans) {
        let &Access { queue: id, ptr, len, task, captured, .. } = access;
        if len == 0 {
            return;
        }
        let queue = self.queues.get(id);
        queue.last_use = queue.seq + 1;
        let (stamp, handle) = (Stamp { queue: id, seq: queue.last_use }, queue.handle.0);
        let replay = captured.is_some();
        let new = Use { stamp, handle, site: self.site, ptr, len, former: false, replay };
        if self.queues.capture_of(id).is_none() {
            let regions = self.memory.regions.range_mut(..ptr.addr() + len).rev();
            for (_, region) in regions.take_while(|(base, region)| *base + region.size > ptr.addr())
            {
                region.uses.add(new, &self.queues);
            }
        }
        if self.checker.active && !matches!(task, Task::Prefetch) {
            for span in spans {
                for (range, mut cell) in self.checker.cover(&span.physical) {
                    self.check_access(access, &new, &cell, span);
                    cell.uses
                        .add(Use { former: replay && cell.owner.is_none(), ..new }, &self.queues);
                    self.checker.cells.insert(range, cell);
                }
            }
        }
    }

    fn check_access(&mut self, access: &Access, new: &Use, cell: &Cell, span: &Span) {
        match (cell.owner, access.captured) {
            // Graphs reuse their own memory, and may share it.
            (Some(owner), Some(_)) if owner.captured => {}
            (Some(owner), _) if owner.shift != span.shift() && !span.imported => {
                self.report(Overlap, format_args!("{new} reaches, by another address, {owner}"));
            }
            (Some(owner), Some(captured)) if owner.id > captured => {
                self.report(Overlap, format_args!("{new} was captured before there was {owner}"));
            }
            (None, None) if matches!(access.task, Task::Kernel) => {
                self.report(BadAccess, format_args!("{new} is not all in live blocks"));
            }
            _ => {}
        }
        // Captured work meets uses from outside its capture only when it is replayed.
        let capture = self.queues.capture_of(access.queue);
        for old in cell.uses.0.iter().filter(|old| old.former && old.stamp != new.stamp) {
            if self.queues.capture_of(old.stamp.queue) == capture {
                self.check_order(old, Some(access.queue), access.before, new.ptr, new.len);
            }
        }
    }

    pub fn touch_from_host(&mut self, ptr: DevicePtr, len: usize) -> DriverResult<()> {
        for span in self.translate(ptr, len, None)? {
            for (_, cell) in self.checker.cover(&span.physical) {
                for old in &cell.uses.0 {
                    self.check_order(old, None, &Clock::default(), ptr, len);
                }
            }
        }
        Ok(())
    }

    /// Reports whatever could still touch a slab or mapping that is going away.
    pub fn check_unused(&mut self, at: DevicePtr, region: &Region) {
        let what = format_args!("{} bytes at {at}", region.size);
        if let Some(old) = region.uses.0.iter().find(|old| !self.queues.is_observed(old.stamp)) {
            self.report(EarlyRelease, format_args!("{what} are not known to be done with {old}"));
        }
        let shift = at.addr().wrapping_sub(region.physical);
        let mut cells =
            self.checker.cells.overlapping(region.physical..region.physical + region.size);
        if let Some(owner) = cells.find_map(|(_, cell)| cell.owner.filter(|it| it.shift == shift)) {
            self.report(EarlyRelease, format_args!("{what} hold {owner}"));
        }
    }
}
