//! The `streampool` command. Its interface is its flags, JSON and exit statuses: what is public in
//! Rust is for streampool's own benchmarks, tests and wheel, and may change in any release.

#![doc(hidden)]

mod command;
mod doctor;
pub mod replay;
mod report;
pub mod stress;
mod top;
pub mod trace;

use command::size;
pub use command::{run, run_from};
