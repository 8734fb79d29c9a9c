//! streampool's host back end, for Linux: real memory, and real asynchronous queues on worker
//! threads. It needs no driver, and has the same rules as a GPU.
//!
//! Pages are 2 MiB ranges of a memory file, and slabs are anonymous mappings. Neither costs memory
//! until it is touched. All three memory kinds are ordinary memory.

mod driver;
mod memory;
mod os;
mod pages;
mod stream;

use std::sync::Arc;

use streampool_pool::backend::{Driver, DriverResult};

use crate::driver::HostDriver;
use crate::memory::Memory;

/// Makes `devices` host devices, each with `memory` bytes, or as many as the machine has.
pub fn drivers(devices: usize, memory: Option<usize>) -> DriverResult<Vec<Arc<dyn Driver>>> {
    let capacity = memory.map_or_else(os::machine_memory, Ok)?;
    let all: Arc<[_]> = (0..devices).map(|at| Arc::new(Memory::new(at, capacity))).collect();
    Ok((0..devices).map(|at| Arc::new(HostDriver::new(all.clone(), at)) as _).collect())
}
