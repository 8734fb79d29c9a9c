//! The driver's functions. To add one, write it in the `api!` block of the file for its subject.
//!
//! The simulator orders the work, holds the bytes and checks for early releases. CUDA's own rules
//! are kept here. Enumerations arrive as integers, since a caller may pass any value.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

mod allocations;
mod captures;
mod contexts;
mod devices;
mod entry_points;
mod events;
mod graphs;
mod hints;
mod mempools;
mod pages;
mod pointers;
mod sharing;
mod slabs;
mod state;
mod streams;
mod work;
mod worker;
