//! streampool's C interface. `include/streampool.h` is generated from these sources, and says what
//! every caller promises: each pointer is null or valid, and no handle is used once destroyed.

#![allow(non_camel_case_types, reason = "types have the names that C sees")]
#![allow(clippy::missing_safety_doc, reason = "the header's rules hold for every function")]

// The header follows this order.
pub mod status;

pub mod device;

pub mod queue;

pub mod pool;

pub mod block;

mod args;
mod lookup;

/// cbindgen:ignore
mod umf;
