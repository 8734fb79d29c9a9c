//! Address ranges with constant-time split and merge. Each free one carries its fences.

use std::collections::BTreeMap;
use std::ops::{Index, Range};

use slab::Slab;
use smallvec::SmallVec;

use super::Zone;
use super::bins::Bins;
use super::nodes::{Node, NodeId, Nodes, State};
use crate::order::{Fence, Fences, Slot};

/// A lookup by address leaves a landmark after this many steps.
const LANDMARK_STRIDE: usize = 16;

/// A range that has left the free lists, and the fences that were on its memory.
pub(crate) struct Taken {
    pub node: NodeId,
    pub fences: Fences,
}

/// One timeline's own free ranges.
#[derive(Default)]
pub(crate) struct Shelf {
    pub bins: [Bins; 2],
    pub bytes: usize,
    /// About how many of those had finished before a later free, or were taken in from elsewhere.
    /// They do not count as pending here.
    pub absorbed: usize,
    /// No range here has an earlier epoch, and none has a later one.
    pub oldest: u64,
    pub newest: u64,
    /// Ranges up to this epoch stay apart from later ones, so that they can finish sooner.
    pub sealed: u64,
    pub unsealed_bytes: usize,
    /// Epochs closed early since another queue last asked how far this one has got.
    pub unasked: u32,
}

impl Shelf {
    #[inline(always)]
    fn of(shelves: &mut Vec<Option<Box<Self>>>, slot: Slot) -> &mut Self {
        #[cold]
        fn add(shelves: &mut Vec<Option<Box<Shelf>>>, slot: Slot) {
            shelves.resize_with(shelves.len().max(slot.index() + 1), || None);
            shelves[slot.index()] = Some(Box::default());
        }
        if !matches!(shelves.get(slot.index()), Some(Some(_))) {
            add(shelves, slot);
        }
        shelves[slot.index()].as_mut().expect("it was just added")
    }

    #[inline(always)]
    fn add(&mut self, bytes: usize, epoch: u64) {
        self.oldest = if self.bytes == 0 { epoch } else { self.oldest.min(epoch) };
        self.newest = self.newest.max(epoch);
        self.bytes += bytes;
    }
}

#[derive(Default)]
pub(crate) struct Ranges {
    pub(super) nodes: Nodes,
    pub(super) clean: Box<[Bins; 2]>,
    pub(super) shelves: Vec<Option<Box<Shelf>>>,
    pub waiting: Slab<(NodeId, Fences)>,
    pub(super) gaps: BTreeMap<usize, NodeId>,
    /// By base address: the end, and the first node.
    pub regions: BTreeMap<usize, (usize, NodeId)>,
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
        &self.nodes[id]
    }
}

impl Ranges {
    /// Takes the best fit among `slot`'s own and the clean ranges. Says if it was its own.
    ///
    /// With `own_first`, clean ranges serve only what its own could not, even taken together.
    #[inline(always)]
    pub fn take(
        &mut self,
        zone: Zone,
        size: usize,
        slot: Slot,
        own_first: bool,
    ) -> Option<(NodeId, bool)> {
        let own = match self.shelf(slot) {
            Some(shelf) => shelf.bins[zone as usize].best_fit(&self.nodes, size),
            None => None,
        };
        let id = match (own, self.clean[zone as usize].best_fit(&self.nodes, size)) {
            _ if own_first && self.shelf(slot).is_some_and(|shelf| shelf.bytes >= size) => own?.0,
            (Some(own), Some(clean)) if clean.1 < own.1 => clean.0,
            (Some(own), _) => own.0,
            (None, clean) => clean?.0,
        };
        let id = if self.would_spoil(id, size) && !own_first {
            self.rather_than_island(size, slot)
        } else {
            id
        };

        let Self { nodes, clean, shelves, handed_out, .. } = self;
        let was_own = !matches!(nodes[id].state, State::Clean);
        let bins = match shelves.get_mut(slot.index()) {
            Some(Some(shelf)) if was_own => {
                shelf.bytes -= size;
                shelf.absorbed = shelf.absorbed.min(shelf.bytes);
                &mut shelf.bins[zone as usize]
            }
            _ => &mut clean[zone as usize],
        };
        bins.remove(nodes, id);
        if nodes[id].size > size {
            let rest = nodes.split(id, size);
            bins.insert(nodes, rest);
        }
        nodes[id].state = State::Used(slot);
        handed_out[zone as usize] += size;
        Some((id, was_own))
    }

    /// Frees a taken range onto its timeline's shelf. If `greedy`, it takes in clean neighbours.
    /// The timeline is known to have `completed` that epoch.
    #[inline(never)]
    pub fn shelve(&mut self, id: NodeId, fence: Fence, completed: u64, greedy: bool) {
        let Fence { slot, mut epoch } = fence;
        let (zone, size) = self.take_back(id);
        let Self { nodes, clean, shelves, seams, .. } = self;
        let shelf = Shelf::of(shelves, slot);
        let sealed = if greedy { 0 } else { shelf.sealed };
        if shelf.newest <= completed {
            shelf.absorbed = shelf.bytes;
        }
        shelf.add(size, epoch);
        let (id, seam) = nodes.merge(
            id,
            #[inline(always)]
            |nodes, beside| match nodes[beside].state {
                State::Shelved { slot: owner, epoch: theirs }
                    if owner == slot && (epoch.min(theirs) > sealed || epoch == theirs) =>
                {
                    epoch = epoch.max(theirs);
                    shelf.bins[zone].remove(nodes, beside);
                    true
                }
                State::Clean if greedy => {
                    shelf.bytes += nodes[beside].size;
                    shelf.absorbed += nodes[beside].size;
                    clean[zone].remove(nodes, beside);
                    true
                }
                _ => false,
            },
        );
        nodes[id].state = State::Shelved { slot, epoch };
        seams[zone] |= seam;
        shelf.bins[zone].insert(nodes, id);
    }

