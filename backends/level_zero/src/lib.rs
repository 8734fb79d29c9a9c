//! streampool's back end for Level Zero, Intel's GPU interface. The loader is found at run time.

mod context;
mod discover;
mod driver;
mod hardware;
mod hints;
mod lists;
mod memory;
mod natives;
mod pages;
mod signals;
mod status;
#[doc(hidden)]
pub mod sys;

#[doc(hidden)]
pub use discover::{drivers, drivers_in};
