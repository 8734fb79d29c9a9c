//! The spaces' invariants, executed.

use super::lists::ZoneBins;
use super::nodes::RangeState;
use super::search::Scope;
use super::sleepers::Sleeper;
use super::{Role, SpaceId, Spaces};
use crate::base::Result;

macro_rules! ensure {
    ($holds:expr) => {
        if !$holds {
            return Err(format!("broken invariant: {}", stringify!($holds)));
        }
    };
}

impl Spaces {
    /// Checks every invariant, and returns the bytes that are handed out.
    pub fn validate(&self) -> Result<usize, String> {
        let (mut nodes, mut used, mut backed) = (0, 0, 0);
        let (mut beside_main, mut private, mut private_used) = (0, 0, 0);
        for id in self.ranges.spaces.ids() {
            let (counts, space) = (self.validate_space(id)?, self.ranges.space(id));
            (nodes, used, backed) = (nodes + counts[0], used + counts[1], backed + counts[2]);
            ensure!(id == SpaceId::MAIN || space.backed == counts[2] && space.live <= counts[1]);
            beside_main += space.backed;
            if space.label.role == Role::Private {
                (private, private_used) = (private + counts[2], private_used + counts[1]);
            }
        }
        ensure!(nodes == self.ranges.nodes.len() && beside_main == self.beside_main);
        ensure!(private == self.private_bytes);
        ensure!(private_used == self.ranges.spaces.private_handed_out);
        let held: usize = self.store.iter().map(|extent| extent.counted).sum();
        let spilled = &self.store.spilled;
        ensure!(spilled.bytes == spilled.pages.iter().map(|&id| self.store[id].size).sum());
        ensure!(held == self.reserved() && spilled.bytes <= spilled.limit);
        let unmapped =
            |it: &Sleeper| self.ranges[it.node].size - self.mapped(self.ranges[it.node].range());
        let groups = || self.sleepers.groups.values();
        ensure!(groups().all(|it| it.unmapped == it.ranges.values().map(unmapped).sum()));
        ensure!(backed <= held + spilled.bytes + groups().map(|it| it.unmapped).sum::<usize>());
        ensure!(self.store.budget.limit.is_none_or(|limit| held <= limit));
        Ok(used)
    }

    /// Returns its number of nodes, its bytes in blocks, and those in no gap.
    fn validate_space(&self, id: SpaceId) -> Result<[usize; 3], String> {
        let (ranges, space) = (&self.ranges, self.ranges.space(id));
        let (mut nodes, mut free_nodes, mut gaps, mut used, mut backed) = (0, 0, 0, 0, 0);
        for region in space.regions.iter().map(|start| ranges.regions[start]) {
            let mut at = region.start;
            for this in ranges.onward(region.first) {
                let node = &ranges[this];
                ensure!(node.addr == at && node.size > 0 && node.area.space == id);
                if let Some(next) = node.next.get().map(|next| &ranges[next]) {
                    let merges = matches!(node.state, RangeState::Clean | RangeState::Gap);
                    ensure!(next.prev == this && !(merges && node.state == next.state));
                }
                at = node.end();
                let size = if node.is_gap() { 0 } else { node.size };
                ensure!(
                    region.slab.is_some()
                        || self.is_asleep(this)
                        || self.mapped(node.range()) == size
                );
                nodes += 1;
                free_nodes += usize::from(node.is_free());
                gaps += usize::from(node.is_gap());
                used += if node.is_free() { 0 } else { size };
                backed += size;
            }
            ensure!(at == region.end);
        }
        let listed = |lists: &ZoneBins| -> Vec<_> {
            lists.iter().flat_map(|it| it.from(&ranges.nodes, 0)).collect()
        };
        let bytes = |lists| listed(lists).into_iter().map(|id| ranges[id].size).sum::<usize>();
        ensure!(gaps == listed(&space.gaps).len() && free_nodes == ranges.free_ranges(id).count());
        ensure!(bytes(&space.waiting.bins) == space.waiting.totals().map(|it| it.0).sum());
        ensure!(bytes(&space.waiting.bins) == space.waiting.bytes);
        for (slot, shelf) in space.shelves.stocked(Scope::Exhaustive) {
            let mut fences = shelf.ranges(&ranges.nodes).flat_map(|id| ranges.fences(id));
            ensure!(fences.all(|fence| (shelf.oldest..=shelf.newest).contains(&fence.epoch)));
            ensure!(shelf.bytes == bytes(&shelf.bins));
            ensure!(shelf.idle.bytes == 0 || space.with_idle.contains(&slot));
            let holds = |part: &std::ops::Range<usize>| {
                let mut nodes = shelf.ranges(&ranges.nodes).map(|id| &ranges[id]);
                nodes.any(|it| it.range().contains(&part.start) && it.idle_from <= part.start)
            };
            ensure!(
                shelf.idle.iter().filter(holds).map(|it| it.len()).sum::<usize>()
                    == shelf.idle.bytes
            );
        }
        ensure!(used == space.handed_out.iter().sum());
        Ok([nodes, used, backed])
    }

    /// How many of these addresses are active, and open to the device.
    fn mapped(&self, range: std::ops::Range<usize>) -> usize {
        (self.mappings.overlapping(range.clone()))
            .filter(|&(at, mapping)| {
                self.mappings.active(mapping.page) == Some(at) && mapping.granted
            })
            .map(|(at, mapping)| (at + mapping.size).min(range.end) - at.max(range.start))
            .sum()
    }
}
