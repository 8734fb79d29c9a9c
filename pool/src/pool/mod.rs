//! Pools: the public handle, over a [`Core`] of lanes and a heap.

mod advised;
mod alloc;
mod bare;
mod blocks;
mod buffer;
mod builder;
mod checked;
mod core;
mod export;
mod free;
mod internals;
mod isolated;
mod lane;
mod leaks;
mod lease;
mod located;
mod miss;
mod pin;
mod reclaim;
mod registry;
mod request;
mod stats;
mod threshold;
mod watched;
mod work;

use std::fmt;

pub use buffer::Buffer;
pub use builder::PoolBuilder;
pub(crate) use export::Hold;
pub(crate) use located::Located;
pub use pin::Pin;
pub(crate) use registry::Registry;
pub use request::Request;
pub(crate) use request::SMALL;
pub use stats::Stats;

use self::core::Core;
use self::lease::Lease;
use crate::sync::{Arc, Table};
use crate::{Backing, Device, DevicePtr, Error, Event, MemoryKind, On, Queue, Result};

/// Tells a pool from all others in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolId(u64);

impl PoolId {
    /// The id as a number, for other languages.
    pub const fn get(self) -> u64 {
        self.0
    }

    fn next() -> Self {
        use std::sync::atomic::{AtomicU64, Ordering};
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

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
    core: Arc<Core>,
    handle: Arc<Handle>,
}

struct Handle {
    core: Arc<Core>,
    device: Device,
    /// By slot: what that queue's buffers count their references in.
    leases: Table<Lease>,
    /// A default pool stays open when its handles are gone.
    closes: bool,
}

impl Pool {
    /// Starts a pool of the user's own. [`Device::default_pool`] is the one that all may use.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder::new(device)
    }

    fn new(device: Device, core: Arc<Core>, closes: bool) -> Self {
        let handle = Handle { core: core.clone(), device, leases: Table::default(), closes };
        Self { core, handle: Arc::new(handle) }
    }

    pub(crate) fn default_of(device: &Device, kind: MemoryKind) -> Result<Self> {
        device.link().check_process()?;
        let make = || Self::builder(device).kind(kind).build_core();
        let core = device.state().registry.default_pool(kind, make);
        device.link().reports.deliver();
        Ok(Self::new(device.clone(), core?, false))
    }

    pub(crate) fn holding(device: &Device, ptr: DevicePtr) -> Result<Option<Self>> {
        device.link().check_process()?;
        let holds = |core: &Arc<Core>| match core.locate(ptr, None) {
            Ok(_) => true,
            Err(crate::Misuse::ForeignPointer(_)) => false,
            Err(_) => !core.closed.load(crate::sync::Ordering::Relaxed),
        };
        let newest = device.state().registry.all().into_iter().rfind(holds);
        Ok(newest.map(|core| Self::new(device.clone(), core, false)))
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
    #[inline]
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
        self.core.check(queue.into(), request)?;
        self.core.wait_for_all(queue.into(), wait)?;
        Ok((self.alloc(queue, request)?, queue.record()?))
    }

    /// Allocates a buffer that anything can use at once, the host too if it can reach the memory.
    /// Dropping it frees it after all work then on the device.
    pub fn alloc_sync(&self, request: impl Into<Request>) -> Result<Buffer> {
        self.buffer(None, request.into())
    }

    #[inline]
    fn buffer(&self, queue: Option<&Queue>, request: Request) -> Result<Buffer> {
        let ptr = self.core.alloc(queue.map_or(On::no_queue(), On::queue), request)?;
        let slot = queue.map_or(0, |queue| queue.home().slot.index());
        let lease = || Lease::new(self.core.clone(), self.device().clone());
        let lease = self.handle.leases.get_or_insert(slot, lease).clone();
        Ok(Buffer::new(lease, queue.cloned(), ptr, request.size))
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
        self.core.alloc(on.into(), request.into())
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
        self.core.check(on, request)?;
        self.core.wait_for_all(on, wait)?;
        let ptr = self.core.alloc(on, request)?;
        let undo =
            |_: &Error| self.core.free(on, ptr).unwrap_or_else(|e| self.core.abandon(None, ptr, e));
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
        self.core.free(on.into(), ptr)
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
        self.core.free_after(on.into(), ptr, wait)
    }

