//! Cases that need CUDA itself, and the calls that a CUDA user would make.

mod graphs;
mod hints;
mod process;
mod registration;
mod sys;

pub use self::sys::Gpu;
use crate::fixture::Case;

pub fn cases() -> Vec<Case> {
    process::all()
        .into_iter()
        .chain(graphs::all())
        .chain(hints::all())
        .chain(registration::all())
        .collect()
}

/// Must be the first thing that `main` does.
pub fn prepare_process() {
    // By default streams share eight hardware queues, and a held one would hold up others.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    process::run_if_child();
    registration::run_if_child();
}
