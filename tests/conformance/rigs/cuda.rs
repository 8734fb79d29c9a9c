//! CUDA: a stream is held by a kernel that spins on a flag in pinned memory. When run by
//! `streampool-cuda-rig`, the driver is that test driver, and the stream itself waits for the flag.

use streampool::Platform;
use streampool::backend::RawQueue;

use super::{Release, Rig};
use crate::cuda::{self, Gpu};
use crate::fixture::Case;

struct Cuda(Platform);

pub fn open() -> Result<Box<dyn Rig>, String> {
    let platform = streampool::cuda::platform().map_err(|error| error.to_string())?;
    // Loading the kernels takes memory, and must not happen in the middle of a case.
    Gpu::get(0);
    Ok(Box::new(Cuda(platform)))
}

impl Rig for Cuda {
    fn platform(&self) -> &Platform {
        &self.0
    }

    fn hold(&self, device: usize, queue: RawQueue) -> Release {
        Gpu::get(device).spin(queue)
    }

    fn verdict(&self) -> Result<(), String> {
        streampool_cuda_rig::take_findings()
    }

    fn own_cases(&self) -> Vec<Case> {
        cuda::cases()
    }
}
