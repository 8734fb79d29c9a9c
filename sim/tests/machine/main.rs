//! Random programs run against the pool on the simulator.
//!
//! Every operation is valid in every state, because indices wrap and an operation with nothing to
//! act on does nothing. So a failing program shrinks freely, and prints as the source of a test for
//! `regressions.rs`. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose a longer or another run.

include!("modules.rs");
mod long_run;
mod regressions;

use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::draw::{Features, Throw};
use crate::machine::run;
use crate::program::{Blow, Op, Program, Without};

const PLAIN: Features = Features::of(0);
const PRESSED: Features = Features { pressure: true, ..PLAIN };
const EVERYTHING: Features = Features { modes: false, ..Features::of(u8::MAX) };

/// Runs one in `rarity` of the usual number of cases.
fn config(rarity: u32) -> ProptestConfig {
    let given = |name| std::env::var_os(name).is_some();
    let base = ProptestConfig::default();
    ProptestConfig {
        cases: if given("PROPTEST_CASES") { base.cases } else { 192 }.div_ceil(rarity),
        rng_seed: if given("PROPTEST_RNG_SEED") { base.rng_seed } else { RngSeed::Fixed(1) },
        max_shrink_iters: if given("PROPTEST_MAX_SHRINK_ITERS") {
            base.max_shrink_iters
        } else {
            20_000
        },
        failure_persistence: None,
        ..base
    }
}

fn programs(features: Features, operations: Range<usize>) -> impl Strategy<Value = Program> {
    (vec(any::<Throw>(), operations), any::<[Throw; 2]>())
        .prop_map(move |(ops, setting)| Program::draw(features, &[&setting[..], &ops].concat()))
}

proptest! {
    #![proptest_config(config(1))]

    #[test]
    fn queues_and_blocks(program in programs(PLAIN, 0..150)) {
        run(&program);
    }

    #[test]
    fn under_pressure(program in programs(PRESSED, 0..150)) {
        run(&program);
    }

    #[test]
    fn with_graphs(program in programs(Features { graphs: true, ..PRESSED }, 0..150)) {
        run(&program);
    }

    #[test]
    fn with_sharing(program in programs(Features { sharing: true, ..PRESSED }, 0..150)) {
        run(&program);
    }

    #[test]
    fn with_faults(program in programs(Features { faults: true, ..PRESSED }, 0..150)) {
        run(&program);
    }

    #[test]
    fn with_undeclared_uses(
        program in programs(Features { undeclared_uses: true, ..PRESSED }, 0..150),
    ) {
        run(&program);
    }

    #[test]
    fn with_tags(program in programs(Features { tags: true, ..PRESSED }, 0..150)) {
        run(&program);
    }

    #[test]
    fn with_everything(program in programs(EVERYTHING, 0..150)) {
        run(&program);
    }
}

proptest! {
    #![proptest_config(config(8))]

    #[test]
    fn with_debugging_modes(program in programs(Features::of(u8::MAX), 0..150)) {
        run(&program);
    }
}

proptest! {
    #![proptest_config(config(64))]

    #[test]
    fn with_each_driver_call_failing_in_turn(
        mut program in programs(Features { faults: false, ..EVERYTHING }, 0..40),
    ) {
        // The library's own thread would take its turns at no fixed place.
        program.without.retain(|&it| it != Without::DeviceEvents);
        program.ops.insert(0, Op::Flaky(0));
        for blow in [Blow::Error, Blow::Exhaustion, Blow::Loss] {
            for nth in 0.. {
                program.ops[0] = Op::Fail(nth, blow);
                if machine::run_auditing(&program, 8).failed_calls == 0 {
                    break;
                }
            }
        }
    }
}
