//! streampool's CUDA back end, for Linux. It needs no toolkit to build, and finds the driver
//! (CUDA 12.2 or later) at run time.
//!
//! Each device works in its primary context, the one that the CUDA runtime uses, and retains it at
//! first use. Calls may come from any thread, and leave its current context as it was. A
//! [`RawQueue`](streampool_pool::backend::RawQueue) is a `CUstream` of that context or of one of
//! its green contexts; the null stream is the primary context's legacy default stream.
//!
//! Device memory comes as pages or slabs, and pinned and managed memory as slabs. CUDA ends any
//! graph capture in error when the whole device is synchronised or fenced, as it is by a free with
//! no queue; announce captures if another thread may do that.

mod capture;
mod context;
mod driver;
mod functions;
mod gate;
mod hints;
mod host;
mod library;
mod memory;
mod natives;
mod nvml;
mod pages;
mod pinned;
mod sharing;
mod status;

use std::sync::{Arc, OnceLock};

use streampool_pool::{Error, Platform, Result};

use crate::driver::CudaDriver;
use crate::library::Library;

/// The process's NVIDIA GPUs, by CUDA ordinal. The first call starts the driver, but makes no
/// context.
///
/// # Errors
///
/// [`Error::Unavailable`] if there is no driver, if it is too old, or if it has no device.
pub fn platform() -> Result<Platform> {
    static PLATFORM: OnceLock<Platform> = OnceLock::new();
    let library = Library::get()
        .map_err(|reason| Error::Unavailable { backend: "cuda".into(), reason: reason.into() })?;
    let drivers =
        library.contexts.iter().map(|context| Arc::new(CudaDriver { library, context }) as _);
    // SAFETY: one driver serves every device.
    Ok(PLATFORM.get_or_init(|| unsafe { Platform::new("cuda", drivers.collect()) }).clone())
}
