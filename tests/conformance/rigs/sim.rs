//! The simulator, whose checker also sees races that a run's timing did not expose.

use streampool::Platform;
use streampool::backend::RawQueue;
use streampool::sim::{Sim, SimBuilder};

use super::{Release, Rig};

struct Simulated(Sim, Platform);

/// With CUDA's capabilities.
pub fn open() -> Result<Box<dyn Rig>, String> {
    build(Sim::builder())
}

/// With the least that a driver may offer.
pub fn open_minimal() -> Result<Box<dyn Rig>, String> {
    let builder = Sim::builder().stream_ids(false).default_streams(false).device_events(false);
    build(builder.late_fences(false).captures(false).hints(false))
}

fn build(builder: SimBuilder) -> Result<Box<dyn Rig>, String> {
    let sim = builder.devices(2).memory(4 << 30).build();
    let platform = sim.platform();
    Ok(Box::new(Simulated(sim, platform)))
}

impl Rig for Simulated {
    fn platform(&self) -> &Platform {
        &self.1
    }

    fn hold(&self, device: usize, queue: RawQueue) -> Release {
        let hold = self.0.hold((device, queue));
        Box::new(|| drop(hold))
    }

    fn verdict(&self) -> Result<(), String> {
        self.0.check().map_err(|violation| violation.to_string())
    }
}
