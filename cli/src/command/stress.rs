//! `streampool stress`.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use streampool::internal::Size;

use super::setup::{Place, Purpose, Setup, Target, count, parse_bound, parse_size};
use super::{Failure, print, progress, size};
use crate::stress::{Options, Outcome, stress};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Fixes each thread's choices, though not how the threads interleave
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// How long to run
    #[arg(long, default_value = "5", value_name = "N", value_parser = parse_seconds)]
    seconds: Duration,
    /// Threads that share the pool
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = count(256))]
    threads: usize,
    /// Queues for each thread
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = count(16))]
    queues: usize,
    /// The largest block [default: 64MiB on a GPU, 8MiB elsewhere]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<usize>,
    /// Also use blocks from queues of the back end's other devices
    #[arg(long)]
    peers: bool,
    /// The most memory to hold, such as 256MiB; refused requests are counted, and are a failure only if all are refused
    #[arg(long, value_name = "SIZE", value_parser = parse_bound)]
    limit: Option<Size>,
    #[command(flatten)]
    setup: Setup,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.filter(|seconds| !seconds.is_zero()).ok_or("expected a positive number")
}

#[derive(Serialize)]
struct Output {
    #[serde(flatten)]
    place: Place,
    seed: u64,
    #[serde(flatten)]
    outcome: Outcome,
    peak_reserved_bytes: usize,
    moves: u64,
    inserted_waits: u64,
    host_waits: u64,
}

pub(super) fn run(arguments: &Arguments, json: bool) -> Result<(), Failure> {
    let Target { pool, sim, place } = arguments.setup.open(arguments.limit, Purpose::Work)?;
    let device = pool.device();
    let gpu = device.info().accelerator && sim.is_none();
    let mut peers = if arguments.peers { device.platform().devices() } else { Vec::new() };
    peers.retain(|peer| peer.ordinal() != device.ordinal());
    if arguments.peers && peers.is_empty() {
        return Err(Failure::Input("--peers needs a back end with several devices".into()));
    }
    let options = Options {
        seed: arguments.seed,
        duration: arguments.seconds,
        threads: arguments.threads,
        queues: arguments.queues,
        max_size: arguments.max_size.unwrap_or(if gpu { 64 << 20 } else { 8 << 20 }),
        ballast: if gpu { 128 << 20 } else { 1 << 20 },
        peers,
        sim,
    };

    let bar = progress("stressing", options.duration.as_millis() as u64);
    let mut outcome =
        stress(&pool, &options, |elapsed| bar.set_position(elapsed.as_millis() as u64))?;
    drop(bar);

    let stats = pool.stats();
    if let Some(limit) = pool.limit().filter(|&limit| stats.peak_reserved > limit) {
        outcome.report(format!("the pool held {} bytes of {limit} allowed", stats.peak_reserved));
    }
    let output = Output {
        place,
        seed: options.seed,
        outcome,
        peak_reserved_bytes: stats.peak_reserved,
        moves: stats.moves,
        inserted_waits: stats.inserted_waits,
        host_waits: stats.host_waits,
    };
    print(&output, json)?;
    match output.outcome {
        Outcome { violations: 0, blocks: 0, refusals: 1.., .. } => {
            Err(Failure::Run("out of memory: every request was refused".into()))
        }
        Outcome { violations: 0, .. } => Ok(()),
        Outcome { violations, .. } => Err(Failure::Run(format!("{violations} checks failed"))),
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let o = &self.outcome;
        write!(f, "{}", self.place)?;
        writeln!(f, "seed           {}", self.seed)?;
        writeln!(f, "operations     {}", o.operations)?;
        writeln!(
            f,
            "blocks         {} checked, {} refused for lack of memory",
            o.blocks, o.refusals
        )?;
        writeln!(f, "peak reserved  {}", size(self.peak_reserved_bytes))?;
        writeln!(f, "page moves     {}", self.moves)?;
        let (inserted, host) = (self.inserted_waits, self.host_waits);
        writeln!(f, "waits          {inserted} between queues, {host} on the host")?;
        writeln!(f, "violations     {}", o.violations)?;
        o.findings.iter().try_for_each(|finding| writeln!(f, "  {finding}"))
    }
}
