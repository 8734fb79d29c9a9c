//! A contender's process. `harness/serve.hpp` describes what goes through the pipes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};

use crate::contenders::{Contender, OURS};
use crate::results::Cannot;

/// What a case needs of a fresh allocator, as `Setup` in `harness/contender.hpp`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Setup {
    pub room: usize,
    pub limit: usize,
    pub measures_memory: bool,
}

/// What a case measured.
pub(crate) struct Answer {
    /// `None` if it was not asked for, or the memory was taken up front.
    pub peak_reserved: Option<f64>,
    pub samples: Vec<f64>,
}

pub(crate) struct Process {
    pub is_ours: bool,
    child: Child,
    answers: BufReader<ChildStdout>,
    log: PathBuf,
}

impl Process {
    /// Returns once the process is ready for a case.
    pub(crate) fn start(contender: &Contender, folder: &Path, cpus: &[usize]) -> Result<Self> {
        let log = folder.join(format!("{}.log", contender.key));
        let mut child = Command::new(folder.join(contender.program.file_name()))
            .arg(contender.mode)
            .args(cpus.iter().map(usize::to_string))
            .envs(contender.environment())
            .current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut process = Self { is_ours: contender.name == OURS, child, answers, log };
        process.read()?;
        Ok(process)
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Runs a case that should fit.
    pub(crate) fn ask(&mut self, setup: Setup, case: &str) -> Result<Answer> {
        Ok(self.attempt(setup, case)?.ok_or(Cannot("it ran out of memory".into()))?)
    }

    /// Runs a case. `None` means that memory ran out.
    pub(crate) fn attempt(&mut self, setup: Setup, case: &str) -> Result<Option<Answer>> {
        let Setup { room, limit, measures_memory } = setup;
        let input = self.child.stdin.as_mut().context("the process has ended")?;
        writeln!(input, "{room} {limit} {} {case}", u8::from(measures_memory))?;
        self.read()
    }

    fn read(&mut self) -> Result<Option<Answer>> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let mut words = line.split_whitespace();
        match words.next() {
            Some("ok") => {
                let mut samples = words.map(str::parse).collect::<Result<Vec<f64>, _>>()?;
                let peak_reserved = Some(samples.remove(0)).filter(|&bytes| bytes > 0.0);
                Ok(Some(Answer { peak_reserved, samples }))
            }
            Some("full") => Ok(None),
            Some("cannot") => bail!(Cannot(words.collect::<Vec<_>>().join(" "))),
            _ => {
                let status = self.child.wait()?;
                let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
                let last = log.ceil_char_boundary(log.len().saturating_sub(4000));
                bail!("the process ended with {status}: {}", log[last..].trim())
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // This closes its input, which ends it. Its figures are in, whatever its status.
        _ = self.child.wait();
    }
}
