//! Address ranges with constant-time split and merge. Each free one carries its fences.

use std::collections::BTreeMap;
use std::ops::{Index, Range};

use super::lists::{Shelf, Space};
use super::nodes::{Node, NodeId, Nodes, RangeState};
use super::table::SpaceTable;
use super::{Area, SpaceId};
use crate::order::{Fence, Fences, Slot};
use crate::store::ExtentId;

/// A lookup by address leaves a landmark after this many steps.
const LANDMARK_STRIDE: usize = 16;

/// A range that has left the free lists, and the fences that were on its memory.
pub(crate) struct Taken {
    pub node: NodeId,
    pub fences: Fences,
}

/// A reservation, or the aligned part of a slab. Its ranges never merge with another's.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub start: usize,
    pub end: usize,
    pub first: NodeId,
    pub slab: Option<ExtentId>,
}

#[derive(Default)]
pub(crate) struct Ranges {
    pub(super) nodes: Nodes,
    pub(super) spaces: SpaceTable,
    /// By address.
    pub(super) regions: BTreeMap<usize, Region>,
    /// Starting points for lookups, which only lookups maintain. They may be stale.
    landmarks: BTreeMap<usize, NodeId>,
}

impl Index<NodeId> for Ranges {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl Ranges {
    #[inline(always)]
    pub fn space(&self, id: SpaceId) -> &Space {
        self.spaces.get(id)
    }

    #[inline(always)]
    pub fn shelf(&self, space: SpaceId, slot: Slot) -> Option<&Shelf> {
        self.space(space).shelves.get(slot)
    }

    pub fn shelf_mut(&mut self, space: SpaceId, slot: Slot) -> Option<&mut Shelf> {
        self.spaces.get_mut(space).shelves.get_mut(slot)
    }

    /// The best fit among `slot`'s own ranges and that among the clean ones, each with its size.
    #[inline(always)]
    pub fn best_fits(&self, area: Area, size: usize, slot: Slot) -> [Option<(NodeId, usize)>; 2] {
        let (space, zone) = (self.space(area.space), area.zone as usize);
        let own = match space.shelves.get(slot) {
            Some(shelf) => shelf.bins[zone].best_fit(&self.nodes, size),
            None => None,
        };
        [own, space.clean[zone].best_fit(&self.nodes, size)]
    }

    /// Up to `most` of `slot`'s own ranges that hold `size`, and as many clean ones, smallest first.
    pub fn fits(
        &self,
        area: Area,
        size: usize,
        slot: Slot,
        most: usize,
    ) -> impl Iterator<Item = NodeId> {
        let space = self.space(area.space);
        let lists = space.shelves.get(slot).map(|shelf| &shelf.bins).into_iter();
        (lists.chain([&space.clean]))
            .flat_map(move |bins| bins[area.zone as usize].from(&self.nodes, size).take(most))
            .filter(move |&id| self[id].size >= size)
    }

    /// Makes a block of `slot`'s from the start of a range that is its own or clean.
    #[inline(always)]
    pub fn take(&mut self, area: Area, id: NodeId, size: usize, slot: Slot) -> NodeId {
        let (nodes, space) = (&mut self.nodes, self.spaces.hand_out(area, size as isize));
        let zone = area.zone as usize;
        let bins = match space.shelves.get_mut(slot) {
            Some(shelf) if !matches!(nodes[id].state, RangeState::Clean) => {
                let node = &mut nodes[id];
                if node.addr + size > node.idle_from {
                    node.idle_from = shelf.idle.remove(node.addr..node.addr + size);
                }
                shelf.bytes -= size;
                &mut shelf.bins[zone]
            }
            _ => &mut space.clean[zone],
        };
        bins.remove(nodes, id);
        if nodes[id].size > size {
            let rest = nodes.split(id, size);
            bins.insert(nodes, rest);
        }
        nodes[id].state = RangeState::Used(slot);
        id
    }

