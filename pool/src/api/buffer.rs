//! The safe, owning buffer.

use std::{fmt, slice};

use super::device::Device;
use super::event::Event;
use super::growable::resize;
use super::hints::Hinted;
use super::lease::{Lease, Origin};
use super::on::On;
use super::queue::Queue;
use crate::base::{
    Advice, BiasedArc, Destination, DevicePtr, Error, Hint, MemoryKind, Misuse, Result, ShareHandle,
};

/// A block that is freed in queue order when dropped.
///
/// Its methods run on its own queue, in order even if that queue is not. A buffer from
/// [`Pool::alloc_sync`](crate::Pool::alloc_sync) has no queue, and its fills and copies block until
/// they are done. Until it is written, a buffer holds whatever its memory last did.
pub struct Buffer {
    /// Null once it has been freed or given away.
    ptr: DevicePtr,
    size: usize,
    queue: Option<Queue>,
    lease: BiasedArc<Lease>,
}

impl Buffer {
    #[inline]
    pub(super) fn new(
        lease: BiasedArc<Lease>,
        queue: Option<Queue>,
        ptr: DevicePtr,
        size: usize,
    ) -> Self {
        Self { ptr, size, queue, lease }
    }

    /// Its address, which is null if its size is 0 and it is not growable.
    #[inline]
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The size that was asked for.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The most that its size can be, if it is [growable](crate::Pool::alloc_growable).
    pub fn capacity(&self) -> Option<usize> {
        let core = self.lease.core()?;
        core.enter(|| Ok(core.capacity_of(self.ptr))).ok()?
    }

    /// Grows or shrinks a [growable](crate::Pool::alloc_growable) buffer in queue order, and does not
    /// wait. The bytes that stay keep their values, new ones have any, and those that go are freed.
    pub fn resize(&mut self, size: usize) -> Result<()> {
        let (Origin::Pool(core), false) = (&self.lease.origin, self.ptr.is_null()) else {
            return Err(Misuse::NotGrowable(self.ptr).into());
        };
        resize(core, self.on(), self.ptr, size)?;
        self.size = size;
        Ok(())
    }

    /// The queue that its methods and its free are ordered on.
    pub fn queue(&self) -> Option<&Queue> {
        self.queue.as_ref()
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.lease.kind()
    }

    /// The device whose memory it is.
    pub fn device(&self) -> &Device {
        &self.lease.device
    }

