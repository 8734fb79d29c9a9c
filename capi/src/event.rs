//! Events, and allocations and frees with wait lists.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use streampool::{DevicePtr, Event, Native};

use crate::args::{cleared, give, need, take};
use crate::block::{request_from_c, streampool_request_t};
use crate::device::streampool_device_t;
use crate::lookup::pool_of;
use crate::pool::streampool_pool_t;
use crate::queue::{ownership_from_c, streampool_ownership_t, streampool_queue_t};
use crate::status::{Failure, Outcome, boundary, streampool_status_t};

/// A point in a queue's work, which the host and other queues can wait for.
pub struct streampool_event_t(pub(crate) Event);

/// Makes an event that finishes after all work now on the queue.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_event_record(
    queue: Option<&streampool_queue_t>,
    event: Option<&mut *mut streampool_event_t>,
) -> streampool_status_t {
    boundary(|| {
        let event = cleared(event);
        need!(queue, event);
        *event = give(streampool_event_t(queue.on().record()?));
        Ok(())
    })
}

/// Wraps a vendor's event that has been recorded. It must outlive the handle and the waits for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_event_wrap(
    device: Option<&streampool_device_t>,
    native: *mut c_void,
    ownership: MaybeUninit<streampool_ownership_t>,
    event: Option<&mut *mut streampool_event_t>,
) -> streampool_status_t {
    boundary(|| {
        let (event, native) = (cleared(event), std::ptr::NonNull::new(native));
        need!(device, native, event);
        let (device, ownership) = (&device.device, ownership_from_c(&ownership)?);
        let native = Native::new(device.platform().name(), native.expose_provenance().get());
        // SAFETY: the caller's promises.
        *event = give(streampool_event_t(unsafe { device.wrap_event(native, ownership) }?));
        Ok(())
    })
}

/// Destroys an event, finished or not. Waits for it stay in force.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_event_destroy(
    event: *mut streampool_event_t,
) -> streampool_status_t {
    // SAFETY: the handle came from `give`.
    boundary(|| unsafe { take(event, "event") }.map(drop))
}

/// Gets the vendor's handle, which stays the event's: wait for it or query it, but never record it.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_event_native(
    event: Option<&streampool_event_t>,
    native: Option<&mut *mut c_void>,
) -> streampool_status_t {
    boundary(|| {
        let native = cleared(native);
        need!(event, native);
        *native = std::ptr::with_exposed_provenance_mut(event.0.native()?.raw());
        Ok(())
    })
}

/// Says whether the work before an event has finished. Does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_event_is_complete(
    event: Option<&streampool_event_t>,
    complete: Option<&mut bool>,
) -> streampool_status_t {
    boundary(|| {
        need!(event, complete);
        *complete = event.0.is_complete()?;
        Ok(())
    })
}

/// Blocks until the work before an event has finished.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_event_synchronize(
    event: Option<&streampool_event_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(event);
        Ok(event.0.synchronize()?)
    })
}

/// Makes later work on the queue wait for an event. The pool remembers it, and lets this queue
/// reuse what was freed before the event.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_queue_wait(
    queue: Option<&streampool_queue_t>,
    event: Option<&streampool_event_t>,
) -> streampool_status_t {
    boundary(|| {
        need!(queue, event);
        Ok(queue.on().wait(&event.0)?)
    })
}

unsafe fn wait_list(wait: *const *mut streampool_event_t, count: usize) -> Outcome<Vec<Event>> {
    if wait.is_null() && count != 0 {
        return Err(Failure::null("wait"));
    }
    // SAFETY: the caller passes that many handles, each null or live.
    let event = |at| match unsafe { (*wait.add(at)).as_ref() } {
        Some(event) => Ok(event.0.clone()),
        None => Err(Failure::null(&format!("wait[{at}]"))),
    };
    (0..count).map(event).collect()
}

/// As `streampool_alloc_with`, after making the queue wait for `count` events. `wait` may be null
/// if there are none. The new event finishes when the block is ready for other queues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_alloc_after(
    pool: Option<&streampool_pool_t>,
    queue: Option<&streampool_queue_t>,
    request: *const streampool_request_t,
    wait: *const *mut streampool_event_t,
    count: usize,
    ptr: Option<&mut *mut c_void>,
    event: *mut *mut streampool_event_t,
) -> streampool_status_t {
    boundary(|| {
        // SAFETY: the caller passes such a list. It is read first, as `event` may point into it.
        let (wait, event) = unsafe { (wait_list(wait, count), event.as_mut()) };
        let (ptr, event) = (cleared(ptr), cleared(event));
        need!(queue, ptr, event);
        let pool = streampool_pool_t::or_default(pool, queue.device)?;
        // SAFETY: the caller passes such a struct.
        let request = unsafe { request_from_c(request) }?;
        let (block, ready) = pool.alloc_raw_after(queue.on(), request, &wait?)?;
        (*ptr, *event) = (block.as_ptr(), give(streampool_event_t(ready)));
        Ok(())
    })
}

/// As `streampool_free`, after making the queue wait for `count` events. `wait` may be null if
/// there are none. The new event finishes when the queue has passed the free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_free_after(
    queue: Option<&streampool_queue_t>,
    ptr: *mut c_void,
    wait: *const *mut streampool_event_t,
    count: usize,
    event: *mut *mut streampool_event_t,
) -> streampool_status_t {
    boundary(|| {
        // SAFETY: the caller passes such a list. It is read first, as `event` may point into it.
        let (wait, event) = unsafe { (wait_list(wait, count), event.as_mut()) };
        let event = cleared(event);
        need!(queue, event);
        let (wait, ptr, on) = (wait?, DevicePtr::from_ptr(ptr), queue.on());
        let passed = if ptr.is_null() {
            wait.iter().try_for_each(|event| on.wait(event))?;
            on.record()?
        } else {
            // SAFETY: the caller keeps a free's promises.
            unsafe { pool_of(queue.device, ptr)?.free_raw_after(on, ptr, &wait) }?
        };
        *event = give(streampool_event_t(passed));
        Ok(())
    })
}
