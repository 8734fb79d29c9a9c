//! A lane: the blocks that one queue has allocated, and its buckets of freed ones.
//!
//! A bucket holds only blocks that the lane's queue may take at once.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::advised::Advised;
use super::blocks::{Block, BlockId, Blocks, Status};
use super::request::{CLASSES, LARGE, Shape};
use crate::heap::{Heap, NodeId};
use crate::order::{Fence, Timeline, Use};
use crate::sync::{Arc, AtomicU64, AtomicUsize, Guard, Lock, Ordering};

const NONE: BlockId = BlockId::NONE;

#[repr(align(128))]
pub(crate) struct Lane {
    books: Lock<Books>,
    /// Written under the lock, and read by others without it.
    used: AtomicUsize,
    allocs: AtomicU64,
    /// The slot whose block this queue last freed, other than its own. It is only a hint.
    pub supplier: AtomicUsize,
    pub timeline: Arc<Timeline>,
}

/// How many eighths of their limit a lane's buckets keep through a flush.
#[derive(Clone, Copy)]
pub(crate) enum Keep {
    Nothing = 0,
    Little = 1,
    Most = 6,
}

/// What a free must see to, beyond its own queue.
#[derive(Clone, Default)]
pub(crate) struct Ties {
    pub uses: SmallVec<[Use; 2]>,
    /// The graph that it was allocated in.
    pub born: Option<Fence>,
    pub advised: Vec<Advised>,
    /// The heap has a loan for it, so no bucket may have it.
    pub lent: bool,
}

pub(crate) struct Books {
    blocks: Blocks,
    buckets: [BlockId; CLASSES],
    bucket_bytes: usize,
    /// The buckets take no more blocks once they hold more than this.
    pub bucket_limit: usize,
    /// The last large block freed. Keeping more would spoil best fit and save little.
    recent: BlockId,
    /// While above 0, frees go straight to the heap.
    pub bypass: u32,
    pub ties: HashMap<usize, Ties>,
    pub requested: usize,
    pub peak_used: usize,
    pub frees: u64,
    /// Allocations that no bucket served.
    pub misses: u64,
    /// Calls about bare streams, which are too frequent for the pool's shared counter.
    pub driver_calls: u64,
}

impl Lane {
    pub fn new(timeline: Arc<Timeline>) -> Self {
        let books = Books {
            blocks: Blocks::default(),
            buckets: [NONE; CLASSES],
            bucket_bytes: 0,
            bucket_limit: 0,
            recent: NONE,
            bypass: 0,
            ties: HashMap::new(),
            requested: 0,
            peak_used: 0,
            frees: 0,
            misses: 0,
            driver_calls: 0,
        };
        let (used, allocs, supplier) = Default::default();
        Self { books: Lock::new(books), used, allocs, supplier, timeline }
    }

    #[inline(always)]
    pub fn open(&self) -> OpenLane<'_> {
        OpenLane { lane: self, books: self.books.lock() }
    }

    #[inline(always)]
    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn allocs(&self) -> u64 {
        self.allocs.load(Ordering::Relaxed)
    }
}

/// A lane, locked.
pub(crate) struct OpenLane<'a> {
    pub lane: &'a Lane,
    pub books: Guard<'a, Books>,
}

