//! What is known about the order of work.
//!
//! - A *timeline* is one source of ordered work: a queue, a whole device, or a stream in a graph.
//!   An [owner](owners) of frees with undeclared uses has one too.
//! - Its work is cut into numbered *epochs*. One event, a *mark*, closes an epoch for many frees.
//! - A *fence* is a timeline and one of its epochs. It is complete once that work has finished.
//! - A *slot* names a timeline. It passes to another queue only when all its epochs are complete,
//!   and epochs never restart, so an old fence can never be mistaken for a pending one.
//!
//! Locks are taken in this order: captures or bare streams, slots, an owner's timeline, any other
//! timeline. Those of the layers above come before them all.

mod bare;
mod capture;
mod device_wide;
mod fence;
mod marks;
mod no_capture;
mod owners;
mod site;
mod timeline;
mod timelines;

pub(crate) use capture::Graph;
pub(crate) use fence::{Fence, Fences, Slot};
pub(crate) use marks::Signal;
pub use owners::Guest;
pub(crate) use site::{Site, Use};
pub(crate) use timeline::{Source, Timeline};
pub(crate) use timelines::{Timelines, View};
