//! All of streampool's policy, and the traits that a back end implements. Depend on the
//! `streampool` crate, which adds the back ends.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("streampool needs a 64-bit target");

pub mod backend;
mod debug;
mod device;
mod error;
mod fork;
mod graph;
mod heap;
mod hint;
#[doc(hidden)]
pub mod internal;
mod link;
mod native;
mod order;
mod platform;
mod pool;
mod queue;
mod settings;
mod share;
mod sync;
mod types;

pub use debug::{start_recording, stop_recording};
pub use device::Device;
pub use error::{Error, Misuse, OutOfMemory, Result};
pub use graph::{Capture, GraphMemory};
pub use hint::{Hint, Hinted, Reason, Warning};
pub use native::Native;
pub use platform::Platform;
pub use pool::{BlockInfo, Buffer, Pin, Pool, PoolBuilder, PoolId, Request, Stats};
pub use queue::{Event, On, Ownership, Queue, QueueOptions};
pub use settings::Backing;
pub use share::{Import, ShareError, ShareHandle};
pub use types::{Advice, Destination, DevicePtr, MemoryKind, Order};
