//! The steps of a tag's sleep and of its wake, each under the heap's lock.

use std::ops::Range;

use super::moves::Step;
use super::nodes::NodeId;
use super::ranges::Taken;
use super::sleepers::{Group, Sleeper};
use super::{Spaces, Zone};
use crate::base::{DevicePtr, DriverResult, Tag};
use crate::order::{Fence, Fences};
use crate::store::Backup;
use crate::sync::Arc;

/// One copy between a run of ranges and their backup.
pub(crate) struct Transfer {
    pub range: Range<usize>,
    pub host: DevicePtr,
    pub backup: Arc<Backup>,
}

impl Spaces {
    fn group(&mut self, tag: Tag) -> &mut Group {
        self.sleepers.groups.entry(tag).or_default()
    }

    /// Keeps a tag's ranges as they are until [`Self::end_turn`] or [`Self::end_group`].
    pub fn begin_turn(&mut self, tag: Tag) {
        self.group(tag).is_busy = true;
    }

    /// Undoes what a sleep that has not been committed began.
    pub fn end_turn(&mut self, tag: Tag) {
        for addr in self.sleepers_where(tag, |it| it.is_new) {
            self.end_sleeper(tag, addr);
        }
        self.group(tag).is_busy = false;
        self.end_group_if_unneeded(tag);
    }

    /// Marks a live block as going to sleep.
    pub fn add_sleeper(&mut self, node: NodeId) {
        self.put_sleeper(Sleeper::new(node, None));
    }

    /// The tags that have any addresses.
    pub fn tags(&self) -> impl Iterator<Item = Tag> {
        let spaces = self.ranges.spaces.ids().map(|id| self.ranges.space(id));
        spaces.filter(|space| !space.regions.is_empty()).map(|space| space.label.tag)
    }

    /// Chooses the tag's pages that can go, once the device is idle, and takes their free ranges.
    /// Returns them, and the bytes of the marked blocks that stay awake as none of theirs can.
    pub fn choose_pages(&mut self, tag: Tag) -> (Vec<Range<usize>>, usize) {
        let spaces = self.ranges.spaces.ids().filter(|&id| self.label(id).tag == tag);
        let mut pages = Vec::new();
        for space in spaces.collect::<Vec<_>>() {
            self.ranges.clean_all_idle(space, None);
            let regions = self.ranges.space(space).regions.iter().map(|it| self.ranges.regions[it]);
            let mapped = regions.flat_map(|region| self.mappings.within(region.start..region.end));
            let active = mapped.filter(|&(at, it)| self.mappings.active(it.page) == Some(at));
            pages.extend(active.map(|(at, it)| at..at + it.size));
        }
        pages.sort_unstable_by_key(|page| page.start);
        pages.retain(|page| self.take_for_sleep(page.clone()));

        let stays = |sleeper: &Sleeper| {
            let range = self.ranges[sleeper.node].range();
            let next = pages.get(pages.partition_point(|page| page.end <= range.start));
            sleeper.is_new && next.is_none_or(|page| page.start >= range.end)
        };
        let (staying, before) = (self.sleepers_where(tag, stays), self.sleepers.live);
        staying.into_iter().for_each(|addr| self.end_sleeper(tag, addr));
        (pages, before - self.sleepers.live)
    }

    /// Says whether a page can go. One that is wholly free is left to a trim.
    fn take_for_sleep(&mut self, page: Range<usize>) -> bool {
        let (id, nodes) = (self.mappings.at(page.start).page, self.ranges.across(page.clone()));
        let has_no_work = |fence: Fence| {
            self.timelines.is_held_by_graph(fence) || self.timelines.poll(fence, true)
        };
        let is_quiet = |&node: &NodeId| match self.ranges[node].is_free() {
            true => self.ranges.fences(node).all(has_no_work),
            false => self.is_asleep(node),
        };
        let is_wanted = |&node: &NodeId| {
            self.is_asleep(node) || self.is_for_graph(node, &self.ranges.fences_of(node))
        };
        // A graph may reach the page by an address that it has moved away from.
        let mut aliases = self.mappings.addresses(id).iter().map(|&at| self.mappings.at(at));
        let can_go = self.store[id].is_loose()
            && nodes.iter().all(is_quiet)
            && nodes.iter().any(is_wanted)
            && aliases.all(|it| it.fences.iter().all(|fence| self.timelines.poll(fence, true)));
        if can_go {
            let free = nodes.into_iter().map(|node| self.ranges[node]).filter(|it| it.is_free());
            for range in free.collect::<Vec<_>>() {
                let part = range.addr.max(page.start)..range.end().min(page.end);
                let Taken { node, fences } = self.ranges.carve_at(part);
                self.put_sleeper(Sleeper::new(node, Some(fences)));
            }
        }
        can_go
    }

