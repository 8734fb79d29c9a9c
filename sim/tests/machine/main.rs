//! Random programs run against the pool on the simulator.
//!
//! Every operation is valid in every state, because indices wrap and an operation with nothing to
//! act on does nothing. So a failing program shrinks freely, and prints as the source of a test for
//! `regressions.rs`. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose a longer or another run.

// Each raw call's promise is what the machine is built to keep, and what the checker verifies.
#![allow(clippy::undocumented_unsafe_blocks)]

mod blocks;
mod graphs;
mod lanes;
mod machine;
mod pools;
mod program;
mod regressions;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::machine::run;
use crate::program::{Features, program};

fn config() -> ProptestConfig {
    let given = |name| std::env::var_os(name).is_some();
    let base = ProptestConfig::default();
    ProptestConfig {
        cases: if given("PROPTEST_CASES") { base.cases } else { 128 },
        rng_seed: if given("PROPTEST_RNG_SEED") { base.rng_seed } else { RngSeed::Fixed(1) },
        max_shrink_iters: 20_000,
        failure_persistence: None,
        ..base
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn queues_and_blocks(program in program(Features::default())) {
        run(&program);
    }

    #[test]
    fn under_pressure(program in program(Features { pressure: true, ..Features::default() })) {
        run(&program);
    }

    #[test]
    fn with_graphs(program in program(Features { pressure: true, graphs: true, faults: false })) {
        run(&program);
    }

    #[test]
    fn with_faults(program in program(Features { pressure: true, graphs: false, faults: true })) {
        run(&program);
    }
}
