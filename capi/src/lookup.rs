//! Finding the pool of a pointer.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use streampool::{DevicePtr, Error, MemoryKind, Misuse, Pool, Result};

use crate::device::streampool_device_t;

struct Found {
    device: &'static streampool_device_t,
    pool: Pool,
}

thread_local! {
    /// A thread mostly stays with one pool. This handle does not keep it open.
    static LAST: Cell<Option<Box<Found>>> = const { Cell::new(None) };
}

/// The pool of `ptr` on `device`, or else on another device of its back end.
pub(crate) fn pool_of(device: &streampool_device_t, ptr: DevicePtr) -> Result<Pool> {
    let others = device.siblings().iter().filter(|&other| !std::ptr::eq(other, device));
    let mut devices = std::iter::once(device).chain(others);
    let found = devices.find_map(|device| device.device.pool_of(ptr).transpose());
    found.unwrap_or(Err(Misuse::ForeignPointer(ptr).into()))
}

/// Runs `call` on the pool of `ptr`, unless that is null. It may first be run on another pool,
/// which it must leave unchanged.
#[inline(always)]
pub(crate) fn with_pool_of(
    device: &'static streampool_device_t,
    ptr: DevicePtr,
    call: impl Fn(&Pool) -> Result<()>,
) -> Result<()> {
    // Most programs have only this pool, and so need not reach for the thread's storage.
    if !device.has_own_pools.load(Ordering::Relaxed)
        && let Some(default) = device.made_default_pool(MemoryKind::Device)
    {
        match call(&default.pool) {
            Ok(()) => return Ok(()),
            Err(error) => unless_elsewhere(error)?,
        }
    }
    with_last_pool(device, ptr, call)
}

#[inline(never)]
fn with_last_pool(
    device: &'static streampool_device_t,
    ptr: DevicePtr,
    call: impl Fn(&Pool) -> Result<()>,
) -> Result<()> {
    // The entry is out of its cell during the call, whose callbacks may come here again.
    if let Ok(Some(last)) = LAST.try_with(Cell::take)
        && std::ptr::eq(last.device, device)
        && !device.has_nested_pools.load(Ordering::Relaxed)
    {
        let result = call(&last.pool);
        remember(last);
        match result {
            Ok(()) => return Ok(()),
            Err(error) => unless_elsewhere(error)?,
        }
    }
    search(device, ptr, &call)
}

#[inline]
fn remember(found: Box<Found>) {
    // A thread that is exiting has nowhere to remember it, which only costs time.
    _ = LAST.try_with(|last| last.set(Some(found)));
}

/// Passes on an error, unless the block may be in another pool. A destroyed pool may know the
/// address as free, while a later pool has handed it out.
#[cold]
fn unless_elsewhere(error: Error) -> Result<()> {
    match error {
        Error::Misuse(Misuse::ForeignPointer(_) | Misuse::DoubleFree(_)) => Ok(()),
        other => Err(other),
    }
}

#[cold]
fn search(
    device: &'static streampool_device_t,
    ptr: DevicePtr,
    call: &dyn Fn(&Pool) -> Result<()>,
) -> Result<()> {
    if ptr.is_null() {
        return Ok(());
    }
    let pool = pool_of(device, ptr)?;
    call(&pool)?;
    if *pool.device() == device.device {
        remember(Box::new(Found { device, pool }));
    }
    Ok(())
}
