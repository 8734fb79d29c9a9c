//! What a context's end and its peers mean for its blocks.

use std::ffi::{c_int, c_uint};

use streampool_pool::Backing;
use streampool_pool::internal::DeviceInternals;

use crate::blocks::Block;
use crate::gpu::Gpu;
use crate::status::{NOT_SUPPORTED, Outcome, say, status_of};
use crate::{driver, ipc, plain, streams};

/// Pages take no notice of the driver's call.
pub(crate) unsafe fn enable_peer(owner: usize, flags: c_uint) -> Outcome {
    driver::cuCtxEnablePeerAccess(owner, flags)?;
    match Gpu::current()? {
        Some((peer, _)) => Gpu::of(owner)?.open_to(peer),
        None => Ok(()),
    }
}

/// Frees what would have gone with `context`. Stream-ordered blocks belong to none.
unsafe fn empty(context: usize) -> Outcome {
    ipc::close_all(context)?;
    let mut own = Block::all().into_iter().filter(|block| block.context() == Some(context));
    own.try_for_each(|block| plain::wait_and_free(block))
}

pub(crate) unsafe fn destroy(context: usize) -> Outcome {
    // The driver refuses to destroy a primary context. Any other goes even if it has failed.
    let is_primary = Gpu::started().any(|gpu| gpu.primary == context);
    let emptied = if is_primary { Ok(()) } else { empty(context) };
    driver::cuCtxDestroy_v2(context).and(emptied)
}

/// Gives up all that the reset of a device will destroy: its streams, events and slabs.
pub(crate) unsafe fn reset(device: c_int) -> Outcome {
    let Some(gpu) = Gpu::started().find(|gpu| gpu.handle == device) else { return Ok(()) };
    gpu.revive()?;
    empty(gpu.primary)?;
    gpu.device.synchronize().map_err(status_of)?;
    for pool in gpu.pools() {
        pool.trim(0).map_err(status_of)?;
        if pool.backing() == Backing::Slabs && pool.stats().reserved != 0 {
            say(format_args!("the device was not reset, since live blocks on slabs would be lost"));
            return Err(NOT_SUPPORTED);
        }
    }
    streams::forget_all(gpu);
    gpu.device.destroy_events().map_err(status_of)?;
    gpu.note_reset();
    Ok(())
}
