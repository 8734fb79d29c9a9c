//! Opening and closing handles.

use std::fmt;

use super::device::Device;
use super::on::On;
use super::pool::Pool;
use super::queue::Queue;
use crate::base::{DevicePtr, Error, Misuse, Result, ShareHandle};
use crate::share::Exchange;

impl Device {
    pub(super) fn sharing(&self) -> &Exchange {
        &self.platform().0.sharing
    }

    /// Opens an exported block, from another process or this one. Later work on `queue` waits for
    /// the work that came before the export; the host does not. The block may be another device's,
    /// if this one can reach that as a peer.
    ///
    /// Opens are counted. Opening what is already open gives the same address, and neither asks
    /// the exporter nor maps anything.
    ///
    /// # Safety
    ///
    /// While this process writes the block, nobody else touches it, and while it reads, nobody
    /// writes. The export and the close are ordered for you; anything between is not.
    pub unsafe fn open(&self, queue: &Queue, handle: &ShareHandle) -> Result<Import> {
        // SAFETY: the caller's promises are the same.
        let ptr = unsafe { self.open_raw(queue, handle) }?;
        Ok(Import { ptr, size: handle.size(), queue: queue.clone() })
    }

    /// As [`open`](Self::open), for a block that the caller closes with
    /// [`close_raw`](Self::close_raw). With no queue, it blocks until the exporter's work is done.
    ///
    /// # Safety
    ///
    /// As for `open`.
    pub unsafe fn open_raw<'a>(
        &self,
        on: impl Into<On<'a>>,
        handle: &ShareHandle,
    ) -> Result<DevicePtr> {
        self.link().enter(|| {
            let site = on.into().site(self.timelines(), self.link())?;
            self.link().check_device(site.link())?;
            self.reach_own_block(handle)?;
            self.sharing().open(&site, handle)
        })
    }

    /// A block of this process keeps its address, so its pool is opened to this device instead.
    pub(super) fn reach_own_block(&self, handle: &ShareHandle) -> Result<()> {
        let owner = self.sharing().pool_of(handle).filter(|it| it.link.ordinal != self.ordinal());
        let Some(core) = owner else { return Ok(()) };
        Pool::new(self.platform().device(core.link.ordinal)?, core, false).allow_peer(self)
    }

    /// Undoes one open, after the work already on the queue. Does not wait. When every open is
    /// closed and that work is done, the exporter may reuse the block.
    ///
    /// # Safety
    ///
    /// No [`Import`] owns this open, and all work that relies on it is before this point on the
    /// queue.
    pub unsafe fn close_raw<'a>(&self, on: impl Into<On<'a>>, ptr: DevicePtr) -> Result<()> {
        let close = || self.sharing().close(&on.into().site(self.timelines(), self.link())?, ptr);
        self.link().enter(close).or_else(Error::unless_after_the_end)
    }
}

/// An open handle, which is closed in queue order when dropped.
///
/// Its methods run on its own queue. To use it on another as well, open the handle there too.
pub struct Import {
    /// Null once it has been closed or given away.
    ptr: DevicePtr,
    size: usize,
    queue: Queue,
}

impl Import {
    /// The block's address in this process.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The size that the block was asked for with, which is never 0.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The queue that its methods and its close are ordered on.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// The address of a range, for work that comes after the queue's earlier work.
    fn prepare(&self, offset: usize, len: usize) -> Result<DevicePtr> {
        Misuse::check_range(offset, len, self.size)?;
        self.queue.barrier().map(|()| self.ptr.offset(offset))
    }

    /// Sets every byte to `byte`.
    pub fn fill(&mut self, byte: u8) -> Result<()> {
        // SAFETY: the close comes after this work, and the opener answers for other processes.
        unsafe { self.queue.fill(self.prepare(0, self.size)?, byte, self.size) }
    }

    /// Copies `bytes` in at `offset`, and waits for that.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: as in `fill`, for a range inside the block.
        unsafe { self.queue.write_staged(self.prepare(offset, bytes.len())?, bytes) }
    }

    /// Copies out from `offset` into `bytes`, and waits for that. It is an error if the exporter
    /// ended before its work did.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `fill`, for a range inside the block.
        unsafe { self.queue.read_staged(self.prepare(offset, bytes.len())?, bytes) }?;
        self.queue.device().sharing().check(self.ptr)
    }

    /// Closes it as dropping does, but returns any error.
    pub fn close(mut self) -> Result<()> {
        // SAFETY: this open is ours, and its work is on its queue.
        unsafe { self.queue.device().close_raw(&self.queue, self.ptr) }?;
        self.ptr = DevicePtr::NULL;
        Ok(())
    }

    /// Gives up ownership. The block is then closed with [`Device::close_raw`].
    #[must_use = "the block stays open unless it is closed"]
    pub fn into_raw(mut self) -> DevicePtr {
        std::mem::take(&mut self.ptr)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.ptr.is_null() {
            return;
        }
        let device = self.queue.device();
        // SAFETY: this open is ours, and its work is on its queue.
        let Err(error) = (unsafe { device.close_raw(&self.queue, self.ptr) }) else { return };
        let link = device.link();
        link.enter_drop(|| {
            // With no fence of its own, it stays open until its device has been seen idle. A graph
            // could outlast that, so during a capture it stays open for good.
            if !link.is_capturing() {
                let idle = device.timelines().defer_device_fence(link);
                link.reports.note(device.sharing().close_after(self.ptr, [idle]));
            }
            Err(error)
        });
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Import({} bytes at {} on {:?})", self.size, self.ptr, self.queue.device())
    }
}
