//! The rig's rules, and what is particular to the CUDA back end. Each test has its own process.
//!
//! Those under `rules` hold on one real GPU too. This puts them to NVIDIA's driver instead:
//!
//! ```sh
//! STREAMPOOL_REQUIRE=cuda cargo test -p streampool-cuda-rig rules:: -- --test-threads 1
//! ```

mod back_end;
mod calls;
mod machines;
mod rules;
