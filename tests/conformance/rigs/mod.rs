//! What the suite needs from each back end, beyond the back end itself.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "hip")]
mod hip;
mod hip_sim;
mod host;
#[cfg(feature = "level-zero")]
mod level_zero;
#[cfg(feature = "opencl")]
mod opencl;
mod sim;

use streampool::Platform;
use streampool::backend::RawQueue;

use crate::fixture::Case;

/// Makes a rig, or says why the back end cannot run here. Called once for each case.
pub type Open = fn() -> Result<Box<dyn Rig>, String>;

/// Lets a held queue go on. May be called from any thread.
pub type Release = Box<dyn FnOnce() + Send>;

/// Every back end, by the command's name for it.
pub const ALL: &[(&str, Open)] = &[
    ("host", host::open),
    ("sim", sim::open),
    ("sim-minimal", sim::open_minimal),
    #[cfg(feature = "cuda")]
    ("cuda", cuda::open),
    #[cfg(feature = "hip")]
    ("hip", hip::open),
    ("hip6-sim", hip_sim::open::<6, 3>),
    ("hip7-sim", hip_sim::open::<7, 1>),
    #[cfg(feature = "level-zero")]
    ("level-zero", level_zero::open),
    #[cfg(feature = "opencl")]
    ("opencl", opencl::open),
];

/// Native queues, fills and copies go through the back end's own `Driver`.
pub trait Rig: Send + Sync {
    /// Cases run on device 0. A few use device 1 too, if there is one.
    fn platform(&self) -> &Platform;

    /// Puts work on a queue that does not finish until it is released, behind the pool's back.
    /// The handle may be a default queue's, and may be destroyed before the release.
    fn hold(&self, device: usize, queue: RawQueue) -> Release;

    /// Reports whatever the rig saw go wrong during a case, once the devices are idle.
    fn verdict(&self) -> Result<(), String> {
        Ok(())
    }

    /// Cases that only this back end can run.
    fn own_cases(&self) -> Vec<Case> {
        Vec::new()
    }
}