    /// The size of the backup that the sleep under way needs.
    pub fn bytes_to_save(&self, tag: Tag) -> usize {
        let unsaved =
            self.sleepers.groups[&tag].ranges.values().filter(|it| it.is_new && it.needed);
        unsaved.map(|sleeper| self.ranges[sleeper.node].size).sum()
    }

    /// Gives those ranges their places in `backup`.
    pub fn assign_backup(&mut self, tag: Tag, backup: &Arc<Backup>) {
        let (group, mut offset) = (self.sleepers.groups.entry(tag).or_default(), 0);
        for sleeper in group.ranges.values_mut().filter(|it| it.is_new && it.needed) {
            sleeper.saved = Some((backup.clone(), backup.slab.base.offset(offset)));
            offset += self.ranges[sleeper.node].size;
        }
    }

    /// The copies for the tag's ranges that are new, or else for the rest.
    pub fn transfers(&self, tag: Tag, new: bool) -> Vec<Transfer> {
        let mut transfers = Vec::<Transfer>::new();
        for sleeper in self.sleepers.groups[&tag].ranges.values().filter(|it| it.is_new == new) {
            let Some((backup, host)) = sleeper.saved.clone() else { continue };
            let node = &self.ranges[sleeper.node];
            let continues = |last: &&mut Transfer| {
                node.prev.get().is_some()
                    && last.range.end == node.addr
                    && last.host.offset(last.range.len()) == host
                    && Arc::ptr_eq(&last.backup, &backup)
            };
            match transfers.last_mut().filter(continues) {
                Some(last) => last.range.end = node.end(),
                None => transfers.push(Transfer { range: node.range(), host, backup }),
            }
        }
        transfers
    }

    /// Makes the tag's free ranges wait for `fence` too, and returns its live blocks.
    pub fn hold_sleepers_until(&mut self, tag: Tag, fence: Fence) -> Vec<usize> {
        let freed = self.group(tag).ranges.values_mut().filter_map(|it| it.freed.as_mut());
        freed.for_each(|fences| fences.add(fence));
        self.sleepers_where(tag, |it| it.freed.is_none())
    }

    /// Asks importers to unmap the page at `at`, and says whether any has it.
    pub fn recall(&mut self, at: usize) -> bool {
        self.store.recall(self.mappings.at(at).page)
    }

    /// Makes the sleep under way final. Returns the blocks that it has added.
    pub fn commit_sleep(&mut self, tag: Tag) -> Vec<usize> {
        let blocks = self.sleepers_where(tag, |it| it.is_new && it.freed.is_none());
        self.group(tag).ranges.values_mut().for_each(|sleeper| sleeper.is_new = false);
        blocks
    }

    /// Releases pages that have only the tag's sleeping ranges, and no work. One that the driver
    /// will not take is reported, and offered again at the next trim.
    pub fn release_sleeping(&mut self, tag: Tag, pages: impl IntoIterator<Item = Range<usize>>) {
        for range in pages {
            let page = self.mappings.at(range.start).page;
            self.mappings.deactivate(range.start, Fences::default());
            self.link.note(self.mappings.release(&mut self.store, page));
            self.group(tag).unmapped += range.len();
        }
    }

    /// The addresses that need pages before the tag can wake, in runs of whole ones.
    pub fn runs_to_map(&self, tag: Tag) -> Vec<(Range<usize>, Zone)> {
        let (page, mut runs) = (self.store.granularity, Vec::<(Range<usize>, Zone)>::new());
        for sleeper in self.sleepers.groups[&tag].ranges.values().filter(|it| it.needed) {
            let node = &self.ranges[sleeper.node];
            let region = self.ranges.region_of(node.addr).expect("a range is in a region");
            for part in self.unmapped(node.addr & !(page - 1)..node.end().next_multiple_of(page)) {
                match runs.last_mut() {
                    Some((last, _)) if last.start >= region.start && last.end >= part.start => {
                        last.end = part.end;
                    }
                    _ => runs.push((part, node.area.zone)),
                }
            }
        }
        runs
    }

    /// Puts new pages under one of those runs. A failure changes nothing.
    pub fn map_sleeping(&mut self, tag: Tag, steps: &[Step]) -> DriverResult<()> {
        self.map_all(steps)?;
        for step in steps {
            self.mappings.activate(step.at);
            self.group(tag).unmapped -= step.size;
        }
        Ok(())
    }
}
