//! streampool's C interface. `include/streampool.h` is generated from these sources, and says what
//! every caller promises: each pointer is null or valid, and no handle is used once destroyed.
//!
//! Only that C interface is stable. The Rust paths and types here may change in any release.

#![allow(non_camel_case_types, reason = "types have the names that C sees")]
#![allow(clippy::missing_safety_doc, reason = "the header's rules hold for every function")]

// The header follows this order.
pub mod status;

pub mod device;

pub mod queue;

pub mod pool;

pub mod block;

pub mod event;

pub mod work;

pub mod inspect;

pub mod holders;

pub mod record;

pub mod hint;

pub mod hold;

pub mod growable;

pub mod sleep;

pub mod share;

pub mod native;

pub mod buffer;

pub mod adopt;

pub mod backend;

mod args;
mod fork;
mod lookup;

/// cbindgen:ignore
mod umf;
