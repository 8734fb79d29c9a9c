//! The section on the host's time for an alloc and a free.

use std::time::Duration;

use anyhow::Result;

use crate::cases::{Churn, PAIRS, Pairs, RUNS, median};
use crate::contender::{Contender, DriverPool, Ours};
use crate::machine::Machine;
use crate::report::Target::AtLeast;
use crate::report::{ABSENT, Report, cell, figure, header, ratio};

/// Each pair's name, its size, and how many times the driver pool's speed it must reach.
pub(crate) const SIZES: [(&str, usize, f64); 3] =
    [("256 B", 256, 15.0), ("1 MiB", 1 << 20, 15.0), ("64 MiB", 64 << 20, 10.0)];
const THREADS: usize = 8;
/// Threads start some 100 µs apart, so their runs must last much longer than that.
const THREADED_RUN_NS: f64 = 10e6;

/// One allocator's nanoseconds for a pair.
#[derive(Default)]
pub(crate) struct Row {
    pub name: String,
    pub pairs: [Option<f64>; 3],
    churn: Option<f64>,
    /// Elapsed time over all threads' pairs, with one thread and with [`THREADS`].
    threaded: [Option<f64>; 2],
}

/// Runs the section.
pub fn run(machine: &Machine, peers: &[Box<dyn Contender>], report: &mut Report) -> Result<()> {
    let churn = Churn::new(1000, 256..16 << 20);
    let ours = Ours::Default;
    let raw = full_row(machine, &ours, &churn, report);
    let buffer = pair_row("streampool, `Buffer`", report, |case| ours.buffer_pairs(machine, case));
    let bare = machine
        .is_cuda()
        .then(|| pair_row("streampool, bare handle", report, |c| ours.bare_pairs(machine, c)));
    let peers: Vec<_> = peers.iter().map(|p| full_row(machine, &**p, &churn, report)).collect();

    let rows = [&raw, &buffer].into_iter().chain(&bare).chain(&peers).map(|row| {
        let times = row.pairs.into_iter().chain([row.churn]).map(|ns| cell(ns, |ns| figure(ns, 1)));
        let rates = row.threaded.map(|ns| cell(ns, |ns| figure(1e3 / ns, 2)));
        [row.name.clone()].into_iter().chain(times).chain(rates).collect()
    });
    let sizes = SIZES.map(|(name, ..)| name);
    let rest = ["Churn", "Million pairs/s, 1 thread", "8 threads"];
    let names = header(["Allocator"].into_iter().chain(sizes).chain(rest));
    report.table(
        "Calls",
        &format!(
            "Nanoseconds for an alloc and a free on a pinned thread: the median of five runs of \
             20,000, after one to warm up. *Churn* keeps 1,000 blocks of log-uniform sizes from \
             256 B to 16 MiB, and replaces a random one each time. *Threads* have a queue each \
             and use 4 KiB blocks; `{ABSENT}` under 8 threads means that there are too few \
             processors, or that the row has no such case."
        ),
        &[names].into_iter().chain(rows).collect::<Vec<_>>(),
    )?;

    let absent = Row::default();
    let driver = peers.iter().find(|row| row.name == DriverPool.name()).unwrap_or(&absent);
    let bare = bare.as_ref().unwrap_or(&absent);
    let mut speed = |case: &str, least, theirs, ours| {
        let name = format!("{case}: speed over the driver pool's");
        report.bar(name, AtLeast(least), ratio(theirs, ours));
    };
    for (at, (size, _, least)) in SIZES.into_iter().enumerate() {
        speed(&format!("Pair, {size}"), least, driver.pairs[at], raw.pairs[at]);
        speed(&format!("Pair on a bare handle, {size}"), 2.0, driver.pairs[at], bare.pairs[at]);
    }
    speed("Churn", 10.0, driver.churn, raw.churn);
    let scaling = ratio(raw.threaded[0], raw.threaded[1]);
    report.bar("8 threads: rate over our own with one", AtLeast(6.0), scaling);
    live_blocks(machine, report)
}

pub(crate) fn pair_row(
    name: &str,
    report: &mut Report,
    time: impl Fn(Pairs) -> Result<Vec<Duration>>,
) -> Row {
    let pairs = SIZES.map(|(size, bytes, _)| {
        let runs = time(Pairs { bytes, count: PAIRS, threads: 1 });
        report.keep(&format!("ns per pair, {size}"), name, runs.map(|runs| each(&runs, PAIRS)))
    });
    Row { name: name.into(), pairs, ..Row::default() }
}

fn full_row(machine: &Machine, who: &dyn Contender, churn: &Churn, report: &mut Report) -> Row {
    let mut row = pair_row(&who.name(), report, |case| who.pairs(machine, case));
    row.churn = report.keep("ns per pair, churn", &row.name, time_churn(machine, who, churn));
    let count = row.pairs[0].map_or(0, |ns| (THREADED_RUN_NS / ns) as usize).max(PAIRS);
    row.threaded = [1, THREADS].map(|threads| {
        let case = Pairs { bytes: 4 << 10, count, threads };
        let runs = (threads <= machine.cpus.len()).then(|| who.pairs(machine, case))?;
        let ns = runs.map(|runs| each(&runs, count * threads));
        report.keep(&format!("ns per pair, 4 KiB, threads: {threads}"), &row.name, ns)
    });
    row
}

fn time_churn(machine: &Machine, who: &dyn Contender, churn: &Churn) -> Result<f64> {
    Ok(each(&who.script(machine, &churn.script())?[1..=RUNS], PAIRS))
}

fn each(runs: &[Duration], pairs: usize) -> f64 {
    median(runs).as_secs_f64() * 1e9 / pairs as f64
}

fn live_blocks(machine: &Machine, report: &mut Report) -> Result<()> {
    let mut rows = vec![header(["Live blocks", "ns for a pair"])];
    for live in [1000, 1_000_000] {
        let ns = time_churn(machine, &Ours::Default, &Churn::new(live, 256..8 << 10));
        let case = format!("ns per pair, {live} live blocks");
        let ns = report.keep(&case, &Ours::Default.name(), ns);
        rows.push(vec![live.to_string(), cell(ns, |ns| figure(ns, 1))]);
    }
    let caption = "Churn on streampool with blocks of 256 B to 8 KiB. A million blocks' records \
                   miss the processor's caches, so the bar here is on instructions: \
                   `benches/instructions.sh` counts them.";
    report.table("Live blocks", caption, &rows)
}
