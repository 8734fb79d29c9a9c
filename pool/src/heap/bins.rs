//! Two-level segregated lists of free ranges: a power of two, then one of its 32 steps.

use slab::Slab;

use super::ranges::{Node, NodeId};

const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = 48;

/// How many ranges of one bin a search compares.
const LOOKS: usize = 8;

pub(super) struct Bins {
    /// Bit `l` is set if `steps[l]` is not 0, whose bit `s` is set if that bin is not empty.
    levels: u64,
    steps: [u32; LEVELS],
    heads: [NodeId; LEVELS * STEPS],
}

impl Default for Bins {
    fn default() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: [NodeId::NONE; LEVELS * STEPS] }
    }
}

/// The bin of a size. Sizes beyond any address space share the last.
#[inline]
fn bin_of(size: usize) -> usize {
    let size = size.clamp(STEPS, (1 << LEVELS) - 1);
    let level = size.ilog2();
    level as usize * STEPS + (size >> (level - STEP_BITS)) % STEPS
}

impl Bins {
    #[inline]
    pub fn insert(&mut self, nodes: &mut Slab<Node>, id: NodeId) {
        let node = &mut nodes[id.index()];
        let bin = bin_of(node.size);
        let head = std::mem::replace(&mut self.heads[bin], id);
        (node.up, node.down) = (NodeId::NONE, head);
        match head.get() {
            Some(head) => nodes[head.index()].up = id,
            None => {
                self.steps[bin / STEPS] |= 1 << (bin % STEPS);
                self.levels |= 1 << (bin / STEPS);
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, nodes: &mut Slab<Node>, id: NodeId) {
        let Node { up, down, size, .. } = nodes[id.index()];
        if let Some(down) = down.get() {
            nodes[down.index()].up = up;
        }
        if let Some(up) = up.get() {
            nodes[up.index()].down = down;
            return;
        }
        let bin = bin_of(size);
        self.heads[bin] = down;
        if down == NodeId::NONE {
            self.steps[bin / STEPS] &= !(1 << (bin % STEPS));
            if self.steps[bin / STEPS] == 0 {
                self.levels &= !(1 << (bin / STEPS));
            }
        }
    }

    /// The first bin from `bin` on that is not empty.
    #[inline]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let level = bin / STEPS;
        let steps = self.steps.get(level)? >> (bin % STEPS);
        if steps != 0 {
            return Some(bin + steps.trailing_zeros() as usize);
        }
        let level = level + 1 + (self.levels >> (level + 1)).trailing_zeros() as usize;
        Some(level * STEPS + self.steps.get(level)?.trailing_zeros() as usize)
    }

    #[inline]
    fn list<'a>(
        &self,
        nodes: &'a Slab<Node>,
        bin: usize,
    ) -> impl Iterator<Item = NodeId> + use<'a> {
        std::iter::successors(self.heads[bin].get(), |id| nodes[id.index()].down.get())
    }

    /// In constant time, a range of at least `size` that is the smallest or nearly so, with its
    /// size. The lower address wins a tie, which keeps a workload's layout the same each round.
    #[inline]
    pub fn best_fit(&self, nodes: &Slab<Node>, size: usize) -> Option<(NodeId, usize)> {
        let mut bin = self.next_bin(bin_of(size))?;
        loop {
            let (mut best, mut best_key) = (NodeId::NONE, (usize::MAX, 0));
            for id in self.list(nodes, bin).take(LOOKS) {
                let node = &nodes[id.index()];
                if node.size >= size && (node.size, node.addr) < best_key {
                    (best, best_key) = (id, (node.size, node.addr));
                }
            }
            if best != NodeId::NONE {
                return Some((best, best_key.0));
            }
            bin = self.next_bin(bin + 1)?;
        }
    }

    /// Every range of at least `size`.
    pub fn from<'a>(&'a self, nodes: &'a Slab<Node>, size: usize) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self.next_bin(bin_of(size)), |bin| self.next_bin(bin + 1))
            .flat_map(|bin| self.list(nodes, bin))
            .filter(move |id| nodes[id.index()].size >= size)
    }
}
