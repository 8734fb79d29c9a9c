//! What every contender is asked, and how its samples become figures.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use streampool_cli::replay::relative_limit;
use streampool_cli::trace::Trace;
use streampool_costs::{Churn, Step};

use crate::process::{Process, Setup};
use crate::results::{Cannot, Figures, Part, median, quantile};
use crate::traces::steps;

const MIB: usize = 1 << 20;
/// For cases that measure time alone. None of them has more than 2 GiB live.
const TIMED: Setup = Setup { room: 8 << 30, limit: 0, measures_memory: false };
const LIMITS: [f64; 12] = [1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.4, 1.6, 2.0];
/// The names of our times under the first of those limits, to set beside peers that need more room.
const UNDER: [&str; 8] = ["1.01", "1.02", "1.03", "1.05", "1.075", "1.1", "1.15", "1.2"];

/// Each case's name, with what sets it apart.
pub(crate) const PAIRS: [(&str, usize); 3] = [("256 B", 256), ("1 MiB", MIB), ("64 MiB", 64 * MIB)];
pub(crate) const CHURN: &str = "Churn";
pub(crate) const LATENCY: &str = "Latency";
pub(crate) const THREADS: [(&str, usize); 2] = [("1 thread", 1), ("8 threads", 8)];
pub(crate) const HANDOVERS: [(&str, usize); 2] = [("Same queue", 1), ("Its own queue", 2)];
pub(crate) const PIPELINES: [(&str, usize); 2] =
    [("256 KiB items", 256 << 10), ("16 MiB items", 16 * MIB)];
pub(crate) const LEADS: [(&str, usize); 3] =
    [("Lead of 8", 8), ("Lead of 64", 64), ("Lead of 256", 256)];

type Measure = Box<dyn Fn(&mut Process) -> Result<Figures>>;

pub(crate) struct Case {
    pub part: Part,
    pub name: String,
    pub measure: Measure,
}

/// What a trace's case is called in the part on limits.
pub(crate) fn limited(trace: &str) -> String {
    format!("{trace}, limited")
}

/// Makes every part's cases, and leaves their steps in `folder`.
pub(crate) fn all(folder: &Path, cpus: usize, traces: &[(String, Trace)]) -> Result<Vec<Case>> {
    let mut files = 0;
    let mut file = |steps: &[Step]| -> Result<String> {
        files += 1;
        let name = format!("{files}.steps");
        fs::write(folder.join(&name), encode(steps))?;
        Ok(name + " ")
    };
    let mut cases = Vec::new();
    let mut add = |part, name: &str, measure| cases.push(Case { part, name: name.into(), measure });
    let rate = |threads: usize, case: String| -> Measure {
        Box::new(move |process| {
            ensure!(threads <= cpus, Cannot(format!("the machine has {cpus} processors")));
            Ok(vec![("ns", median(&process.ask(TIMED, &case)?.samples))])
        })
    };

    for (name, bytes) in PAIRS {
        add(Part::Calls, name, rate(1, format!("pairs {bytes} 1")));
    }
    let churn = Churn::new(1000, 256..16 * MIB);
    let (live, start) = (churn.fill.len(), file(&churn.fill)? + &file(&churn.warm_up)?);
    let runs = churn.runs.iter().map(|run| file(run)).collect::<Result<String>>()?;
    add(Part::Calls, CHURN, churning(format!("play 1 {live} 0 {start}{runs}")));
    let runs = file(&churn.runs.concat())?;
    add(Part::Calls, LATENCY, latency(format!("play 1 {live} 1 {start}{runs}")));
    for (name, threads) in THREADS {
        add(Part::Calls, name, rate(threads, format!("pairs 4096 {threads}")));
    }

    for (name, streams) in HANDOVERS {
        add(Part::Queues, name, rate(2, format!("handover 4096 {streams}")));
    }
    for (name, bytes) in PIPELINES {
        add(Part::Queues, name, pipeline(bytes));
    }
    for (name, items) in LEADS {
        add(Part::Queues, name, lead(items));
    }

    for (name, trace) in traces {
        let operations = steps(trace.operations()).with_context(|| name.clone())?;
        let pass = file(&operations)? + &file(&steps(trace.cleanup())?)?;
        let replay = Replay {
            start: format!("play {} {} 0 ", trace.streams(), trace.slots()),
            pass,
            operations: operations.len() as f64,
            live: trace.peak_live_bytes(),
        };
        add(Part::Traces, name, replay.clone().unlimited());
        add(Part::Slack, name, replay.clone().unlimited());
        let limits = LIMITS.map(|factor| relative_limit(trace, factor));
        add(Part::Limits, &limited(name), replay.smallest_limit(limits));
    }
    // A limit costs some allocators time ever after, so those cases come last.
    cases.sort_by_key(|case| case.part as u8);
    Ok(cases)
}

