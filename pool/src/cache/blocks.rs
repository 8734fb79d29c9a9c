//! A lane's blocks, by id and by address.
//!
//! Every large block enters and leaves this table, so it is chained through the blocks themselves:
//! that takes a third of the instructions of `slab` under `hashbrown`.

use std::ops::{Index, IndexMut};

use super::classes::Shape;
use crate::base::Attribution;
use crate::space::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockId(u32);

impl BlockId {
    pub const NONE: Self = Self(u32::MAX);
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub addr: usize,
    pub size: usize,
    /// The size asked for while it is live, and the epoch of its free while it is cached.
    pub(super) word: u64,
    /// There is none while a growable block is empty.
    pub node: NodeId,
    /// The next block in its bucket. While it is attributed or tied, its attribution if it has one.
    pub(super) next: BlockId,
    /// The next block with its hash, or the next vacant record.
    chain: BlockId,
    pub(super) class: u8,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Live,
    /// Live, and counted under an attribution.
    Attributed,
    /// Live, with an entry in `ties`.
    Tied,
    Bucketed,
}

impl Block {
    #[inline(always)]
    pub fn live(shape: Shape, addr: usize, node: NodeId) -> Self {
        let (size, word, none) = (shape.size, shape.requested as u64, BlockId::NONE);
        let (class, status) = (shape.class, Status::Live);
        Self { addr, size, word, node, next: none, chain: none, class, status }
    }

    pub fn requested(&self) -> usize {
        self.word as usize
    }

    #[inline(always)]
    pub fn is_untied(&self) -> bool {
        matches!(self.status, Status::Live | Status::Attributed)
    }

    #[inline]
    pub fn attribution(&self) -> Option<Attribution> {
        let may_have = matches!(self.status, Status::Attributed | Status::Tied);
        (may_have && self.next != BlockId::NONE).then_some(Attribution(self.next.0))
    }

    #[inline]
    pub(super) fn set_attribution(&mut self, to: Attribution) {
        self.next = BlockId(to.0);
        if self.status == Status::Live {
            self.status = Status::Attributed;
        }
    }
}

/// Chains for each record. A small table can afford to make collisions rare.
fn chains_for(records: usize) -> usize {
    (records * 8).min(1 << 15).max(records * 2).next_power_of_two()
}

pub(super) struct Blocks {
    all: Vec<Block>,
    vacant: BlockId,
    chains: Box<[BlockId]>,
    /// Takes a hash down to a chain's index.
    shift: u32,
}

impl Default for Blocks {
    fn default() -> Self {
        Self {
            all: Vec::new(),
            vacant: BlockId::NONE,
            chains: [BlockId::NONE; 2].into(),
            shift: 63,
        }
    }
}

impl Index<BlockId> for Blocks {
    type Output = Block;

    #[inline(always)]
    fn index(&self, id: BlockId) -> &Block {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<BlockId> for Blocks {
    #[inline(always)]
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.all[id.0 as usize]
    }
}

impl Blocks {
    #[inline(always)]
    pub fn get(&self, id: BlockId) -> Option<&Block> {
        self.all.get(id.0 as usize)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: BlockId) -> Option<&mut Block> {
        self.all.get_mut(id.0 as usize)
    }

    #[inline(always)]
    fn chain_of(&self, addr: usize) -> usize {
        // A product alone clumps addresses that lie some strides apart.
        let mixed = addr as u64 ^ addr as u64 >> 23;
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift) as usize
    }

    #[inline(always)]
    pub fn find(&self, addr: usize) -> Option<(BlockId, &Block)> {
        let mut id = *self.chains.get(self.chain_of(addr))?;
        loop {
            let block = self.get(id)?;
            if block.addr == addr {
                return Some((id, block));
            }
            id = block.chain;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Block> {
        let chain = |&first| std::iter::successors(self.get(first), |block| self.get(block.chain));
        self.chains.iter().flat_map(chain)
    }

    #[inline(always)]
    pub fn insert(&mut self, block: Block) {
        if self.vacant == BlockId::NONE {
            self.grow();
        }
        let id = self.vacant;
        let chain = std::mem::replace(&mut self.chains[self.chain_of(block.addr)], id);
        self.vacant = std::mem::replace(&mut self[id], Block { chain, ..block }).chain;
    }

    /// Adds a vacant record, when there is none.
    #[cold]
    fn grow(&mut self) {
        let chains = chains_for(self.all.len() + 1);
        if chains > self.chains.len() {
            (self.chains, self.shift) = (vec![BlockId::NONE; chains].into(), 64 - chains.ilog2());
            for id in (0..self.all.len() as u32).map(BlockId) {
                let chain = self.chain_of(self[id].addr);
                self[id].chain = std::mem::replace(&mut self.chains[chain], id);
            }
        }
        // There are fewer blocks than ranges, whose ids are as wide.
        self.vacant = BlockId(self.all.len() as u32);
        self.all.push(Block::live(Shape { requested: 0, size: 0, class: 0 }, 0, NodeId::NONE));
    }

    #[inline(always)]
    pub fn remove(&mut self, id: BlockId) -> Block {
        let vacant = std::mem::replace(&mut self.vacant, id);
        let block = self[id];
        self[id].chain = vacant;
        let mut link = &mut self.chains[self.chain_of(block.addr)];
        while *link != id {
            let earlier = link.0 as usize;
            link = &mut self.all[earlier].chain;
        }
        *link = block.chain;
        block
    }
}
