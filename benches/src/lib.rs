//! Benchmarks of streampool beside its peers.
//!
//! A *case* is what is timed, a *contender* is an allocator that can run cases, and a *section*
//! runs cases on contenders and writes tables and bars into the report.

pub mod calls;
pub mod cases;
pub mod contender;
mod cuda;
pub mod library;
pub mod machine;
pub mod peers;
pub mod report;
pub mod sharing;
pub mod traces;
