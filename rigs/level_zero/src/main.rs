//! Runs a command over the test driver, and fails on any complaint of the driver or the loader.

use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1);
    let program = words.next().expect("a command to run");
    let report = streampool_level_zero_rig::under_rig(Command::new(program).args(words));
    println!("{}", report.printed());
    let complaints = report.complaints();
    complaints.iter().for_each(|complaint| eprintln!("error: {complaint}"));
    if complaints.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
