//! The benchmark's command.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use streampool::Backend;
use streampool_bench::contender::{Contender, DriverPool};
use streampool_bench::machine::Machine;
use streampool_bench::report::Report;
use streampool_bench::{calls, library, peers, sharing, traces};

/// Times streampool beside its peers, and prints Markdown.
#[derive(Parser)]
struct Arguments {
    /// What to run [default: everything]
    sections: Vec<Section>,
    /// Where to run [default: cuda, or else host]
    #[arg(long)]
    backend: Option<Backend>,
    /// Which peers to run on CUDA
    #[arg(long, value_delimiter = ',', default_value = "driver,pytorch")]
    peers: Vec<Peer>,
    /// A bundled trace's name, or a file; may be repeated [default: all bundled traces]
    #[arg(long = "trace", value_name = "TRACE")]
    traces: Vec<String>,
    /// Also write every figure to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// Pairs, churn, threads and bare handles
    Calls,
    /// Pairs through the C library
    Library,
    /// Each trace with default settings, on slabs, and on each peer
    Traces,
    /// `traces`, and the trade between memory and time
    Curve,
    /// Each trace under a limit of 1.02 times its peak live bytes
    Limit,
    /// Opening a block in another process
    Sharing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Peer {
    Driver,
    Pytorch,
    None,
}

fn main() -> Result<()> {
    if std::env::args_os().nth(1).is_some_and(|word| word == sharing::IMPORTER) {
        return sharing::import();
    }
    let arguments = Arguments::parse();
    let wants = |section| arguments.sections.is_empty() || arguments.sections.contains(&section);
    let workloads = traces::load(&arguments.traces)?;
    let machine = Machine::open(arguments.backend)?;
    let mut report = Report::new(machine.describe())?;

    let mut peers: Vec<Box<dyn Contender>> = Vec::new();
    if !machine.is_cuda() {
        report
            .note("The peers need CUDA and were not run, so bars against them are not judged.")?;
    }
    if machine.is_cuda() && arguments.peers.contains(&Peer::Driver) {
        peers.push(Box::new(DriverPool));
    }
    if machine.is_cuda() && arguments.peers.contains(&Peer::Pytorch) {
        match peers::pytorch() {
            Ok((version, modes)) => {
                report.note(&format!("PyTorch is {version}, in a process for each figure."))?;
                peers.extend(modes);
            }
            Err(error) => report.note(&format!("**PyTorch was not run:** {error:#}"))?,
        }
    }

    if wants(Section::Calls) {
        calls::run(&machine, &peers, &mut report)?;
    }
    if wants(Section::Library) {
        library::run(&machine, &peers, &mut report)?;
    }
    if wants(Section::Traces) || wants(Section::Curve) {
        traces::run(&machine, &peers, &workloads, wants(Section::Curve), &mut report)?;
    }
    if wants(Section::Limit) {
        traces::run_limited(&machine, &workloads, &mut report)?;
    }
    if wants(Section::Sharing) {
        let with_driver = machine.is_cuda() && arguments.peers.contains(&Peer::Driver);
        sharing::run(&machine, with_driver, &mut report)?;
    }
    report.print_bars()?;
    if let Some(path) = arguments.json {
        fs::write(&path, serde_json::to_string_pretty(&report)? + "\n")
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    report.outcome()
}
