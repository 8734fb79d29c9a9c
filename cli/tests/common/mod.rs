//! Runs the built command.

use std::io::{ErrorKind, Write};
use std::process::{Command, Output, Stdio};

use serde_json::Value;

/// A bundled trace's path, from the package's folder.
pub fn trace(name: &str) -> String {
    format!("../benches/traces/{name}.csv.gz")
}

pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_streampool"));
    command.args(arguments.split_whitespace()).env_remove("STREAMPOOL");
    command
}

pub fn run(arguments: &str, input: impl AsRef<[u8]>) -> Output {
    let mut command = command(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // The command does not read its input if its arguments are bad.
    if let Err(error) = child.stdin.take().unwrap().write_all(input.as_ref()) {
        assert_eq!(error.kind(), ErrorKind::BrokenPipe);
    }
    child.wait_with_output().unwrap()
}

/// The result of a command that must succeed.
#[track_caller]
pub fn json(arguments: &str, input: impl AsRef<[u8]>) -> Value {
    let output = run(&format!("{arguments} --json"), input);
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success(), "{arguments}: {}\n{stdout}{stderr}", output.status);
    serde_json::from_str(&stdout).unwrap()
}
