//! Making pools, and their limits.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;

use streampool::{DevicePtr, MemoryKind, Pool, PoolBuilder, Result};

use crate::args::{choose, cleared, give, lend, need, read_options, take, text};
use crate::device::streampool_device_t;
use crate::status::{Failure, Outcome, boundary, streampool_status_t};

/// Queue-ordered allocation of one kind of one device's memory.
pub struct streampool_pool_t {
    pub(crate) pool: Pool,
    pub(crate) device: &'static streampool_device_t,
    is_default: bool,
}

impl streampool_pool_t {
    pub(crate) fn new(device: &'static streampool_device_t, pool: Pool, is_default: bool) -> Self {
        Self { pool, device, is_default }
    }

    /// The pool that a caller gave, or for null, the default one for `device`'s own memory.
    #[inline(always)]
    pub(crate) fn or_default<'a>(
        pool: Option<&'a Self>,
        device: &'a streampool_device_t,
    ) -> Result<&'a Pool> {
        Ok(&pool.map_or_else(|| device.default_pool(MemoryKind::Device), Ok)?.pool)
    }
}

/// Where memory lives, and who can reach it.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum streampool_kind_t {
    /// On the device.
    STREAMPOOL_KIND_DEVICE = 0,
    /// Pinned on the host, and reachable from the device.
    STREAMPOOL_KIND_HOST = 1,
    /// Managed: the driver migrates it between host and device.
    STREAMPOOL_KIND_SHARED = 2,
}

pub(crate) const KINDS: [MemoryKind; 3] =
    [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];

#[inline]
pub(crate) fn kind_for_c(kind: MemoryKind) -> streampool_kind_t {
    match kind {
        MemoryKind::Host => streampool_kind_t::STREAMPOOL_KIND_HOST,
        MemoryKind::Shared => streampool_kind_t::STREAMPOOL_KIND_SHARED,
        _ => streampool_kind_t::STREAMPOOL_KIND_DEVICE,
    }
}

/// Gets the pool that everything using this copy of the library shares for one kind of a device's
/// memory. It is made on first use, with the settings in the `STREAMPOOL` environment variable,
/// and need not be destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_default_pool(
    device: Option<&streampool_device_t>,
    kind: MaybeUninit<streampool_kind_t>,
    pool: Option<&mut *mut streampool_pool_t>,
) -> streampool_status_t {
    boundary(|| {
        let pool = cleared(pool);
        need!(device, pool);
        *pool = lend(device.default_pool(choose(&kind, &KINDS, "kind")?)?);
        Ok(())
    })
}

/// The settings of a new pool. For device memory, what is not set here comes from the `STREAMPOOL`
/// environment variable.
#[repr(C)]
pub struct streampool_pool_options_t {
    /// The size of this struct.
    pub struct_size: usize,
    /// The kind of memory.
    pub kind: MaybeUninit<streampool_kind_t>,
    /// A hint that kernels never write the pool's memory. Fills and copies still may.
    pub read_only: bool,
    /// The most bytes that the pool ever holds. It overrides `settings`, unless it is 0.
    pub limit: usize,
    /// Null, or a list such as "initial_size=1GiB,backing=slabs". The names are alignment,
    /// backing, check, headroom, initial_size, limit, passthrough, pending_budget,
    /// release_threshold, shareable, slack and spill.
    pub settings: *const c_char,
    /// Null, or idle memory of the caller's to divide. The pool then never grows, and the memory
    /// must stay valid until the pool and its blocks are gone and their work is done.
    pub memory: *mut c_void,
    /// The bytes at `memory`.
    pub memory_size: usize,
    /// Null, or called with no lock held before a request of `size` bytes blocks the host or
    /// fails. If it returns true the request is tried again, while each call frees something.
    pub on_out_of_memory: Option<unsafe extern "C" fn(user: *mut c_void, size: usize) -> bool>,
    /// Passed to `on_out_of_memory`, on any thread.
    pub user: *mut c_void,
}

