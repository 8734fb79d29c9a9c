//! Finding the pool of a pointer.

use std::cell::RefCell;
use std::sync::atomic::Ordering;

use streampool::{DevicePtr, Error, MemoryKind, Misuse, Pool, Result};

use crate::device::streampool_device_t;

struct Found {
    device: &'static streampool_device_t,
    pool: Pool,
}

thread_local! {
    /// A thread mostly stays with one pool. This handle does not keep it open.
    static LAST: RefCell<Option<Found>> = const { RefCell::new(None) };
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
    let mut failure = None;
    let done = LAST.try_with(
        #[inline(always)]
        |last| match &*last.borrow() {
            Some(last)
                if std::ptr::eq(last.device, device)
                    && !device.has_nested_pools.load(Ordering::Relaxed) =>
            {
                call(&last.pool).map_err(|error| failure = Some(error)).is_ok()
            }
            _ => false,
        },
    );
    if done == Ok(true) {
        return Ok(());
    }
    failure.map_or(Ok(()), unless_elsewhere)?;
    search(device, ptr, &call)
}

/// Does nothing in a thread that is exiting, or in a callback of a call on the last pool.
fn remember(found: Found) {
    // The former one is dropped after the borrow, since that may run callbacks too.
    _ = LAST.try_with(|last| last.try_borrow_mut().map(|mut last| last.replace(found)));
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
        remember(Found { device, pool });
    }
    Ok(())
}
