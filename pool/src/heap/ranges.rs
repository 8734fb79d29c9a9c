//! Address ranges with constant-time split and merge. Each free one carries its fences.

use std::collections::BTreeMap;
use std::ops::{Index, Range};

use slab::Slab;

use super::Zone;
use super::bins::Bins;
use crate::order::{Fence, Fences, Slot};

/// A lookup by address leaves a landmark after this many steps.
const LANDMARK_STRIDE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeId(u32);

impl NodeId {
    pub(super) const NONE: Self = Self(u32::MAX);

    #[inline]
    pub(super) fn get(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// A block in this slot's lane, live or in a bucket.
    Used(Slot),
    /// Free, and no work can touch it.
    Clean,
    /// Free for this in-order timeline at once, and for others after the epoch.
    Shelved { slot: Slot, epoch: u64 },
    /// Free after the fences in this entry of `waiting`.
    Waiting(u32),
    /// Reserved addresses with no memory in use behind them.
    Gap,
}

pub(crate) struct Node {
    pub addr: usize,
    pub size: usize,
    pub state: State,
    pub zone: Zone,
    /// Neighbours by address, within one region.
    pub(super) prev: NodeId,
    pub(super) next: NodeId,
    /// Neighbours in a bin.
    pub(super) up: NodeId,
    pub(super) down: NodeId,
}

impl Node {
    #[inline]
    pub fn end(&self) -> usize {
        self.addr + self.size
    }

    #[inline]
    pub fn is_free(&self) -> bool {
        !matches!(self.state, State::Used(_) | State::Gap)
    }
}

/// A range that has left the free lists, and the fences that were on its memory.
pub(crate) struct Taken {
    pub node: NodeId,
    pub fences: Fences,
}

/// One timeline's own free ranges.
#[derive(Default)]
pub(super) struct Shelf {
    pub bins: [Bins; 2],
    pub bytes: usize,
    /// No range here has an earlier epoch, and none has a later one.
    pub oldest: u64,
    pub newest: u64,
    /// Ranges up to this epoch stay apart from later ones, so that they can finish sooner.
    pub sealed: u64,
    pub unsealed_bytes: usize,
}

/// Nodes tile each region exactly. A split or merge leaves the id with the lower address.
#[derive(Default)]
pub(crate) struct Ranges {
    pub(super) nodes: Slab<Node>,
    pub(super) clean: Box<[Bins; 2]>,
    pub(super) shelves: Vec<Option<Box<Shelf>>>,
    pub(super) waiting: Slab<(NodeId, Fences)>,
    pub(super) gaps: BTreeMap<usize, NodeId>,
    /// By base address: the end, and the first node.
    pub(super) regions: BTreeMap<usize, (usize, NodeId)>,
    /// Starting points for lookups, which only lookups maintain. They may be stale.
    landmarks: BTreeMap<usize, NodeId>,
    /// For each zone, whether two free ranges may lie side by side.
    pub(super) seams: [bool; 2],
    /// For each zone, the bytes in `Used` nodes.
    pub handed_out: [usize; 2],
}

impl Index<NodeId> for Ranges {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl Ranges {
    /// Takes the best fit among `slot`'s own and the clean ranges. Says if it was its own.
    #[inline]
    pub fn take(&mut self, zone: Zone, size: usize, slot: Slot) -> Option<(NodeId, bool)> {
        let fit = |bins: &[Bins; 2]| bins[zone as usize].best_fit(&self.nodes, size);
        let own = self.shelf(slot).and_then(|shelf| fit(&shelf.bins));
        let id = match (own, fit(&self.clean)) {
            (Some(own), Some(clean)) if clean.1 < own.1 => clean.0,
            (Some(own), _) => own.0,
            (None, clean) => clean?.0,
        };
        let id = if self.would_spoil(id, size) { self.rather_than_island(size, slot) } else { id };
        let was_own = self[id].state != State::Clean;
        self.unfile(id);
        if self[id].size > size {
            let rest = self.split(id, size);
            self.file(rest);
        }
        self.nodes[id.index()].state = State::Used(slot);
        self.handed_out[zone as usize] += size;
        Some((id, was_own))
    }