/// A builder with the caller's options.
pub(crate) unsafe fn builder(
    device: &streampool_device_t,
    options: *const streampool_pool_options_t,
) -> Outcome<PoolBuilder> {
    // SAFETY: the caller passes such a struct.
    let options = unsafe { read_options(options) }?;
    let kind = choose(&options.kind, &KINDS, "kind")?;
    let mut builder = Pool::builder(&device.device).kind(kind).read_only(options.read_only);
    device.has_own_pools.store(true, Ordering::Relaxed);
    if !options.settings.is_null() {
        // SAFETY: the caller passes a C string.
        builder = builder.settings(&unsafe { text(options.settings, "settings") }?)?;
    }
    if options.limit != 0 {
        builder = builder.limit(options.limit);
    }
    if !options.memory.is_null() {
        let memory = DevicePtr::from_ptr(options.memory);
        if device.device.pool_of(memory)?.is_some() {
            device.has_nested_pools.store(true, Ordering::Relaxed);
        }
        // SAFETY: the caller's promise.
        builder = unsafe { builder.over(memory, options.memory_size) };
    } else if options.memory_size != 0 {
        return Err(Failure::null("options->memory"));
    }
    if let Some(handler) = options.on_out_of_memory {
        let user = DevicePtr::from_ptr(options.user);
        // SAFETY: the caller's function takes its own pointer, on any thread.
        builder = builder.on_out_of_memory(move |o| unsafe { handler(user.as_ptr(), o.size) });
    }
    Ok(builder)
}

/// Makes a pool of the caller's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_pool_create(
    device: Option<&streampool_device_t>,
    options: *const streampool_pool_options_t,
    pool: Option<&mut *mut streampool_pool_t>,
) -> streampool_status_t {
    boundary(|| {
        let pool = cleared(pool);
        need!(device, pool);
        // SAFETY: the caller passes such a struct.
        let built = unsafe { builder(device, options) }?.build()?;
        *pool = give(streampool_pool_t::new(device.forever(), built, false));
        Ok(())
    })
}

/// Destroys a pool, and does not wait. Live blocks stay valid and can still be freed; memory goes
/// back to the driver as their frees complete. A default pool is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_pool_destroy(
    pool: *mut streampool_pool_t,
) -> streampool_status_t {
    // SAFETY: the handle is live, and all but default pools came from `give`.
    boundary(|| unsafe {
        match pool.as_ref() {
            Some(streampool_pool_t { is_default: true, .. }) => Ok(()),
            _ => take(pool, "pool").map(drop),
        }
    })
}

/// Returns completed frees to the driver until at most `keep` bytes are held, and says how many
/// bytes that was. It waits for no pending free, but a driver may wait to free a slab.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_pool_trim(
    pool: Option<&streampool_pool_t>,
    keep: usize,
    released: Option<&mut usize>,
) -> streampool_status_t {
    boundary(|| {
        need!(pool, released);
        *released = pool.pool.trim(keep)?;
        Ok(())
    })
}

/// Asks the driver which frees have finished, whoever synchronised with their work, so that the
/// pool's figures are up to date. Then applies the release threshold. It waits for nothing, so it
/// leaves slabs that the driver frees only after waiting for the device.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_pool_catch_up(
    pool: Option<&streampool_pool_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        Ok(pool.pool.catch_up()?)
    })
}

/// `SIZE_MAX` is no limit.
pub(crate) fn limit_from_c(limit: usize) -> Option<usize> {
    (limit != usize::MAX).then_some(limit)
}

/// Sets the limit, trimming if need be, or removes it with `SIZE_MAX`. If the pool still holds
/// more, that is an error and the old limit stays.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_pool_set_limit(
    pool: Option<&streampool_pool_t>,
    limit: usize,
) -> streampool_status_t {
    boundary(|| {
        need!(pool);
        Ok(pool.pool.set_limit(limit_from_c(limit))?)
    })
}

/// Lets `peer` reach all of the pool's memory, present and future. For a pool of device memory,
/// that includes the blocks that its device opens from other processes.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_pool_allow_peer(
    pool: Option<&streampool_pool_t>,
    peer: Option<&streampool_device_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(pool, peer);
        Ok(pool.pool.allow_peer(&peer.device)?)
    })
}
