//! The traces to replay.

use anyhow::{Context, Result, bail};
use streampool_cli::trace::{Operation, Trace};
use streampool_costs::Step;

/// They are built in, so that the benchmark can be copied to another machine.
macro_rules! bundled {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../traces/", $name, ".csv.gz")))),*]
    };
}

/// Traces that repeat, more or less.
pub(crate) static STEADY: [(&str, &[u8]); 5] =
    bundled!["resnet-train", "gpt2-train", "lora-finetune", "llama-decode", "gnn-train"];
/// Traces that do not.
pub(crate) static IRREGULAR: [(&str, &[u8]); 2] = bundled!["bert-serve", "cupy-analytics"];

/// Reads bundled traces by name and others by path; all bundled ones if `names` is empty.
/// Refuses one that the contenders cannot replay.
pub fn read(names: &[String]) -> Result<Vec<(String, Trace)>> {
    let bundled = || STEADY.iter().chain(&IRREGULAR);
    let all: Vec<_> = bundled().map(|&(name, _)| name.to_owned()).collect();
    let one = |name: &String| {
        let trace = match bundled().find(|(known, _)| known == name) {
            Some(&(_, bytes)) => Trace::read(bytes),
            None => Trace::open(name),
        };
        let trace = trace.with_context(|| name.clone())?;
        steps(trace.operations()).with_context(|| name.clone())?;
        Ok((name.clone(), trace))
    };
    if names.is_empty() { &all } else { names }.iter().map(one).collect()
}

/// Peers disagree on what size 0 means, so it becomes 1.
pub(crate) fn steps(operations: &[Operation]) -> Result<Vec<Step>> {
    let step = |operation: &Operation| {
        let rows = match *operation {
            Operation::Alloc { slot, stream, bytes } => {
                return Ok(Step { bytes: bytes.max(1) as u64, slot, stream: stream.into() });
            }
            Operation::Free { slot, stream } => {
                return Ok(Step { bytes: 0, slot, stream: stream.into() });
            }
            Operation::Use { .. } => "`use` rows",
            Operation::Record { .. } | Operation::Wait { .. } => "`record` or `wait` rows",
            _ => "rows whose `stream` is `none` or `idle`",
        };
        bail!(
            "the trace has {rows}, but the benchmark replays only `alloc` and `free` on numbered \
             streams, which every peer has; `streampool replay` takes every row"
        )
    };
    operations.iter().map(step).collect()
}
