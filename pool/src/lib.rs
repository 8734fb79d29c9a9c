//! All of streampool's policy, and the traits that a back end implements. Depend on the
//! `streampool` crate, which adds the back ends.

pub mod backend;
mod types;

pub use types::{Advice, Destination, DevicePtr, MemoryKind, Order};
