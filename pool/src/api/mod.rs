//! The public types, which put the layers below together. Each call passes the entry guard here.

mod buffer;
mod builder;
mod calls;
mod device;
mod event;
mod export;
mod graph;
mod hints;
mod import;
mod internals;
mod lease;
mod located;
mod native;
mod on;
mod pin;
mod platform;
mod pool;
mod private;
mod queue;
mod staged;

pub use buffer::Buffer;
pub use builder::PoolBuilder;
pub use device::Device;
pub use event::Event;
pub use graph::{Capture, GraphMemory};
pub use hints::Hinted;
pub use import::Import;
pub use internals::{DeviceInternals, PoolInternals};
pub use native::Native;
pub use on::On;
pub use pin::Pin;
pub use platform::Platform;
pub use pool::{BlockInfo, Pool};
pub use private::{PrivateId, PrivatePools, Supplier};
pub use queue::{Ownership, Queue, QueueOptions};
