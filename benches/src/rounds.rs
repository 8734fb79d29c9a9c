//! Runs the cases on the contenders.
//!
//! A round starts a fresh process for each contender, and gives each case to one after another. So
//! a slow spell of the machine hits all of them alike, and an unlucky process spoils one round.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::thread;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use streampool_cli::trace::Trace;

use crate::cases::{self, Case};
use crate::contenders::Contender;
use crate::machine::Machine;
use crate::process::Process;
use crate::programs::Workshop;
use crate::results::{Cannot, Entrant, Part, Results};

/// What to run.
pub struct Plan<'a> {
    /// The parts.
    pub parts: &'a [Part],
    /// Those of them that have a case in the parts.
    pub contenders: &'a [&'static Contender],
    /// The traces, with their names.
    pub traces: &'a [(String, Trace)],
    /// How often to run the cases. Those of `slack` and `limits` run once.
    pub rounds: usize,
    /// Where `.ci/rigs` has installed the packages.
    pub rigs: &'a Path,
}

impl Plan<'_> {
    /// Adds the figures of every case to `results`.
    pub fn run(&self, machine: &Machine, results: &mut Results) -> Result<()> {
        let wanted = |who: &&Contender| who.parts.iter().any(|part| self.parts.contains(part));
        let contenders: Vec<_> = self.contenders.iter().copied().filter(wanted).collect();
        if contenders.is_empty() {
            return Ok(());
        }
        let style = ProgressStyle::with_template("{elapsed:>4} {bar:30} {wide_msg}")?;
        let progress = ProgressBar::new(1).with_style(style).with_message("compiling");
        progress.tick();
        let folder = tempfile::tempdir()?;
        let workshop = Workshop { folder: folder.path(), rigs: self.rigs, cuda: machine.is_cuda() };
        let cases = cases::all(folder.path(), machine.cpus.len(), self.traces)?;
        let contenders = build(&workshop, &contenders, results)?;

        let rounds: Vec<_> = (0..self.rounds).map(|n| self.turns(n, &cases, &contenders)).collect();
        progress.set_length(rounds.iter().map(Vec::len).sum::<usize>() as u64);
        let start = |who: &Contender| Process::start(who, folder.path(), &machine.cpus);
        for (round, turns) in rounds.into_iter().enumerate() {
            progress.set_message(format!("round {}: starting the processes", round + 1));
            let needed: BTreeSet<_> = turns.iter().map(|&(_, who)| who).collect();
            let mut processes = side_by_side(needed, |&who| start(contenders[who]));
            for (case, at) in turns {
                let who = contenders[at];
                progress.set_message(format!("round {}: {} on {}", round + 1, case.name, who.name));
                let process = processes.remove(&at).unwrap_or_else(|| start(who));
                let figures = process.and_then(|mut process| {
                    let figures = (case.measure)(&mut process);
                    if !process.has_ended() {
                        processes.insert(at, Ok(process));
                    }
                    figures
                });
                results.add(case.part, &case.name, who.name, figures);
                progress.inc(1);
            }
            thread::scope(|scope| {
                for process in processes.into_values() {
                    scope.spawn(|| drop(process));
                }
            });
        }
        progress.finish_and_clear();
        Ok(())
    }

    /// Each case of a round, with the index of each contender that runs it.
    fn turns<'a>(
        &self,
        round: usize,
        cases: &'a [Case],
        all: &[&Contender],
    ) -> Vec<(&'a Case, usize)> {
        let due = |part| round == 0 || !matches!(part, Part::Slack | Part::Limits);
        let cases = cases.iter().filter(|case| self.parts.contains(&case.part) && due(case.part));
        let turns = cases.flat_map(|case| (0..all.len()).map(move |who| (case, who)));
        turns.filter(|&(case, who)| all[who].parts.contains(&case.part)).collect()
    }
}

/// Enters the contenders in the results, and returns those whose programs could be built.
fn build(
    workshop: &Workshop,
    contenders: &[&'static Contender],
    results: &mut Results,
) -> Result<Vec<&'static Contender>> {
    workshop.write_sources()?;
    let can_run = |who: &Contender| workshop.cuda || !who.needs_cuda();
    let programs = contenders.iter().filter(|who| can_run(who)).map(|who| who.program).collect();
    let packages = side_by_side(programs, |&program| workshop.build(program));
    let mut built = Vec::new();
    for &who in contenders {
        let (package, missing) = match packages.get(&who.program).filter(|_| can_run(who)) {
            None => (None, Some("it needs CUDA".into())),
            Some(Ok(package)) => (package.clone(), None),
            Some(Err(error)) if error.is::<Cannot>() => (None, Some(error.to_string())),
            Some(Err(error)) => {
                results.failures.push(format!("building {}: {error:#}", who.name));
                (None, Some("it could not be built".into()))
            }
        };
        built.extend(missing.is_none().then_some(who));
        results.contenders.push(Entrant {
            name: who.name.into(),
            role: who.role,
            package,
            missing,
        });
    }
    Ok(built)
}

fn side_by_side<K: Ord + Sync, V: Send>(
    keys: BTreeSet<K>,
    work: impl Fn(&K) -> V + Sync,
) -> BTreeMap<K, V> {
    let values: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = keys.iter().map(|key| scope.spawn(|| work(key))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).collect()
    });
    keys.into_iter().zip(values).collect()
}
