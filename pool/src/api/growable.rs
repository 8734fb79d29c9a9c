//! Blocks that grow and shrink in place.

use super::buffer::Buffer;
use super::calls::check_request;
use super::on::On;
use super::pool::Pool;
use super::queue::Queue;
use crate::base::{DevicePtr, Result, is_diverted};
use crate::pool::{Core, Request};

impl Pool {
    /// Makes a buffer of size 0 that can be [resized](Buffer::resize) up to `capacity`, with no copy
    /// and no change of address. The capacity takes only addresses. The pool must be on pages.
    pub fn alloc_growable(&self, queue: &Queue, capacity: usize) -> Result<Buffer> {
        Ok(self.own(Some(queue), self.alloc_growable_raw(queue, capacity)?, 0))
    }

    /// As [`alloc_growable`](Self::alloc_growable), for a block that the caller
    /// [resizes](Self::resize_raw) and [frees](Self::free_raw).
    pub fn alloc_growable_raw<'a>(
        &self,
        on: impl Into<On<'a>>,
        capacity: usize,
    ) -> Result<DevicePtr> {
        let (core, on) = (&self.core, on.into());
        core.enter(|| {
            check_request(core, on, Request::new(capacity))?;
            let site = on.site(&core.timelines, &core.link)?;
            core.alloc_growable(&site, capacity).inspect(|&ptr| _ = core.take_stack(&site, ptr))
        })
    }

    /// As [`Buffer::resize`], on any queue of the pool's device.
    ///
    /// # Safety
    ///
    /// No [`Buffer`] owns the block, and no other call on it is under way. The queue is ordered after
    /// the last resize, and is as [`free_raw`](Self::free_raw) asks for the bytes that go.
    pub unsafe fn resize_raw<'a>(
        &self,
        on: impl Into<On<'a>>,
        ptr: DevicePtr,
        size: usize,
    ) -> Result<()> {
        resize(&self.core, on.into(), ptr, size)
    }
}

pub(super) fn resize(core: &Core, on: On, ptr: DevicePtr, size: usize) -> Result<()> {
    core.enter(|| {
        on.device().map_or(Ok(()), |device| core.link.check_device(device.link()))?;
        let site = on.site(&core.timelines, &core.link)?;
        match is_diverted() {
            true => core.resize_watched(&site, ptr, size),
            false => core.resize(&site, ptr, size).map(drop),
        }?;
        core.reap_if_closed();
        Ok(())
    })
}
