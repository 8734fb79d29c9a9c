//! streampool's CUDA back end, for Linux. It needs no toolkit to build, and finds the driver
//! (CUDA 12.2 or later) at run time.
//!
//! Each device works in its primary context, the one that the CUDA runtime uses, and retains it at
//! first use. Calls may come from any thread, and leave its current context as it was. A
//! [`RawQueue`](streampool_pool::backend::RawQueue) is a `CUstream` of that context; the null
//! stream is the legacy default stream.

mod capture;
mod context;
mod driver;
mod hints;
mod library;
mod memory;
mod natives;
mod pages;
mod status;

use std::sync::Arc;

use streampool_pool::backend::Driver;

use crate::driver::CudaDriver;
use crate::library::Library;

/// A driver for each GPU, or the reason why there is none.
pub fn drivers() -> Result<Vec<Arc<dyn Driver>>, &'static str> {
    let library = Library::get()?;
    if library.contexts.is_empty() {
        return Err("the NVIDIA driver has no device");
    }
    Ok(library
        .contexts
        .iter()
        .map(|context| Arc::new(CudaDriver { library, context }) as _)
        .collect())
}
