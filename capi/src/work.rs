//! Putting work on a registered queue, in the same way on every back end.

use std::ffi::c_void;

use streampool::backend::RawQueue;
use streampool::{Backend, DevicePtr, Queue};

use crate::args::need;
use crate::queue::streampool_queue_t;
use crate::status::{Failure, boundary, streampool_status_t};

/// Runs `work` unless there are no bytes, in which case the named pointers may be null.
fn on_bytes(
    queue: Option<&streampool_queue_t>,
    size: usize,
    pointers: &[(&str, *const c_void)],
    work: impl FnOnce(&Queue) -> streampool::Result<()>,
) -> streampool_status_t {
    boundary(|| {
        need!(queue);
        let queue = queue.registered()?;
        match pointers.iter().find(|(_, ptr)| ptr.is_null()) {
            _ if size == 0 => Ok(()),
            _ if size > isize::MAX as usize => Err(Failure::invalid("`size` is too large")),
            Some((name, _)) => Err(Failure::null(name)),
            None => Ok(work(queue)?),
        }
    })
}

/// Enqueues setting `size` bytes to `byte`, on a registered queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_fill(
    queue: Option<&streampool_queue_t>,
    dst: *mut c_void,
    byte: u8,
    size: usize,
) -> streampool_status_t {
    // SAFETY: the caller vouches for the range.
    on_bytes(queue, size, &[("dst", dst)], |queue| unsafe {
        queue.fill(DevicePtr::from_ptr(dst), byte, size)
    })
}

/// Enqueues a copy between ranges that do not overlap, on a registered queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_copy(
    queue: Option<&streampool_queue_t>,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> streampool_status_t {
    // SAFETY: the caller vouches for the ranges.
    on_bytes(queue, size, &[("dst", dst), ("src", src)], |queue| unsafe {
        queue.copy(DevicePtr::from_ptr(dst), DevicePtr::from_ptr(src), size)
    })
}

/// Copies from the host's own memory in the order of a registered queue, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_write(
    queue: Option<&streampool_queue_t>,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> streampool_status_t {
    // SAFETY: the caller vouches for the ranges.
    on_bytes(queue, size, &[("dst", dst), ("src", src)], |queue| unsafe {
        queue.write(DevicePtr::from_ptr(dst), std::slice::from_raw_parts(src.cast(), size))
    })
}

/// Copies to the host's own memory in the order of a registered queue, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_read(
    queue: Option<&streampool_queue_t>,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> streampool_status_t {
    // SAFETY: the caller vouches for the ranges.
    on_bytes(queue, size, &[("dst", dst), ("src", src)], |queue| unsafe {
        queue.read(DevicePtr::from_ptr(src), std::slice::from_raw_parts_mut(dst.cast(), size))
    })
}

/// Enqueues `kernel(user)` on a registered queue of the host back end. It may allocate and free,
/// but must not wait for its own queue or for later work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_host_launch(
    queue: Option<&streampool_queue_t>,
    kernel: Option<unsafe extern "C" fn(user: *mut c_void)>,
    user: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(queue, kernel);
        let user = DevicePtr::from_ptr(user);
        // SAFETY: the caller's function takes its own pointer, on any thread.
        streampool::host::launch(queue.registered()?, move || unsafe { kernel(user.as_ptr()) })?;
        Ok(())
    })
}

/// Calls `submit` at once with a registered queue's native handle. Level Zero forbids concurrent
/// appends, so this is how to put work on a list that streampool made: other threads are kept off
/// it meanwhile. `submit` must not call streampool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn streampool_queue_submit(
    queue: Option<&streampool_queue_t>,
    submit: Option<unsafe extern "C" fn(user: *mut c_void, stream: *mut c_void)>,
    user: *mut c_void,
) -> streampool_status_t {
    boundary(|| {
        need!(queue, submit);
        queue.device.check_process()?;
        let queue = queue.registered()?;
        // SAFETY: the caller's function takes its own pointer and a live queue.
        let call = |raw: RawQueue| unsafe { submit(user, DevicePtr::new(raw.0).as_ptr()) };
        match queue.device().platform().name().parse() {
            Ok(Backend::LevelZero) => streampool::level_zero::with_list(queue, call)?,
            _ => call(queue.raw()),
        }
        Ok(())
    })
}
