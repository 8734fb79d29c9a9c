//! The blocks that the program has, and which call made each.
//!
//! Each thread files its blocks in a shard of its own, so that threads share no cache line.

use std::cell::Cell;
use std::ffi::c_uint;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hashbrown::HashMap;
use streampool_pool::internal::Lock;
use streampool_pool::{DevicePtr, Pool, Result};

use crate::gpu::Gpu;
use crate::status::{INVALID_VALUE, Outcome, status_of};
use crate::usage::{Credits, Usage};
use crate::{ipc, pointers};

const SHARDS: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// Device memory of this context.
    Plain(usize),
    /// Host memory of the primary context, with these flags.
    Pinned(c_uint),
    /// In place of memory from this pool of the driver's.
    Ordered(&'static Usage),
    /// Another process's, opened in this context.
    Opened(usize),
    /// Pages that a library took from a pool itself. Such a block is not on file.
    Direct,
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub base: usize,
    pub size: usize,
    pub gpu: &'static Gpu,
    pub origin: Origin,
    /// Whether another table knows something of it.
    pub has_notes: bool,
}

#[derive(Default)]
pub(crate) struct Shard {
    blocks: HashMap<usize, Block>,
    pub credits: Credits,
}

#[repr(align(128))]
struct Padded(Lock<Shard>);

static ALL: LazyLock<[Padded; SHARDS]> =
    LazyLock::new(|| std::array::from_fn(|_| Padded(Lock::new(Shard::default()))));
static THREADS: AtomicUsize = AtomicUsize::new(0);

#[inline]
fn own_shard() -> &'static Lock<Shard> {
    thread_local! {
        static OWN: Cell<Option<&'static Lock<Shard>>> = const { Cell::new(None) };
    }
    OWN.with(|own| {
        let shard = own.get().unwrap_or_else(|| &ALL[THREADS.fetch_add(1, Relaxed) % SHARDS].0);
        own.set(Some(shard));
        shard
    })
}

/// The shards that are in use.
pub(crate) fn shards() -> impl Iterator<Item = &'static Lock<Shard>> {
    ALL.iter().take(THREADS.load(Relaxed)).map(|padded| &padded.0)
}

/// The first answer from any shard, starting with this thread's.
#[inline]
fn search<T>(mut look: impl FnMut(&mut Shard) -> Option<T>) -> Option<T> {
    let found = look(&mut own_shard().lock());
    found.or_else(|| shards().find_map(|shard| look(&mut shard.lock())))
}

impl Block {
    #[inline]
    pub fn new(ptr: DevicePtr, size: usize, gpu: &'static Gpu, origin: Origin) -> Self {
        Self { base: ptr.addr(), size, gpu, origin, has_notes: false }
    }

    /// Files it, and gives its address.
    #[inline]
    pub fn insert(self) -> usize {
        let mut shard = own_shard().lock();
        shard.blocks.insert(self.base, self);
        if let Origin::Ordered(usage) = self.origin {
            let lacking = shard.credits.spend(usage, self.size);
            drop(shard);
            if lacking != 0 {
                usage.raise(lacking);
            }
        }
        self.base
    }

    /// Takes the block that starts at `base` off the files.
    #[inline]
    pub fn remove(base: usize) -> Option<Self> {
        search(|shard| {
            let block = shard.blocks.remove(&base)?;
            if let Origin::Ordered(usage) = block.origin {
                shard.credits.earn(usage, block.size);
            }
            Some(block)
        })
    }

    pub fn starting_at(base: usize) -> Option<Self> {
        search(|shard| shard.blocks.get(&base).copied())
    }

    /// The block that holds `ptr`, which may be another process's.
    pub fn holding(ptr: usize) -> Option<Self> {
        let inside = || {
            let mut pools = Gpu::started().flat_map(Gpu::pools);
            Self::starting_at(pools.find_map(|pool| pool.find(DevicePtr::new(ptr)))?.base.addr())
        };
        let found = Self::starting_at(ptr).or_else(inside).or_else(|| ipc::opened_at(ptr));
        found.filter(|block| ptr - block.base < block.size)
    }

    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        shards().for_each(|shard| all.extend(shard.lock().blocks.values()));
        all
    }

    /// Makes its free tell the other tables.
    pub fn expect_notes(&self) {
        search(|shard| shard.blocks.get_mut(&self.base).map(|block| block.has_notes = true));
    }

    pub fn context(&self) -> Option<usize> {
        match self.origin {
            Origin::Plain(context) | Origin::Opened(context) => Some(context),
            Origin::Pinned(_) | Origin::Direct => Some(self.gpu.primary),
            Origin::Ordered(_) => None,
        }
    }

    pub fn is_pinned(&self) -> bool {
        matches!(self.origin, Origin::Pinned(_))
    }

    /// Frees a block that has been [removed](Self::remove), or else files it again.
    #[inline]
    pub fn release(self, free: impl FnOnce(&Pool, DevicePtr) -> Result<()>) -> Outcome {
        // First, since another thread may get the address as soon as it is free.
        if self.has_notes {
            pointers::forget(self.base);
            ipc::forget(self.base);
        }
        let pool = if self.is_pinned() { self.gpu.pinned()? } else { &self.gpu.pool };
        free(pool, DevicePtr::new(self.base)).map_err(|error| {
            self.insert();
            status_of(error)
        })
    }

    /// Frees a block that is on file. Of two threads that free one, the second fails.
    pub fn free(self, free: impl FnOnce(&Pool, DevicePtr) -> Result<()>) -> Outcome {
        Self::remove(self.base).ok_or(INVALID_VALUE)?.release(free)
    }
}

/// Lets the driver free what is not on file. It must not see a pool's address, which may be a slab's.
pub(crate) fn free_foreign(ptr: usize, free: impl FnOnce() -> Outcome) -> Outcome {
    if Gpu::is_pooled(ptr) || ipc::opened_at(ptr).is_some() { Err(INVALID_VALUE) } else { free() }
}