    /// Frees a taken range onto its timeline's shelf. If `greedy`, it takes in clean neighbours.
    #[inline]
    pub fn shelve(&mut self, id: NodeId, fence: Fence, greedy: bool) {
        let Fence { slot, epoch } = fence;
        let sealed = if greedy { 0 } else { self.shelf(slot).map_or(0, |shelf| shelf.sealed) };
        self.merge_and_file(id, State::Shelved { slot, epoch }, |ours, theirs| {
            match (ours, theirs) {
                (_, State::Clean) => greedy.then_some(ours),
                (State::Shelved { epoch: a, .. }, State::Shelved { slot: other, epoch: b })
                    if other == slot && (a == b || a.min(b) > sealed) =>
                {
                    Some(State::Shelved { slot, epoch: a.max(b) })
                }
                _ => None,
            }
        });
    }

    /// Frees a taken range as `Clean`, or makes it a `Gap`.
    #[inline]
    pub fn put(&mut self, id: NodeId, state: State) {
        self.merge_and_file(id, state, |ours, theirs| (ours == theirs).then_some(ours));
    }

    /// Frees a taken range that no queue may have before it has checked `fences`.
    pub fn park(&mut self, id: NodeId, fences: Fences) {
        let state = State::Waiting(self.waiting.insert((id, fences)) as u32);
        self.merge_and_file(id, state, |_, _| None);
    }

    /// Marks a taken range as a block of `slot`'s lane.
    pub fn assign(&mut self, id: NodeId, slot: Slot) {
        self.nodes[id.index()].state = State::Used(slot);
    }

    #[inline]
    fn merge_and_file(
        &mut self,
        mut id: NodeId,
        mut state: State,
        merged: impl Fn(State, State) -> Option<State>,
    ) {
        if let Node { state: State::Used(_), size, zone, .. } = self[id] {
            self.handed_out[zone as usize] -= size;
        }
        let mut seam = false;
        while let Some(prev) = self[id].prev.get() {
            let Some(both) = merged(state, self[prev].state) else {
                seam |= self[prev].is_free();
                break;
            };
            self.unfile(prev);
            self.absorb(prev, id);
            (id, state) = (prev, both);
        }
        while let Some(next) = self[id].next.get() {
            let Some(both) = merged(state, self[next].state) else {
                seam |= self[next].is_free();
                break;
            };
            self.unfile(next);
            self.absorb(id, next);
            state = both;
        }
        let node = &mut self.nodes[id.index()];
        node.state = state;
        self.seams[node.zone as usize] |= seam && state != State::Gap;
        self.file(id);
    }

    /// Takes exactly `range`, which holds no block, as one node.
    pub(super) fn carve(&mut self, from: NodeId, range: Range<usize>) -> Taken {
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
            self.add_fences(piece, &mut fences);
            self.unfile(piece);
            if piece != id {
                self.absorb(id, piece);
            }
            if self[id].end() == range.end {
                // Until it is put back, nothing may merge with it.
                self.assign(id, Slot(u32::MAX));
                self.handed_out[self[id].zone as usize] += range.len();
                return Taken { node: id, fences };
            }
            piece = self[id].next;
        }
    }

    /// As [`Self::carve`], finding the first node by address.
    pub(super) fn carve_at(&mut self, range: Range<usize>) -> Taken {
        let from = self.find(range.start).expect("the range is in a region");
        self.carve(from, range)
    }

    /// Cuts a filed node in two at `addr`, and returns the upper part.
    fn divide(&mut self, id: NodeId, addr: usize) -> NodeId {
        let mut fences = Fences::default();
        self.add_fences(id, &mut fences);
        self.unfile(id);
        let upper = self.split(id, addr - self[id].addr);
        for part in [id, upper] {
            if matches!(self[part].state, State::Waiting(_)) {
                let entry = self.waiting.insert((part, fences.clone()));
                self.nodes[part.index()].state = State::Waiting(entry as u32);
            }
            self.file(part);
        }
        upper
    }

    #[inline]
    fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        let node = &self[id];
        let next = node.next;
        let rest = Node { addr: node.addr + size, size: node.size - size, prev: id, ..*node };
        let rest = self.insert(rest);
        if let Some(next) = next.get() {
            self.nodes[next.index()].prev = rest;
        }
        let node = &mut self.nodes[id.index()];
        (node.size, node.next) = (size, rest);
        rest
    }

    #[inline]
    fn insert(&mut self, node: Node) -> NodeId {
        NodeId(u32::try_from(self.nodes.insert(node)).expect("fewer than 2^32 ranges"))
    }

