//! A lane: the blocks that one queue has allocated, and its buckets of freed ones.
//!
//! A bucket holds only blocks that the lane's queue may take at once.

use hashbrown::HashMap;

use super::attributed::Attributed;
use super::blocks::{Block, BlockId, Blocks, Status};
use super::classes::{CLASSES, LARGE, Shape};
use super::lanes::{Figures, Shared};
use super::ties::Ties;
use crate::base::Attribution;
use crate::order::{Fence, Timeline};
use crate::placement::Heap;
use crate::space::NodeId;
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
    shared: Arc<Shared>,
}

/// How many eighths of their limit a lane's buckets keep through a flush.
#[derive(Clone, Copy)]
pub(crate) enum Keep {
    Nothing = 0,
    Little = 1,
    Most = 6,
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
    /// Its figures when it was [parked](super::lanes), if it is. That counts as a `bypass` too.
    parked: Option<Box<Figures>>,
    pub ties: HashMap<usize, Ties>,
    /// Boxed, to keep the fast path's fields close together.
    attributed: Box<Attributed>,
    requested: usize,
    pub(super) peak_used: usize,
    frees: u64,
    /// Its `frees` when statistics last counted its buckets.
    counted_frees: u64,
    /// Allocations that no bucket served.
    misses: u64,
    /// Calls about bare streams, which are too frequent for the pool's shared counter.
    pub driver_calls: u64,
}

impl Lane {
    pub(super) fn new(timeline: Arc<Timeline>, shared: Arc<Shared>) -> Self {
        let books = Books {
            blocks: Blocks::default(),
            buckets: [NONE; CLASSES],
            bucket_bytes: 0,
            bucket_limit: 0,
            recent: NONE,
            bypass: 1,
            parked: Some(Box::default()),
            ties: HashMap::new(),
            attributed: Box::default(),
            requested: 0,
            peak_used: 0,
            frees: 0,
            counted_frees: 0,
            misses: 0,
            driver_calls: 0,
        };
        let (used, allocs, supplier) = Default::default();
        Self { books: Lock::new(books), used, allocs, supplier, timeline, shared }
    }

    #[inline(never)]
    fn untie(&self, ties: &mut HashMap<usize, Ties>, attributed: &mut Attributed, block: &Block) {
        attributed.remove(block);
        if block.status == Status::Tied
            && let Some(born) = ties.remove(&block.addr).and_then(|ties| ties.born)
        {
            self.shared.roster.lock().note_death(born, block.size);
        }
    }

