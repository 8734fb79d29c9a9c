//! A pool's inside: its lanes over its heap, and what a request tries when memory is short.

mod advised;
mod alloc;
mod backups;
mod bare;
mod closing;
mod core;
mod free;
mod growable;
mod holders;
mod importers;
mod isolated;
mod miss;
mod pressure;
mod private;
mod quick;
mod reclaim;
mod registry;
mod request;
mod sleep;
mod spill;
mod stats;
mod tagged;
mod threshold;
mod wake;
mod work;

pub(crate) use core::{Core, OutOfMemoryHandler, Watcher};
pub use holders::holders;
pub(crate) use pressure::Attempt;
pub(crate) use private::PrivateSpace;
pub(crate) use registry::Registry;
pub use request::Request;
pub use sleep::Slept;
pub(crate) use sleep::{Selection, sleep};
pub use stats::Stats;
pub use tagged::TagStats;
pub(crate) use wake::wake;
