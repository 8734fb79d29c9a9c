//! The ranges that are asleep: their pages have gone back to the driver, and their addresses wait.
//!
//! Every range on such a page is taken, so that placement never sees it. A block stays in its lane,
//! and if it is freed it stays here, out of the free lists, until its tag wakes or has no more use
//! for any of them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::nodes::{NodeId, RangeState};
use super::{Role, Spaces};
use crate::base::{DevicePtr, Tag};
use crate::order::Fences;
use crate::store::Backup;
use crate::sync::Arc;

pub(super) struct Sleeper {
    pub node: NodeId,
    /// Its fences, unless it is a live block.
    pub freed: Option<Fences>,
    /// Whether it must have memory again at the wake: it is live, or a graph may use it.
    pub needed: bool,
    is_private: bool,
    /// The sleep that added it is still under way, and may yet fail.
    pub is_new: bool,
    /// Where its bytes are.
    pub saved: Option<(Arc<Backup>, DevicePtr)>,
}

impl Sleeper {
    pub fn new(node: NodeId, freed: Option<Fences>) -> Self {
        Self { node, freed, needed: true, is_private: false, is_new: true, saved: None }
    }
}

/// One tag's sleeping ranges.
#[derive(Default)]
pub(super) struct Group {
    pub ranges: BTreeMap<usize, Sleeper>,
    /// The bytes of those that are needed, and the bytes that have no page.
    pub needed: usize,
    pub unmapped: usize,
    /// A sleep or a wake is under way, whose copies run with no lock held.
    pub is_busy: bool,
}

#[derive(Default)]
pub(crate) struct Sleepers {
    pub(super) groups: BTreeMap<Tag, Group>,
    /// The bytes in live blocks, in free ranges, and in those free ranges that are needed.
    pub live: usize,
    pub freed: usize,
    pub held: usize,
    /// The part of `held` that was in no private space when it was last looked at.
    pub held_in_public: usize,
}

impl Sleepers {
    pub fn tags(&self) -> impl Iterator<Item = Tag> {
        self.groups.keys().copied()
    }

    /// A tag's bytes that are asleep, and its bytes that have no page.
    pub fn bytes_of(&self, tag: Tag) -> (usize, usize) {
        self.groups.get(&tag).map_or((0, 0), |group| (group.needed, group.unmapped))
    }

    fn count(&mut self, tag: Tag, sleeper: &Sleeper, change: isize) {
        let add = |bytes: &mut usize, applies: bool| {
            *bytes = bytes.strict_add_signed(if applies { change } else { 0 });
        };
        let is_freed = sleeper.freed.is_some();
        add(&mut self.live, !is_freed);
        add(&mut self.freed, is_freed);
        add(&mut self.held, is_freed && sleeper.needed);
        add(&mut self.held_in_public, is_freed && sleeper.needed && !sleeper.is_private);
        add(&mut self.groups.entry(tag).or_default().needed, sleeper.needed);
    }
}

impl Spaces {
    fn sleeper(&self, node: NodeId) -> Option<&Sleeper> {
        self.sleepers.groups.get(&self.label_of(node).tag)?.ranges.get(&self.ranges[node].addr)
    }

    #[inline]
    pub fn is_asleep(&self, node: NodeId) -> bool {
        !self.sleepers.groups.is_empty() && self.sleeper(node).is_some()
    }

    /// The host's copy of `range`, if that lies in one sleeping range that was saved.
    pub fn backup_of(&mut self, range: Range<usize>) -> Option<DevicePtr> {
        let node =
            self.ranges.find(range.start).filter(|&id| range.end <= self.ranges[id].end())?;
        let (_, saved) = self.sleeper(node)?.saved.as_ref()?;
        Some(saved.offset(range.start - self.ranges[node].addr))
    }

    /// Whether a graph may use a free range that has these fences.
    pub(super) fn is_for_graph(&self, node: NodeId, fences: &Fences) -> bool {
        self.label_of(node).role == Role::Private
            || fences.iter().any(|fence| self.timelines.is_held_by_graph(fence))
    }

