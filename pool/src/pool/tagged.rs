//! Blocks under a tag, which lie in its own spaces, and the figures of each tag.

use std::collections::BTreeMap;

use super::core::Core;
use crate::base::{DevicePtr, Result, Tag};
use crate::cache::{LARGE, OpenLane, Shape};
use crate::order::Site;
use crate::placement::Heap;
use crate::space::{Label, NodeId, Role};

/// One tag's part in a pool. Its figures are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagStats {
    /// Its name, which is empty for the blocks that have no tag.
    pub tag: &'static str,
    /// In its live blocks, as rounded, whether they are awake or asleep.
    pub used: usize,
    /// In the pages or slabs that are at its addresses now, spilled ones too.
    pub reserved: usize,
    /// In its blocks that are asleep, and in its graphs' ranges that are.
    pub asleep: usize,
    /// In host memory for its backups.
    pub backup: usize,
}

impl Core {
    /// The tag of the block that the calling thread is allocating.
    #[inline]
    pub fn current_tag(&self) -> Tag {
        if self.has_tags { Tag::current() } else { Tag::NONE }
    }

    /// Buckets know nothing of tags, so such a request starts at the free ranges.
    pub(super) fn alloc_tagged(
        &self,
        site: &Site,
        shape: Shape,
        align: usize,
        tag: Tag,
    ) -> Result<DevicePtr> {
        self.park_idle_lanes();
        let (mut lane, mut heap) = (self.lane(site.home()).open(), self.heap());
        let space = heap.spaces.space_for(Label { tag, role: Role::Ordinary })?;
        let area = heap.area_for(space, shape.requested);
        match (align == self.unit())
            .then(|| heap.take_ready(area, shape.size, site.home()))
            .flatten()
        {
            Some(node) => Ok(self.admit_beside_main(&mut lane, &mut heap, shape, node)),
            None => {
                drop((heap, lane));
                self.miss(site, shape, align, space)
            }
        }
    }

    /// As [`Self::admit`], for a range that is not the main space's.
    pub(super) fn admit_beside_main(
        &self,
        lane: &mut OpenLane,
        heap: &mut Heap,
        shape: Shape,
        node: NodeId,
    ) -> DevicePtr {
        self.admit_uncached(lane, heap, shape.requested, node);
        let range = heap.spaces.ranges[node];
        if shape.class == LARGE && heap.spaces.label_of(node).role == Role::Ordinary {
            heap.note_large_block(range.area, shape.size);
        }
        DevicePtr::new(range.addr)
    }

    /// The tags that hold anything, by name.
    pub fn tag_stats(&self) -> Vec<TagStats> {
        let (mut all, backups) = (BTreeMap::<Tag, TagStats>::new(), self.backups.sizes());
        let spaces = &self.heap().spaces;
        for (tag, live, backed) in spaces.tagged() {
            let stats = all.entry(tag).or_default();
            (stats.used, stats.reserved) = (stats.used + live, stats.reserved + backed);
        }
        let (mut used, mut reserved) =
            (self.used(), spaces.reserved() + spaces.store.spilled.bytes);
        for (&tag, stats) in &mut all {
            stats.reserved -= spaces.sleepers.bytes_of(tag).1;
            (used, reserved) = (used.saturating_sub(stats.used), reserved - stats.reserved);
        }
        all.insert(Tag::NONE, TagStats { used, reserved, ..TagStats::default() });
        backups.into_iter().for_each(|(tag, size)| all.entry(tag).or_default().backup += size);
        let complete = |(tag, stats): (Tag, TagStats)| {
            let stats = TagStats { asleep: spaces.sleepers.bytes_of(tag).0, ..stats };
            (stats != TagStats::default()).then_some(TagStats { tag: tag.name(), ..stats })
        };
        all.into_iter().filter_map(complete).collect()
    }
}