    #[inline(always)]
    pub fn open(&self) -> OpenLane<'_> {
        OpenLane { lane: self, books: self.books.lock() }
    }

    /// Opens it only if that needs no wait.
    #[inline(always)]
    pub fn try_open(&self) -> Option<OpenLane<'_>> {
        Some(OpenLane { lane: self, books: self.books.try_lock()? })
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
        self.wake();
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
        if block.status == Status::Live {
            block.next = NONE;
        }
        block.status = Status::Tied;
        books.ties.entry(block.addr).or_default()
    }

    /// Attributes the live block that starts at `addr`, and says whether there is one.
    #[inline]
    pub fn attribute(&mut self, addr: usize, to: Attribution) -> bool {
        let Books { blocks, attributed, .. } = &mut *self.books;
        let live = blocks.find(addr).filter(|(_, block)| block.status != Status::Bucketed);
        let Some((id, _)) = live else { return false };
        let block = &mut blocks[id];
        attributed.remove(block);
        block.set_attribution(block.attribution().map_or(to, |earlier| to.or_line_of(earlier)));
        attributed.add(block);
        true
    }

    /// Makes the block at `addr` plain again if it is attributed and untied, and says whether it was.
    #[inline]
    pub fn drop_attribution(&mut self, addr: usize) -> bool {
        let Books { blocks, attributed, .. } = &mut *self.books;
        let found = blocks.find(addr).filter(|(_, block)| block.status == Status::Attributed);
        let Some((id, block)) = found else { return false };
        attributed.remove(block);
        blocks[id].status = Status::Live;
        true
    }

    /// The live bytes under each attribution.
    pub fn attributed(&self) -> impl Iterator<Item = (Attribution, usize)> {
        self.books.attributed.iter()
    }

    /// Changes a growable block. New memory counts as one allocation and one free.
    pub fn resize(&mut self, id: BlockId, shape: Shape, node: NodeId) {
        self.wake();
        let books = &mut *self.books;
        let old = books.blocks[id];
        let block = &mut books.blocks[id];
        (block.size, block.word, block.node) = (shape.size, shape.requested as u64, node);
        books.attributed.remove(&old);
        books.attributed.add(block);
        let (used, grew) = (self.lane.used() - old.size + shape.size, shape.size > old.size);
        self.lane.used.store(used, Ordering::Relaxed);
        self.lane.allocs.store(self.lane.allocs() + u64::from(grew), Ordering::Relaxed);
        (books.misses, books.frees) =
            (books.misses + u64::from(grew), books.frees + u64::from(grew));
        books.requested = books.requested - old.requested() + shape.requested;
        books.peak_used = books.peak_used.max(used);
    }

    /// Ends the life of a block, which is then [cached](Self::cache) or [evicted](Self::evict).
    #[inline(always)]
    pub fn retire(&mut self, id: BlockId) {
        let books = &mut *self.books;
        let block = &books.blocks[id];
        if block.status != Status::Live {
            self.lane.untie(&mut books.ties, &mut books.attributed, block);
        }
        books.requested -= block.requested();
        books.frees += 1;
        self.lane.used.store(self.lane.used() - block.size, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn has_room_for(&self, id: BlockId) -> bool {
        let books = &*self.books;
        books.bypass == 0
            && match books.blocks[id].class {
                // Others that are waiting for this queue's memory should get it with an early event.
                LARGE => books.recent == NONE && !self.lane.timeline.is_contended(),
                _ => books.bucket_bytes <= books.bucket_limit,
            }
    }

    /// Keeps a retired block, freed in `epoch`, if there is room.
    #[inline(always)]
    pub fn cache(&mut self, id: BlockId, epoch: u64) -> bool {
        self.has_room_for(id).then(|| self.keep(id, epoch)).is_some()
    }

    /// The same, once it has been seen to have room.
    #[inline(always)]
    pub fn keep(&mut self, id: BlockId, epoch: u64) {
        let books = &mut *self.books;
        let block = &mut books.blocks[id];
        if block.class == LARGE {
            books.recent = id;
        } else {
            books.bucket_bytes += block.size;
            block.next = std::mem::replace(&mut books.buckets[block.class as usize], id);
        }
        (block.status, block.word) = (Status::Bucketed, epoch);
    }

    /// Forgets a block that is in no bucket.
    #[inline(always)]
    pub fn evict(&mut self, id: BlockId) -> Block {
        self.wake();
        self.books.blocks.remove(id)
    }

    /// A parked lane's buckets neither give nor take, so every change to it passes here.
    #[inline(always)]
    fn wake(&mut self) {
        #[cold]
        fn wake(lane: &Lane, books: &mut Books) {
            let figures = *books.parked.take().expect("it is parked");
            lane.shared.wake(lane.timeline.slot, figures);
            (books.bypass, books.peak_used) = (books.bypass - 1, lane.used());
        }
        if self.books.parked.is_some() {
            wake(self.lane, &mut self.books);
        }
    }

    /// Empties its buckets and parks it. Makes no driver call.
    pub fn park(&mut self, heap: &mut Heap) {
        if self.books.parked.is_none() {
            self.flush_quietly(heap);
            self.lane.shared.roster.lock().park(self.lane.timeline.slot, self.figures());
            self.books.parked = Some(Box::new(self.figures()));
            self.books.bypass += 1;
        }
    }

    pub fn figures(&self) -> Figures {
        let Books { requested, peak_used, frees, misses, driver_calls, .. } = *self.books;
        let (used, allocs) = (self.lane.used(), self.lane.allocs());
        Figures { used, requested, peak_used, allocs, frees, misses, driver_calls }
    }

    pub fn uncounted_frees(&self) -> usize {
        (self.books.frees - self.books.counted_frees) as usize
    }

    pub fn note_counted(&mut self) {
        self.books.counted_frees = self.books.frees;
    }

    /// Notes that a new block was allocated at this point of a graph's capture.
    pub fn tie_to_graph(&mut self, id: BlockId, born: Fence) {
        self.tie(id).born = Some(born);
        self.lane.shared.roster.lock().note_birth(born, self.books.blocks[id].size);
    }

    /// The bytes in its buckets.
    #[inline(always)]
    pub fn cached_bytes(&self) -> usize {
        self.books.bucket_bytes
    }

    #[inline(always)]
    pub fn has_recent(&self) -> bool {
        self.books.recent != NONE
    }

    /// At most how many bytes [`Self::overflow`] gives the heap beside its own block.
    #[inline]
    pub fn due_bytes(&self) -> usize {
        let Books { blocks, recent, bucket_bytes, bucket_limit, .. } = &*self.books;
        let recent = blocks.get(*recent).map_or(0, |block| block.size);
        recent + if bucket_bytes > bucket_limit { *bucket_bytes } else { 0 }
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
    pub fn overflow(&mut self, heap: &mut Heap, id: BlockId, epoch: u64) {
        let node = self.evict(id).node;
        self.flush_recent(heap);
        heap.give_back(node, &self.lane.timeline, epoch);
        if self.books.bucket_bytes > self.books.bucket_limit {
            self.flush(heap, Keep::Most);
        }
    }

    /// Gives cached blocks to the heap, largest first: a hit saves the same time at any size.
    pub fn flush(&mut self, heap: &mut Heap, keep: Keep) {
        let timeline = &self.lane.timeline;
        self.drain(keep, |node, epoch| heap.give_back(node, timeline, epoch));
    }

    /// Gives them all to the heap, and records no event for them.
    pub fn flush_quietly(&mut self, heap: &mut Heap) {
        let timeline = &self.lane.timeline;
        self.drain(Keep::Nothing, |node, epoch| {
            heap.spaces.put_back(node, timeline.fence(epoch).into())
        });
    }

    fn drain(&mut self, keep: Keep, mut give_back: impl FnMut(NodeId, u64)) {
        let recent = std::mem::replace(&mut self.books.recent, NONE);
        if recent != NONE {
            let block = self.evict(recent);
            give_back(block.node, block.word);
        }
        let keep = self.books.bucket_limit / 8 * keep as usize;
        let mut class = CLASSES - 1;
        while self.books.bucket_bytes > keep {
            while self.books.buckets[class] == NONE {
                class -= 1;
            }
            let block = self.evict(self.books.buckets[class]);
            self.books.buckets[class] = block.next;
            self.books.bucket_bytes -= block.size;
            give_back(block.node, block.word);
        }
    }

    /// The blocks that have not been freed.
    pub fn live(&self) -> impl Iterator<Item = &Block> {
        self.books.blocks.iter().filter(|block| block.status != Status::Bucketed)
    }

    /// The size and fence of each cached block.
    pub fn bucketed(&self) -> impl Iterator<Item = (usize, Fence)> {
        let Books { blocks, buckets, bucket_bytes, recent, .. } = &*self.books;
        let get = |id| blocks.get(id);
        let bucket = move |&head: &BlockId| std::iter::successors(get(head), move |b| get(b.next));
        let buckets = if *bucket_bytes > 0 { &buckets[..] } else { &[] };
        (buckets.iter().flat_map(bucket).chain(get(*recent)))
            .map(|block| (block.size, self.lane.timeline.fence(block.word)))
    }
}