    #[inline]
    fn absorb(&mut self, id: NodeId, upper: NodeId) {
        let Node { size, next, .. } = self.nodes.remove(upper.index());
        if let Some(next) = next.get() {
            self.nodes[next.index()].prev = id;
        }
        let node = &mut self.nodes[id.index()];
        (node.size, node.next) = (node.size + size, next);
    }

    /// Enters a node in the list for its state.
    #[inline]
    fn file(&mut self, id: NodeId) {
        let Node { addr, size, state, zone, .. } = self[id];
        match state {
            State::Clean => self.clean[zone as usize].insert(&mut self.nodes, id),
            State::Shelved { slot, epoch } => {
                if self.shelf(slot).is_none() {
                    self.add_shelf(slot);
                }
                let shelf = self.shelves[slot.index()].as_mut().expect("it was just added");
                shelf.oldest = if shelf.bytes == 0 { epoch } else { shelf.oldest.min(epoch) };
                shelf.newest = shelf.newest.max(epoch);
                shelf.bytes += size;
                shelf.bins[zone as usize].insert(&mut self.nodes, id);
            }
            State::Gap => _ = self.gaps.insert(addr, id),
            State::Waiting(_) | State::Used(_) => {}
        }
    }

    #[inline]
    pub(super) fn unfile(&mut self, id: NodeId) {
        let Node { addr, size, state, zone, .. } = self[id];
        match state {
            State::Clean => self.clean[zone as usize].remove(&mut self.nodes, id),
            State::Shelved { slot, .. } => {
                let shelf = self.shelves[slot.index()].as_mut().expect("it is on this shelf");
                shelf.bytes -= size;
                shelf.bins[zone as usize].remove(&mut self.nodes, id);
            }
            State::Waiting(entry) => _ = self.waiting.remove(entry as usize),
            State::Gap => _ = self.gaps.remove(&addr),
            State::Used(_) => unreachable!("a block is in no list"),
        }
    }

    #[inline]
    pub(super) fn shelf(&self, slot: Slot) -> Option<&Shelf> {
        self.shelves.get(slot.index())?.as_deref()
    }

    #[cold]
    fn add_shelf(&mut self, slot: Slot) {
        if self.shelves.len() <= slot.index() {
            self.shelves.resize_with(slot.index() + 1, || None);
        }
        self.shelves[slot.index()] = Some(Box::default());
    }

    /// The shelves that hold anything.
    pub(super) fn stocked(&self) -> impl Iterator<Item = (Slot, &Shelf)> {
        let shelves = self.shelves.iter().enumerate();
        shelves
            .filter_map(|(index, shelf)| Some((Slot(index as u32), shelf.as_deref()?)))
            .filter(|(_, shelf)| shelf.bytes > 0)
    }

    /// The fences on a free range.
    pub(super) fn fences(&self, id: NodeId) -> impl Iterator<Item = Fence> {
        let (one, many) = match self[id].state {
            State::Shelved { slot, epoch } => (Some(Fence { slot, epoch }), &[][..]),
            State::Waiting(entry) => (None, self.waiting[entry as usize].1.as_slice()),
            _ => (None, &[][..]),
        };
        one.into_iter().chain(many.iter().copied())
    }

    fn add_fences(&self, id: NodeId, fences: &mut Fences) {
        fences.extend(self.fences(id));
    }

    /// Adds addresses, all `Clean` or all `Gap`, that never merge with any others.
    pub fn add_region(&mut self, range: Range<usize>, zone: Zone, state: State) {
        let (addr, size, none) = (range.start, range.len(), NodeId::NONE);
        let node = Node { addr, size, state, zone, prev: none, next: none, up: none, down: none };
        let id = self.insert(node);
        self.regions.insert(addr, (range.end, id));
        self.file(id);
    }

    /// Removes the region that starts at `base`, which is one node and no block.
    pub(super) fn remove_region(&mut self, base: usize) {
        let (_, id) = self.regions.remove(&base).expect("a region starts here");
        self.unfile(id);
        self.nodes.remove(id.index());
    }

    /// The node that holds `addr`.
    pub fn find(&mut self, addr: usize) -> Option<NodeId> {
        let (&base, &(end, mut id)) = self.regions.range(..=addr).next_back()?;
        if addr >= end {
            return None;
        }
        if self.landmarks.len() > self.nodes.len() / 2 + 64 {
            self.landmarks.clear();
        }
        while let Some((&at, &landmark)) = self.landmarks.range(base..=addr).next_back() {
            if self.nodes.get(landmark.index()).is_some_and(|node| node.addr == at) {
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
