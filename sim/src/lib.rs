//! Simulated accelerators, and a checker of how their memory is reused.
//!
//! A [`Sim`] is one or more devices that behave like CUDA's, traps included. It has no threads, so
//! one seed and one sequence of calls always give one result. Its checker reasons about
//! happens-before, and so finds a race whether or not this run's timing exposed it.
//!
//! ```
//! use streampool_pool::backend::{Driver, MemorySpec};
//! use streampool_sim::{Sim, ViolationKind};
//!
//! let sim = Sim::new();
//! let (a, b) = (sim.create_stream(0), sim.create_stream(0));
//! let ptr = sim.driver(0).provider(MemorySpec::default())?.alloc(4096)?;
//!
//! sim.allocated(a, ptr, 4096);
//! sim.kernel(a, ptr, 4096);
//! sim.freed(ptr);
//! sim.allocated(b, ptr, 4096); // Nothing orders `b` after the kernel.
//!
//! assert_eq!(sim.check().unwrap_err().kind, ViolationKind::Race);
//! # Ok::<(), streampool_pool::backend::DriverError>(())
//! ```

mod builder;
mod calls;
mod capture;
mod checker;
mod clock;
mod contents;
mod control;
mod demand;
mod driver;
mod events;
mod inspect;
mod memory;
mod optional;
mod provider;
mod queues;
mod rigs;
mod schedule;
mod sharing;
mod violation;
mod work;
mod world;

pub use builder::{Pace, SimBuilder};
pub use calls::{Call, Fault};
pub use capture::CaptureMode;
pub use control::{Graph, Hold, Sim, Stream};
pub use driver::SimDriver;
pub use inspect::Usage;
pub use rigs::Written;
pub use violation::{Violation, ViolationKind};
