//! Two-level segregated lists of free ranges: a power of two, then one of its 32 steps.

use super::nodes::{Node, NodeId, Nodes};

const STEP_BITS: u32 = 5;
const BINS: usize = 64 << STEP_BITS;

/// How many ranges of one bin a search compares.
const COMPARED: usize = 8;

pub(crate) struct Bins {
    /// Bit `w` is set if `filled[w]` is not 0, which has a bit for each bin that is not empty.
    words: u64,
    filled: [u64; BINS / 64],
    heads: [NodeId; BINS],
}

impl Default for Bins {
    fn default() -> Self {
        Self { words: 0, filled: [0; BINS / 64], heads: [NodeId::NONE; BINS] }
    }
}

/// The bin of a size. The remainder changes nothing, and saves bounds checks.
#[inline(always)]
fn bin_of(size: usize) -> usize {
    let spacing = (size | 1 << STEP_BITS).ilog2() - STEP_BITS;
    (((spacing as usize) << STEP_BITS) + (size >> spacing)) % BINS
}

impl Bins {
    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Nodes, id: NodeId) {
        let node = &mut nodes[id];
        let bin = bin_of(node.size);
        let head = std::mem::replace(&mut self.heads[bin], id);
        (node.bin, node.up, node.down) = (bin as u16, NodeId::NONE, head);
        nodes[head].up = id;
        self.filled[bin / 64] |= 1 << (bin % 64);
        self.words |= 1 << (bin / 64);
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut Nodes, id: NodeId) {
        let Node { up, down, bin, .. } = nodes[id];
        nodes[down].up = up;
        if up != NodeId::NONE {
            nodes[up].down = down;
            return;
        }
        let bin = usize::from(bin) % BINS;
        self.heads[bin] = down;
        let filled = &mut self.filled[bin / 64];
        *filled ^= u64::from(down == NodeId::NONE) << (bin % 64);
        self.words ^= u64::from(*filled == 0) << (bin / 64);
    }

    /// The first bin from `bin` on that is not empty.
    #[inline(always)]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        let here = self.filled.get(word)? >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let word = (self.words & !1 << word).trailing_zeros() as usize;
        Some(word * 64 + self.filled.get(word)?.trailing_zeros() as usize)
    }

    #[inline(always)]
    fn list<'a>(&self, nodes: &'a Nodes, bin: usize) -> impl Iterator<Item = NodeId> + use<'a> {
        std::iter::successors(self.heads[bin % BINS].get(), |&id| nodes[id].down.get())
    }

    /// In constant time, a range of at least `size` that is the smallest or nearly so, with its
    /// size. The lower address wins a tie, which keeps a workload's layout the same each round.
    #[inline(always)]
    pub fn best_fit(&self, nodes: &Nodes, size: usize) -> Option<(NodeId, usize)> {
        if self.words == 0 {
            return None;
        }
        let bin = self.next_bin(bin_of(size))?;
        let first = self.heads[bin % BINS];
        let node = &nodes[first];
        let id = match node.down == NodeId::NONE && node.size >= size {
            true => first,
            false => self.compare(nodes, size, bin).get()?,
        };
        Some((id, nodes[id].size))
    }

    #[inline(never)]
    fn compare(&self, nodes: &Nodes, size: usize, mut bin: usize) -> NodeId {
        loop {
            let (mut best, mut least) = (NodeId::NONE, u128::MAX);
            for id in self.list(nodes, bin).take(COMPARED) {
                // Sizes that are too small wrap round to the end. One key keeps this free of jumps.
                let spare = nodes[id].size.wrapping_sub(size);
                let key = (spare as u128) << 64 | nodes[id].addr as u128;
                (best, least) =
                    std::hint::select_unpredictable(key < least, (id, key), (best, least));
            }
            if nodes[best].size >= size {
                return best;
            }
            let Some(next) = self.next_bin(bin + 1) else { return NodeId::NONE };
            bin = next;
        }
    }

    /// The last bin up to `bin` that is not empty.
    fn previous_bin(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        if let Some(highest) = (self.filled[word] << (63 - bin % 64)).checked_ilog2() {
            return Some(bin + highest as usize - 63);
        }
        let word = (self.words & ((1 << word) - 1)).checked_ilog2()? as usize;
        Some(word * 64 + self.filled[word].ilog2() as usize)
    }

    /// The ranges in the bins below that of `size`, from the largest down.
    pub fn below<'a>(&'a self, nodes: &'a Nodes, size: usize) -> impl Iterator<Item = NodeId> {
        let before = |bin: usize| self.previous_bin(bin.checked_sub(1)?);
        std::iter::successors(before(bin_of(size)), move |&bin| before(bin))
            .flat_map(|bin| self.list(nodes, bin))
    }

    /// The ranges in the bin of `size` and above, from the smallest up. The first may be too small.
    pub fn from<'a>(&'a self, nodes: &'a Nodes, size: usize) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self.next_bin(bin_of(size)), |bin| self.next_bin(bin + 1))
            .flat_map(|bin| self.list(nodes, bin))
    }
}
