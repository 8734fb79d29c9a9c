//! A framework's private pools: those of its graphs, and PyTorch's `MemPool`s.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::internals::PoolInternals;
use super::on::On;
use super::pool::Pool;
use crate::backend::RawQueue;
use crate::base::{DevicePtr, Error, Library, Misuse, Result, is_diverted};
use crate::order::Site;
use crate::placement::Tuning;
use crate::pool::{Attempt, PrivateSpace, Request};
use crate::space::Segment;
use crate::sync::{Arc, Mutex};

/// What a framework calls one of its private pools.
pub type PrivateId = (u64, u64);

/// A user's own allocator for a private pool. It is called with no lock held.
///
/// # Safety
///
/// What it gives is idle memory of the device, and stays valid until it is given back.
pub unsafe trait Supplier: Send + Sync {
    /// A slab of `size` bytes, if it has one.
    fn alloc(&self, size: usize) -> Option<DevicePtr>;

    /// Takes back a slab that no work can touch.
    fn free(&self, slab: Range<usize>);
}

/// The private pools that a framework has beside one of ours.
///
/// Each takes free pages from that pool, or slabs from a [`Supplier`], and keeps them at their
/// addresses until its last user releases it. The blocks that are live then stay valid.
pub struct PrivatePools {
    pool: Pool,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    entries: BTreeMap<PrivateId, Entry>,
    /// What the pool and the suppliers' slabs may hold together, and the bytes in those slabs.
    allowed: Option<usize>,
    supplied: usize,
}

#[derive(Clone, Default)]
struct Entry {
    users: usize,
    undivided: bool,
    lends: bool,
    /// Its supplier, and a pool that has nothing but that one's slabs.
    supplier: Option<(Arc<dyn Supplier>, Pool)>,
    /// One for each tag. They are opened on first use, since PyTorch gives a pool its options after
    /// making it.
    spaces: Vec<Arc<PrivateSpace>>,
}

fn unknown(id: PrivateId) -> Error {
    Error::Unsupported(format!("there is no private pool {id:?}, or it has been released"))
}

impl PrivatePools {
    /// Before a request to `pool` blocks or fails, `relieve` is asked to free what the framework
    /// can, and to say whether it did. The empty slabs of released pools go back then too.
    pub fn new(pool: &Pool, relieve: impl Fn() -> bool + Send + Sync + 'static) -> Arc<Self> {
        let pools = Arc::new(Self { pool: pool.clone(), books: Mutex::default() });
        let weak = Arc::downgrade(&pools);
        let handler = move |pools: Arc<Self>| relieve() | matches!(pools.shed(), Ok(true));
        pool.core.handlers.lock().push(Arc::new(move |_| weak.upgrade().is_some_and(&handler)));
        pools
    }

    /// Runs `change` on a pool that has users.
    fn with_entry<T>(&self, id: PrivateId, change: impl FnOnce(&mut Entry) -> T) -> Result<T> {
        self.pool.core.enter(|| {
            let entries = &mut self.books.lock().entries;
            entries.get_mut(&id).filter(|entry| entry.users > 0).map(change).ok_or(unknown(id))
        })
    }

    /// Counts one more user of a pool. The first makes it, with its `supplier` if it has one.
    pub fn retain(&self, id: PrivateId, supplier: Option<Arc<dyn Supplier>>) -> Result<()> {
        let over_nothing = || Pool::builder(self.pool.device()).over_nothing().build();
        let mut supplier = supplier.map(|it| Ok::<_, Error>((it, over_nothing()?))).transpose()?;
        self.pool.core.enter(|| {
            let entries = &mut self.books.lock().entries;
            let entry = entries.entry(id).or_default();
            if entry.users == 0 && entry.supplier.is_none() {
                entry.supplier = supplier.take();
            }
            entry.users += 1;
            Ok(())
        })
    }

    /// Counts one user less, and returns how many are left. After the last, no graph may use the
    /// pool's memory, and others get it once the work now on the device is done.
    pub fn release(&self, id: PrivateId) -> Result<usize> {
        let (users, _spaces) = self.with_entry(id, |entry| {
            entry.users -= 1;
            (entry.users, (entry.users == 0).then(|| std::mem::take(&mut entry.spaces)))
        })?;
        self.forget_if(id, |entry| entry.supplier.is_none());
        Ok(users)
    }

    fn forget_if(&self, id: PrivateId, is_empty: impl FnOnce(&Entry) -> bool) {
        let mut books = self.books.lock();
        let is_over =
            books.entries.get(&id).is_some_and(|entry| entry.users == 0 && is_empty(entry));
        let entry = is_over.then(|| books.entries.remove(&id));
        // Outside the lock, since it may drop the user's supplier.
        drop((books, entry));
    }

    /// How many users a pool has.
    pub fn users(&self, id: PrivateId) -> usize {
        self.with_entry(id, |entry| entry.users).unwrap_or(0)
    }

