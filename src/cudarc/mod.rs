//! Pooled memory for [cudarc] programs.
//!
//! A [`PooledStream`] stands in for an `Arc<CudaStream>`, and its [`PooledSlice`]s for
//! `CudaSlice`s, as kernel arguments and in copies. Dropping one frees it to the pool in stream
//! order, never to the driver.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use streampool::cudarc::PooledStream;
//!
//! let stream = PooledStream::new(CudaContext::new(0)?.default_stream())?;
//! let input = stream.clone_htod(&[1.0f32, 2.0, 3.0])?;
//! let mut output = stream.alloc_zeros::<f32>(4)?;
//! stream.memcpy_dtod(&input, &mut output.slice_mut(1..))?;
//! drop(input); // takes effect after the copy
//! assert_eq!(stream.clone_dtoh(&output)?, [0.0, 1.0, 2.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Other streams
//!
//! A slice's free waits for every copy and library call that took it, on any stream or thread,
//! whether or not cudarc tracks events. If that stream was not
//! [declared](PooledSlice::record_use), the free waits for all work then on the device.
//!
//! cudarc does not tell an argument which stream launches it. So a launch on another stream is
//! covered as for a `CudaSlice`: by cudarc's events, which remember the last writer and the last
//! reader. With tracking off, or with readers on several streams, declare the stream.

mod block;
mod slice;
mod stream;

pub use self::slice::{PooledSlice, PooledView, PooledViewMut};
pub use self::stream::PooledStream;
use crate::Error;
use crate::backend::{DriverError, DriverErrorKind};

/// Translates a failure of cudarc's `call`.
fn failed(call: &'static str) -> impl Fn(::cudarc::driver::DriverError) -> Error {
    use ::cudarc::driver::sys::CUresult;
    move |error| {
        let kind = match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => DriverErrorKind::OutOfMemory,
            CUresult::CUDA_ERROR_DEINITIALIZED => DriverErrorKind::ShutDown,
            _ => DriverErrorKind::Other,
        };
        DriverError::new(kind, call, error.0 as i64, format!("{:?}", error.0)).into()
    }
}
