//! Sharing between processes, on every back end that can run here and on both backings.
//!
//! ```sh
//! cargo test --test sharing
//! STREAMPOOL_REQUIRE=cuda cargo test --test sharing cuda::
//! ```
//!
//! Each side of a case is a child of this program, with `ptrace` and its like denied. The stand-in
//! drivers keep their memory in one process, so there each side is a platform of its own.

mod actor;
mod cases;
mod costs;
mod faults;
mod gpus;
mod kept;
mod limits;
mod local;
mod peers;
mod processes;
mod races;
mod side;
mod strangers;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use streampool::{Backend, Backing};

use crate::side::{Stage, Venue};

/// Pairs functions with their names.
macro_rules! named {
    ($($case:ident),* $(,)?) => { &[$((stringify!($case), $case)),*] };
}
use named;

type Cases<T> = &'static [(&'static str, T)];

const MIB: usize = 1 << 20;

fn main() -> ExitCode {
    if let Ok(backend) = std::env::var(side::CHILD) {
        return actor::serve(&backend);
    }
    let required = std::env::var("STREAMPOOL_REQUIRE").unwrap_or_default();
    let mut trials = Vec::new();
    for (name, venue) in venues() {
        let venue = match venue {
            Ok(venue) => venue,
            Err(reason) if required.split(',').any(|it| it == name) => {
                eprintln!("error: STREAMPOOL_REQUIRE names {name}, which cannot run: {reason}");
                return ExitCode::FAILURE;
            }
            Err(reason) => {
                let skip = || Ok(Completion::ignored_with(reason));
                trials.push(Trial::ignorable_test(format!("{name}::*"), skip));
                continue;
            }
        };
        let mut all = [cases::ALL, kept::ALL].concat();
        if matches!(venue, Venue::Processes(_)) {
            all.extend([processes::ALL, kept::APART].concat());
        }
        for backing in [Backing::Pages, Backing::Slabs] {
            trials.extend(all.iter().map(|&(case, run)| {
                plain(format!("{name}::{backing}::{case}"), move || Stage::run(venue, backing, run))
            }));
        }
    }
    for (group, cases) in [
        ("local", local::ALL),
        ("faults", faults::ALL),
        ("costs", costs::ALL),
        ("peers", peers::ALL),
        ("races", races::ALL),
    ] {
        trials.extend(cases.iter().map(|&(case, run)| plain(format!("{group}::{case}"), run)));
    }
    trials.extend(strangers::trials().chain(limits::trials()).chain(gpus::trials()));

    // The stand-in drivers have one checker for the process, so cases run alone.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn plain(name: String, run: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        run();
        Ok(())
    })
}

fn venues() -> Vec<(&'static str, Result<Venue, String>)> {
    let real = |name: &'static str| {
        let platform = name.parse().and_then(Backend::platform);
        (name, platform.map(|_| Venue::Processes(name)).map_err(|error| error.to_string()))
    };
    vec![
        real("host"),
        real("cuda"),
        real("hip"),
        match side::level_zero_rig() {
            Some(_) => ("level-zero", Ok(Venue::LevelZeroRig)),
            None => real("level-zero"),
        },
        ("sim", Ok(Venue::Sim)),
        ("hip6-sim", Ok(Venue::HipRig(streampool_hip_rig::platform::<6, 3>))),
        ("hip7-sim", Ok(Venue::HipRig(streampool_hip_rig::platform::<7, 1>))),
    ]
}
