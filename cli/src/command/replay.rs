//! `streampool replay`.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use streampool::Error;
use streampool::internal::Size;

use super::setup::{Place, Purpose, Setup, Target, parse_bound};
use super::{Failure, print, progress, size};
use crate::replay::{PASSES, Player, Summary, play_once, relative_limit, replay, smallest_limit};
use crate::report::{Holder, Holders, Picture};
use crate::trace::{Job, Trace, TraceError};

/// The other pools of a trace that the text names.
const SHOWN_POOLS: usize = 8;
/// The lines, and the tags, that the text names.
const SHOWN_HOLDERS: usize = 5;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Our CSV, RMM's allocation log or a PyTorch memory snapshot, plain or gzipped
    trace: PathBuf,
    /// The most memory to hold: a size such as 8GiB, or a multiple of the trace's peak live bytes
    /// such as 1.02x
    #[arg(long, value_parser = parse_limit)]
    limit: Option<Limit>,
    /// Which of the trace's pools to replay, or of the snapshot's devices, such as cuda:1 [default: the one with the most live bytes]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Write a page that shows where the memory went, even if it ran out
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy)]
enum Limit {
    Size(Size),
    Multiple(f64),
}

fn parse_limit(text: &str) -> Result<Limit, String> {
    let Some(factor) = text.trim().strip_suffix(['x', 'X', '×']) else {
        return parse_bound(text).map(Limit::Size);
    };
    match factor.trim().parse::<f64>() {
        Ok(factor) if factor.is_finite() && factor > 0.0 => Ok(Limit::Multiple(factor)),
        _ => Err("expected a positive multiple, such as 1.02x".into()),
    }
}

#[derive(Serialize)]
struct Output<'a> {
    trace: String,
    pool: Option<&'a str>,
    other_pools: Vec<OtherPool<'a>>,
    #[serde(flatten)]
    place: Place,
    streams: usize,
    #[serde(flatten)]
    summary: Option<Summary>,
    #[serde(flatten)]
    holders: Holders,
    #[serde(skip_serializing_if = "Option::is_none")]
    pytorch: Option<Job>,
    #[serde(skip_serializing_if = "Option::is_none")]
    smallest_limit_bytes: Option<usize>,
    warnings: Vec<String>,
    /// Why there is no summary. Only the report shows such an output.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct OtherPool<'a> {
    pool: &'a str,
    peak_live_bytes: usize,
}

