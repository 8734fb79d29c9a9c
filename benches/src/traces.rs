//! The sections that replay traces.

use anyhow::{Context, Result};
use streampool_cli::replay::{Summary, relative_limit};
use streampool_cli::trace::Trace;

use crate::contender::{Contender, DriverPool, Ours};
use crate::machine::Machine;
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Report, cell, header, ratio};

/// The bars for one sort of trace, with default settings.
#[derive(Clone, Copy)]
struct Sort {
    overhead: f64,
    speed: f64,
    /// Whether the last pass must make no page call.
    settles: bool,
}

const STEADY: Sort = Sort { overhead: 1.05, speed: 6.0, settles: false };
const FIXED_SHAPES: Sort = Sort { settles: true, ..STEADY };
const IRREGULAR: Sort = Sort { overhead: 1.2, speed: 2.0, settles: false };
const SLACKS: [f64; 6] = [0.0, 0.02, 0.05, 0.1, 0.2, 0.5];

/// The traces are built in, so that the benchmark can be copied to a machine as one file.
macro_rules! bundled {
    ($($name:literal: $sort:expr,)*) => {
        [$(($name, $sort, &include_bytes!(concat!("../traces/", $name, ".csv.gz"))[..])),*]
    };
}

/// A trace to run.
pub struct Workload {
    name: String,
    trace: Trace,
    /// Unknown for a user's trace.
    sort: Option<Sort>,
}

/// Reads bundled traces by name and others by path; all bundled ones if `names` is empty.
pub fn load(names: &[String]) -> Result<Vec<Workload>> {
    let bundled = bundled! {
        "resnet-train": FIXED_SHAPES,
        "gpt2-train": STEADY,
        "lora-finetune": STEADY,
        "llama-decode": STEADY,
        "gnn-train": STEADY,
        "bert-serve": IRREGULAR,
        "cupy-analytics": IRREGULAR,
    };
    let all = bundled.map(|(name, ..)| name.to_owned());
    let load = |name: &String| {
        let (trace, sort) = match bundled.iter().find(|(known, ..)| known == name) {
            Some(&(_, sort, bytes)) => (Trace::read(bytes), Some(sort)),
            None => (Trace::open(name), None),
        };
        Ok(Workload { name: name.clone(), trace: trace.with_context(|| name.clone())?, sort })
    };
    if names.is_empty() { &all[..] } else { names }.iter().map(load).collect()
}

/// One contender's results, for each workload.
struct Column {
    name: String,
    results: Vec<Option<Summary>>,
}

impl Column {
    fn get(&self, at: usize, figure: impl Fn(&Summary) -> f64) -> Option<f64> {
        self.results.get(at)?.as_ref().map(figure)
    }
}

fn warm(summary: &Summary) -> f64 {
    summary.warm_ns_per_op
}

fn triple(s: &Summary) -> String {
    format!("{:.3} / {:.1} / {:.1}", s.overhead(), s.first_pass_ms, s.warm_ns_per_op)
}

const TRIPLE: &str = "Each cell is peak reserved bytes over peak live bytes / the first pass, from \
                      an empty pool, in ms / the median of three more passes, in ns per operation.";

/// Replays with default settings, on slabs and on each peer; with `curve`, at several slacks too.
pub fn run(
    machine: &Machine,
    peers: &[Box<dyn Contender>],
    workloads: &[Workload],
    curve: bool,
    report: &mut Report,
) -> Result<()> {
    let measure = |who: &dyn Contender, report: &mut Report| {
        let replay =
            |w: &Workload| report.keep(&w.name, &who.name(), who.replay(machine, &w.trace));
        Column { name: who.name(), results: workloads.iter().map(replay).collect() }
    };
    let [default, slabs] = [Ours::Default, Ours::Slabs].map(|ours| measure(&ours, report));
    let peers: Vec<_> = peers.iter().map(|peer| measure(&**peer, report)).collect();
    let columns: Vec<_> = [&default, &slabs].into_iter().chain(&peers).collect();
    let summaries = |columns: &[&Column]| {
        grid(workloads, columns, |column, at| cell(column.results[at].as_ref(), triple))
    };
    report.table("Traces", TRIPLE, &summaries(&columns))?;
    judge(workloads, &default, &slabs, &peers, report);
    if !curve {
        return Ok(());
    }

    let slacks = SLACKS.map(|slack| measure(&Ours::Slack(slack), report));
    let settings: Vec<_> = slacks.iter().chain([&default, &slabs]).collect();
    report.table("Memory against time", TRIPLE, &summaries(&settings))?;
    let page_calls = grid(workloads, &settings, |column, at| {
        cell(column.results[at].as_ref(), |summary| summary.warm_page_calls.to_string())
    });
    report.table(
        "Page calls",
        "Creates, maps, unmaps and releases in the last pass.",
        &page_calls,
    )?;
    compare(workloads, &settings, &peers, report)
}

