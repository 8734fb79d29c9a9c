//! The records of address ranges, linked to their neighbours.
//!
//! `slab` would do, but its check of each entry's tag is a fifth of a large block's cost. Here the
//! absent neighbour is a node too, so linking needs no branch.

use std::ops::{Index, IndexMut, Range};

use super::Area;
use crate::order::Slot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeId(u32);

impl NodeId {
    /// Looks like a block, so nothing merges with it. Its links are written but never read.
    pub const NONE: Self = Self(0);

    #[inline]
    pub fn get(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RangeState {
    /// A block in this slot's lane, live or in a bucket.
    Used(Slot),
    /// Free, and no work can touch it.
    Clean,
    /// Free for this in-order timeline at once, and for others after the epoch.
    Shelved { slot: Slot, epoch: u64 },
    /// Free after the fences in this entry of its space's `waiting`.
    Waiting(u32),
    /// Reserved addresses with no memory in use behind them.
    Gap,
}

impl RangeState {
    /// In no list, and in no lane yet.
    pub const TAKEN: Self = Self::Used(Slot(u32::MAX));
}

#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Node {
    pub addr: usize,
    /// 0 in a vacant record.
    pub size: usize,
    pub state: RangeState,
    pub area: Area,
    /// On a shelf: it has no [idle part](super::idle) below this address.
    pub(super) idle_from: usize,
    /// Neighbours by address, within one region.
    pub prev: NodeId,
    pub next: NodeId,
    /// Its bin while it is in one, and its neighbours there.
    pub(super) bin: u16,
    pub(super) up: NodeId,
    pub(super) down: NodeId,
}

impl Node {
    pub fn new(range: Range<usize>, area: Area, state: RangeState) -> Self {
        let (addr, size, none) = (range.start, range.len(), NodeId::NONE);
        Self {
            addr,
            size,
            state,
            area,
            idle_from: usize::MAX,
            prev: none,
            next: none,
            bin: 0,
            up: none,
            down: none,
        }
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.addr + self.size
    }

    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.addr..self.end()
    }

    #[inline]
    pub fn is_block(&self) -> bool {
        matches!(self.state, RangeState::Used(_))
    }

    #[inline]
    pub fn is_gap(&self) -> bool {
        matches!(self.state, RangeState::Gap)
    }

    #[inline]
    pub fn is_free(&self) -> bool {
        !matches!(self.state, RangeState::Used(_) | RangeState::Gap)
    }
}

/// Nodes tile each region exactly. A split or merge leaves the id with the lower address.
pub(crate) struct Nodes {
    all: Vec<Node>,
    /// The first vacant record. They are chained through `next`.
    vacant: NodeId,
    len: usize,
}

impl Default for Nodes {
    fn default() -> Self {
        let none = Node::new(0..0, Area::default(), RangeState::TAKEN);
        Self { all: vec![none], vacant: NodeId::NONE, len: 0 }
    }
}

impl Index<NodeId> for Nodes {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<NodeId> for Nodes {
    #[inline(always)]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.all[id.0 as usize]
    }
}

impl Nodes {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The node with an id that may be stale, unless its record is vacant.
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        Some(&self[id]).filter(|node| node.size != 0)
    }

    pub fn insert(&mut self, node: Node) -> NodeId {
        let id = self.occupy();
        self[id] = node;
        id
    }

    #[inline(always)]
    fn occupy(&mut self) -> NodeId {
        let id = self.vacant.get().unwrap_or_else(|| self.grow());
        self.vacant = self[id].next;
        self.len += 1;
        id
    }

    /// Adds some vacant records, when there are none, and returns the first.
    #[cold]
    fn grow(&mut self) -> NodeId {
        const BATCH: u32 = 32;
        let end = u32::try_from(self.all.len() + BATCH as usize).expect("fewer than 2^32 ranges");
        let (first, vacant) = (end - BATCH, Node::new(0..0, Area::default(), RangeState::TAKEN));
        self.all.extend((first + 1..end).map(|next| Node { next: NodeId(next), ..vacant }));
        self.all.push(vacant);
        NodeId(first)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: NodeId) -> Node {
        let vacant = std::mem::replace(&mut self.vacant, id);
        self.len -= 1;
        let record = &mut self[id];
        let node = *record;
        (record.size, record.next) = (0, vacant);
        node
    }

    /// Cuts a node that is in no list after `size` bytes, and returns the upper part.
    #[inline(always)]
    pub fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        let rest = self.occupy();
        let node = &mut self[id];
        let Node { addr, size: whole, state, area, next, idle_from, .. } = *node;
        (node.size, node.next) = (size, rest);
        // Its links in a bin are set when it enters one.
        let upper = &mut self[rest];
        (upper.addr, upper.size, upper.state) = (addr + size, whole - size, state);
        (upper.area, upper.prev, upper.next) = (area, id, next);
        upper.idle_from = idle_from;
        self[next].prev = rest;
        rest
    }

    /// Extends a node over the next one. Neither is in a list.
    #[inline(always)]
    pub fn absorb(&mut self, id: NodeId, upper: NodeId) {
        let Node { size, next, .. } = self.remove(upper);
        self[next].prev = id;
        let node = &mut self[id];
        (node.size, node.next) = (node.size + size, next);
    }

    /// Merges a node with its neighbours for as long as `unfile` takes them out of their lists.
    /// Returns the whole.
    #[inline(always)]
    pub fn merge(
        &mut self,
        mut id: NodeId,
        mut unfile: impl FnMut(&mut Self, NodeId) -> bool,
    ) -> NodeId {
        let Node { mut prev, mut next, .. } = self[id];
        while unfile(self, prev) {
            self.absorb(prev, id);
            (id, prev) = (prev, self[prev].prev);
        }
        while unfile(self, next) {
            self.absorb(id, next);
            next = self[id].next;
        }
        id
    }
}