    /// Frees a taken range onto its timeline's shelf. That timeline has `completed` an earlier epoch.
    /// If `greedy`, the range also takes in its [idle](super::idle) neighbours.
    #[inline(never)]
    pub fn shelve(&mut self, id: NodeId, fence: Fence, completed: u64, greedy: bool) {
        let Fence { slot, mut epoch } = fence;
        let (nodes, Space { shelves, clean, with_idle, .. }, zone) = self.take_back(id);
        let shelf = shelves.get_or_add(slot);
        let (sealed, mut idle_from) = (shelf.sealed.max(completed), usize::MAX);
        shelf.add(nodes[id].size, epoch);
        let id = nodes.merge(
            id,
            #[inline(always)]
            |nodes, beside| {
                let node = &nodes[beside];
                match node.state {
                    RangeState::Shelved { slot: owner, epoch: theirs } if owner == slot => {
                        if epoch.min(theirs) > sealed || epoch == theirs {
                            (epoch, idle_from) = (epoch.max(theirs), idle_from.min(node.idle_from));
                        } else if greedy && theirs <= completed {
                            shelf.idle.remove(node.range());
                            shelf.idle.insert(node.range(), slot, with_idle);
                            idle_from = idle_from.min(node.addr);
                        } else {
                            return false;
                        }
                        shelf.bins[zone].remove(nodes, beside);
                    }
                    RangeState::Clean if greedy => {
                        shelf.idle.insert(node.range(), slot, with_idle);
                        (shelf.bytes, idle_from) =
                            (shelf.bytes + node.size, idle_from.min(node.addr));
                        clean[zone].remove(nodes, beside);
                    }
                    _ => return false,
                }
                true
            },
        );
        (nodes[id].state, nodes[id].idle_from) = (RangeState::Shelved { slot, epoch }, idle_from);
        shelf.bins[zone].insert(nodes, id);
    }

    /// Frees a taken range as `Clean`, or makes it a `Gap`. Each merges with its like.
    pub fn put(&mut self, id: NodeId, state: RangeState) {
        let (nodes, space, zone) = self.take_back(id);
        let bins = if state == RangeState::Gap { &mut space.gaps } else { &mut space.clean };
        let id = nodes.merge(id, |nodes, beside| {
            (nodes[beside].state == state).then(|| bins[zone].remove(nodes, beside)).is_some()
        });
        nodes[id].state = state;
        bins[zone].insert(nodes, id);
    }

    /// Frees a taken range that no queue may have before it has checked `fences`. It merges only
    /// with ranges that have the very same.
    pub fn park(&mut self, id: NodeId, fences: Fences) {
        let (nodes, space, _) = self.take_back(id);
        let id = nodes.merge(id, |nodes, beside| match nodes[beside].state {
            RangeState::Waiting(entry) if *space.waiting.fences(entry) == fences => {
                space.waiting.remove(nodes, entry);
                true
            }
            _ => false,
        });
        space.waiting.insert(nodes, id, fences);
    }

    /// Cuts a taken range after `size` bytes, and returns the upper part.
    pub fn split_taken(&mut self, id: NodeId, size: usize) -> NodeId {
        self.nodes.split(id, size)
    }

    /// Extends a taken range over the next one, which is taken too.
    pub fn join_taken(&mut self, id: NodeId, upper: NodeId) {
        self.nodes.absorb(id, upper);
    }

    /// Marks a taken range as a block of `slot`'s lane.
    pub fn assign(&mut self, id: NodeId, slot: Slot) {
        self.nodes[id].state = RangeState::Used(slot);
    }

    /// Stops counting a range as handed out, if it was. Returns its space and its zone's index.
    #[inline(always)]
    fn take_back(&mut self, id: NodeId) -> (&mut Nodes, &mut Space, usize) {
        let Node { state, size, area, .. } = self[id];
        let change = if matches!(state, RangeState::Used(_)) { -(size as isize) } else { 0 };
        (&mut self.nodes, self.spaces.hand_out(area, change), area.zone as usize)
    }

    /// Takes exactly `range`, which holds no block, as one node. It starts in `from`.
    pub fn carve(&mut self, from: NodeId, range: Range<usize>) -> Taken {
        let mut id = from;
        if self[id].addr < range.start {
            id = self.divide(id, range.start);
        }
        let mut fences = Fences::default();
        let mut piece = id;
        loop {
            if self[piece].end() > range.end {
                self.divide(piece, range.end);
            }
            fences.extend(self.fences(piece));
            self.unfile(piece);
            if piece != id {
                self.nodes.absorb(id, piece);
            }
            if self[id].end() == range.end {
                // Until it is put back, nothing may merge with it.
                self.nodes[id].state = RangeState::TAKEN;
                self.spaces.hand_out(self[id].area, range.len() as isize);
                return Taken { node: id, fences };
            }
            piece = self[id].next;
        }
    }

    /// As [`Self::carve`], finding the first node by address.
    pub fn carve_at(&mut self, range: Range<usize>) -> Taken {
        let from = self.find(range.start).expect("the range is in a region");
        self.carve(from, range)
    }