/// A row for each workload and a column for each contender.
fn grid(
    workloads: &[Workload],
    columns: &[&Column],
    show: impl Fn(&Column, usize) -> String,
) -> Vec<Vec<String>> {
    let names = header(["Trace"].into_iter().chain(columns.iter().map(|column| &*column.name)));
    let rows = workloads.iter().enumerate().map(|(at, workload)| {
        let cells = columns.iter().map(|column| show(column, at));
        [format!("`{}`", workload.name)].into_iter().chain(cells).collect()
    });
    [names].into_iter().chain(rows).collect()
}

fn judge(
    workloads: &[Workload],
    default: &Column,
    slabs: &Column,
    peers: &[Column],
    report: &mut Report,
) {
    let absent = Column { name: String::new(), results: Vec::new() };
    let driver = peers.iter().find(|peer| peer.name == DriverPool.name()).unwrap_or(&absent);
    let first = |summary: &Summary| summary.first_pass_ms;
    let mut log_sum = Some(0.0);
    for (at, Workload { name, sort, .. }) in workloads.iter().enumerate() {
        let mut bar =
            |what, target, measured| report.bar(format!("`{name}`: {what}"), target, measured);
        let speed = |ours: &Column| ratio(driver.get(at, warm), ours.get(at, warm));
        if let Some(sort) = sort {
            let overhead = default.get(at, Summary::overhead);
            bar("peak reserved over peak live", AtMost(sort.overhead), overhead);
            bar("warm speed over the driver pool's", AtLeast(sort.speed), speed(default));
        }
        if sort.is_some_and(|sort| sort.settles) {
            let calls = default.get(at, |summary| summary.warm_page_calls as f64);
            bar("page calls in the last pass", AtMost(0.0), calls);
        }
        bar("on slabs, warm speed over the driver pool's", AtLeast(8.0), speed(slabs));
        let slowdown = ratio(default.get(at, first), driver.get(at, first));
        bar("first pass's time over the driver pool's", AtMost(2.0), slowdown);
        log_sum = log_sum.zip(slowdown).map(|(sum, slowdown)| sum + slowdown.ln());
    }
    let mean = log_sum.map(|sum| (sum / workloads.len() as f64).exp());
    report.bar("First pass's time over the driver pool's, geometric mean", AtMost(1.0), mean);
}

/// Finds, for each trace and peer, the fastest of our settings that holds less than that peer.
fn compare(
    workloads: &[Workload],
    settings: &[&Column],
    peers: &[Column],
    report: &mut Report,
) -> Result<()> {
    if peers.is_empty() {
        return Ok(());
    }
    let best = |at: usize, theirs: &Summary| {
        let ours = settings.iter().filter_map(|s| Some((&s.name, s.results[at].as_ref()?)));
        ours.filter(|(_, ours)| ours.peak_reserved_bytes < theirs.peak_reserved_bytes)
            .filter(|(_, ours)| warm(ours) < warm(theirs))
            .min_by(|a, b| warm(a.1).total_cmp(&warm(b.1)))
    };
    let rows = grid(workloads, &peers.iter().collect::<Vec<_>>(), |peer, at| {
        cell(peer.results[at].as_ref(), |theirs| match best(at, theirs) {
            Some((name, ours)) => {
                let (memory, speed) =
                    (ours.overhead() / theirs.overhead(), warm(theirs) / warm(ours));
                format!("{name}: {memory:.3} / {speed:.1}")
            }
            None => "**none**".into(),
        })
    });
    let caption = "Our fastest setting that both holds less memory than the peer and is faster when \
                   warm: our peak reserved over the peer's / our speed over the peer's.";
    report.table("Against each peer", caption, &rows)?;
    for peer in peers {
        let won =
            |(at, theirs): (_, &Option<_>)| Some(best(at, theirs.as_ref()?).map_or(0.0, |_| 1.0));
        let wins = peer.results.iter().enumerate().map(won).sum();
        let name = format!("Traces where a setting holds less and is faster than: {}", peer.name);
        report.bar(name, AtLeast(workloads.len() as f64), wins);
    }
    Ok(())
}

/// Replays under a limit of 1.02 times each trace's peak live bytes.
pub fn run_limited(machine: &Machine, workloads: &[Workload], report: &mut Report) -> Result<()> {
    let replay = |Workload { name, trace, .. }: &Workload| {
        let ours = Ours::Limit(relative_limit(trace, 1.02));
        report.keep(name, &ours.name(), ours.replay(machine, trace))
    };
    let column =
        Column { name: "Limit of 1.02x".into(), results: workloads.iter().map(replay).collect() };
    let rows = grid(workloads, &[&column], |column, at| cell(column.results[at].as_ref(), triple));
    let completed = column.results.iter().flatten().count() as f64;
    let all = AtLeast(workloads.len() as f64);
    report.bar("Traces that complete under a limit of 1.02x", all, Some(completed));
    report.table("Under a tight limit", TRIPLE, &rows)
}
