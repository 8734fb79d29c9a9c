//! What a back end implements: calls and status codes, and no policy.
//!
//! A [`Driver`] is one device's queues and events. A [`Provider`] supplies one kind of its memory
//! in coarse pieces. [`Pages`], [`Captures`], [`Hints`], [`Natives`] and [`Sharing`] are optional.
//!
//! Every method may be called from any thread, with any driver context current or none. None may
//! panic, call back into the pool, or wait for the device unless its documentation says so.

mod driver;
mod host_memory;
mod link;
mod optional;
mod provider;
mod sharing;

pub use driver::{
    DefaultQueue, DeviceInfo, Driver, Fencing, Identity, QueueInfo, RawEvent, RawQueue,
};
pub(crate) use link::{Link, Reports, count_call, counting_calls};
pub use optional::{Captures, ForeignBlock, Hints, Lack, Natives};
pub(crate) use provider::DEFAULT_ALIGNMENT;
pub use provider::{MemoryInfo, MemorySpec, Pages, Provider, RawPage};
pub use sharing::{Extent, GateOpener, Parcel, Sharing};

pub use crate::base::{DriverError, DriverErrorKind, DriverResult};
