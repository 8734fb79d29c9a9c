//! The synchronisation that the pool uses, in one place so that a model checker can replace it.

#[cfg(not(loom))]
mod barrier;
mod lock;
#[cfg(loom)]
mod models;
#[cfg_attr(loom, path = "models/primitives.rs")]
mod primitives;
mod table;

pub(crate) use std::sync::atomic::Ordering;
pub(crate) use std::sync::{Arc, OnceLock};

pub(crate) use barrier::prepare;
pub(crate) use lock::{Guard, Lock};
#[cfg(loom)]
use primitives::barrier;
pub(crate) use primitives::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, fence, wait_until};
pub(crate) use table::Table;
