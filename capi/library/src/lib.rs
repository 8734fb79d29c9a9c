//! Links the C interface into `libstreampool.so` and `libstreampool.a`.

pub use streampool_capi::*;
