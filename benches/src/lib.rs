//! Benchmarks of streampool beside its peers.
//!
//! A *contender* is an allocator with its settings, in a process of its own. A *case* is what it is
//! asked to do, and gives *figures*. Cases come in *parts*. Tables, bars and the chart are made
//! from the [`results`] alone.

pub mod cases;
pub mod contenders;
pub mod machine;
pub mod micro;
mod process;
mod programs;
pub mod report;
pub mod results;
pub mod rounds;
pub mod sharing;
pub mod traces;
