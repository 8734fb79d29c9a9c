//! Finding what a pointer points into, whoever allocated it.

use super::buffer::Buffer;
use super::device::Device;
use super::lease::{Lease, Origin};
use super::queue::{Ownership, Queue};
use crate::backend::ForeignBlock;
use crate::base::{BiasedArc, DevicePtr, Misuse, Result};
use crate::hint::HintTarget;

/// A pool's live block, or another allocation of the driver's.
pub(crate) struct Located {
    pub target: HintTarget,
    /// As asked for.
    size: usize,
    device: Device,
}

impl Device {
    /// What holds `ptr`, on any device of the platform. A pool's free memory is an error.
    pub(crate) fn locate(&self, ptr: DevicePtr) -> Result<Option<Located>> {
        if ptr.is_null() {
            return Err(Misuse::UnknownHandle { what: "allocation", raw: 0 }.into());
        }
        for device in self.platform().devices() {
            for core in device.state().registry.at(ptr) {
                let block = match core.locate(ptr, None) {
                    Err(Misuse::ForeignPointer(_)) => continue,
                    found => found?.2,
                };
                let (base, size, kind) = (DevicePtr::new(block.addr), block.requested(), core.kind);
                let own = core.advisable(&block);
                let pool = Some((core, own));
                return Ok(Some(Located { target: HintTarget { base, kind, pool }, size, device }));
            }
        }
        if self.link().driver.natives().is_none() {
            return Ok(None);
        }
        let Some(block) = self.natives()?.query(ptr)? else { return Ok(None) };
        let ForeignBlock { base, size, kind, device } = block;
        Ok(Some(Located {
            target: HintTarget { base, kind, pool: None },
            size,
            device: self.platform().device(device)?,
        }))
    }
}

impl Located {
    pub fn check_range(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        Ok(Misuse::check_range(ptr.addr() - self.target.base.addr(), len, self.size)?)
    }

    pub fn into_buffer(
        self,
        ptr: DevicePtr,
        ownership: Ownership,
        queue: Option<&Queue>,
    ) -> Result<Buffer> {
        if ownership == Ownership::Owned && ptr != self.target.base {
            return Err(Misuse::InteriorPointer { ptr, base: self.target.base }.into());
        }
        self.check_range(ptr, 1)?;
        let Self { target: HintTarget { base, kind, pool }, size, device } = self;
        let origin = match (pool, ownership) {
            (Some((core, _)), Ownership::Owned) => Origin::Pool(core),
            (Some((core, _)), Ownership::Borrowed) => Origin::Lent(core),
            (None, _) => {
                let block = ForeignBlock::new(base, size, kind, device.ordinal());
                Origin::Foreign { block, ownership, users: Default::default() }
            }
        };
        let (lease, len) = (Lease { origin, device }, base.addr() + size - ptr.addr());
        Ok(Buffer::new(BiasedArc::new(lease), queue.cloned(), ptr, len))
    }
}