pub(super) fn run(arguments: &Arguments, json: bool) -> Result<(), Failure> {
    let name = arguments.trace.display().to_string();
    let trace = read(arguments).map_err(|error| Failure::Input(format!("{name}: {error}")))?;
    let limit = arguments.limit.map(|limit| match limit {
        Limit::Size(size) => size,
        Limit::Multiple(factor) => Size::Bytes(relative_limit(&trace, factor)),
    });
    let open = || arguments.setup.open(limit, purpose(&trace));
    let Target { pool, sim, place } = open()?;
    if let Some(report) = &arguments.report {
        check_writable(report, &arguments.trace)?;
    }

    let warnings = warnings(&trace);
    for warning in &warnings {
        let _ = writeln!(io::stderr(), "warning: {name}: {warning}");
    }
    let most = pool.device().info().total_memory;
    let smallest =
        trace.job().map(|_| search(&arguments.setup, &trace, most)).transpose()?.flatten();

    let operations = trace.operations().len() as u64;
    let bar = progress("replaying", PASSES as u64 * operations);
    let player = Player::new(&pool, sim.as_ref().filter(|_| arguments.setup.lags()), &trace)?;
    let replayed = replay(player, &trace, |count| bar.inc(count));
    drop(bar);
    let other = |(pool, peak_live_bytes)| OtherPool { pool, peak_live_bytes };
    let (summary, failure) =
        replayed.map_or_else(|error| (None, Some(error)), |it| (Some(it), None));
    let output = Output {
        trace: name,
        pool: Some(trace.pool()).filter(|name| !name.is_empty()),
        other_pools: trace.other_pools().iter().map(|it| other((&it.0, it.1))).collect(),
        place,
        streams: trace.streams(),
        summary,
        holders: Holders::at_peak(&trace),
        pytorch: trace.job(),
        smallest_limit_bytes: smallest,
        warnings,
        error: failure.as_ref().map(ToString::to_string),
    };
    if failure.is_none() {
        print(&output, json)?;
    }

    if let Some(report) = &arguments.report {
        // Reading figures would slow the timed passes, so the picture has a pass and a pool of its own.
        pool.device().synchronize()?;
        pool.trim(0)?;
        let Target { pool, sim, .. } = open()?;
        let bar = progress("drawing", operations);
        let player = Player::new(&pool, sim.as_ref().filter(|_| arguments.setup.lags()), &trace)?;
        let page = Picture::take(player, &pool, &trace, |count| bar.inc(count))?.page(&output);
        fs::write(report, page).map_err(|error| Failure::Run(cannot_write(report, error)))?;
    }
    if let (Some(error @ Error::OutOfMemory(_)), Some(limit)) = (&failure, smallest) {
        return Err(Failure::Run(format!(
            "{error}\nThe smallest limit that fits is {}.",
            flag(limit)
        )));
    }
    failure.map_or(Ok(()), Err)?;
    sim.map_or(Ok(()), |sim| sim.check()).map_err(|violation| Failure::Run(violation.to_string()))
}

fn read(arguments: &Arguments) -> Result<Trace, TraceError> {
    let file = File::open(&arguments.trace)?;
    let bytes = file.metadata()?.len();
    Trace::read_pool(progress("reading", bytes).wrap_read(file), bytes, arguments.pool.as_deref())
}

/// A snapshot does not name its GPU. One of 80 GiB stands in, or a larger one if the job held more.
fn purpose(trace: &Trace) -> Purpose {
    const GIB: usize = 1 << 30;
    let Some(job) = trace.job() else { return Purpose::Replay };
    let held = job.peak_reserved_bytes.max(trace.peak_live_bytes());
    Purpose::Forecast(if held < 78 * GIB { 80 * GIB } else { 2 * held.min(512 * GIB) })
}

fn warnings(trace: &Trace) -> Vec<String> {
    let streams = trace.stream_names().iter().filter(|(_, private)| private.is_none()).count();
    let several = "the job has several streams, and a snapshot does not say how far each was \
                   behind the host; it may hold more than the forecast";
    let several = (trace.job().is_some() && streams > 1).then(|| several.to_owned());
    trace.warnings().iter().cloned().chain(several).collect()
}

/// The smallest limit under which the replay completes, with a fresh pool for each try.
fn search(setup: &Setup, trace: &Trace, most: usize) -> Result<Option<usize>, Failure> {
    let fits = |limit, warm: bool| {
        let Target { pool, sim, .. } = match setup.open(Some(Size::Bytes(limit)), purpose(trace)) {
            // The same settings have made a pool already, so they ask for more than this limit.
            Err(Failure::Input(_)) => return Ok(false),
            target => target?,
        };
        let passes = if warm { PASSES } else { 1 };
        let bar = progress("trying a limit", (passes * trace.operations().len()) as u64);
        let player = Player::new(&pool, sim.as_ref().filter(|_| setup.lags()), trace)?;
        let played = |count| bar.inc(count);
        let outcome = match warm {
            true => replay(player, trace, played).map(drop),
            false => play_once(player, trace, played),
        };
        match outcome {
            Ok(()) => Ok(true),
            Err(Error::OutOfMemory(_)) => Ok(false),
            Err(error) => Err(error.into()),
        }
    };
    // One pass finds the place cheaply, and the warm ones seldom need more.
    let live = trace.peak_live_bytes();
    let Some(once) = smallest_limit((live, most), live / 256, |limit| fits(limit, false))? else {
        return Ok(None);
    };
    smallest_limit((once, most), 0, |limit| fits(limit, true))
}

