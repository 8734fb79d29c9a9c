//! Replacements for the CUDA driver's allocation calls, and for those whose answers depend on them.
//! They serve `streampool exec` and JAX, and may change in any release.
//!
//! [`with_calls`] lists them. Each one answers as the driver would have, and passes on whatever is
//! not the pool's, bad arguments included, so that the errors are the driver's own.

#![doc(hidden)]
#![allow(non_snake_case, reason = "functions have the driver's names")]
#![allow(
    unsafe_op_in_unsafe_fn,
    clippy::missing_safety_doc,
    reason = "each unsafe function has the rules that `cuda.h` or `dlfcn.h` gives for its call"
)]

mod blocks;
mod calls;
mod captures;
mod contexts;
mod driver;
mod gpu;
mod ipc;
mod libraries;
mod loader;
mod lookup;
mod mempools;
mod ordered;
mod plain;
mod pointers;
mod room;
mod status;
mod streams;
mod usage;

pub use ipc::IpcHandle;
pub use loader::{is_preloaded, prepare, remembered};
pub use lookup::{dlsym, own_replacement, replacement, warn_if_nothing_was_caught};
pub use mempools::{PoolProperties, pools_configured};
pub use ordered::attribute_ordered_blocks;
