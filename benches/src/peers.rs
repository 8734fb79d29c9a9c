//! Peers in C++, built against their own packages and run in a process for each case.
//!
//! `peers/harness.hpp` describes what goes through the pipes.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use streampool_cli::replay::{Counters, PASSES, Summary};
use streampool_cli::trace::{Operation, Trace};
use tempfile::TempDir;

use crate::cases::{Pairs, RUNS, Script};
use crate::contender::Contender;
use crate::machine::Machine;

/// Builds the peer for the `torch` that `python3` finds. Returns its version and its two modes.
pub fn pytorch() -> Result<(String, Vec<Box<dyn Contender>>)> {
    let found =
        output(Command::new("python3").arg("-c").arg(include_str!("../peers/pytorch_flags.py")))?;
    let (version, flags) = found.split_once('\n').context("python3 printed no flags")?;
    let folder = Rc::new(compile(include_str!("../peers/pytorch.cpp"), flags)?);
    let mode = |name, settings| -> Box<dyn Contender> {
        let environment =
            vec![("PYTORCH_CUDA_ALLOC_CONF", settings), ("PYTORCH_ALLOC_CONF", settings)];
        Box::new(Program { name, folder: Rc::clone(&folder), environment })
    };
    let modes = vec![
        mode("PyTorch", "expandable_segments:False"),
        mode("PyTorch, expandable", "expandable_segments:True"),
    ];
    Ok((version.to_owned(), modes))
}

/// Leaves the program as `peer` in a new folder. `flags` has one on each line.
fn compile(source: &str, flags: &str) -> Result<TempDir> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("harness.hpp"), include_str!("../peers/harness.hpp"))?;
    fs::write(folder.path().join("peer.cpp"), source)?;
    let mut compiler = Command::new("g++");
    compiler.args(["-std=c++20", "-O2", "-DNDEBUG", "-pthread", "peer.cpp", "-o", "peer"]);
    output(compiler.args(flags.lines()).current_dir(folder.path()))?;
    Ok(folder)
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot start {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} failed ({}): {:.2000}",
        output.status,
        complaint.trim()
    );
    Ok(String::from_utf8(output.stdout)?)
}

struct Program {
    name: &'static str,
    folder: Rc<TempDir>,
    environment: Vec<(&'static str, &'static str)>,
}

impl Program {
    /// Returns that many times, and the peak of reserved bytes.
    fn run(&self, case: &str, times: usize) -> Result<(Vec<Duration>, usize)> {
        let input = self.folder.path().join("case");
        fs::write(&input, case)?;
        let mut peer = Command::new(self.folder.path().join("peer"));
        let text = output(peer.envs(self.environment.iter().copied()).stdin(File::open(input)?))?;
        let numbers = text.lines().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        ensure!(numbers.len() == times + 1, "the peer printed {text:?}");
        let durations = numbers[..times].iter().copied().map(Duration::from_nanos).collect();
        Ok((durations, numbers[times] as usize))
    }

    fn run_script(&self, machine: &Machine, script: &Script) -> Result<(Vec<Duration>, usize)> {
        let Script { streams, slots, parts } = script;
        let mut case = format!("script {} {streams} {slots} {}\n", machine.cpus[0], parts.len());
        for part in parts {
            writeln!(case, "{}", part.len())?;
            for operation in *part {
                match operation {
                    Operation::Alloc { slot, stream, bytes } => {
                        writeln!(case, "a {slot} {stream} {bytes}")?;
                    }
                    Operation::Free { slot, stream } => writeln!(case, "f {slot} {stream} 0")?,
                    _ => bail!("peers cannot run {operation:?}"),
                }
            }
        }
        self.run(&case, parts.len())
    }
}

impl Contender for Program {
    fn name(&self) -> String {
        self.name.into()
    }

    fn pairs(&self, machine: &Machine, case: Pairs) -> Result<Vec<Duration>> {
        let Pairs { bytes, count, threads } = case;
        let cpus: Vec<_> = machine.cpus[..threads].iter().map(usize::to_string).collect();
        let case = format!("pairs {bytes} {count} {RUNS} {threads} {}\n", cpus.join(" "));
        Ok(self.run(&case, RUNS)?.0)
    }

    fn script(&self, machine: &Machine, script: &Script) -> Result<Vec<Duration>> {
        Ok(self.run_script(machine, script)?.0)
    }

    fn replay(&self, machine: &Machine, trace: &Trace) -> Result<Summary> {
        let parts = [trace.operations(), trace.cleanup()].repeat(PASSES);
        let script = Script { streams: trace.streams(), slots: trace.slots(), parts };
        let (times, peak_reserved) = self.run_script(machine, &script)?;
        let counters = Counters { peak_reserved, ..Counters::default() };
        Ok(Summary::new(trace, std::array::from_fn(|pass| (times[2 * pass], counters))))
    }
}
