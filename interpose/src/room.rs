//! Making the pool's free memory count as free.

use streampool_pool::internal::PoolInternals;

use crate::driver;
use crate::gpu::Gpu;
use crate::status::{OUT_OF_MEMORY, Outcome, status_of};

/// A limit shows as the size of the device, so that a program that fills what it finds keeps to it.
pub(crate) unsafe fn info(free: *mut usize, total: *mut usize) -> Outcome {
    let current = Gpu::current()?;
    driver::cuMemGetInfo_v2(free, total)?;
    let Some((gpu, _)) = current else { return Ok(()) };
    let (stats, limit) = (gpu.pool.stats(), gpu.pool.limit().unwrap_or(usize::MAX));
    let live = stats.used.saturating_sub(stats.asleep + stats.spilled).min(stats.reserved);
    if let Some(free) = free.as_mut() {
        *free = (*free + stats.reserved - live).min(limit.saturating_sub(live));
    }
    if let Some(total) = total.as_mut() {
        *total = limit.min(*total);
    }
    Ok(())
}

/// Makes a call in which the driver takes memory for itself, and again if the pools had some free.
#[inline]
pub(crate) fn making_room(call: impl Fn() -> Outcome) -> Outcome {
    match call() {
        Err(OUT_OF_MEMORY) => {
            let mut pools = Gpu::started().flat_map(Gpu::pools);
            pools.try_for_each(PoolInternals::empty_cache).map_err(status_of)?;
            call()
        }
        outcome => outcome,
    }
}
