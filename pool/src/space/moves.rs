//! Putting pages into gaps: new ones, and free ones from elsewhere.

use std::ops::Range;

use super::Spaces;
use super::mappings::Mapping;
use super::nodes::{NodeId, RangeState};
use super::ranges::{Ranges, Taken};
use super::search::LOOKS;
use crate::base::DriverResult;
use crate::order::{Fence, Fences};
use crate::store::ExtentId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fill {
    /// A free page that has an alias there.
    Returned(ExtentId),
    Moved(ExtentId),
    New,
    /// A new page of the host's.
    Spilled,
}

/// One page for a gap.
pub(crate) struct Step {
    pub at: usize,
    pub size: usize,
    pub fill: Fill,
}

impl Spaces {
    /// Carries out `steps`, which are in order of address. A failure undoes them all.
    pub fn fill_gaps(&mut self, steps: &[Step]) -> DriverResult<()> {
        let pages = self.map_all(steps)?;
        for (step, page) in steps.iter().zip(pages) {
            let pieces = match self.mappings.active(page) {
                Some(from) => self.vacate(from..from + step.size),
                None => vec![(step.size, Fences::default())],
            };
            self.mappings.activate(step.at);
            let mut at = step.at;
            for (size, fences) in pieces {
                let node = self.ranges.carve_at(at..at + size).node;
                self.count_backed(self.ranges[node].area.space, size as isize);
                // A merge on a shelf could give the block a later fence than the plan counted on.
                match fences.as_slice() {
                    [] => self.ranges.put(node, RangeState::Clean),
                    _ => self.ranges.park(node, fences),
                }
                at += size;
            }
        }
        Ok(())
    }

    /// Files what is left of the moved pages beside the `block` that they were for.
    pub fn file_moved(&mut self, steps: &[Step], block: Range<usize>) {
        for step in steps.iter().filter(|it| it.at < block.start || it.at + it.size > block.end) {
            for id in self.ranges.across(step.at..step.at + step.size) {
                // A range may have merged with an earlier one of these.
                if self
                    .ranges
                    .nodes
                    .get(id)
                    .is_some_and(|it| matches!(it.state, RangeState::Waiting(_)))
                {
                    self.refile(id);
                }
            }
        }
    }

    /// Carries out `steps` for no block.
    pub fn move_free_pages(&mut self, steps: &[Step]) -> DriverResult<()> {
        self.fill_gaps(steps).map(|()| self.file_moved(steps, 0..0))
    }

    /// Whether the page in `range` is free to move. Its fences go with it, so they may be pending.
    pub fn can_move(&mut self, page: ExtentId, range: Range<usize>) -> bool {
        let nodes = self.ranges.across(range);
        let Self { ranges, timelines, store, .. } = &*self;
        let is_of_graph = |fence: Fence| timelines.get(fence.slot).is_graph();
        store[page].is_loose()
            && nodes
                .into_iter()
                .all(|id| ranges[id].is_free() && !ranges.fences(id).any(is_of_graph))
    }

    /// Whether a page can be put in `range`: it lies in a gap, and no work uses an alias there.
    pub fn can_map(&mut self, range: Range<usize>) -> bool {
        let node = self.ranges.find(range.start).map(|id| self.ranges[id]);
        node.is_some_and(|node| node.is_gap() && range.end <= node.end())
            && !self.mappings.overlapping(range).any(|(_, alias)| self.is_busy(alias))
    }

    /// Leaves a gap and an alias where a free page was. Returns the size and fences of each of its
    /// ranges, so that a part that was idle stays so.
    pub(super) fn vacate(&mut self, page: Range<usize>) -> Vec<(usize, Fences)> {
        let piece = |ranges: &Ranges, id: NodeId| {
            let size = ranges[id].end().min(page.end) - ranges[id].addr.max(page.start);
            (size, ranges.fences_of(id))
        };
        let shelves = self.ranges.across(page.clone()).into_iter().map(|id| self.ranges[id]);
        for node in shelves.collect::<Vec<_>>() {
            if let RangeState::Shelved { slot, .. } = node.state {
                self.ranges.clean_idle(node.area.space, slot, page.clone());
            }
        }
        let nodes = self.ranges.across(page.clone());
        let pieces = nodes.iter().map(|&id| piece(&self.ranges, id)).collect();
        let Taken { node, fences } = self.ranges.carve(nodes[0], page.clone());
        self.count_backed(self.ranges[node].area.space, -(page.len() as isize));
        self.ranges.put(node, RangeState::Gap);
        self.mappings.deactivate(page.start, fences);
        pieces
    }

    /// Makes the driver calls, and returns the page of each step.
    pub(super) fn map_all(&mut self, steps: &[Step]) -> DriverResult<Vec<ExtentId>> {
        let Self { store, mappings, link, .. } = self;
        // All unmaps come first, since one would take a page's new, ungranted mapping with it.
        for step in steps.iter().filter(|step| !matches!(step.fill, Fill::Returned(_))) {
            let aliases = mappings.overlapping(step.at..step.at + step.size).map(|(at, _)| at);
            aliases.collect::<Vec<_>>().into_iter().try_for_each(|at| mappings.unmap(store, at))?;
        }
        let mut pages = Vec::with_capacity(steps.len());
        let mut run = || {
            let mut ungranted: Option<Range<usize>> = None;
            for step in steps {
                let range = step.at..step.at + step.size;
                let page = match step.fill {
                    Fill::Returned(page) | Fill::Moved(page) => page,
                    Fill::New => store.create_page(step.size, false)?,
                    Fill::Spilled => store.create_spilled(step.size)?,
                };
                pages.push(page);
                if matches!(step.fill, Fill::Returned(_)) {
                    continue;
                }
                mappings.map(store, page, step.at)?;
                ungranted = Some(match ungranted {
                    Some(run) if run.end == range.start => run.start..range.end,
                    Some(run) => mappings.grant(store, run).map(|()| range)?,
                    None => range,
                });
            }
            ungranted.map_or(Ok(()), |run| mappings.grant(store, run))
        };
        let Err(error) = run() else { return Ok(pages) };
        for (step, page) in steps.iter().zip(pages) {
            link.note(match step.fill {
                Fill::New | Fill::Spilled => mappings.release(store, page),
                Fill::Moved(_) if mappings.addresses(page).contains(&step.at) => {
                    mappings.unmap(store, step.at)
                }
                _ => Ok(()),
            });
        }
        Err(error)
    }

    /// Whether work may still reach memory through this alias.
    pub fn is_busy(&self, alias: &Mapping) -> bool {
        alias.fences.iter().any(|fence| !self.timelines.is_complete(fence))
    }

    /// Learns which aliases no work uses any more.
    pub fn poll_aliases(&mut self) {
        self.mappings.alias_fences.retain(|fence| !self.timelines.poll(fence, false));
    }

    /// Unmaps idle aliases, oldest first, until at most `keep` mappings are left.
    pub fn unmap_aliases(&mut self, keep: usize) -> DriverResult<()> {
        let (excess, mut busy) = (self.mappings.len().saturating_sub(keep), 0);
        let idle: Vec<_> = (self.mappings.aliases())
            .map_while(|(at, alias)| {
                busy += usize::from(self.is_busy(alias));
                (busy < 8 * LOOKS).then_some((!self.is_busy(alias)).then_some(at))
            })
            .flatten()
            .take(excess)
            .collect();
        idle.into_iter().try_for_each(|at| self.mappings.unmap(&mut self.store, at))
    }
}
