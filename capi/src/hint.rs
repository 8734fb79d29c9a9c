//! Advice, prefetching, and the warnings for hints that were ignored.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use streampool::{Advice, Destination, Device, DevicePtr, Hint, Hinted, On, Reason, Warning};

use self::streampool_reason_t::*;
use crate::args::{choose, need, size_at, write_struct};
use crate::device::streampool_device_t;
use crate::queue::streampool_queue_t;
use crate::status::{boundary, c_text, streampool_status_t};

/// Hints about shared memory, with Unified Runtime's meanings and values. Join them with `|`.
#[repr(i32)]
pub enum streampool_advice_t {
    /// Clears all earlier advice.
    STREAMPOOL_ADVICE_DEFAULT = 1 << 0,
    /// Mostly read, so each reader may keep a copy.
    STREAMPOOL_ADVICE_SET_READ_MOSTLY = 1 << 1,
    /// Undoes `SET_READ_MOSTLY`.
    STREAMPOOL_ADVICE_CLEAR_READ_MOSTLY = 1 << 2,
    /// Best kept on the queue's device.
    STREAMPOOL_ADVICE_SET_PREFERRED_LOCATION = 1 << 3,
    /// Undoes `SET_PREFERRED_LOCATION`.
    STREAMPOOL_ADVICE_CLEAR_PREFERRED_LOCATION = 1 << 4,
    /// Mostly accessed without atomics.
    STREAMPOOL_ADVICE_SET_NON_ATOMIC_MOSTLY = 1 << 5,
    /// Undoes `SET_NON_ATOMIC_MOSTLY`.
    STREAMPOOL_ADVICE_CLEAR_NON_ATOMIC_MOSTLY = 1 << 6,
    /// Best cached.
    STREAMPOOL_ADVICE_BIAS_CACHED = 1 << 7,
    /// Best not cached.
    STREAMPOOL_ADVICE_BIAS_UNCACHED = 1 << 8,
    /// The queue's device will access it, so keep it mapped there.
    STREAMPOOL_ADVICE_SET_ACCESSED_BY_DEVICE = 1 << 9,
    /// Undoes `SET_ACCESSED_BY_DEVICE`.
    STREAMPOOL_ADVICE_CLEAR_ACCESSED_BY_DEVICE = 1 << 10,
    /// The host will access it, so keep it mapped there.
    STREAMPOOL_ADVICE_SET_ACCESSED_BY_HOST = 1 << 11,
    /// Undoes `SET_ACCESSED_BY_HOST`.
    STREAMPOOL_ADVICE_CLEAR_ACCESSED_BY_HOST = 1 << 12,
    /// Best kept on the host.
    STREAMPOOL_ADVICE_SET_PREFERRED_LOCATION_HOST = 1 << 13,
    /// Undoes `SET_PREFERRED_LOCATION_HOST`.
    STREAMPOOL_ADVICE_CLEAR_PREFERRED_LOCATION_HOST = 1 << 14,
    /// Needs to be coherent only at synchronisation points.
    STREAMPOOL_ADVICE_SET_NON_COHERENT_MEMORY = 1 << 15,
    /// Undoes `SET_NON_COHERENT_MEMORY`.
    STREAMPOOL_ADVICE_CLEAR_NON_COHERENT_MEMORY = 1 << 16,
}

/// Where a prefetch moves shared memory.
#[repr(i32)]
pub enum streampool_destination_t {
    /// The queue's device.
    STREAMPOOL_TO_DEVICE = 0,
    /// The host.
    STREAMPOOL_TO_HOST = 1,
}

/// Why a hint was ignored. Later versions may add reasons.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum streampool_reason_t {
    /// It was not: there is no warning.
    STREAMPOOL_REASON_NONE = 0,
    /// The memory is of another kind, or is unknown to the driver.
    STREAMPOOL_REASON_NOT_SHARED = 1,
    /// The vendor's interface has no such hint.
    STREAMPOOL_REASON_BACKEND = 2,
    /// The device lacks a capability.
    STREAMPOOL_REASON_DEVICE = 3,
    /// Each page of the range also holds other blocks, which the advice would reach.
    STREAMPOOL_REASON_SHARED_PAGE = 4,
    /// The queue is capturing a graph.
    STREAMPOOL_REASON_CAPTURING = 5,
}

/// An adapter-specific warning: a hint that had no effect.
#[repr(C)]
pub struct streampool_warning_t {
    /// The size of this struct, which the caller of a hint sets.
    pub struct_size: usize,
    /// Why the hint was ignored, if it was.
    pub reason: streampool_reason_t,
    /// The flags of the advice that were not applied, or 0 for a prefetch.
    pub ignored_advice: u32,
    /// Which back end ignored what, and what to do instead.
    pub message: [c_char; 512],
}

