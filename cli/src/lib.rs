//! The `streampool` command, and the parts of it that benchmarks reuse.

mod command;
pub mod replay;
mod report;
pub mod stress;
pub mod trace;

pub use command::run;
