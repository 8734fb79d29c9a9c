//! Sharing blocks between processes.

use std::ffi::c_void;

use streampool::{DevicePtr, Error, Pool, Result, ShareError, ShareHandle};

use crate::args::{cleared, lend, need, size_at, write_struct};
use crate::block::unless_too_late;
use crate::device::{devices, streampool_device_t};
use crate::lookup::pool_of;
use crate::pool::{kind_for_c, streampool_kind_t, streampool_pool_t};
use crate::queue::streampool_queue_t;
use crate::status::{boundary, streampool_status_t};

/// Names an exported block. Send its bytes to another process of this machine in any way.
#[repr(C)]
pub struct streampool_share_handle_t {
    /// Opaque.
    pub bytes: [u8; 80],
}

impl streampool_share_handle_t {
    fn checked(&self) -> Result<ShareHandle> {
        Ok(ShareHandle::from_bytes(&self.bytes)?)
    }
}

/// The device of a handle's block, if this process has it.
fn device_of(handle: &ShareHandle) -> Result<Option<&'static streampool_device_t>> {
    let all = match handle.backend().parse().and_then(devices) {
        Err(Error::Setting { .. } | Error::Unavailable { .. }) => &[],
        found => found?,
    };
    Ok(all.iter().find(|device| handle.is_for(&device.device)))
}

/// The pool that a caller gave, or for null, the default one of the handle's device and kind.
fn exporting<'a>(pool: Option<&'a streampool_pool_t>, handle: &ShareHandle) -> Result<&'a Pool> {
    let default = || device_of(handle)?.ok_or(ShareError::Stale)?.default_pool(handle.kind());
    Ok(&pool.map_or_else(default, Ok)?.pool)
}

/// Exports the block that starts at `ptr`, of a pool that is `shareable`. Whoever opens it is
/// ordered after the work now on `queue`. Does not wait. Its free withdraws the handle, and its
/// memory is not reused until every importer has closed it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_share_export(
    queue: Option<&streampool_queue_t>,
    ptr: *mut c_void,
    handle: Option<&mut streampool_share_handle_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(queue, handle);
        let ptr = DevicePtr::from_ptr(ptr);
        // SAFETY: the caller's block is live, and its queue is ordered after the allocation.
        let exported = unsafe { pool_of(queue.device, ptr)?.export_raw(queue.on(), ptr) }?;
        handle.bytes = *exported.as_bytes();
        Ok(())
    })
}

/// Makes a handle of this pool stale. Those who have it open keep it. A null `pool` is the default
/// one of the handle's device and kind.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_share_withdraw(
    pool: Option<&streampool_pool_t>,
    handle: Option<&streampool_share_handle_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(handle);
        let handle = handle.checked()?;
        Ok(exporting(pool, &handle)?.withdraw(&handle)?)
    })
}

/// Says whether anyone has a handle of this pool open. `pool` may be null, as for a withdrawal.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_share_is_open(
    pool: Option<&streampool_pool_t>,
    handle: Option<&streampool_share_handle_t>,
    open: Option<&mut bool>,
) -> streampool_status_t {
    boundary(|| {
        need!(handle, open);
        let handle = handle.checked()?;
        *open = exporting(pool, &handle)?.is_open(&handle)?;
        Ok(())
    })
}

/// What a handle says about its block.
#[repr(C)]
pub struct streampool_share_info_t {
    /// The size of this struct, which the caller sets.
    pub struct_size: usize,
    /// The size that the block was asked for with.
    pub size: usize,
    /// The block's device, whatever its ordinal is here, or null if this process lacks it.
    pub device: *mut streampool_device_t,
    /// Where the block lives.
    pub kind: streampool_kind_t,
}

/// Checks and describes a handle. It starts the handle's back end, but does not ask the exporter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_share_info(
    handle: Option<&streampool_share_handle_t>,
    info: *mut streampool_share_info_t,
) -> streampool_status_t {
    // SAFETY: the caller passes such a struct.
    boundary(|| unsafe {
        need!(handle);
        size_at(info, "info")?;
        let handle = handle.checked()?;
        let ours = streampool_share_info_t {
            struct_size: 0,
            size: handle.size(),
            device: device_of(&handle)?.map_or(std::ptr::null_mut(), lend),
            kind: kind_for_c(handle.kind()),
        };
        write_struct(info, "info", ours)
    })
}

/// Opens an exported block on the queue's device, which is the block's or can reach it as a peer.
/// Later work on `queue` waits for the work before the export; with no queue, the host waits. Opens
/// are counted, and give the same address. Only the export and the close are ordered between the
/// processes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_share_open(
    queue: Option<&streampool_queue_t>,
    handle: Option<&streampool_share_handle_t>,
    ptr: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let ptr = cleared(ptr);
        need!(queue, handle, ptr);
        // SAFETY: the caller orders its own use of the block.
        *ptr = unsafe { queue.device.device.open_raw(queue.on(), &handle.checked()?) }?.as_ptr();
        Ok(())
    })
}

/// Undoes one open, after the work already on `queue`. Does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_share_close(
    queue: Option<&streampool_queue_t>,
    ptr: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(queue);
        // SAFETY: all the caller's work on the block is before this point on the queue.
        let closed = unsafe { queue.device.device.close_raw(queue.on(), DevicePtr::from_ptr(ptr)) };
        Ok(unless_too_late(closed)?)
    })
}
