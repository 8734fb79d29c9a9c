//! `streampool top`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use streampool::internal::Question;

use super::{Failure, print};
use crate::top::{Processes, prometheus};

/// How long a process has to answer, and to trim.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_FOR_A_TRIM: Duration = Duration::from_secs(30);
/// The time between the two looks that a single table's rates come from.
const GLANCE: Duration = Duration::from_millis(200);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Show only this process, and who holds its memory
    pid: Option<u32>,
    /// Print the table once, and exit. So do --json and --prometheus
    #[arg(long)]
    once: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// Seconds between tables
    #[arg(long, default_value = "1", value_name = "SECONDS", value_parser = interval)]
    interval: Duration,
    /// Have the process give its free memory back to the driver, and exit
    #[arg(long, requires = "pid", conflicts_with = "prometheus")]
    trim: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds from 0.01 to 86400")
}

pub(super) fn run(arguments: &Arguments, json: bool) -> Result<(), Failure> {
    let &Arguments { pid, once, interval, .. } = arguments;
    let look = |question, patience, earlier: Option<&Processes>| {
        let seen = Processes::look(pid, question, patience, earlier);
        seen.map_err(|error| Failure::Run(format!("cannot look for processes: {error}")))
    };
    let question = if pid.is_some() { Question::Holders } else { Question::Figures };
    let mut seen = match arguments.trim {
        true => look(Question::Trim, PATIENCE_FOR_A_TRIM, None),
        false => look(question, PATIENCE, None),
    }?;
    if let Some(pid) = pid.filter(|_| seen.0.is_empty()) {
        return Err(Failure::Input(format!(
            "this user has no process {pid} that shows here; it needs a pool, and `install()`, \
             `streampool run`, `streampool exec` or STREAMPOOL=top=true"
        )));
    }
    if arguments.trim {
        return seen
            .trim_failure()
            .map_or_else(|| print(&seen, json), |why| Err(Failure::Run(why)));
    }
    if arguments.prometheus {
        return print(&prometheus(&seen), false);
    }
    let mut pause = GLANCE.min(interval);
    loop {
        std::thread::sleep(pause);
        (seen, pause) = (look(question, PATIENCE, Some(&seen))?, interval);
        if once || json {
            return print(&seen, json);
        }
        let mut out = io::stdout().lock();
        let (before, after) = if out.is_terminal() { (CLEAR_SCREEN, "") } else { ("", "\n") };
        match out.write_all(format!("{before}{seen}{after}").as_bytes()).and_then(|()| out.flush())
        {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            Err(error) => return Err(Failure::Run(format!("cannot write the table: {error}"))),
            // The process that was asked for has ended.
            Ok(()) if pid.is_some() && seen.0.is_empty() => return Ok(()),
            Ok(()) => {}
        }
    }
}
