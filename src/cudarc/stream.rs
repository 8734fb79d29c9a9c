//! A cudarc stream, and the pool that it allocates from.

use std::ops::Deref;
use std::sync::Arc;

use ::cudarc::driver::{CudaStream, DevicePtr, DeviceRepr, HostSlice, ValidAsZeroBits};

use super::block::Block;
use super::{PooledSlice, failed};
use crate::backend::RawQueue;
use crate::{Error, MemoryKind, Misuse, On, Ownership, Pool, Queue, QueueOptions, Request, Result};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: RawQueue = RawQueue(2);

pub(super) fn handle(stream: &CudaStream) -> RawQueue {
    RawQueue(stream.cu_stream().expose_provenance())
}

/// A cudarc stream whose allocations come from a pool. It is cheap to clone.
///
/// Its four allocating methods hide cudarc's of the same names; the rest are reached by `Deref`.
#[derive(Clone, Debug)]
pub struct PooledStream(Arc<Wrapped>);

#[derive(Debug)]
struct Wrapped {
    /// Before `stream`, so that it is dropped while the stream is alive.
    queue: Option<Queue>,
    stream: Arc<CudaStream>,
    pool: Pool,
}

impl PooledStream {
    /// Wraps any stream of a primary context, the default streams too, for the device's default
    /// pool. It may be captured at any time. Each free records an event.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let context = stream.context();
        if !context.is_primary() {
            let reason = "the stream does not belong to its device's primary context";
            return Err(Error::Unsupported(reason.to_owned()));
        }
        let device = crate::cuda::platform()?.device(context.ordinal())?;
        let pool = device.default_pool(MemoryKind::Device)?;
        Ok(Self(Arc::new(Wrapped { queue: None, stream, pool })))
    }

    /// As [`new`](Self::new), but registers the stream, so that the pool needs no driver call to
    /// reuse a block on it. The per-thread default stream is many streams, and is refused.
    ///
    /// # Safety
    ///
    /// Any capture that the stream joins is [announced](crate::GraphMemory::announce), and
    /// whatever is made from [`queue`](Self::queue) is dropped before the stream is.
    pub unsafe fn registered(stream: Arc<CudaStream>) -> Result<Self> {
        let pool = Self::new(stream.clone())?.pool().clone();
        let (raw, options) = (handle(&stream), QueueOptions::new());
        // SAFETY: we keep the stream for as long as the queue, and a capturing one is refused. The
        // caller promises the rest.
        let queue = unsafe { pool.device().wrap_queue(raw, Ownership::Borrowed, options) }?;
        Ok(Self(Arc::new(Wrapped { queue: Some(queue), stream, pool })))
    }

    /// The same stream, allocating from another pool of its device.
    pub fn with_pool(&self, pool: &Pool) -> Result<Self> {
        let (ours, theirs) = (self.pool().device(), pool.device());
        if ours.platform() != theirs.platform() {
            let [expected, found] = [ours, theirs].map(|of| of.platform().name().to_owned());
            return Err(Misuse::WrongPlatform { expected, found }.into());
        }
        if ours != theirs {
            let (expected, found) = (theirs.ordinal(), ours.ordinal());
            return Err(Misuse::WrongDevice { expected, found }.into());
        }
        let (queue, stream) = (self.0.queue.clone(), self.0.stream.clone());
        Ok(Self(Arc::new(Wrapped { queue, stream, pool: pool.clone() })))
    }

    /// The pool that it allocates from.
    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// Its queue, if it is [`registered`](Self::registered).
    pub fn queue(&self) -> Option<&Queue> {
        self.0.queue.as_ref()
    }

    /// The stream, as the pool's own calls take it.
    #[inline]
    pub fn on(&self) -> On<'_> {
        match &self.0.queue {
            Some(queue) => On::queue(queue),
            // SAFETY: the stream is this device's, and lives as long as the borrow.
            None => unsafe { On::bare(self.pool().device(), handle(self)) },
        }
    }

    pub(super) fn is_per_thread(&self) -> bool {
        handle(self) == PER_THREAD
    }

    /// Allocates `len` elements, which hold whatever their memory last did.
    ///
    /// # Safety
    ///
    /// No element is read as a `T` before it is written.
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<PooledSlice<T>> {
        // cudarc would panic below on an error that it kept from an earlier drop.
        self.context().bind_to_thread().map_err(failed("CudaContext::bind_to_thread"))?;
        let request = Request::new(len.saturating_mul(size_of::<T>())).alignment(align_of::<T>());
        // SAFETY: the block has room for `len` elements, and the caller writes them.
        Ok(unsafe { PooledSlice::new(Block::alloc(self, request)?, len) })
    }

    /// Allocates `len` elements, and zeroes them.
    pub fn alloc_zeros<T>(&self, len: usize) -> Result<PooledSlice<T>>
    where
        T: DeviceRepr + ValidAsZeroBits,
    {
        // SAFETY: it is written next.
        let mut slice = unsafe { self.alloc(len) }?;
        self.memset_zeros(&mut slice).map_err(failed("CudaStream::memset_zeros"))?;
        Ok(slice)
    }

    /// Allocates a copy of host memory.
    pub fn clone_htod<T, Src>(&self, src: &Src) -> Result<PooledSlice<T>>
    where
        T: DeviceRepr,
        Src: HostSlice<T> + ?Sized,
    {
        // SAFETY: it is written next.
        let mut slice = unsafe { self.alloc(src.len()) }?;
        self.memcpy_htod(src, &mut slice).map_err(failed("CudaStream::memcpy_htod"))?;
        Ok(slice)
    }

    /// Allocates a copy of device memory.
    pub fn clone_dtod<T: DeviceRepr, Src: DevicePtr<T>>(
        &self,
        src: &Src,
    ) -> Result<PooledSlice<T>> {
        // SAFETY: it is written next.
        let mut slice = unsafe { self.alloc(src.len()) }?;
        self.memcpy_dtod(src, &mut slice).map_err(failed("CudaStream::memcpy_dtod"))?;
        Ok(slice)
    }
}

impl Deref for PooledStream {
    type Target = Arc<CudaStream>;

    #[inline]
    fn deref(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }
}
