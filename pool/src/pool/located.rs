//! Finding what a pointer points into, whoever allocated it.

use std::ops::Range;

use super::core::Core;
use super::lease::{Lease, Origin};
use crate::backend::ForeignBlock;
use crate::hint::host_page;
use crate::link::Link;
use crate::order::Fence;
use crate::sync::Arc;
use crate::{Buffer, Device, DevicePtr, Hint, MemoryKind, Misuse, Ownership, Queue, Result};

/// A pool's live block, or another allocation of the driver's.
pub(crate) struct Located {
    base: DevicePtr,
    /// As asked for.
    size: usize,
    pub kind: MemoryKind,
    device: Device,
    /// Its pool, and the bytes that advice on it may cover there.
    pool: Option<(Arc<Core>, Range<usize>)>,
}

impl Device {
    /// What holds `ptr`, on any device of the platform. A pool's free memory is an error.
    pub(crate) fn locate(&self, ptr: DevicePtr) -> Result<Option<Located>> {
        if ptr.is_null() {
            return Err(Misuse::UnknownHandle { what: "allocation", raw: 0 }.into());
        }
        for device in self.platform().devices() {
            // Newest first, since a pool may divide a block of an older one.
            for core in device.state().registry.all().into_iter().rev() {
                let block = match core.locate(ptr, None) {
                    Err(Misuse::ForeignPointer(_)) => continue,
                    found => found?.2,
                };
                let (base, size, kind) = (DevicePtr::new(block.addr), block.requested(), core.kind);
                let own = core.advisable(&block);
                let pool = Some((core, own));
                return Ok(Some(Located { base, size, kind, device, pool }));
            }
        }
        if self.link().driver.natives().is_none() {
            return Ok(None);
        }
        let Some(block) = self.natives()?.query(ptr)? else { return Ok(None) };
        let ForeignBlock { base, size, kind, device } = block;
        Ok(Some(Located { base, size, kind, device: self.platform().device(device)?, pool: None }))
    }
}

impl Located {
    pub fn check_range(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        Ok(Misuse::check_range(ptr.addr() - self.base.addr(), len, self.size)?)
    }

    /// What advice about `range` is to cover: in a pool, no page that another block may lie on.
    pub fn own_pages(&self, range: Range<usize>) -> Range<usize> {
        let Some((_, own)) = &self.pool else { return range };
        let page = host_page();
        own.start.max(range.start / page * page)..own.end.min(range.end.next_multiple_of(page))
    }

    /// Tells its pool of a hint on `link`'s device, which has been applied once `done` is complete.
    pub fn note_hint(&self, link: &Arc<Link>, hint: Hint, done: Option<Fence>) -> Result<()> {
        self.pool.iter().try_for_each(|(core, _)| core.note_hint(self.base, link, hint, done))
    }

    pub fn into_buffer(
        self,
        ptr: DevicePtr,
        ownership: Ownership,
        queue: Option<&Queue>,
    ) -> Result<Buffer> {
        if ownership == Ownership::Owned && ptr != self.base {
            return Err(Misuse::InteriorPointer { ptr, base: self.base }.into());
        }
        self.check_range(ptr, 1)?;
        let Self { base, size, kind, device, pool } = self;
        let origin = match (pool, ownership) {
            (Some((core, _)), Ownership::Owned) => Origin::Pool(core),
            (Some((core, _)), Ownership::Borrowed) => Origin::Lent(core),
            (None, _) => {
                let block = ForeignBlock::new(base, size, kind, device.ordinal());
                Origin::Foreign { block, ownership, users: Default::default() }
            }
        };
        let (lease, len) = (Lease { origin, device }, base.addr() + size - ptr.addr());
        Ok(Buffer::new(Arc::new(lease), queue.cloned(), ptr, len))
    }
}
