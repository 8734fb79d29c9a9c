//! The synchronisation that the pool uses, in one place so that a model checker can replace it.

#[cfg(not(streampool_loom))]
mod barrier;
mod lock;
mod mutex;
#[cfg_attr(streampool_loom, path = "loom.rs")]
mod primitives;
mod table;

pub(crate) use std::sync::atomic::Ordering;
pub(crate) use std::sync::{Arc, OnceLock};

pub use barrier::prepare;
pub(crate) use lock::Guard;
pub use lock::Lock;
pub(crate) use mutex::Mutex;
pub(crate) use primitives::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, fence, wait_until};
pub(crate) use table::Table;
#[cfg(streampool_loom)]
pub(crate) use {lock::STREAK, primitives::barrier};
