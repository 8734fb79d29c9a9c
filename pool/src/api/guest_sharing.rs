//! Sharing for a guest that orders each hand-over and counts who has a block, as PyTorch does.

use std::ops::Range;

use super::device::Device;
use super::pool::Pool;
use crate::base::{DevicePtr, Result, ShareHandle};

/// What a guest sends to another process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GuestExport {
    /// Bytes for [`open_for_guest`]. They are the same each time for one block.
    Handle(Vec<u8>),
    /// The slab that holds the block. The guest sends the driver's own handle for it, which a
    /// process opens without streampool.
    Slab(Range<usize>),
}

/// The bytes in a [`GuestExport::Handle`].
pub const GUEST_HANDLE_LEN: usize = ShareHandle::LEN + 48;

/// Exports the block at `ptr` with no driver call, and with no order between the processes.
///
/// # Safety
///
/// No [`Buffer`](crate::Buffer) lends out a reference to the block's bytes from now on.
pub unsafe fn export_for_guest(pool: &Pool, ptr: DevicePtr) -> Result<GuestExport> {
    let core = &pool.core;
    core.enter(|| {
        core.check_exportable(ptr)?;
        let block = core.locate_start(ptr, None)?.2;
        let (home, paged) = core.heap().spaces.home_of(&(block.addr..block.addr + 1), false);
        match paged {
            true => pool.device().sharing().export_unordered(core, ptr).map(GuestExport::Handle),
            false => Ok(GuestExport::Slab(home)),
        }
    })
}

/// Opens a [`GuestExport::Handle`]. Where its pages are still mapped from earlier blocks, that takes
/// no driver call and no answer from the exporter. [`Device::close_raw`] closes it.
///
/// # Safety
///
/// The guest orders all work on the block, and the exporter does not free it before the close.
pub unsafe fn open_for_guest(device: &Device, bytes: &[u8]) -> Result<DevicePtr> {
    device.link().enter(|| {
        let handle = ShareHandle::from_bytes(&bytes[..bytes.len().min(ShareHandle::LEN)])?;
        device.reach_own_block(&handle)?;
        device.sharing().open_unordered(device.link(), bytes)
    })
}
