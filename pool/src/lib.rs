//! All of streampool's policy, and the traits that a back end implements. Depend on the
//! `streampool` crate, which adds the back ends.
//!
//! Each folder is a layer, which imports only from those below it. `docs/architecture.md` lists
//! them, and defines the words that they use.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("streampool needs a 64-bit target");

mod api;
pub mod backend;
mod base;
mod cache;
mod debug;
mod hint;
#[doc(hidden)]
pub mod internal;
#[cfg(streampool_loom)]
mod models;
mod order;
mod placement;
mod pool;
mod share;
mod space;
mod store;
mod sync;
mod top;

pub use api::{
    BlockInfo, Buffer, Capture, Device, Event, GraphMemory, Hinted, Import, Native, On, Ownership,
    Pin, Platform, Pool, PoolBuilder, Queue, QueueOptions, SleepOptions, TagGuard, WakeOptions,
    sleep, tag, wake,
};
pub use base::{
    Advice, Backing, Destination, DevicePtr, Error, Hint, Holder, Holders, MemoryKind, Misuse,
    Order, OutOfMemory, PoolId, Reason, Result, ShareError, ShareHandle, Warning,
};
pub use debug::{start_recording, stop_recording};
pub use pool::{Request, Slept, Stats, TagStats, holders};