impl OpenLane<'_> {
    /// Takes a cached block of exactly this shape.
    #[inline(always)]
    pub fn reuse(&mut self, shape: Shape) -> Option<usize> {
        let books = &mut *self.books;
        let block = if shape.class == LARGE {
            let block = books.blocks.get_mut(books.recent);
            let block = block.filter(|block| block.size == shape.size)?;
            books.recent = NONE;
            block
        } else {
            let head = &mut books.buckets[shape.class as usize];
            let block = books.blocks.get_mut(*head)?;
            *head = block.next;
            books.bucket_bytes -= shape.size;
            block
        };
        (block.status, block.word) = (Status::Live, shape.requested as u64);
        let addr = block.addr;
        self.count_alloc(shape);
        Some(addr)
    }

    /// Enters a block that came from the heap.
    #[inline(always)]
    pub fn admit(&mut self, shape: Shape, addr: usize, node: NodeId) {
        self.books.blocks.insert(Block::live(shape, addr, node));
        self.books.misses += 1;
        self.count_alloc(shape);
    }

    #[inline(always)]
    fn count_alloc(&mut self, shape: Shape) {
        let used = self.lane.used() + shape.size;
        self.lane.used.store(used, Ordering::Relaxed);
        self.lane.allocs.store(self.lane.allocs() + 1, Ordering::Relaxed);
        self.books.requested += shape.requested;
        self.books.peak_used = self.books.peak_used.max(used);
    }

    /// The block that starts at `addr`, live or cached.
    #[inline(always)]
    pub fn find(&self, addr: usize) -> Option<(BlockId, &Block)> {
        self.books.blocks.find(addr)
    }

    /// The ties of a live block, to add to.
    pub fn tie(&mut self, id: BlockId) -> &mut Ties {
        let books = &mut *self.books;
        let block = &mut books.blocks[id];
        block.status = Status::Tied;
        books.ties.entry(block.addr).or_default()
    }

    /// Ends the life of a block, which is then [cached](Self::cache) or [evicted](Self::evict).
    #[inline(always)]
    pub fn retire(&mut self, id: BlockId) {
        let books = &mut *self.books;
        let block = &books.blocks[id];
        if block.status == Status::Tied {
            books.ties.remove(&block.addr);
        }
        books.requested -= block.requested();
        books.frees += 1;
        self.lane.used.store(self.lane.used() - block.size, Ordering::Relaxed);
    }

    /// Keeps a retired block, freed in `epoch`, if there is room.
    #[inline(always)]
    pub fn cache(&mut self, id: BlockId, epoch: u64) -> bool {
        let books = &mut *self.books;
        let block = &mut books.blocks[id];
        if books.bypass != 0 {
            return false;
        } else if block.class == LARGE {
            // Others that are waiting for this queue's memory should get it with an early event.
            if books.recent != NONE || self.lane.timeline.is_contended() {
                return false;
            }
            books.recent = id;
        } else {
            if books.bucket_bytes > books.bucket_limit {
                return false;
            }
            books.bucket_bytes += block.size;
            block.next = std::mem::replace(&mut books.buckets[block.class as usize], id);
        }
        (block.status, block.word) = (Status::Bucketed, epoch);
        true
    }

    /// Forgets a block that is in no bucket.
    #[inline(always)]
    pub fn evict(&mut self, id: BlockId) -> Block {
        self.books.blocks.remove(id)
    }

    #[inline(always)]
    pub fn has_recent(&self) -> bool {
        self.books.recent != NONE
    }

    /// Gives the cached large block to the heap.
    #[inline(always)]
    pub fn flush_recent(&mut self, heap: &mut Heap) {
        let id = std::mem::replace(&mut self.books.recent, NONE);
        if id != NONE {
            let block = self.evict(id);
            heap.give_back(block.node, &self.lane.timeline, block.word);
        }
    }

    /// Gives the heap a retired block that [`Self::cache`] refused, and makes room for later ones.
    #[inline(always)]
    pub fn spill(&mut self, heap: &mut Heap, id: BlockId, epoch: u64) {
        let node = self.evict(id).node;
        self.flush_recent(heap);
        heap.give_back(node, &self.lane.timeline, epoch);
        if self.books.bucket_bytes > self.books.bucket_limit {
            self.flush(heap, Keep::Most);
        }
    }

    /// Gives cached blocks to the heap, largest first: a hit saves the same time at any size.
    pub fn flush(&mut self, heap: &mut Heap, keep: Keep) {
        self.flush_recent(heap);
        let keep = self.books.bucket_limit / 8 * keep as usize;
        let mut class = CLASSES - 1;
        while self.books.bucket_bytes > keep {
            while self.books.buckets[class] == NONE {
                class -= 1;
            }
            let block = self.evict(self.books.buckets[class]);
            self.books.buckets[class] = block.next;
            self.books.bucket_bytes -= block.size;
            heap.give_back(block.node, &self.lane.timeline, block.word);
        }
    }

    /// The blocks that have not been freed.
    pub fn live(&self) -> impl Iterator<Item = &Block> {
        self.books.blocks.iter().filter(|block| block.status != Status::Bucketed)
    }

    /// The size and fence of each cached block.
    pub fn bucketed(&self) -> impl Iterator<Item = (usize, Fence)> {
        let Books { blocks, buckets, recent, .. } = &*self.books;
        let get = |id| blocks.get(id);
        let bucket = move |&head: &BlockId| std::iter::successors(get(head), move |b| get(b.next));
        (buckets.iter().flat_map(bucket).chain(get(*recent)))
            .map(|block| (block.size, self.lane.timeline.fence(block.word)))
    }
}
