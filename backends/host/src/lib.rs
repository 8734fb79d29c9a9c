//! streampool's host back end, for Linux: real memory, and real asynchronous queues on worker
//! threads. It needs no driver, and has the same rules as a GPU. Its kernels are closures:
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # use streampool_pool::MemoryKind;
//! # use streampool_host as host;
//! let device = host::platform()?.device(0)?;
//! let queue = device.create_queue()?;
//! let mut buffer = device.default_pool(MemoryKind::Device)?.alloc(&queue, 100)?;
//! buffer.fill(2)?;
//! let sum = host::launch_with(&queue, [&mut buffer], |[bytes]| bytes.iter().sum::<u8>())?;
//! drop(buffer); // takes effect after the closure
//! assert_eq!(sum.join().unwrap(), 200);
//! # Ok(())
//! # }
//! ```
//!
//! Pages are 2 MiB ranges of a memory file, and slabs are anonymous mappings. Neither costs memory
//! until it is touched. All three memory kinds are ordinary memory.

mod driver;
mod launch;
mod memory;
mod os;
mod pages;
mod sharing;
mod stream;

use std::sync::{Arc, OnceLock};

use streampool_pool::{Error, Platform, Result};

use crate::driver::HostDriver;
pub use crate::launch::{Task, launch, launch_bare, launch_with};
use crate::memory::Memory;

/// The process's host platform: one device, with the machine's memory.
pub fn platform() -> Result<Platform> {
    static PLATFORM: OnceLock<Platform> = OnceLock::new();
    if let Some(platform) = PLATFORM.get() {
        return Ok(platform.clone());
    }
    let platform = Options::new().platform()?;
    Ok(PLATFORM.get_or_init(|| platform).clone())
}

/// Describes a separate host platform, to stand in for several devices or for smaller ones.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    devices: Option<usize>,
    memory: Option<usize>,
}

impl Options {
    /// One device, with as many bytes as the machine has of memory and swap.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of devices.
    pub fn devices(self, count: usize) -> Self {
        Self { devices: Some(count), ..self }
    }

    /// Sets how many bytes each device gives out. Only those that are touched must really exist.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Makes a new platform.
    pub fn platform(self) -> Result<Platform> {
        let count = self.devices.unwrap_or(1);
        if count == 0 {
            let reason = "a platform needs at least one".into();
            return Err(Error::Setting { name: "devices".into(), reason });
        }
        let capacity = self.memory.map_or_else(os::machine_memory, Ok)?;
        let all: Arc<[_]> = (0..count).map(|at| Arc::new(Memory::new(at, capacity))).collect();
        let drivers = (0..count).map(|at| Arc::new(HostDriver::new(all.clone(), at)) as _);
        // SAFETY: the devices share their memories.
        Ok(unsafe { Platform::new("host", drivers.collect()) })
    }
}
