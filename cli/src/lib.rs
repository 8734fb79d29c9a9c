//! The `streampool` command, and the parts of it that benchmarks reuse.

pub mod trace;
