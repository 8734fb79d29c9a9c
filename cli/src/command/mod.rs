//! Arguments, output and exit statuses.

mod devices;
mod doctor;
mod exec;
mod replay;
mod setup;
mod stress;
mod top;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use streampool::Error;

/// A stream-ordered memory pool for accelerators.
#[derive(Parser)]
#[command(name = "streampool", version, after_help = EXIT_STATUSES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
}

const EXIT_STATUSES: &str = "Exit status: 0 done, 1 out of memory or a failed check, 2 bad \
                             arguments or input, 3 back end unavailable.";

#[derive(Subcommand)]
enum Command {
    /// List each back end's devices, or why it has none
    Devices,
    /// Check the driver, the limits and the settings here, and say what to do about each fault
    Doctor(doctor::Arguments),
    /// Run an unmodified CUDA program, and its children, on the pool
    Exec(exec::Arguments),
    /// Replay an allocation trace or a PyTorch snapshot, and report its memory and time
    Replay(replay::Arguments),
    /// Run random work on many queues and threads, and check every block's contents
    Stress(stress::Arguments),
    /// Watch the pools of this user's running processes
    Top(top::Arguments),
}

/// Why the command stops, by exit status.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Run(String),
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    NotRun(String),
    #[error("{0}")]
    NotFound(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Unavailable { .. } => Self::Unavailable(error.to_string()),
            Error::Setting { .. } | Error::Unsupported(_) => Self::Input(error.to_string()),
            _ => Self::Run(error.to_string()),
        }
    }
}

/// Runs the command and returns its exit status. The first argument is the program's name.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    run_from(None, arguments)
}

/// As [`run`], for a command whose files are in the folder `home`.
pub fn run_from(
    home: Option<&Path>,
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> u8 {
    // A failure to write to standard error has nowhere to be reported.
    let Arguments { command, json } = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { 2 } else { 0 };
        }
    };
    let outcome = match command {
        Command::Devices => devices::run(json),
        Command::Doctor(arguments) => doctor::run(&arguments, json),
        Command::Exec(arguments) => exec::run(&arguments, home),
        Command::Replay(arguments) => replay::run(&arguments, json),
        Command::Stress(arguments) => stress::run(&arguments, json),
        Command::Top(arguments) => top::run(&arguments, json),
    };
    let Err(failure) = outcome else { return 0 };
    let _ = writeln!(io::stderr(), "error: {failure}");
    match failure {
        Failure::Run(_) => 1,
        Failure::Input(_) => 2,
        Failure::Unavailable(_) => 3,
        // As a shell has them.
        Failure::NotRun(_) => 126,
        Failure::NotFound(_) => 127,
    }
}

/// Prints a result. A reader that has gone away, as `head` does, is no failure.
fn print(result: &(impl Display + Serialize), json: bool) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    let written = if json {
        serde_json::to_writer_pretty(&mut out, result)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(out))
    } else {
        write!(out, "{result}")
    };
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Run(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

/// A bar that shows only if standard error is a terminal, and goes when it is dropped.
fn progress(message: &'static str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:30}] {elapsed}")
        .expect("the template is valid")
        .progress_chars("=> ");
    let bar = ProgressBar::new(length)
        .with_style(style)
        .with_message(message)
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.tick();
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    bar
}

pub(crate) fn size(bytes: usize) -> impl Display {
    ByteSize::b(bytes as u64).display().iec()
}
