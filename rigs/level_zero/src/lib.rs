//! A Level Zero driver over the simulator, behind the real loader and its validation layer.
//!
//! It is stricter than a real driver: whatever the specification leaves undefined is a finding.
//! `.ci/rigs/level-zero` installs what it needs.

mod driver;
mod intel;
mod process;

pub use driver::{Config, Log, Rig};
pub use intel::run_on_intel;
pub use process::{Report, headers, run, run_in_child, under_rig};
