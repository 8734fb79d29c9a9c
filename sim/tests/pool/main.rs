//! The pool's promises and users' reported failures, a named case each, on the simulator.

mod busy;
mod captures;
mod compaction;
mod events;
mod faults;
mod frameworks;
mod graphs;
mod hints;
mod idle;
mod limits;
mod natives;
mod pages;
mod panics;
mod pools;
mod pressure;
mod private;
mod queues;
mod read_only;
mod rig;
mod shapes;
mod sizes;
mod statistics;
mod undeclared;
mod uses;

use rig::*;
