// The machine without its tests, for whatever else drives it to include.
mod blocks;
mod buffers;
mod diversion;
mod draw;
mod faults;
mod graphs;
mod lanes;
mod loss;
mod machine;
mod misuse;
mod pending;
mod pools;
mod program;
mod promises;
mod sharing;
mod statistics;
mod undeclared;