fn warning_for_c(warning: Option<&Warning>) -> streampool_warning_t {
    let reason = match warning.map(|warning| warning.reason) {
        None => STREAMPOOL_REASON_NONE,
        Some(Reason::NotShared(_)) => STREAMPOOL_REASON_NOT_SHARED,
        Some(Reason::Device(_)) => STREAMPOOL_REASON_DEVICE,
        Some(Reason::SharedPage) => STREAMPOOL_REASON_SHARED_PAGE,
        Some(Reason::Capturing) => STREAMPOOL_REASON_CAPTURING,
        Some(_) => STREAMPOOL_REASON_BACKEND,
    };
    let ignored_advice = match warning.map(|warning| warning.ignored) {
        Some(Hint::Advice(advice)) => advice.bits(),
        _ => 0,
    };
    let message = c_text(&warning.map(Warning::to_string).unwrap_or_default());
    let struct_size = size_of::<streampool_warning_t>();
    streampool_warning_t { struct_size, reason, ignored_advice, message }
}

unsafe fn hint(
    queue: Option<&streampool_queue_t>,
    warning: *mut streampool_warning_t,
    give: impl FnOnce(&Device, On) -> crate::status::Outcome<Hinted>,
) -> streampool_status_t {
    // SAFETY: the caller passes such a struct. It is checked before the hint takes effect.
    boundary(|| unsafe {
        need!(queue);
        size_at(warning, "warning")?;
        let hinted = give(&queue.device.device, queue.on())?;
        write_struct(warning, "warning", warning_for_c(hinted.warning.as_ref()))
    })
}

/// Advises the driver about `size` bytes of shared memory, a pool's or anyone's. `advice` is made
/// of `streampool_advice_t` flags. Those that cannot be applied are a success with a warning, and
/// the others still are applied. A pool's block loses its advice when it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_advise(
    queue: Option<&streampool_queue_t>,
    ptr: *const c_void,
    size: usize,
    advice: u32,
    warning: *mut streampool_warning_t,
) -> streampool_status_t {
    let (ptr, advice) = (DevicePtr::from_ptr(ptr), Advice::from_bits_retain(advice));
    // SAFETY: the caller keeps the memory allocated, and passes such a struct.
    unsafe { hint(queue, warning, |device, on| Ok(device.advise(on, ptr, size, advice, &[])?)) }
}

/// Enqueues moving `size` bytes of shared memory, a pool's or anyone's. If they cannot be moved,
/// that is a success with a warning.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_prefetch(
    queue: Option<&streampool_queue_t>,
    ptr: *const c_void,
    size: usize,
    to: MaybeUninit<streampool_destination_t>,
    warning: *mut streampool_warning_t,
) -> streampool_status_t {
    // SAFETY: the caller keeps the memory allocated, and passes such a struct.
    unsafe {
        hint(queue, warning, |device, on| {
            let to = choose(&to, &[Destination::Device, Destination::Host], "to")?;
            Ok(device.prefetch(on, DevicePtr::from_ptr(ptr), size, to, &[])?)
        })
    }
}

/// Also sends the warnings of `device`'s back end to `handler`, on any thread and with no lock
/// held. It hears of each flag or direction once for each reason and device. It replaces the last
/// handler, and null removes that; a call that another thread has begun may still reach it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_on_warning(
    device: Option<&streampool_device_t>,
    handler: Option<unsafe extern "C" fn(user: *mut c_void, warning: *const streampool_warning_t)>,
    user: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        device.check_process()?;
        let user = DevicePtr::from_ptr(user);
        device.device.platform().on_warning(move |warning| {
            let Some(handler) = handler else { return };
            // SAFETY: the caller's function takes its own pointer, on any thread.
            unsafe { handler(user.as_ptr(), &warning_for_c(Some(warning))) }
        });
        Ok(())
    })
}

/// Sets whether, on `device`'s back end, a hint that would give a warning does nothing and fails
/// with `STREAMPOOL_ADAPTER_SPECIFIC`. The default is `strict` in `STREAMPOOL`, or else false.
#[unsafe(no_mangle)]
pub extern "C" fn streampool_set_strict(
    device: Option<&streampool_device_t>,
    strict: bool,
) -> streampool_status_t {
    boundary(|| {
        need!(device);
        device.check_process()?;
        device.device.platform().set_strict(strict);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_has_every_advice_flag_with_its_value() {
        for (name, flag) in Advice::all().iter_names() {
            let line = format!("STREAMPOOL_ADVICE_{name} = (1 << {}),", flag.bits().ilog2());
            assert!(include_str!("../include/streampool.h").contains(&line), "{line}");
        }
    }
}
