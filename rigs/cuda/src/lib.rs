//! A stand-in for NVIDIA's `libcuda.so.1` over the simulator, and ways to run programs on it.
//!
//! Its rules come from `cuda.h` and from measurements of NVIDIA's driver. A call that breaks one
//! gets the driver's status, and is also a *finding*, which fails the run. It runs no kernels.
//!
//! Each process has simulated GPUs of its own. Only exported memory is common to several.

mod driver;
mod findings;
mod run;
mod switches;

pub use findings::take_findings;
pub use run::{Run, is_active, run_test};
pub use switches::HELP as SWITCHES;
