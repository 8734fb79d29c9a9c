//! A stream-ordered memory pool for accelerators.

pub use streampool_pool::*;
