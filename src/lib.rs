//! A stream-ordered memory pool for accelerators.
//!
//! Allocations and frees are put on a [`Queue`], like kernels, and neither waits for the device.
//! Memory that a queue has freed is reused as soon as that is safe, and free pages move to where
//! they are needed, so a [`Pool`] holds little more than is live.
//!
//! ```
//! use streampool::MemoryKind;
//!
//! let device = streampool::default_device()?; // the first GPU, or else the host
//! let pool = device.default_pool(MemoryKind::Device)?;
//! let queue = device.create_queue()?;
//!
//! let mut scratch = pool.alloc(&queue, 1 << 20)?;
//! let mut result = pool.alloc(&queue, 1 << 20)?;
//! scratch.fill(42)?;
//! result.copy_from(&scratch)?;
//! drop(scratch); // takes effect after the copy, and does not wait for it
//!
//! let mut first = [0; 4];
//! result.read(0, &mut first)?;
//! assert_eq!(first, [42; 4]);
//! # Ok::<(), streampool::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Choose a device | [`Backend`], [`default_device`] |
//! | Set a limit, or give memory back | [`PoolBuilder`], [`Pool::trim`] |
//! | Use a block on several queues | [`Buffer::record_use`], [`Buffer::move_to`] |
//! | Work with pointers and native streams | [`Pool::alloc_raw`], [`On`] |
//! | Allocate while a graph is captured | [`GraphMemory`] |
//! | Share a block with another process | [`Buffer::export`], [`Device::open`] |
//! | Add a back end | [`backend`] |
//!
//! Each back end but `host` has a Cargo feature of its name, on by default. None needs an SDK to
//! build, and drivers are found at run time. The `cudarc` feature adds a module of that name, with pooled
//! slices for programs that use that crate.

#[cfg(feature = "cudarc")]
pub mod cudarc;
mod discovery;

#[cfg(feature = "cuda")]
pub use streampool_cuda as cuda;
#[cfg(feature = "hip")]
pub use streampool_hip as hip;
pub use streampool_host as host;
#[cfg(feature = "level-zero")]
pub use streampool_level_zero as level_zero;
#[cfg(feature = "opencl")]
pub use streampool_opencl as opencl;
pub use streampool_pool::*;
#[cfg(feature = "sim")]
pub use streampool_sim as sim;

pub use crate::discovery::{Backend, default_device};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReadmeExamples;
