//! Finding the pool of a pointer.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use streampool::{DevicePtr, Error, Misuse, Pool};

use crate::device::streampool_device_t;
use crate::status::{Failure, Outcome, STREAMPOOL_FOREIGN_POINTER};

struct Found {
    device: &'static streampool_device_t,
    pool: Pool,
}

thread_local! {
    /// A thread mostly stays with one pool. This handle does not keep it open.
    static LAST: Cell<Option<Box<Found>>> = const { Cell::new(None) };
}

/// The pool of `ptr` on `device`, or else on another device of its back end.
pub(crate) fn pool_of(device: &streampool_device_t, ptr: DevicePtr) -> Outcome<Pool> {
    let others = device.siblings().iter().filter(|&other| !std::ptr::eq(other, device));
    for device in std::iter::once(device).chain(others) {
        if let Some(pool) = device.device.pool_of(ptr)? {
            return Ok(pool);
        }
    }
    let backend = device.device.platform().name();
    let message = format_args!("{ptr} is in no pool of the {backend} back end");
    Err(Failure::new(STREAMPOOL_FOREIGN_POINTER, message))
}

/// Runs `call` on the pool of `ptr`. It may first be run on another pool, which it must leave
/// unchanged and call the pointer foreign to.
#[inline(always)]
pub(crate) fn with_pool_of(
    device: &'static streampool_device_t,
    ptr: DevicePtr,
    call: impl Fn(&Pool) -> streampool::Result<()>,
) -> Outcome {
    // The entry is out of its cell during the call, whose callbacks may come here again.
    let tried = LAST.try_with(|cell| {
        let last = cell.take()?;
        let applies =
            std::ptr::eq(last.device, device) && !device.has_nested_pools.load(Ordering::Relaxed);
        let result = applies.then(|| call(&last.pool));
        cell.set(Some(last));
        result
    });
    match tried {
        Ok(Some(Ok(()))) => Ok(()),
        Ok(Some(Err(error))) if !is_elsewhere(&error) => Err(error.into()),
        _ => search(device, ptr, &call),
    }
}

/// A destroyed pool may know the address as free, while a later pool has handed it out.
fn is_elsewhere(error: &Error) -> bool {
    matches!(error, Error::Misuse(Misuse::ForeignPointer(_) | Misuse::DoubleFree(_)))
}

#[cold]
fn search(
    device: &'static streampool_device_t,
    ptr: DevicePtr,
    call: &dyn Fn(&Pool) -> streampool::Result<()>,
) -> Outcome {
    let pool = pool_of(device, ptr)?;
    call(&pool)?;
    if *pool.device() == device.device {
        // A thread that is exiting has nowhere to remember it, which only costs time.
        _ = LAST.try_with(|last| last.set(Some(Box::new(Found { device, pool }))));
    }
    Ok(())
}
