//! The HIP back end over HIP's functions on the simulator, which holds streams and checks calls.

use streampool::Platform;
use streampool::backend::RawQueue;
use streampool_hip_rig as rig;

use super::{Release, Rig};

struct HipOnSim(Platform);

pub fn open<const MAJOR: i32, const MINOR: i32>() -> Result<Box<dyn Rig>, String> {
    Ok(Box::new(HipOnSim(rig::platform::<MAJOR, MINOR>().map_err(|error| error.to_string())?)))
}

impl Rig for HipOnSim {
    fn platform(&self) -> &Platform {
        &self.0
    }

    fn hold(&self, device: usize, queue: RawQueue) -> Release {
        let hold = rig::sim().hold((device, queue));
        Box::new(|| drop(hold))
    }

    fn verdict(&self) -> Result<(), String> {
        rig::verdict()
    }
}
