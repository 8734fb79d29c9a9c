//! Making handles for other processes.

use super::device::Device;
use super::on::On;
use super::pool::Pool;
use crate::base::{DevicePtr, Result, ShareError, ShareHandle};
use crate::pool::Core;
use crate::share::{is_open, naming};

impl Pool {
    /// Makes a handle that opens the block at `ptr`, in this process or another. Importers' work
    /// comes after the work now on the queue. Does not wait.
    ///
    /// The handle lasts until it is [withdrawn](Self::withdraw) or the block is freed. A block
    /// that is freed while open stays out of use until every importer has closed it.
    ///
    /// # Safety
    ///
    /// No [`Buffer`](crate::Buffer) owns the block, or it lends out no reference to its bytes from
    /// now on. The queue is ordered after the allocation.
    pub unsafe fn export_raw<'a>(
        &self,
        on: impl Into<On<'a>>,
        ptr: DevicePtr,
    ) -> Result<ShareHandle> {
        self.device().export(&self.core, on.into(), ptr)
    }

    /// Makes one of this pool's handles stale. Those who have it open keep the block.
    pub fn withdraw(&self, handle: &ShareHandle) -> Result<()> {
        let withdrawn = self.core.enter(|| Ok(self.core.heap().spaces.loans.withdraw(handle)))?;
        if withdrawn { Ok(()) } else { Err(ShareError::Stale.into()) }
    }

    /// Whether a handle's block is open anywhere, or work from before a close has yet to finish.
    /// Once it is not, what importers wrote can be read.
    ///
    /// It is an error if an importer went away without closing the block.
    pub fn is_open(&self, handle: &ShareHandle) -> Result<bool> {
        self.core.enter(|| is_open(&self.core, handle))
    }
}

impl Device {
    pub(super) fn export(&self, core: &Core, on: On, ptr: DevicePtr) -> Result<ShareHandle> {
        core.enter(|| {
            core.check_exportable(ptr)?;
            self.sharing().export(core, &on.site(&core.timelines, &core.link)?, ptr)
        })
    }
}

impl ShareHandle {
    /// Whether `device` is the block's, whatever its ordinal is in this process. Its peers can open
    /// the handle too.
    pub fn is_for(&self, device: &Device) -> bool {
        self.has_device_of(&naming(device.link()))
    }
}