    #[inline]
    fn on(&self) -> On<'_> {
        self.queue.as_ref().map_or(On::no_queue(), On::queue)
    }

    /// Runs `work` on the buffer's queue after its earlier work, or else on a new one to its end.
    fn run(&self, work: impl FnOnce(&Queue) -> Result<()>) -> Result<()> {
        match &self.queue {
            Some(queue) => queue.barrier().and_then(|()| work(queue)),
            None => {
                let queue = self.device().create_queue()?;
                let done = work(&queue).and_then(|()| queue.record()?.synchronize());
                done.inspect_err(|_| self.outlast(queue.device()))
            }
        }
    }

    /// Waits for work on `device` that a failure has left out of the buffer's order. If that fails
    /// too, the bytes are neither lent nor reused until the device has been seen idle.
    #[cold]
    fn outlast(&self, device: &Device) {
        let waited = device.timelines().synchronize(device.link());
        if waited.is_err() {
            self.lease.hold_back(device, self.ptr);
        }
        device.link().enter_drop(|| waited);
    }

    fn range(&self, offset: usize, len: usize) -> Result<DevicePtr> {
        Misuse::check_range(offset, len, self.size)?;
        Ok(self.ptr.offset(offset))
    }

    /// Sets every byte to `byte`.
    pub fn fill(&mut self, byte: u8) -> Result<()> {
        // SAFETY: the block is ours, and its free comes after this work.
        self.run(|queue| unsafe { queue.fill(self.ptr, byte, self.size) })
    }

    /// Copies `bytes` in at `offset`, and waits for that.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let dst = self.range(offset, bytes.len())?;
        // SAFETY: the range is inside our block.
        self.run(|queue| unsafe { queue.write_staged(dst, bytes) })
    }

    /// Copies out from `offset` into `bytes`, and waits for that.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let src = self.range(offset, bytes.len())?;
        // SAFETY: the range is inside our block.
        self.run(|queue| unsafe { queue.read_staged(src, bytes) })
    }

    /// Copies all of `source` to the start of this buffer. If their queues differ, each waits for
    /// the other, so that the copy comes between the source's earlier and later work.
    pub fn copy_from(&mut self, source: &Buffer) -> Result<()> {
        self.range(0, source.size)?;
        self.lease.link().check_platform(source.lease.link())?;
        self.run(|queue| {
            // SAFETY: both blocks are live and distinct, and the source is ordered round the copy.
            let copy = || unsafe { queue.copy(self.ptr, source.ptr, source.size) };
            let other = match &source.queue {
                Some(other) if other == queue => return copy(),
                Some(other) => queue.wait(&other.record()?).map(|()| Some(other))?,
                // First, so that nothing is enqueued where the host cannot wait for the queue.
                None => queue.record()?.synchronize().map(|()| None)?,
            };
            copy()?;
            let ordered = queue.record().and_then(|copied| match other {
                Some(other) => other.wait(&copied),
                None => copied.synchronize(),
            });
            // The source must not change under the copy, even if ordering it failed.
            ordered.inspect_err(|_| source.outlast(queue.device()))
        })
    }

    /// The bytes of host or shared memory, after waiting for the buffer's queue and its declared
    /// uses. No safe call can write them during the borrow.
    ///
    /// It fails for device memory, for shared memory that the host may not touch while the device
    /// is busy, and for a block that is exported or that a graph holds. [`read`](Self::read) works
    /// on all of those.
    ///
    /// The borrow keeps work off the bytes, and the block alive:
    ///
    /// ```compile_fail,E0502
    /// # fn f(mut buffer: streampool_pool::Buffer) -> streampool_pool::Result<u8> {
    /// let bytes = buffer.bytes()?;
    /// buffer.fill(1)?;
    /// Ok(bytes[0])
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0505
    /// # fn f(buffer: streampool_pool::Buffer) -> streampool_pool::Result<u8> {
    /// let bytes = buffer.bytes()?;
    /// drop(buffer);
    /// Ok(bytes[0])
    /// # }
    /// ```
    pub fn bytes(&self) -> Result<&[u8]> {
        // SAFETY: the bytes are initialised and idle, and all that writes them needs `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.settle()?, self.size) })
    }

    /// As [`bytes`](Self::bytes), for writing. Work enqueued afterwards sees what was written.
    ///
    /// No copy can read them during the borrow:
    ///
    /// ```compile_fail,E0502
    /// # use streampool_pool::{Buffer, Result};
    /// # fn f(mut buffer: Buffer, mut other: Buffer) -> Result<()> {
    /// let bytes = buffer.bytes_mut()?;
    /// other.copy_from(&buffer)?;
    /// bytes[0] = 1;
    /// # Ok(())
    /// # }
    /// ```
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the bytes are initialised and idle, and all that touches them borrows `self`.
        Ok(unsafe { slice::from_raw_parts_mut(self.settle()?, self.size) })
    }

    /// Waits until no work can touch the bytes. No guard is involved, so none can be forgotten.
    fn settle(&self) -> Result<*mut u8> {
        self.lease.check_host_access()?;
        if self.is_exported() {
            return Err(Misuse::Exported(self.ptr).into());
        }
        if self.size == 0 {
            return Ok(std::ptr::dangling_mut());
        }
        if let Some(queue) = &self.queue {
            queue.record()?.synchronize()?;
        }
        self.lease.wait_for_uses(self.ptr)?;
        Ok(self.ptr.as_ptr())
    }

    /// Advises the driver about `len` bytes at `offset`, as [`Device::advise`] does.
    pub fn advise(
        &self,
        offset: usize,
        len: usize,
        advice: Advice,
        wait: &[Event],
    ) -> Result<Hinted> {
        self.hint(offset, len, Hint::Advice(advice), wait)
    }

    /// Enqueues moving `len` bytes at `offset`, as [`Device::prefetch`] does.
    pub fn prefetch(
        &self,
        offset: usize,
        len: usize,
        to: Destination,
        wait: &[Event],
    ) -> Result<Hinted> {
        self.hint(offset, len, Hint::Prefetch(to), wait)
    }

    fn hint(&self, offset: usize, len: usize, hint: Hint, wait: &[Event]) -> Result<Hinted> {
        let ptr = self.range(offset, len)?;
        self.queue.iter().try_for_each(Queue::barrier)?;
        self.queue().map_or(self.device(), Queue::device).hint(self.on(), ptr, len, hint, wait)
    }

    /// Declares that `queue` uses the buffer, so that its free also waits for the work put there
    /// until then. It does not order that work after the buffer's own.
    pub fn record_use(&self, queue: &Queue) -> Result<()> {
        self.lease.record_use(queue.into(), self.ptr, true)
    }

    /// Makes `queue` the buffer's queue, after making it wait for the present one. While that
    /// one is being captured, only a buffer that was allocated in the capture can be moved.
    pub fn move_to(&mut self, queue: &Queue) -> Result<()> {
        self.lease.link().check_platform(queue.device().link())?;
        match &self.queue {
            // Two wrappers of the default stream are equal, though one may allow undeclared uses.
            Some(present) if present == queue => {}
            Some(present) => {
                let event = present.record()?;
                // A captured event orders the graph's work, and none from before the capture.
                if event.is_captured() && !self.lease.is_of_graph(present, self.ptr)? {
                    return Err(Misuse::Capturing("move a buffer from outside the graph").into());
                }
                queue.wait(&event)?;
            }
            // Any queue may have been using it.
            None => self.lease.record_use(On::no_queue(), self.ptr, false)?,
        }
        self.queue = Some(queue.clone());
        Ok(())
    }

    /// Makes a handle that [opens](Device::open) the buffer, in this process or another, after the
    /// work now on its queue. Its pool must be [shareable](crate::PoolBuilder::shareable).
    ///
    /// The handle lasts until it is [withdrawn](crate::Pool::withdraw) or the buffer is freed. A
    /// buffer that is freed while open stays out of use until every importer has closed it. From
    /// now on its bytes can be copied, but not borrowed.
    pub fn export(&mut self) -> Result<ShareHandle> {
        let core = self.lease.core().filter(|_| self.size > 0).ok_or_else(|| {
            Error::Unsupported("only a pool's block of more than 0 bytes can be exported".into())
        })?;
        self.device().export(core, self.on(), self.ptr)
    }

    /// Whether it has been exported. A [sleep](crate::Pool::sleep) ends that, once it has no handle
    /// and no importer.
    pub fn is_exported(&self) -> bool {
        self.lease
            .core()
            .is_some_and(|core| matches!(core.enter(|| Ok(core.is_exported(self.ptr))), Ok(true)))
    }

    /// Frees it as dropping does, but returns any error.
    pub fn free(mut self) -> Result<()> {
        self.lease.free(self.on(), self.ptr)?;
        self.ptr = DevicePtr::NULL;
        Ok(())
    }

    /// Frees it after the work on `queue` as well as on its own. Neither waits for the other.
    pub fn free_on(self, queue: &Queue) -> Result<()> {
        self.free_with(queue, |lease, ptr| lease.free(queue.into(), ptr))
    }

    /// As [`free_on`](Self::free_on), after making `queue` wait for `wait`. The event finishes when
    /// `queue` has passed the free.
    pub fn free_after(self, queue: &Queue, wait: &[Event]) -> Result<Event> {
        self.free_with(queue, |lease, ptr| lease.free_after(queue.into(), ptr, wait))
    }

    fn free_with<T>(
        mut self,
        queue: &Queue,
        free: impl FnOnce(&Lease, DevicePtr) -> Result<T>,
    ) -> Result<T> {
        let lease = &*self.lease;
        if self.queue() != Some(queue) {
            // If the free fails the buffer is dropped, and must still wait for `queue`.
            lease.record_use(queue.into(), self.ptr, false)?;
            lease.record_use(self.on(), self.ptr, false)?;
        }
        let freed = free(lease, self.ptr)?;
        self.ptr = DevicePtr::NULL;
        Ok(freed)
    }

    /// Gives up ownership. A pool's block is then freed with
    /// [`Pool::free_raw`](crate::Pool::free_raw), or by a buffer from [`Device::wrap_buffer`].
    #[must_use = "the block is leaked unless it is freed"]
    pub fn into_raw(mut self) -> DevicePtr {
        std::mem::take(&mut self.ptr)
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if !self.ptr.is_null()
            && let Err(error) = self.lease.free(self.on(), self.ptr)
        {
            self.lease.abandon(self.on(), self.ptr, error);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {} on {:?})", self.size, self.ptr, self.device())
    }
}
