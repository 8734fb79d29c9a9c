//! Runs a command on the CUDA rig, and fails if the command does or if it breaks a rule.

use std::process::{Command, ExitCode};

use streampool_cuda_rig::{Run, SWITCHES};

fn main() -> ExitCode {
    let mut words = std::env::args().skip(1).peekable();
    let switches = words.next_if(|word| word.starts_with("--"));
    let Some(program) = words.next() else {
        eprintln!("usage: streampool-cuda-rig [--SWITCH,...] PROGRAM [ARGUMENT...]\n\n{SWITCHES}");
        return ExitCode::FAILURE;
    };
    let run = |run: Run| {
        let status = run.prepare(Command::new(&program).args(words)).status();
        let status = status.map_err(|error| format!("{program}: {error}"))?;
        run.verdict()?;
        if status.success() { Ok(()) } else { Err(format!("{program} ended with {status}")) }
    };
    match Run::new(switches.as_ref().map_or("", |list| &list[2..])).and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            eprintln!("error: {why}");
            ExitCode::FAILURE
        }
    }
}
