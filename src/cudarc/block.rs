//! A block, the streams that have used it, and the free that follows from them.
//!
//! cudarc's events are not enough to free by. They are off until a context has a stream of its
//! own and again once it has none, keep only the last reader, and take the per-thread default
//! stream for one stream.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use ::cudarc::driver::sys::CUresult;
use ::cudarc::driver::{CudaStream, DriverError, SyncOnDrop};

use super::PooledStream;
use super::stream::handle;
use crate::{DevicePtr, Event, Misuse, On, Request, Result};

#[derive(Debug)]
pub(super) struct Block {
    pub ptr: DevicePtr,
    pub stream: PooledStream,
    /// Whose stream it is, if that is the per-thread default stream.
    thread: Option<ThreadId>,
    /// Whether cudarc's events were on at the allocation, and so come after it.
    tracked: bool,
    /// Comes after the allocation. Recorded when first needed, unless only one thread can do that.
    allocated: OnceLock<Event>,
    /// Whether that event has been seen complete.
    settled: AtomicBool,
    declared: Mutex<Vec<PooledStream>>,
    /// Whether cudarc's events hold work that we could not see.
    in_events: AtomicBool,
    /// Whether it may be in use on a stream that the free cannot name.
    strayed: AtomicBool,
}

impl Block {
    pub fn alloc(stream: &PooledStream, request: Request) -> Result<Self> {
        let block = Self {
            ptr: stream.pool().alloc_raw(stream.on(), request)?,
            stream: stream.clone(),
            thread: stream.is_per_thread().then(|| thread::current().id()),
            tracked: stream.context().is_managing_stream_synchronization(),
            allocated: OnceLock::new(),
            settled: false.into(),
            declared: Mutex::default(),
            in_events: false.into(),
            strayed: false.into(),
        };
        if block.thread.is_some() {
            block.allocated()?;
        }
        Ok(block)
    }

    fn allocated(&self) -> Result<&Event> {
        match self.allocated.get() {
            Some(event) => Ok(event),
            None => self.stream.on().record().map(|event| self.allocated.get_or_init(|| event)),
        }
    }

    fn declared(&self) -> MutexGuard<'_, Vec<PooledStream>> {
        self.declared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_on_its_thread(&self) -> bool {
        self.thread.is_none_or(|owner| owner == thread::current().id())
    }

    fn is_tracking(&self) -> bool {
        self.stream.context().is_managing_stream_synchronization()
    }

    pub fn declare(&self, other: &PooledStream) -> Result<()> {
        if other.is_per_thread() {
            return Err(Misuse::PerThreadQueue.into());
        }
        let mut declared = self.declared();
        if !declared.iter().any(|known| ***known == ***other) {
            declared.push(other.clone());
        }
        Ok(())
    }

    /// Makes the free wait for all work then on the device.
    pub fn stray(&self) {
        self.strayed.store(true, Relaxed);
    }

    /// Notes work that is about to go on a stream that cudarc does not reveal.
    #[inline]
    pub fn note_launch(&self) {
        if self.is_tracking() {
            self.in_events.store(true, Relaxed);
        }
        if !self.is_on_its_thread() {
            drop(self.note_foreign(&self.stream, SyncOnDrop::Sync(None)));
        }
    }

    /// Notes work that is about to go on `stream`, and returns what must follow it.
    #[inline]
    pub fn note<'a>(&self, stream: &'a CudaStream, guard: SyncOnDrop<'a>) -> SyncOnDrop<'a> {
        if *stream == **self.stream && self.is_on_its_thread() {
            return guard;
        }
        self.note_foreign(stream, guard)
    }

    #[cold]
    fn note_foreign<'a>(&self, stream: &'a CudaStream, guard: SyncOnDrop<'a>) -> SyncOnDrop<'a> {
        if let Err(error) = self.order_after_allocation(stream) {
            log::error!("a stream could not be ordered after {}'s allocation: {error}", self.ptr);
            // cudarc's next call fails with this, as it does when one of its own waits has failed.
            stream.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
        }
        if self.declared().iter().any(|known| ***known == *stream) {
            return guard;
        }
        if stream.context() != self.stream.context() {
            // No event of our context covers that work.
            return SyncOnDrop::sync_stream(stream);
        }
        self.stray();
        guard
    }

    /// Until its stream has passed the allocation, the memory is still its last owner's.
    fn order_after_allocation(&self, stream: &CudaStream) -> Result<()> {
        if self.settled.load(Relaxed) || self.tracked && self.is_tracking() {
            return Ok(());
        }
        let allocated = self.allocated()?;
        // An event in a capture cannot be asked, but can be waited for.
        if matches!(allocated.is_complete(), Ok(true)) {
            self.settled.store(true, Relaxed);
            return Ok(());
        }
        if stream.context() != self.stream.context() {
            return allocated.synchronize();
        }
        // SAFETY: the stream is borrowed, and is of this device's primary context.
        unsafe { On::bare(allocated.device(), handle(stream)) }.wait(allocated)
    }

    fn free(&mut self) -> Result<()> {
        let events_lost = *self.in_events.get_mut() && !self.is_tracking();
        let (pool, at_home) = (self.stream.pool(), self.is_on_its_thread());
        for other in self.declared().iter() {
            pool.record_use(other.on(), self.ptr)?;
        }
        // SAFETY: the slice is gone. Its work is on its stream, or that has waited for cudarc's
        // events, or it is declared, or the free is after the whole device.
        let free = |on| unsafe { pool.free_raw(on, self.ptr) };
        if !at_home {
            return free(On::no_queue());
        }
        if events_lost || self.strayed.load(Relaxed) {
            pool.record_use(On::no_queue(), self.ptr)?;
        }
        free(self.stream.on())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Err(error) = self.free() {
            log::error!("{} could not be freed, and is never reused: {error}", self.ptr);
        }
    }
}