    /// Moves the ranges that `from` covers to the shelf of `to`, which is ordered after it.
    pub fn transfer(&mut self, from: Fence, to: Fence) {
        let bins = self.shelf(from.slot).into_iter().flat_map(|shelf| &shelf.bins);
        let covered: SmallVec<[NodeId; 16]> = (bins.flat_map(|bins| bins.from(&self.nodes, 0)))
            .filter(|&id| self.fences(id).all(|fence| fence.epoch <= from.epoch))
            .collect();
        for id in covered {
            let size = self[id].size;
            self.unfile(id);
            self.shelve(id, to, 0, false);
            Shelf::of(&mut self.shelves, to.slot).absorbed += size;
        }
    }

    /// Frees a taken range as `Clean`, or makes it a `Gap`. Each merges with its like.
    pub fn put(&mut self, id: NodeId, state: State) {
        let (zone, _) = self.take_back(id);
        let Self { nodes, clean, gaps, seams, .. } = self;
        let (id, seam) = nodes.merge(id, |nodes, beside| {
            match (state, nodes[beside].state) {
                (State::Clean, State::Clean) => clean[zone].remove(nodes, beside),
                (State::Gap, State::Gap) => _ = gaps.remove(&nodes[beside].addr),
                _ => return false,
            }
            true
        });
        nodes[id].state = state;
        seams[zone] |= seam && state != State::Gap;
        self.file(id);
    }

    /// Frees a taken range that no queue may have before it has checked `fences`.
    pub fn park(&mut self, id: NodeId, fences: Fences) {
        let entry = self.waiting.insert((id, fences));
        self.put(id, State::Waiting(entry as u32));
    }

    /// Marks a taken range as a block of `slot`'s lane.
    pub fn assign(&mut self, id: NodeId, slot: Slot) {
        self.nodes[id].state = State::Used(slot);
    }

    /// Stops counting a range as handed out, if it was. Returns its zone's index and its size.
    #[inline(always)]
    fn take_back(&mut self, id: NodeId) -> (usize, usize) {
        let Node { state, size, zone, .. } = self[id];
        if matches!(state, State::Used(_)) {
            self.handed_out[zone as usize] -= size;
        }
        (zone as usize, size)
    }

    /// Takes exactly `range`, which holds no block, as one node.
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
            self.add_fences(piece, &mut fences);
            self.unfile(piece);
            if piece != id {
                self.nodes.absorb(id, piece);
            }
            if self[id].end() == range.end {
                // Until it is put back, nothing may merge with it.
                self.nodes[id].state = State::TAKEN;
                self.handed_out[self[id].zone as usize] += range.len();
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
        let mut fences = Fences::default();
        self.add_fences(id, &mut fences);
        self.unfile(id);
        let upper = self.nodes.split(id, addr - self[id].addr);
        for part in [id, upper] {
            if matches!(self[part].state, State::Waiting(_)) {
                let entry = self.waiting.insert((part, fences.clone()));
                self.nodes[part].state = State::Waiting(entry as u32);
            }
            self.file(part);
        }
        upper
    }

    /// Enters a node in the list for its state.
    fn file(&mut self, id: NodeId) {
        let Node { addr, size, state, zone, .. } = self[id];
        match state {
            State::Clean => self.clean[zone as usize].insert(&mut self.nodes, id),
            State::Shelved { slot, epoch } => {
                let shelf = Shelf::of(&mut self.shelves, slot);
                shelf.add(size, epoch);
                shelf.bins[zone as usize].insert(&mut self.nodes, id);
            }
            State::Gap => _ = self.gaps.insert(addr, id),
            State::Waiting(_) | State::Used(_) => {}
        }
    }

    pub fn unfile(&mut self, id: NodeId) {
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
    pub fn shelf(&self, slot: Slot) -> Option<&Shelf> {
        self.shelves.get(slot.index())?.as_deref()
    }

    /// The shelves that hold anything.
    pub fn stocked(&self) -> impl Iterator<Item = (Slot, &Shelf)> {
        let shelves = self.shelves.iter().enumerate();
        shelves
            .filter_map(|(index, shelf)| Some((Slot(index as u32), shelf.as_deref()?)))
            .filter(|(_, shelf)| shelf.bytes > 0)
    }

    /// The fences on a free range.
    pub fn fences(&self, id: NodeId) -> impl Iterator<Item = Fence> {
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
        let id = self.nodes.insert(Node::new(range.start, range.len(), zone, state));
        self.regions.insert(range.start, (range.end, id));
        self.file(id);
    }

    /// Removes the region that starts at `base`, which is one node and no block.
    pub fn remove_region(&mut self, base: usize) {
        let (_, id) = self.regions.remove(&base).expect("a region starts here");
        self.unfile(id);
        self.nodes.remove(id);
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