/// A limit, with the exact setting that gives it.
fn flag(limit: usize) -> String {
    format!("{} (limit={}MiB)", size(limit), limit >> 20)
}

fn write_holders(f: &mut fmt::Formatter<'_>, title: &str, holders: &[Holder]) -> fmt::Result {
    for (rank, Holder { name, bytes, .. }) in holders.iter().take(SHOWN_HOLDERS).enumerate() {
        let name = name.as_deref().unwrap_or("(none recorded)").escape_debug();
        let (title, bytes) = (if rank == 0 { title } else { "" }, size(*bytes).to_string());
        writeln!(f, "{title:<14} {bytes:>10}  {name}")?;
    }
    Ok(())
}

/// Fails before a long replay rather than after it, and leaves an earlier report as it is.
fn check_writable(report: &Path, trace: &Path) -> Result<(), Failure> {
    let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    if identity(report).is_some_and(|file| identity(trace) == Some(file)) {
        return Err(Failure::Input(cannot_write(report, "it is the trace")));
    }
    let opened = File::options().append(true).create(true).open(report);
    opened.map(drop).map_err(|error| Failure::Input(cannot_write(report, error)))
}

fn cannot_write(report: &Path, reason: impl fmt::Display) -> String {
    format!("cannot write the report {}: {reason}", report.display())
}

impl fmt::Display for Output<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "trace          {}", self.trace)?;
        if let Some(pool) = self.pool {
            writeln!(f, "pool           {}", pool.escape_debug())?;
        }
        for other in self.other_pools.iter().take(SHOWN_POOLS) {
            let (name, peak) = (other.pool.escape_debug(), size(other.peak_live_bytes));
            writeln!(f, "left out       {name}, with a peak of {peak}; choose it with --pool")?;
        }
        if let more @ 1.. = self.other_pools.len().saturating_sub(SHOWN_POOLS) {
            writeln!(f, "left out       {more} smaller pools, which --json lists")?;
        }
        write!(f, "{}", self.place)?;
        let Some(s) = &self.summary else { return Ok(()) };
        writeln!(f, "operations     {}", s.operations)?;
        writeln!(f, "streams        {}", self.streams)?;
        writeln!(f, "peak live      {}", size(s.peak_live_bytes))?;
        let (reserved, overhead) = (size(s.peak_reserved_bytes), s.overhead());
        if let Some(job) = self.pytorch {
            let held = job.peak_reserved_bytes;
            let times = held as f64 / s.peak_live_bytes.max(1) as f64;
            writeln!(f, "PyTorch held   {}, {times:.3} times peak live", size(held))?;
            writeln!(f, "on streampool  {reserved}, {overhead:.3} times peak live")?;
        } else {
            writeln!(f, "peak reserved  {reserved}, {overhead:.3} times peak live")?;
        }
        if let Some(limit) = self.smallest_limit_bytes {
            writeln!(f, "smallest limit {}", flag(limit))?;
        }
        write_holders(f, "lines at peak", &self.holders.lines)?;
        write_holders(f, "tags at peak", &self.holders.tags)?;
        if self.pytorch.is_some() && self.place.is_simulated() {
            return Ok(());
        }
        let (ms, calls) = (s.first_pass_ms, s.first_pass_driver_calls);
        writeln!(f, "first pass     {ms:.1} ms, {calls} driver calls")?;
        writeln!(f, "warm           {:.1} ns per operation", s.warm_ns_per_op)?;
        let (calls, page_calls) = (s.warm_driver_calls, s.warm_page_calls);
        writeln!(f, "last pass      {calls} driver calls, {page_calls} of them on pages")?;
        let (inserted, host) = (s.inserted_waits, s.host_waits);
        writeln!(f, "waits          {inserted} between queues, {host} on the host")
    }
}
