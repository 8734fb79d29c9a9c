//! `streampool replay`.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use streampool::sim::Sim;
use streampool::{DevicePtr, Pool, Queue};

use super::setup::{Place, Setup, Target, parse_size};
use super::{Failure, print, progress, size};
use crate::replay::{Allocator, Counters, HOST_MEMORY, PASSES, Summary, relative_limit, replay};
use crate::trace::Trace;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Our CSV or RMM's allocation log, plain or gzipped
    trace: PathBuf,
    /// The most memory to hold: a size such as 8GiB, or a multiple of the trace's peak live bytes
    /// such as 1.02x
    #[arg(long, value_parser = parse_limit)]
    limit: Option<Limit>,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy)]
enum Limit {
    Bytes(usize),
    Multiple(f64),
}

fn parse_limit(text: &str) -> Result<Limit, String> {
    let Some(factor) = text.strip_suffix(['x', 'X']) else {
        return parse_size(text).map(Limit::Bytes);
    };
    match factor.parse::<f64>() {
        Ok(factor) if factor.is_finite() && factor > 0.0 => Ok(Limit::Multiple(factor)),
        _ => Err("expected a positive multiple, such as 1.02x".into()),
    }
}

#[derive(Serialize)]
struct Output {
    trace: String,
    #[serde(flatten)]
    place: Place,
    streams: usize,
    #[serde(flatten)]
    summary: Summary,
    inserted_waits: u64,
    host_waits: u64,
}

pub(super) fn run(arguments: &Arguments, json: bool) -> Result<(), Failure> {
    let name = arguments.trace.display().to_string();
    let bar = progress("reading", PASSES as u64);
    let trace = Trace::open(&arguments.trace)
        .map_err(|error| Failure::Input(format!("{name}: {error}")))?;
    let limit = arguments.limit.map(|limit| match limit {
        Limit::Bytes(bytes) => bytes,
        Limit::Multiple(factor) => relative_limit(&trace, factor),
    });
    let Target { pool, sim, place } = arguments.setup.open(limit, Some(HOST_MEMORY))?;

    bar.set_message("replaying");
    let summary = match sim.as_ref().filter(|_| arguments.setup.lags()) {
        Some(sim) => replay(&Ticking { pool: &pool, sim }, &trace, || bar.inc(1))?,
        None => replay(&pool, &trace, || bar.inc(1))?,
    };
    drop(bar);

    let stats = pool.stats();
    let output = Output {
        trace: name,
        place,
        streams: trace.streams(),
        summary,
        inserted_waits: stats.inserted_waits,
        host_waits: stats.host_waits,
    };
    print(&output, json)?;
    sim.map_or(Ok(()), |sim| sim.check()).map_err(|violation| Failure::Run(violation.to_string()))
}

/// A pool on a lagging simulator, whose clock needs a tick for each operation: a replay has no work
/// that would move it.
struct Ticking<'a> {
    pool: &'a Pool,
    sim: &'a Sim,
}

impl Allocator for Ticking<'_> {
    type Queue = Queue;

    fn create_queue(&self) -> streampool::Result<Queue> {
        self.pool.create_queue()
    }

    fn alloc(&self, queue: &Queue, bytes: usize) -> streampool::Result<DevicePtr> {
        self.sim.tick();
        Allocator::alloc(self.pool, queue, bytes)
    }

    unsafe fn free(&self, queue: &Queue, ptr: DevicePtr) -> streampool::Result<()> {
        self.sim.tick();
        // SAFETY: the caller's promises are the same.
        unsafe { self.pool.free(queue, ptr) }
    }

    fn synchronize(&self) -> streampool::Result<()> {
        self.pool.synchronize()
    }

    fn counters(&self) -> streampool::Result<Counters> {
        self.pool.counters()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let s = &self.summary;
        writeln!(f, "trace          {}", self.trace)?;
        write!(f, "{}", self.place)?;
        writeln!(f, "operations     {}", s.operations)?;
        writeln!(f, "streams        {}", self.streams)?;
        writeln!(f, "peak live      {}", size(s.peak_live_bytes))?;
        let (reserved, overhead) = (size(s.peak_reserved_bytes), s.overhead());
        writeln!(f, "peak reserved  {reserved}, {overhead:.3} times peak live")?;
        let (ms, calls) = (s.first_pass_ms, s.first_pass_driver_calls);
        writeln!(f, "first pass     {ms:.1} ms, {calls} driver calls")?;
        writeln!(f, "warm           {:.1} ns per operation", s.warm_ns_per_op)?;
        let (calls, page_calls) = (s.warm_driver_calls, s.warm_page_calls);
        writeln!(f, "last pass      {calls} driver calls, {page_calls} of them on pages")?;
        let (inserted, host) = (self.inserted_waits, self.host_waits);
        writeln!(f, "waits          {inserted} between queues, {host} on the host")
    }
}