/// The steps as `harness/cases.hpp` reads them.
fn encode(steps: &[Step]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for step in steps {
        bytes.extend(step.bytes.to_ne_bytes());
        bytes.extend(step.slot.to_ne_bytes());
        bytes.extend(step.stream.to_ne_bytes());
    }
    bytes
}

fn churning(case: String) -> Measure {
    Box::new(move |process| {
        let runs = &process.ask(TIMED, &case)?.samples[2..];
        Ok(vec![("ns", median(runs) / Churn::PAIRS as f64)])
    })
}

fn latency(case: String) -> Measure {
    Box::new(move |process| {
        let allocs = process.ask(TIMED, &case)?.samples;
        let quantiles = [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999)];
        Ok(quantiles.map(|(name, fraction)| (name, quantile(&allocs, fraction))).into())
    })
}

fn pipeline(bytes: usize) -> Measure {
    Box::new(move |process| {
        let samples = process.ask(TIMED, &format!("pipeline {bytes} 500 8 0"))?.samples;
        let warm_runs = samples[2..].chunks(2);
        let (whole, in_calls): (Vec<_>, Vec<_>) = warm_runs.map(|run| (run[0], run[1])).unzip();
        Ok(vec![("ns", median(&whole)), ("ns_in_calls", median(&in_calls))])
    })
}

fn lead(items: usize) -> Measure {
    // Long enough for the host to finish first, even if it takes every block from the driver.
    let stall_ns = 10_000_000 + items * 500_000;
    Box::new(move |process| {
        let setup = Setup { measures_memory: true, ..Setup::default() };
        let answer = process.ask(setup, &format!("pipeline {} {items} 1 {stall_ns}", 16 * MIB))?;
        let peak = answer.peak_reserved.ok_or(Cannot("it takes its memory up front".into()))?;
        Ok(vec![("mib", peak / MIB as f64)])
    })
}

#[derive(Clone)]
struct Replay {
    start: String,
    /// The trace's file, then that of the frees of what it leaves live.
    pass: String,
    operations: f64,
    live: usize,
}

impl Replay {
    fn case(&self, passes: usize) -> String {
        self.start.clone() + &self.pass.repeat(passes)
    }

    fn warm_ns(&self, samples: &[f64]) -> f64 {
        median(&samples.iter().step_by(2).skip(1).copied().collect::<Vec<_>>()) / self.operations
    }

    fn unlimited(self) -> Measure {
        let setup = Setup { room: 4 * self.live + (1 << 30), limit: 0, measures_memory: true };
        Box::new(move |process| {
            let answer = process.ask(setup, &self.case(4))?;
            let times =
                [("first_ms", answer.samples[0] / 1e6), ("ns", self.warm_ns(&answer.samples))];
            let memory = answer.peak_reserved.map(|peak| ("memory", peak / self.live as f64));
            Ok(times.into_iter().chain(memory).collect())
        })
    }

    fn smallest_limit(self, limits: [usize; LIMITS.len()]) -> Measure {
        Box::new(move |process| {
            let mut figures = Figures::new();
            for (index, (factor, limit)) in LIMITS.into_iter().zip(limits).enumerate() {
                let under = UNDER.get(index).filter(|_| process.is_ours);
                if !figures.is_empty() && under.is_none() {
                    break;
                }
                let setup = Setup { room: 0, limit, measures_memory: true };
                let Some(answer) = process.attempt(setup, &self.case(2))? else { continue };
                let ns = self.warm_ns(&answer.samples);
                if figures.is_empty() {
                    figures.extend([("limit", factor), ("ns", ns)]);
                }
                figures.extend(under.map(|&name| (name, ns)));
            }
            ensure!(!figures.is_empty(), Cannot("it ran out of memory under every limit".into()));
            Ok(figures)
        })
    }
}
