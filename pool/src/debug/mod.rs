//! The debugging modes: recording, checking and passing through.
//!
//! None costs the fast path anything. While one is in use, a [`Diversion`](crate::base::Diversion)
//! sends every call to the general path, which hands it to `watched.rs`.

mod checked;
mod leaks;
mod origin;
mod recording;
mod trace_file;
mod watched;

pub(crate) use checked::Checker;
pub(crate) use leaks::list_at_exit;
pub use origin::describe_origins_with;
pub(crate) use recording::{record_from_environment, with_recording};
pub use recording::{start_recording, stop_recording};