    /// Whether a pool's idle memory may serve [others that have run out](Self::borrow).
    pub fn set_lends(&self, id: PrivateId, lends: bool) -> Result<()> {
        self.with_entry(id, |entry| entry.lends = lends)
    }

    /// Gives each block of a pool that is still unused a page or slab to itself.
    pub fn set_undivided(&self, id: PrivateId) -> Result<()> {
        self.with_entry(id, |entry| entry.undivided = true)
    }

    /// Runs an allocation in a pool's space, and tells the recording of its block. That is the space
    /// with the address `at`, or else that of the thread's tag.
    fn allocating(
        &self,
        id: PrivateId,
        stream: RawQueue,
        (at, size): (Option<usize>, usize),
        alloc: impl FnOnce(&PrivateSpace, &Site, Option<&dyn Supplier>) -> Result<Option<Range<usize>>>,
    ) -> Result<Option<Range<usize>>> {
        Request::new(size).check()?;
        let (space, supplier) = self.with_entry(id, |entry| {
            let pool = entry.supplier.as_ref().map_or(&self.pool, |(_, pool)| pool);
            let tag = pool.core.current_tag();
            let serves = |it: &&Arc<PrivateSpace>| at.map_or(it.tag == tag, |at| it.holds(at));
            let space = match (entry.spaces.iter().find(serves), at) {
                (Some(space), _) => space.clone(),
                (None, Some(at)) => return Err(Misuse::ForeignPointer(DevicePtr::new(at)).into()),
                (None, None) => {
                    let space = Arc::new(PrivateSpace::new(&pool.core, id, tag, entry.undivided)?);
                    entry.spaces.push(space.clone());
                    space
                }
            };
            Ok::<_, Error>((space, entry.supplier.clone()))
        })??;
        space.core.enter(|| {
            let (site, supplier) = (space.site(stream), supplier.as_ref().map(|(it, _)| &**it));
            let block =
                space.core.recording_alloc(&site, size, || alloc(&space, &site, supplier))?;
            Ok(block.inspect(|block| {
                let ptr = DevicePtr::new(block.start);
                space.core.attribute_here(ptr, Some(site.home()), size, Library::PyTorch);
            }))
        })
    }

    /// A block of at least `size` bytes for work on `stream`, captured or not.
    pub fn alloc(&self, id: PrivateId, stream: RawQueue, size: usize) -> Result<Range<usize>> {
        let block = self.allocating(id, stream, (None, size), |space, site, supplier| {
            loop {
                match (space.reuse(site, size), supplier) {
                    (Some(block), _) => return Ok(Some(block)),
                    (None, None) => return space.grow(site, size).map(Some),
                    (None, Some(supplier)) => self.add_slab(space, site, size, supplier)?,
                }
            }
        });
        Ok(block?.expect("it grows or fails"))
    }

    /// Gets a slab for a request. The pool's own ladder makes room for it, since they share a device.
    fn add_slab(
        &self,
        space: &PrivateSpace,
        site: &Site,
        request: usize,
        supplier: &dyn Supplier,
    ) -> Result<()> {
        let (core, size) = (&self.pool.core, Tuning::supplied_slab_size(request, space.undivided));
        let attempt = |attempt| {
            let has_room = attempt == Attempt::WithoutWait && self.count_supplied(size as isize);
            let slab = has_room.then(|| supplier.alloc(size)).flatten();
            if has_room && slab.is_none() {
                self.count_supplied(-(size as isize));
            }
            Ok(slab)
        };
        let climb = || core.enter(|| core.under_pressure(site, request, size, attempt));
        let base = attempt(Attempt::WithoutWait)?.map_or_else(climb, Ok)?.addr();
        Ok(space.core.heap().adopt(base..base + size, space.wanted(request).area)?)
    }

    /// Counts more or fewer bytes in suppliers' slabs, unless more would pass what is allowed.
    fn count_supplied(&self, change: isize) -> bool {
        let (mut books, mut heap) = (self.books.lock(), self.pool.core.heap());
        let supplied = books.supplied.strict_add_signed(change);
        if let Some(allowed) = books.allowed {
            if change > 0 && heap.reserved() + supplied > allowed {
                return false;
            }
            heap.spaces.store.budget.limit = Some(allowed.saturating_sub(supplied));
        }
        books.supplied = supplied;
        true
    }

    /// Limits the pool and the suppliers' slabs together. If they cannot shrink so far, they just
    /// stop growing.
    pub fn set_allowed(&self, allowed: Option<usize>) -> Result<()> {
        let left = |books: &Books| allowed.map(|bytes| bytes.saturating_sub(books.supplied));
        let limit = self.pool.core.enter(|| Ok(left(&self.books.lock())))?;
        if limit.is_some_and(|limit| self.pool.stats().reserved > limit) {
            self.pool.empty_cache()?;
        }
        let mut books = self.books.lock();
        books.allowed = allowed;
        self.pool.core.heap().spaces.store.budget.limit = left(&books);
        Ok(())
    }

