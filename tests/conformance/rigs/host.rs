//! The host: a queue is held by a closure that waits on a channel.

use std::sync::mpsc;

use streampool::backend::RawQueue;
use streampool::{Platform, host};

use super::{Release, Rig};

struct Host(Platform);

pub fn open() -> Result<Box<dyn Rig>, String> {
    let platform = host::Options::new().devices(2).memory(4 << 30).platform();
    Ok(Box::new(Host(platform.map_err(|error| error.to_string())?)))
}

impl Rig for Host {
    fn platform(&self) -> &Platform {
        &self.0
    }

    fn hold(&self, device: usize, queue: RawQueue) -> Release {
        let (open, gate) = mpsc::channel::<()>();
        let device = self.0.device(device).unwrap();
        // SAFETY: the suite passes live queues.
        unsafe { host::launch_bare(&device, queue, move || gate.recv()) }.unwrap();
        Box::new(|| drop(open))
    }
}
