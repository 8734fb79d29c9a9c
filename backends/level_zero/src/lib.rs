//! streampool's back end for Intel GPUs, through Level Zero 1.10 or later, on Linux. It needs no
//! SDK to build, and finds the loader at run time.
//!
//! A [`RawQueue`] is an immediate command list. Level Zero forbids two threads to append to one
//! list at once, and the pool may append to the lists that it made from any thread: put your own
//! commands on those through [`with_list`].

mod context;
mod descriptors;
mod discover;
mod driver;
mod hardware;
mod hints;
mod lists;
mod memory;
mod natives;
mod pages;
mod sharing;
mod signals;
mod status;
mod sys;

/// For streampool's own test driver. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::discover::drivers;

    pub mod sys {
        pub use crate::sys::*;
    }
}

use std::sync::OnceLock;

use streampool_pool::backend::RawQueue;
use streampool_pool::{Error, Ownership, Platform, Queue, Result};

use crate::discover::drivers;
use crate::driver::LevelZero;

const NAME: &str = "level-zero";

fn unavailable(reason: String) -> Error {
    Error::Unavailable { backend: NAME.into(), reason }
}

/// The GPUs of the first driver that has any, in one context that lasts for the process.
///
/// # Errors
///
/// [`Error::Unavailable`] if there is no loader or no GPU, or if either's software is too old.
pub fn platform() -> Result<Platform> {
    static PLATFORM: OnceLock<std::result::Result<Platform, String>> = OnceLock::new();
    // SAFETY: the devices share a context.
    let assemble = |drivers| unsafe { Platform::new(NAME, drivers) };
    let found = PLATFORM.get_or_init(|| drivers().map(assemble));
    found.clone().map_err(unavailable)
}

/// A platform in your own `ze_context_handle_t`, so that your lists can be wrapped and can use the
/// pool's memory. Its ordinals are positions in `devices`, which are `ze_device_handle_t`s.
///
/// Dropping the last handle to it, or to anything made from it, waits for its queues and events.
///
/// # Errors
///
/// [`Error::Unavailable`] if a handle is null or a device cannot be described. The context is then
/// still yours.
///
/// # Safety
///
/// The context must have these devices. If it is borrowed, it must outlive the platform and
/// everything made from that.
pub unsafe fn platform_in(
    context: usize,
    devices: &[usize],
    ownership: Ownership,
) -> Result<Platform> {
    // SAFETY: the caller's promise.
    let drivers = unsafe { discover::drivers_in(context, devices, ownership == Ownership::Owned) };
    // SAFETY: the devices share a context.
    Ok(unsafe { Platform::new(NAME, drivers.map_err(unavailable)?) })
}

/// Gives `append` the queue's command list, and keeps other threads off it meanwhile. `append` must
/// not call streampool or drop its buffers, which could wait for this very list.
///
/// # Errors
///
/// [`Error::Unsupported`] if the queue is of another back end.
pub fn with_list<T>(queue: &Queue, append: impl FnOnce(RawQueue) -> T) -> Result<T> {
    let device = queue.device();
    let Some(driver) = device.driver::<LevelZero>() else {
        return Err(Error::Unsupported(format!("{queue:?} is not a Level Zero queue")));
    };
    Ok(driver.append(queue.raw(), |_, _| append(queue.raw())))
}
