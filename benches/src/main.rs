//! The benchmark's command.

use std::fs;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use streampool_bench::machine::Machine;
use streampool_bench::results::{Part, Results};
use streampool_bench::rounds::Plan;
use streampool_bench::{contenders, micro, report, sharing, traces};

/// Times streampool beside its peers, and prints Markdown.
#[derive(Parser)]
struct Arguments {
    /// What to run [default: calls queues traces slack micro]
    parts: Vec<Part>,
    /// Who runs [default: all]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    #[arg(value_parser = PossibleValuesParser::new(contenders::ALL.iter().map(|who| who.key)))]
    contenders: Vec<String>,
    /// A bundled trace's name, or a file; may be repeated [default: all bundled traces]
    #[arg(long = "trace", value_name = "TRACE")]
    traces: Vec<String>,
    /// Each figure is the median of this many rounds, each with fresh processes
    #[arg(long, default_value = "3", value_name = "N")]
    rounds: NonZeroUsize,
    /// Run on the host even if there is a CUDA device
    #[arg(long)]
    host: bool,
    /// Where the scripts of .ci/rigs have installed the peers
    #[arg(long, default_value = ".rigs", value_name = "FOLDER")]
    rigs: PathBuf,
    /// Also write every round's figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Run nothing, but put that JSON's tables and chart in the docs of this checkout
    #[arg(long, value_name = "FILE", exclusive = true)]
    publish: Option<PathBuf>,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    if std::env::args_os().nth(1).is_some_and(|word| word == sharing::IMPORTER) {
        return sharing::import();
    }
    let arguments = Arguments::parse();
    if let Some(path) = arguments.publish {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        let results = read().with_context(|| format!("cannot read {}", path.display()))?;
        for (path, text) in report::published(&results, Path::new("."))? {
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        return Ok(());
    }
    let results = run(&arguments)?;
    // Either output is kept if the other cannot be written.
    let printed = io::stdout().write_all(report::markdown(&results).as_bytes());
    if let Some(path) = arguments.json {
        fs::write(&path, results.to_json()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    printed?;
    ensure!(results.failures.is_empty(), "some cases failed:\n{}", results.failures.join("\n"));
    Ok(())
}

fn run(arguments: &Arguments) -> Result<Results> {
    let parts = match &arguments.parts[..] {
        [] if arguments.bench => &[Part::Micro],
        [] => &[Part::Calls, Part::Queues, Part::Traces, Part::Slack, Part::Micro][..],
        parts => parts,
    };
    let chosen = |key: &str| {
        arguments.contenders.is_empty() || arguments.contenders.iter().any(|chosen| chosen == key)
    };
    let contenders: Vec<_> = contenders::ALL.iter().filter(|who| chosen(who.key)).collect();
    let (traces, rounds) = (traces::read(&arguments.traces)?, arguments.rounds.get());
    let machine = Machine::open(arguments.host)?;

    let mut results = Results::new(machine.describe()?, rounds);
    if cfg!(debug_assertions) {
        results.notes.push("**This is a debug build, so its times mean nothing.**".into());
    }
    if let Ok(settings) = std::env::var("STREAMPOOL") {
        results.notes.push(format!("**Our settings are changed by `STREAMPOOL={settings}`.**"));
    }
    let plan =
        Plan { parts, contenders: &contenders, traces: &traces, rounds, rigs: &arguments.rigs };
    plan.run(&machine, &mut results)?;
    if parts.contains(&Part::Micro) {
        micro::run(&machine, rounds, &mut results)?;
    }
    if parts.contains(&Part::Sharing) {
        sharing::run(&machine, &mut results);
    }
    Ok(results)
}