    /// Cuts a filed node in two at `addr`, and returns the upper part.
    fn divide(&mut self, id: NodeId, addr: usize) -> NodeId {
        let fences = self.fences_of(id);
        self.unlist(id);
        let upper = self.nodes.split(id, addr - self[id].addr);
        self.file(id, &fences);
        self.file(upper, &fences);
        upper
    }

    /// Enters a node in the list for its state, with no merge. Only a waiting one needs `fences`.
    pub(super) fn file(&mut self, id: NodeId, fences: &Fences) {
        let Node { size, state, area, .. } = self[id];
        let (nodes, space) = (&mut self.nodes, self.spaces.get_mut(area.space));
        let zone = area.zone as usize;
        match state {
            RangeState::Clean => space.clean[zone].insert(nodes, id),
            RangeState::Shelved { slot, epoch } => {
                let shelf = space.shelves.get_or_add(slot);
                shelf.add(size, epoch);
                shelf.bins[zone].insert(nodes, id);
            }
            RangeState::Waiting(_) => space.waiting.insert(nodes, id, fences.clone()),
            RangeState::Gap => space.gaps[zone].insert(nodes, id),
            RangeState::Used(_) => _ = self.spaces.hand_out(area, size as isize),
        }
    }

    /// Takes a free range or a gap out of its list for good.
    pub(super) fn unfile(&mut self, id: NodeId) {
        let node = self[id];
        if let RangeState::Shelved { slot, .. } = node.state
            && node.idle_from < node.end()
        {
            self.shelf_mut(node.area.space, slot).map(|shelf| shelf.idle.remove(node.range()));
        }
        self.unlist(id);
    }

    fn unlist(&mut self, id: NodeId) {
        let Node { size, state, area, .. } = self[id];
        let (nodes, space) = (&mut self.nodes, self.spaces.get_mut(area.space));
        let zone = area.zone as usize;
        match state {
            RangeState::Clean => space.clean[zone].remove(nodes, id),
            RangeState::Shelved { slot, .. } => {
                let shelf = space.shelves.get_mut(slot).expect("it is on this shelf");
                shelf.bytes -= size;
                shelf.bins[zone].remove(nodes, id);
            }
            RangeState::Waiting(entry) => space.waiting.remove(nodes, entry),
            RangeState::Gap => space.gaps[zone].remove(nodes, id),
            RangeState::Used(_) => unreachable!("a block is in no list"),
        }
    }

    /// The fences on a free range.
    pub fn fences(&self, id: NodeId) -> impl Iterator<Item = Fence> {
        let Node { state, area, .. } = self[id];
        let (one, many) = match state {
            RangeState::Shelved { slot, epoch } => (Some(Fence { slot, epoch }), &[][..]),
            RangeState::Waiting(entry) => {
                (None, self.space(area.space).waiting.fences(entry).as_slice())
            }
            _ => (None, &[][..]),
        };
        one.into_iter().chain(many.iter().copied())
    }

    pub(super) fn fences_of(&self, id: NodeId) -> Fences {
        let mut fences = Fences::default();
        fences.extend(self.fences(id));
        fences
    }

    /// `first` and the nodes after it in its region.
    pub fn onward(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(first), |&id| self[id].next.get())
    }

    /// The nodes that overlap `range`, which lies in one region.
    pub fn across(&mut self, range: Range<usize>) -> Vec<NodeId> {
        let first = self.find(range.start).expect("the range is in a region");
        self.onward(first).take_while(|&id| self[id].addr < range.end).collect()
    }

    pub fn region_of(&self, addr: usize) -> Option<Region> {
        let (_, &region) = self.regions.range(..=addr).next_back()?;
        (addr < region.end).then_some(region)
    }

    /// The area of the region that holds `addr`.
    pub fn area_at(&self, addr: usize) -> Option<Area> {
        Some(self[self.region_of(addr)?.first].area)
    }

    /// The node that holds `addr`.
    pub fn find(&mut self, addr: usize) -> Option<NodeId> {
        let Region { start: base, first: mut id, .. } = self.region_of(addr)?;
        if self.landmarks.len() > self.nodes.len() / 2 + 64 {
            self.landmarks.clear();
        }
        while let Some((&at, &landmark)) = self.landmarks.range(base..=addr).next_back() {
            if self.nodes.get(landmark).is_some_and(|node| node.addr == at) {
                id = landmark;
                break;
            }
            self.landmarks.remove(&at);
        }
        let mut steps = 0;
        while self[id].end() <= addr {
            id = self[id].next;
            steps += 1;
            if steps % LANDMARK_STRIDE == 0 {
                self.landmarks.insert(self[id].addr, id);
            }
        }
        Some(id)
    }
}