    /// Frees a block that any queue can have at once, but for its declared uses and graphs.
    ///
    /// # Safety
    ///
    /// No [`Buffer`] owns the block. Its queue has passed the allocation, and all undeclared work
    /// that touches it has finished.
    pub unsafe fn free_idle(&self, ptr: DevicePtr) -> Result<()> {
        self.core.free_idle(ptr)
    }

    /// Declares that a queue, of any device of the platform, uses the block that holds `ptr`. The
    /// block's free then also waits for that queue: for its work up to the free if it is
    /// registered, and up to now if it is bare.
    pub fn record_use<'a>(&self, on: impl Into<On<'a>>, ptr: DevicePtr) -> Result<()> {
        self.core.record_use(on.into(), ptr, true)
    }

    /// The live block that holds `ptr`, if it is this pool's.
    pub fn find(&self, ptr: DevicePtr) -> Option<BlockInfo> {
        self.core.describe(self.device(), ptr)
    }

    /// Keeps the pages or slab under the block that holds `ptr` at their addresses, as NCCL and
    /// RDMA registrations need, until the [`Pin`] is dropped. That may be after the free.
    pub fn pin(&self, ptr: DevicePtr) -> Result<Pin> {
        Pin::new(self.core.clone(), self.device().clone(), ptr)
    }

    /// Lets `peer` reach all of this pool's memory, present and future.
    pub fn allow_peer(&self, peer: &Device) -> Result<()> {
        let core = &self.core;
        core.link.check_process()?;
        core.link.check_platform(peer.link())?;
        if peer == self.device() {
            return Ok(());
        }
        core.metered(|| core.heap.lock().allow_peer(peer.ordinal()))?;
        core.timelines.add_peer(&core.link, peer.link());
        Ok(())
    }

    /// Returns completed frees to the driver until at most `keep` bytes are held, and says how
    /// many bytes that was. It waits for no pending free, but a driver may wait to free a slab.
    pub fn trim(&self, keep: usize) -> Result<usize> {
        let core = &self.core;
        core.link.check_process()?;
        let released = core.trim(keep, !core.link.is_capturing())?;
        if released > 0 {
            core.heap.lock().tuning.restart(core.used());
        }
        Ok(released)
    }

    /// The most that it may hold, if that is set.
    pub fn limit(&self) -> Option<usize> {
        if self.core.link.is_forked() {
            // SAFETY: a forked child locks no heap, and the limit is a plain number.
            return unsafe { self.core.heap.inherited() }.budget.limit;
        }
        self.core.heap.lock().budget.limit
    }

    /// Sets or removes the limit, trimming if need be. If the pool still holds more, that is an
    /// error and the old limit stays.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        let most = limit.unwrap_or(usize::MAX);
        self.trim(most)?;
        let budget = &mut self.core.heap.lock().budget;
        if budget.reserved > most {
            let reason = format!("the pool holds {} bytes that it cannot release", budget.reserved);
            return Err(Error::setting("limit", reason));
        }
        budget.limit = limit;
        Ok(())
    }

    /// Asks the driver which frees have finished, whoever synchronised with their work, so that the
    /// figures are up to date. Then applies the release threshold. It waits for nothing, so it
    /// leaves slabs that the driver frees only after waiting for the device.
    pub fn catch_up(&self) -> Result<()> {
        self.core.link.check_process()?;
        self.core.poll();
        self.core.release_excess()
    }

    /// The pool's figures. Makes no driver call, so `pending` lags until a [`catch_up`](Self::catch_up).
    pub fn stats(&self) -> Stats {
        self.core.stats()
    }

    /// Sets the peaks to the present values.
    pub fn reset_peaks(&self) {
        if !self.core.link.is_forked() {
            self.core.reset_peaks();
        }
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
        write!(f, "Pool({} of {} memory on {:?})", self.id().0, self.kind(), self.device())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.closes && !self.core.link.is_forked() {
            self.core.close();
            self.core.link.reports.report(self.core.reap(false));
        }
    }
}
