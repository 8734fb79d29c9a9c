//! A pool's inside: its lanes over its heap, and what a request tries when memory is short.

mod advised;
mod alloc;
mod bare;
mod blocks;
mod core;
mod free;
mod isolated;
mod lane;
mod miss;
mod reclaim;
mod registry;
mod request;
mod stats;
mod threshold;
mod work;

pub(crate) use advised::Advised;
pub(crate) use core::{ArenaBytes, Core, OutOfMemoryHandler, Watcher};
pub(crate) use registry::Registry;
pub use request::Request;
pub(crate) use request::{LARGEST_CLASS, SMALL, Shape};
pub use stats::Stats;
