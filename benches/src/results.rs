//! Everything that a run has found. This is the JSON that it writes.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A group of cases.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// Pairs, churn, latency and threads
    Calls,
    /// A producer and a consumer, and frees from another thread
    Queues,
    /// Memory and time on each trace
    Traces,
    /// The traces at each of our slacks
    Slack,
    /// The Rust crate's calls, in this process; `cargo bench` runs these
    Micro,
    /// The smallest limit under which each trace completes; not run by default
    Limits,
    /// Opening a block in another process; not run by default
    Sharing,
}

/// What a contender is to the bars.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// streampool with its defaults, on registered queues.
    Ours,
    /// streampool on bare stream handles.
    Bare,
    /// streampool with a setting changed.
    Setting,
    /// A stream-ordered peer.
    Peer,
    /// A peer that knows nothing of streams.
    UnorderedPeer,
}

/// A contender that was asked to run.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entrant {
    pub name: String,
    pub role: Role,
    /// Its package and version.
    pub package: Option<String>,
    /// Why it ran no case.
    pub missing: Option<String>,
}

/// One case on one contender.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub part: Part,
    pub case: String,
    pub contender: String,
    /// Each figure's value in each round.
    pub figures: BTreeMap<String, Vec<f64>>,
    /// Why some round gave no figures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// What one round of a case measured, by name.
pub(crate) type Figures = Vec<(&'static str, f64)>;

/// A contender has no way to run a case. Unlike other errors, this does not fail the run.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Cannot(pub String);

/// A whole run.
#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub(crate) hardware: String,
    pub(crate) rounds: usize,
    /// What a reader must know about this run.
    pub notes: Vec<String>,
    /// Cases that ended in an error.
    pub failures: Vec<String>,
    pub(crate) contenders: Vec<Entrant>,
    pub(crate) outcomes: Vec<Outcome>,
}

impl Results {
    /// Starts a run on that device and those processors.
    pub fn new(hardware: String, rounds: usize) -> Self {
        Self { hardware, rounds, ..Self::default() }
    }

    /// JSON with a line for each contender and outcome.
    pub fn to_json(&self) -> Result<String> {
        let json = serde_json::to_string(self)?;
        Ok(json.replace(r#"{"name":"#, "\n{\"name\":").replace(r#"{"part":"#, "\n{\"part\":")
            + "\n")
    }

    /// Adds a round of a case.
    pub(crate) fn add(&mut self, part: Part, case: &str, contender: &str, round: Result<Figures>) {
        let known = |o: &Outcome| o.part == part && o.case == case && o.contender == contender;
        let at = self.outcomes.iter().position(known).unwrap_or_else(|| {
            let (case, contender, figures) = (case.into(), contender.into(), BTreeMap::new());
            self.outcomes.push(Outcome { part, case, contender, figures, reason: None });
            self.outcomes.len() - 1
        });
        let outcome = &mut self.outcomes[at];
        match round {
            Ok(figures) => {
                for (name, value) in figures {
                    let rounded = (value * 1e5).round() / 1e5;
                    outcome.figures.entry(name.into()).or_default().push(rounded);
                }
            }
            Err(error) if error.is::<Cannot>() => outcome.reason = Some(error.to_string()),
            Err(error) => {
                self.failures.push(format!("{case} on {contender}: {error:#}"));
                outcome.reason = Some("it failed".into());
            }
        }
    }

    pub(crate) fn outcome(&self, case: &str, contender: &str) -> Option<&Outcome> {
        self.outcomes.iter().find(|o| o.case == case && o.contender == contender)
    }

    /// The median of a figure's rounds, if every round gave it.
    pub(crate) fn figure(&self, case: &str, contender: &str, name: &str) -> Option<f64> {
        let outcome = self.outcome(case, contender)?;
        outcome.figures.get(name).filter(|_| outcome.reason.is_none()).map(|rounds| median(rounds))
    }

    /// The cases of a part, in the order that they ran.
    pub(crate) fn cases(&self, part: Part) -> Vec<&str> {
        self.distinct(part, |outcome| &outcome.case)
    }

    /// The contenders that were asked a case of a part.
    pub(crate) fn entered(&self, part: Part) -> Vec<&str> {
        self.distinct(part, |outcome| &outcome.contender)
    }

    /// The contenders that ran, and have one of these roles.
    pub(crate) fn with_role(&self, roles: &[Role]) -> Vec<&str> {
        let ran = self.contenders.iter().filter(|entrant| entrant.missing.is_none());
        ran.filter(|entrant| roles.contains(&entrant.role)).map(|entrant| &*entrant.name).collect()
    }

    fn distinct(&self, part: Part, name: impl Fn(&Outcome) -> &str) -> Vec<&str> {
        let mut names = Vec::new();
        for name in self.outcomes.iter().filter(|outcome| outcome.part == part).map(name) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }
}

/// The value that `fraction` of the samples do not exceed. Panics if there are none.
pub(crate) fn quantile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * fraction).ceil() as usize).max(1) - 1]
}

/// Of an even number of samples, the lower: noise only ever adds time.
pub(crate) fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}
