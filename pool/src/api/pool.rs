//! The public handle of a pool.

use std::fmt;

use super::buffer::Buffer;
use super::builder::PoolBuilder;
use super::calls::{abandon, alloc, check_request, free, free_after, free_general, record_use};
use super::device::Device;
use super::event::Event;
use super::lease::Lease;
use super::on::On;
use super::pin::Pin;
use super::queue::Queue;
use crate::base::{Backing, BiasedArc, DevicePtr, Error, MemoryKind, Misuse, PoolId, Result};
use crate::pool::{Core, Request, Stats};
use crate::sync::{Arc, Ordering, Table};

/// A live block.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// Its first byte.
    pub base: DevicePtr,
    /// The size that was asked for.
    pub size: usize,
    /// The size that it was rounded to, all of which may be used.
    pub usable_size: usize,
    /// Where it lives.
    pub kind: MemoryKind,
    /// Its pool's device.
    pub device: Device,
    /// Its pool.
    pub pool: PoolId,
}

impl BlockInfo {
    pub(super) fn find(core: &Core, device: &Device, ptr: DevicePtr) -> Option<Self> {
        let block = core.enter(|| Ok(core.locate(ptr, None)?.2)).ok()?;
        let is_watched = core.watcher.is_some() || core.passes_through;
        Some(Self {
            base: DevicePtr::new(block.addr),
            size: block.requested(),
            usable_size: if is_watched { block.requested() } else { block.size },
            kind: core.kind,
            device: device.clone(),
            pool: core.id,
        })
    }
}

/// Queue-ordered allocation of one kind of one device's memory, from any thread.
///
/// A block may be used by work put on its queue after the allocation, and by other queues that are
/// ordered after that. Neither an allocation nor a free waits for the device, except for one last
/// attempt before running out of memory.
///
/// Dropping the last handle does not wait: live blocks stay valid. Memory whose frees are complete
/// goes back to the driver when a queue or the device is synchronised, another pool is built, or
/// the device runs short.
#[derive(Clone)]
pub struct Pool {
    pub(super) core: Arc<Core>,
    handle: Arc<Handle>,
}

struct Handle {
    core: Arc<Core>,
    device: Device,
    /// By slot: what that queue's buffers count their references in.
    leases: Table<BiasedArc<Lease>>,
    /// A default pool stays open when its handles are gone.
    closes: bool,
}