    /// Enters a taken range, or enters it again after a change.
    pub(super) fn put_sleeper(&mut self, mut sleeper: Sleeper) {
        let (node, tag) = (self.ranges[sleeper.node], self.label_of(sleeper.node).tag);
        sleeper.needed =
            sleeper.freed.as_ref().is_none_or(|it| self.is_for_graph(sleeper.node, it));
        sleeper.is_private = self.label_of(sleeper.node).role == Role::Private;
        sleeper.saved.take_if(|_| !sleeper.needed);
        self.sleepers.count(tag, &sleeper, node.size as isize);
        self.sleepers.groups.entry(tag).or_default().ranges.insert(node.addr, sleeper);
    }

    pub(super) fn take_sleeper(&mut self, tag: Tag, addr: usize) -> Option<Sleeper> {
        let sleeper = self.sleepers.groups.get_mut(&tag)?.ranges.remove(&addr)?;
        self.sleepers.count(tag, &sleeper, -(self.ranges[sleeper.node].size as isize));
        Some(sleeper)
    }

    /// The addresses of those of a tag's ranges that are `wanted`, in order.
    pub(super) fn sleepers_where(&self, tag: Tag, wanted: impl Fn(&Sleeper) -> bool) -> Vec<usize> {
        let ranges = self.sleepers.groups.get(&tag).into_iter().flat_map(|group| &group.ranges);
        ranges.filter(|(_, sleeper)| wanted(sleeper)).map(|(&addr, _)| addr).collect()
    }

    /// Takes a freed block that is asleep. Gives the fences back if it is awake.
    #[inline]
    pub fn free_sleeper(&mut self, node: NodeId, fences: Fences) -> Option<Fences> {
        if !self.is_asleep(node) {
            return Some(fences);
        }
        let tag = self.label_of(node).tag;
        let sleeper = self.take_sleeper(tag, self.ranges[node].addr).expect("it is asleep");
        self.put_sleeper(Sleeper { freed: Some(fences), ..sleeper });
        self.end_group_if_unneeded(tag);
        None
    }

    /// Lets go of the ranges that only graphs needed, if those are gone.
    pub fn review_sleepers(&mut self) {
        if self.sleepers.held == 0 {
            return;
        }
        for tag in self.sleepers.tags().collect::<Vec<_>>() {
            for addr in self.sleepers_where(tag, |it| it.needed && it.freed.is_some()) {
                let sleeper = self.take_sleeper(tag, addr).expect("it was just listed");
                self.put_sleeper(sleeper);
            }
            self.end_group_if_unneeded(tag);
        }
    }

    pub(super) fn end_group_if_unneeded(&mut self, tag: Tag) {
        if self.sleepers.groups.get(&tag).is_some_and(|it| it.needed == 0 && !it.is_busy) {
            self.end_group(tag);
        }
    }

    /// Ends the sleep of a tag whose needed ranges all have pages.
    pub fn end_group(&mut self, tag: Tag) {
        for addr in self.sleepers_where(tag, |_| true) {
            self.end_sleeper(tag, addr);
        }
        self.sleepers.groups.remove(&tag);
    }

    /// Leaves a block to its lane. A free range is freed where it has pages, and a gap elsewhere.
    pub(super) fn end_sleeper(&mut self, tag: Tag, addr: usize) {
        let Some(Sleeper { node, freed: Some(fences), .. }) = self.take_sleeper(tag, addr) else {
            return;
        };
        let (whole, space) = (self.ranges[node].range(), self.ranges[node].area.space);
        let cut = |spaces: &mut Self, at: usize| match at - whole.start {
            0 => node,
            size => spaces.ranges.split_taken(node, size),
        };
        // From the top, so that `node` stays the part that is left.
        let mut end = whole.end;
        for bare in self.unmapped(whole.clone()).into_iter().rev() {
            if bare.end < end {
                let mapped = cut(self, bare.end);
                self.put_back(mapped, fences.clone());
            }
            let gap = cut(self, bare.start);
            self.count_backed(space, -(bare.len() as isize));
            self.ranges.put(gap, RangeState::Gap);
            end = bare.start;
        }
        if end > whole.start {
            self.put_back(node, fences);
        }
    }

    /// The parts of `range` that have no page in use.
    pub(super) fn unmapped(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let (mut parts, mut from) = (Vec::new(), range.start);
        for (at, mapping) in self.mappings.overlapping(range.clone()) {
            if self.mappings.active(mapping.page) == Some(at) {
                parts.push(from..at);
                from = at + mapping.size;
            }
        }
        parts.push(from..range.end);
        parts.retain(|part| !part.is_empty());
        parts
    }
}
