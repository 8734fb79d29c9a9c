//! Each queue's own blocks, and its buckets of freed ones. Nothing here knows of pages.

mod attributed;
mod blocks;
mod classes;
mod lane;
mod lanes;
mod ties;

pub(crate) use blocks::{Block, BlockId, Status};
pub(crate) use classes::{LARGE, LARGEST_CLASS, Shape};
pub(crate) use lane::{Keep, Lane, OpenLane};
pub(crate) use lanes::Lanes;
pub(crate) use ties::{Advised, Ties};