impl Pool {
    /// Starts a pool of the user's own. [`Device::default_pool`] is the one that all may use.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder::new(device)
    }

    pub(super) fn new(device: Device, core: Arc<Core>, closes: bool) -> Self {
        let handle = Handle { core: core.clone(), device, leases: Table::default(), closes };
        Self { core, handle: Arc::new(handle) }
    }

    pub(crate) fn default_of(device: &Device, kind: MemoryKind) -> Result<Self> {
        let make = || Self::builder(device).kind(kind).for_default().build_core();
        let core = device.link().enter(|| device.state().registry.default_pool(kind, make))?;
        let pool = Self::new(device.clone(), core, false);
        if kind == MemoryKind::Device {
            pool.meet_peers();
        }
        Ok(pool)
    }

    pub(crate) fn holding(device: &Device, ptr: DevicePtr) -> Result<Option<Self>> {
        let holds = |core: &Arc<Core>| {
            core.broken.get().is_some()
                || match core.locate(ptr, None) {
                    Ok(_) => true,
                    Err(Misuse::ForeignPointer(_)) => false,
                    Err(_) => !core.closed.load(Ordering::Relaxed),
                }
        };
        let newest = || Ok(device.state().registry.at(ptr).into_iter().find(holds));
        Ok(device.link().enter(newest)?.map(|core| Self::new(device.clone(), core, false)))
    }

    /// The device whose memory it holds.
    pub fn device(&self) -> &Device {
        &self.handle.device
    }

    /// The kind of that memory.
    pub fn kind(&self) -> MemoryKind {
        self.core.kind
    }

    /// Whether it is on pages or slabs.
    pub fn backing(&self) -> Backing {
        self.core.backing
    }

    /// Whether its blocks can be exported.
    pub fn is_shareable(&self) -> bool {
        self.core.shareable
    }

    /// What [`BlockInfo::pool`] is for its blocks.
    pub fn id(&self) -> PoolId {
        self.core.id
    }

    /// Allocates a buffer on `queue`, where it is also freed when dropped.
    ///
    /// An earlier owner's work may still be running on it, so the host reaches host and shared
    /// memory through [`Buffer::bytes`] and [`Buffer::bytes_mut`], which wait.
    #[inline(always)]
    pub fn alloc(&self, queue: &Queue, request: impl Into<Request>) -> Result<Buffer> {
        self.buffer(Some(queue), request.into())
    }

    /// As [`alloc`](Self::alloc), after making `queue` wait for `wait`. The event finishes when
    /// the buffer is ready for other queues.
    pub fn alloc_after(
        &self,
        queue: &Queue,
        request: impl Into<Request>,
        wait: &[Event],
    ) -> Result<(Buffer, Event)> {
        let request = request.into();
        check_request(&self.core, queue.into(), request)?;
        On::queue(queue).wait_for_all(&self.core.link, wait)?;
        Ok((self.alloc(queue, request)?, queue.record()?))
    }

    /// Allocates a buffer that anything can use at once, the host too if it can reach the memory.
    /// Dropping it frees it after all work then on the device.
    pub fn alloc_sync(&self, request: impl Into<Request>) -> Result<Buffer> {
        self.buffer(None, request.into())
    }

    #[inline(always)]
    fn buffer(&self, queue: Option<&Queue>, request: Request) -> Result<Buffer> {
        let ptr = alloc(&self.core, queue.map_or(On::no_queue(), On::queue), request)?;
        Ok(self.own(queue, ptr, request.size))
    }

    #[inline(always)]
    pub(super) fn own(&self, queue: Option<&Queue>, ptr: DevicePtr, size: usize) -> Buffer {
        let slot = queue.map_or(0, |queue| queue.home().slot.index());
        let lease = || BiasedArc::new(Lease::new(self.core.clone(), self.device().clone()));
        let lease = BiasedArc::clone(self.handle.leases.get_or_insert(slot, lease));
        Buffer::new(lease, queue.cloned(), ptr, size)
    }

    /// Allocates a block that the caller frees with [`free_raw`](Self::free_raw).
    ///
    /// An earlier owner's work may still be running on it. So the host may touch host or shared
    /// memory only once it has waited for the queue, or at once if there is [none](On::no_queue);
    /// and only where [`Buffer::bytes`] would allow it, while no work uses the block.
    #[inline(always)]
    pub fn alloc_raw<'a>(
        &self,
        on: impl Into<On<'a>>,
        request: impl Into<Request>,
    ) -> Result<DevicePtr> {
        alloc(&self.core, on.into(), request.into())
    }

    /// As [`alloc_raw`](Self::alloc_raw), after making the queue wait for `wait`. The event
    /// finishes when the block is ready for other queues.
    pub fn alloc_raw_after<'a>(
        &self,
        on: impl Into<On<'a>>,
        request: impl Into<Request>,
        wait: &[Event],
    ) -> Result<(DevicePtr, Event)> {
        let (on, request) = (on.into(), request.into());
        check_request(&self.core, on, request)?;
        on.wait_for_all(&self.core.link, wait)?;
        let ptr = alloc(&self.core, on, request)?;
        let undo = |_: &Error| {
            free(&self.core, on, ptr).unwrap_or_else(|e| abandon(&self.core, on, ptr, e))
        };
        Ok((ptr, on.record().inspect_err(undo)?))
    }

    /// Frees a block after the work already on the queue, and after its declared uses. A null
    /// pointer does nothing. On an error the block stays live.
    ///
    /// # Safety
    ///
    /// No [`Buffer`] owns the block. All work that touches it is before this point on the queue or
    /// is [declared](Self::record_use), and the queue is ordered after the allocation.
    #[inline(always)]
    pub unsafe fn free_raw<'a>(&self, on: impl Into<On<'a>>, ptr: DevicePtr) -> Result<()> {
        free(&self.core, on.into(), ptr)
    }

    /// As [`free_raw`](Self::free_raw), after making the queue wait for `wait`. The event finishes
    /// when the queue has passed the free.
    ///
    /// # Safety
    ///
    /// As for `free_raw`, where work before the events counts as before the free.
    pub unsafe fn free_raw_after<'a>(
        &self,
        on: impl Into<On<'a>>,
        ptr: DevicePtr,
        wait: &[Event],
    ) -> Result<Event> {
        free_after(&self.core, on.into(), ptr, wait)
    }

    /// Frees a block that any queue can have at once, but for its declared uses and graphs.
    ///
    /// # Safety
    ///
    /// No [`Buffer`] owns the block. Its queue has passed the allocation, and all undeclared work
    /// that touches it has finished.
    pub unsafe fn free_idle(&self, ptr: DevicePtr) -> Result<()> {
        match ptr.is_null() {
            true => Ok(()),
            false => free_general(&self.core, None, ptr).or_else(Error::unless_after_the_end),
        }
    }

    /// Declares that a queue, of any device of the platform, uses the block that holds `ptr`. The
    /// block's free then also waits for that queue: for its work up to the free if it is
    /// registered, and up to now if it is bare.
    pub fn record_use<'a>(&self, on: impl Into<On<'a>>, ptr: DevicePtr) -> Result<()> {
        record_use(&self.core, on.into(), ptr, true)
    }

    /// The live block that holds `ptr`, if it is this pool's.
    pub fn find(&self, ptr: DevicePtr) -> Option<BlockInfo> {
        BlockInfo::find(&self.core, self.device(), ptr)
    }

    /// Keeps the pages or slab under the block that holds `ptr` at their addresses, as NCCL and
    /// RDMA registrations need, until the [`Pin`] is dropped. That may be after the free.
    pub fn pin(&self, ptr: DevicePtr) -> Result<Pin> {
        Pin::new(self.core.clone(), self.device().clone(), ptr)
    }

    /// Returns completed frees to the driver until at most `keep` bytes are held, and says how
    /// many bytes that was. It waits for no pending free, but a driver may wait to free a slab,
    /// and other processes are given a moment to unmap what they have closed.
    pub fn trim(&self, keep: usize) -> Result<usize> {
        self.core.enter(|| self.core.trim_and_restart(keep))
    }

    /// The most that it may hold, if that is set.
    pub fn limit(&self) -> Option<usize> {
        if self.core.link.is_forked() {
            // SAFETY: a forked child locks no heap, and the limit is a plain number.
            return unsafe { self.core.heap.inherited() }.spaces.store.budget.limit;
        }
        self.core.heap().spaces.store.budget.limit
    }

    /// Sets or removes the limit, trimming if need be. If the pool still holds more, that is an
    /// error and the old limit stays.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        let most = limit.unwrap_or(usize::MAX);
        self.trim(most)?;
        let budget = &mut self.core.heap().spaces.store.budget;
        if budget.reserved() > most {
            let reason =
                format!("the pool holds {} bytes that it cannot release", budget.reserved());
            return Err(Error::setting("limit", reason));
        }
        budget.limit = limit;
        Ok(())
    }

    /// Asks the driver which frees have finished, whoever synchronised with their work, so that the
    /// figures are up to date. Then applies the release threshold. It waits for nothing, so it
    /// leaves slabs that the driver frees only after waiting for the device.
    pub fn catch_up(&self) -> Result<()> {
        self.core.enter(|| {
            self.core.poll();
            self.core.release_host_memory(false)?;
            self.core.release_excess()
        })
    }

    /// The pool's figures. Makes no driver call, so `pending` lags until a [`catch_up`](Self::catch_up).
    pub fn stats(&self) -> Stats {
        self.core.enter(|| Ok(self.core.stats())).unwrap_or_default()
    }

    /// Sets the peaks to the present values.
    pub fn reset_peaks(&self) {
        self.core.enter_drop(|| {
            self.core.reset_peaks();
            Ok(())
        });
    }
}

impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} memory on {:?})", self.id().get(), self.kind(), self.device())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.closes {
            self.core.enter_drop(|| {
                self.core.close();
                self.core.reap(false)
            });
        }
    }
}
