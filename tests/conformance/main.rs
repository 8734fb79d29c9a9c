//! The conformance suite: what every back end must do, written once and run on both backings.
//!
//! ```sh
//! cargo test --test conformance                            # every back end that can run here
//! STREAMPOOL_REQUIRE=cuda cargo test --test conformance cuda::
//! ```
//!
//! A back end that cannot run is reported as ignored, with its reason, unless the comma-separated
//! list in `STREAMPOOL_REQUIRE` names it. To add a back end, give it a file in `rigs/`.

mod cases;
#[cfg(feature = "cuda")]
mod cuda;
mod fixture;
mod hold;
mod lane;
mod race;
mod rigs;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use streampool::Backing;

use crate::fixture::{Case, Fixture, Stop};
use crate::rigs::Open;

const REQUIRE: &str = "STREAMPOOL_REQUIRE";

fn main() -> ExitCode {
    #[cfg(feature = "cuda")]
    cuda::prepare_process();

    let required = std::env::var(REQUIRE).unwrap_or_default();
    let required: Vec<_> = required.split(',').filter(|name| !name.is_empty()).collect();
    if let Some(name) = required.iter().find(|&name| rigs::ALL.iter().all(|rig| rig.0 != *name)) {
        eprintln!("error: {REQUIRE} names {name}, which has no rig in this build");
        return ExitCode::FAILURE;
    }

    let mut trials = Vec::new();
    for &(backend, open) in rigs::ALL {
        match open() {
            Ok(rig) => {
                for (label, backing) in [("pages", Backing::Pages), ("slabs", Backing::Slabs)] {
                    trials.extend(cases::all().into_iter().chain(rig.own_cases()).map(|case| {
                        trial(format!("{backend}::{label}::{}", case.name), open, backing, case)
                    }));
                }
            }
            Err(reason) if required.contains(&backend) => {
                eprintln!("error: {REQUIRE} names {backend}, which cannot run: {reason}");
                return ExitCode::FAILURE;
            }
            Err(reason) => trials.push(Trial::ignorable_test(format!("{backend}::*"), || {
                Ok(Completion::ignored_with(reason))
            })),
        }
    }

    // Cases hold queues, wait for whole devices and read their free memory, so they run alone.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trial(name: String, open: Open, backing: Backing, case: Case) -> Trial {
    Trial::ignorable_test(name, move || match Fixture::run(open()?, backing, &case) {
        Ok(()) => Ok(Completion::Completed),
        Err(Stop::Skip(reason)) => Ok(Completion::ignored_with(reason)),
        Err(Stop::Fail(message)) => Err(message.into()),
    })
}
