//! The driver's memory pools. They are all real, but the plain ones' blocks come from ours.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::driver::{self, ask};
use crate::gpu::{Gpu, lock};
use crate::status::{Outcome, status_of};
use crate::streams::forget_routes;
use crate::usage::Usage;

const PINNED: c_uint = 1;
const ON_DEVICE: c_int = 1;
const NO_ACCESS: c_int = 0;

const RELEASE_THRESHOLD: c_uint = 4;
const RESERVED: c_uint = 5;
const PEAK_RESERVED: c_uint = 6;
const USED: c_uint = 7;
const PEAK_USED: c_uint = 8;

/// `CUmemPoolProps`.
#[repr(C)]
pub struct PoolProperties {
    allocation: c_uint,
    handle_types: c_uint,
    location: c_int,
    device: c_int,
    _security: usize,
    /// A size limit, special uses, and whatever later drivers add.
    options: [u8; 64],
}

/// The pools that we serve, each with its `CUdevice`.
static SERVED: Mutex<BTreeMap<usize, (c_int, &'static Usage)>> = Mutex::new(BTreeMap::new());
static CONFIGURED: AtomicUsize = AtomicUsize::new(0);

/// How often a pool's attribute has been set through us, which shows that a library's calls arrive.
pub fn pools_configured() -> usize {
    CONFIGURED.load(Relaxed)
}

fn serve(pool: usize, device: c_int) -> &'static Usage {
    lock(&SERVED).entry(pool).or_insert_with(|| (device, Usage::new(pool))).1
}

fn served(pool: usize) -> Option<(c_int, &'static Usage)> {
    lock(&SERVED).get(&pool).copied()
}

/// The figures of `pool`, or else of the device's current pool, if we serve it on that device.
pub(crate) unsafe fn usage(gpu: &Gpu, pool: Option<usize>) -> Option<&'static Usage> {
    let pool = pool.or_else(|| ask(|to| driver::cuDeviceGetMemPool(to, gpu.handle)).ok())?;
    match served(pool) {
        Some((device, usage)) => (device == gpu.handle).then_some(usage),
        None => is_default(pool, gpu.handle).then(|| serve(pool, gpu.handle)),
    }
}

unsafe fn is_default(pool: usize, device: c_int) -> bool {
    ask(|to| driver::cuDeviceGetDefaultMemPool(to, device)) == Ok(pool)
}

pub(crate) unsafe fn create(pool: *mut usize, properties: *const PoolProperties) -> Outcome {
    driver::cuMemPoolCreate(pool, properties)?;
    let it = &*properties;
    if (it.allocation, it.handle_types, it.location, it.options) == (PINNED, 0, ON_DEVICE, [0; 64])
    {
        serve(*pool, it.device);
    }
    Ok(())
}

pub(crate) unsafe fn destroy(pool: usize) -> Outcome {
    // Held so that a new pool with the same handle is not the one to be removed.
    let mut all = lock(&SERVED);
    driver::cuMemPoolDestroy(pool)?;
    if let Some((_, usage)) = all.remove(&pool) {
        usage.with_figures(|figures| figures.trim(0));
    }
    forget_routes();
    Ok(())
}

pub(crate) unsafe fn attribute(pool: usize, attribute: c_uint, value: *mut c_void) -> Outcome {
    driver::cuMemPoolGetAttribute(pool, attribute, value)?;
    let Some((_, usage)) = served(pool).filter(|_| (RESERVED..=PEAK_USED).contains(&attribute))
    else {
        return Ok(());
    };
    let threshold =
        ask(|to: *mut usize| driver::cuMemPoolGetAttribute(pool, RELEASE_THRESHOLD, to.cast()))?;
    // The driver's own figure has what it was left to allocate.
    *value.cast::<usize>() += usage.with_figures(|figures| {
        // The driver would have done this at the last wait, which we do not see.
        figures.trim(threshold);
        match attribute {
            RESERVED => figures.reserved,
            PEAK_RESERVED => figures.peak_reserved,
            USED => figures.used,
            _ => figures.peak_used,
        }
    });
    Ok(())
}

pub(crate) unsafe fn set_attribute(pool: usize, attribute: c_uint, value: *mut c_void) -> Outcome {
    CONFIGURED.fetch_add(1, Relaxed);
    driver::cuMemPoolSetAttribute(pool, attribute, value)?;
    if let Some((_, usage)) = served(pool) {
        usage.with_figures(|figures| match attribute {
            PEAK_RESERVED => figures.peak_reserved = figures.reserved,
            PEAK_USED => figures.peak_used = figures.used,
            _ => {}
        });
    }
    Ok(())
}

/// Each entry of the list is a sort of location, its number, and the access that it gets.
pub(crate) unsafe fn set_access(pool: usize, list: *const [c_int; 3], count: usize) -> Outcome {
    driver::cuMemPoolSetAccess(pool, list, count)?;
    let devices = ask(|to| driver::cuDeviceGetCount(to))?;
    let default = || (0..devices).find(|&device| is_default(pool, device));
    let Some(owner) = served(pool).map(|(device, _)| device).or_else(default) else {
        return Ok(());
    };
    (0..count).try_for_each(|index| match *list.add(index) {
        [ON_DEVICE, peer, access] if peer != owner && access != NO_ACCESS => {
            Gpu::get(owner)?.open_to(Gpu::get(peer)?)
        }
        _ => Ok(()),
    })
}

pub(crate) unsafe fn trim(pool: usize, keep: usize) -> Outcome {
    driver::cuMemPoolTrimTo(pool, keep)?;
    let Some((device, usage)) = served(pool) else { return Ok(()) };
    let used = usage.with_figures(|figures| {
        figures.trim(keep);
        figures.used
    });
    let ours = &Gpu::get(device)?.pool;
    let others = ours.stats().used.saturating_sub(used);
    ours.trim(keep.saturating_add(others)).map(drop).map_err(status_of)
}