    /// A block from the idle memory of a pool that lends it, and that pool.
    pub fn borrow(
        &self,
        stream: RawQueue,
        size: usize,
    ) -> Result<Option<(PrivateId, Range<usize>)>> {
        let lend = |(id, _)| {
            let block = self
                .allocating(id, stream, (None, size), |space, site, _| Ok(space.reuse(site, size)));
            block.map(|block| Some((id, block?))).transpose()
        };
        self.entries_where(|entry| entry.lends && entry.users > 0)?
            .into_iter()
            .find_map(lend)
            .transpose()
    }

    fn entries_where(&self, wanted: impl Fn(&Entry) -> bool) -> Result<Vec<(PrivateId, Entry)>> {
        self.pool.core.enter(|| {
            let entries = &self.books.lock().entries;
            Ok(entries
                .iter()
                .filter(|(_, it)| wanted(it))
                .map(|(&id, it)| (id, it.clone()))
                .collect())
        })
    }

    /// Makes a block of exactly this free range, which a replayed graph has filled.
    pub fn alloc_at(&self, id: PrivateId, stream: RawQueue, block: Range<usize>) -> Result<()> {
        let place = (Some(block.start), block.len());
        self.allocating(id, stream, place, |space, site, _| space.take_at(site, block).map(Some))
            .map(drop)
    }

    fn pool_of(&self, ptr: DevicePtr) -> Result<Pool> {
        self.pool.device().pool_of(ptr)?.ok_or(Misuse::ForeignPointer(ptr).into())
    }

    /// Keeps the block at `ptr` out of use, once it is freed, until the work now on `on` is done.
    /// For captured work, that is when the capture's [`GraphMemory`](crate::GraphMemory) is released.
    pub fn record_use<'a>(&self, on: impl Into<On<'a>>, ptr: DevicePtr) -> Result<()> {
        let core = self.pool_of(ptr)?.core;
        core.enter(|| {
            let site = on.into().site(&core.timelines, &core.link)?;
            core.declare_use(&site, ptr, false)?;
            // A late event would also cover later work.
            site.late_stamp().inspect(|_| _ = core.timelines.poll(site.timeline.open(), true));
            Ok(())
        })
    }

    /// Frees a block of pool `id`, after the work already on its stream and after its declared uses.
    ///
    /// # Safety
    ///
    /// It came from that pool, and its undeclared uses come before its stream's later work.
    pub unsafe fn free(&self, id: PrivateId, ptr: DevicePtr) -> Result<()> {
        // This keeps the spaces open until the free is over.
        let spaces = self.with_entry(id, |entry| entry.spaces.clone()).unwrap_or_default();
        let core = self.pool_of(ptr)?.core;
        core.enter(|| {
            let site = core.site_of_private(ptr, &spaces)?;
            if is_diverted() {
                core.free_watched(Some(&site), ptr)
            } else {
                core.free_at(&site, ptr)
            }
        })
    }

    /// Gives suppliers the empty slabs of their released pools, and says whether there were any.
    /// That may wait for the device, so during a capture it does nothing.
    pub fn shed(&self) -> Result<bool> {
        let mut any = false;
        for (id, entry) in self.entries_where(|entry| entry.users == 0)? {
            let no_capture =
                |(_, pool): &(_, Pool)| !pool.core.timelines.may_be_capturing(&pool.core.link);
            let Some((supplier, pool)) = entry.supplier.filter(no_capture) else { continue };
            pool.wait_if_worthwhile()?;
            let take = || {
                let mut heap = pool.core.heap();
                heap.poll_all();
                Ok(heap.spaces.take_idle_slabs())
            };
            for slab in pool.core.enter(take)? {
                supplier.free(slab.clone());
                any |= self.count_supplied(-(slab.len() as isize));
            }
            self.forget_if(id, |_| pool.core.heap().reserved() == 0);
        }
        Ok(any)
    }

    /// The pool's segments, each with the private pool that has it. Suppliers' slabs are left out.
    pub fn segments(&self) -> Result<Vec<(Segment, Option<PrivateId>)>> {
        let entries = self.entries_where(|entry| entry.supplier.is_none())?.into_iter();
        let ids: BTreeMap<_, _> = entries
            .flat_map(|(id, it)| it.spaces.into_iter().map(move |space| (space.id.0, id)))
            .collect();
        let with_id = |segment: Segment| (segment.clone(), ids.get(&segment.space.0).copied());
        Ok(self.pool.segments()?.into_iter().map(with_id).collect())
    }
}

impl fmt::Debug for PrivatePools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivatePools({:?})", self.pool)
    }
}
