//! One look at this user's processes, and its forms: a table, JSON and metrics.

mod json;
mod metrics;
mod table;

use std::io;
use std::time::{Duration, Instant};

pub(crate) use metrics::prometheus;
use streampool::internal::{Answer, PoolFigures, Question, Report, Watched, ask_all, find_watched};

/// The counts that are also shown by the second.
const RATES: [(&str, &str); 2] =
    [("allocs_total", "allocs_per_second"), ("moves_total", "moves_per_second")];

pub(crate) struct Processes(pub Vec<Process>);

pub(crate) struct Process {
    watched: Watched,
    command: String,
    /// `None` if it did not answer.
    report: Option<Box<Report>>,
    asked: Instant,
    /// The look before this one, and how many seconds earlier that was.
    earlier: Option<(Vec<PoolFigures>, f64)>,
}

impl Processes {
    /// Asks the process `only`, or all of them.
    pub fn look(
        only: Option<u32>,
        question: Question,
        patience: Duration,
        earlier: Option<&Self>,
    ) -> io::Result<Self> {
        let mut all = find_watched()?;
        all.retain(|it| only.is_none_or(|pid| it.pid == pid));
        let asked = Instant::now();
        let answers = ask_all(&all, question, patience)?;
        let process = |(watched, answer): (Watched, Answer)| {
            let report = match answer {
                Answer::Report(report) => Some(report),
                Answer::Silent => None,
                Answer::Gone => return None,
            };
            let earlier = earlier.and_then(|all| all.0.iter().find(|it| it.watched == watched));
            let earlier = earlier.map(|it| (it.pools().to_vec(), (asked - it.asked).as_secs_f64()));
            Some(Process { command: command(watched.pid), watched, report, asked, earlier })
        };
        Ok(Self(all.into_iter().zip(answers).filter_map(process).collect()))
    }

    /// Why a trim was not done, if it was not.
    pub fn trim_failure(&self) -> Option<String> {
        self.0.iter().find_map(
            |Process { watched: Watched { pid, .. }, report, .. }| match report {
                Some(report) => {
                    report.failure.as_ref().map(|why| format!("{pid} cannot trim: {why}"))
                }
                None => Some(format!("process {pid} does not answer; it may be stopped")),
            },
        )
    }
}

impl Process {
    fn pools(&self) -> &[PoolFigures] {
        self.report.as_ref().map_or(&[], |report| &report.pools)
    }

    /// How fast one of a pool's counts has risen since the look before.
    fn rate(&self, pool: &PoolFigures, count: &str) -> Option<f64> {
        let (pools, seconds) = self.earlier.as_ref()?;
        let before = pools.iter().find(|it| it.name == pool.name)?.get(count)?;
        Some(pool.get(count)?.saturating_sub(before) as f64 / seconds)
    }
}

/// It is empty if the process has just ended.
fn command(pid: u32) -> String {
    let bytes = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end().to_owned()
}
