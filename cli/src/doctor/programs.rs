//! The checks that run another program: the compiler, and Python.

use std::ffi::OsStr;
use std::process::Command;

use super::Finding;

/// What a program printed, or why it failed.
fn output(command: &mut Command) -> Result<Vec<u8>, String> {
    let output = command.output().map_err(|error| error.to_string())?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let cause = said.lines().rfind(|line| line.to_lowercase().contains("error"));
    Err(cause.map_or_else(|| output.status.to_string(), String::from))
}

pub(super) fn compiler() -> Finding {
    let compiler = std::env::var("CXX").ok().filter(|it| !it.trim().is_empty());
    let compiler = compiler.as_deref().unwrap_or("c++");
    let words: Vec<_> = compiler.split_whitespace().collect();
    let probe = ["-std=c++20", "-fsyntax-only", "-include", "ranges", "-x", "c++", "/dev/null"];
    match output(Command::new(words[0]).args(&words[1..]).args(probe)) {
        Ok(_) => Finding::ok("compiler", format!("{compiler} compiles C++20")),
        Err(cause) => Finding::warning(
            "compiler",
            format!(
                "{compiler} cannot compile C++20, which the first install() for PyTorch needs: {cause}"
            ),
            "Install g++ 10 or later, or name a compiler in CXX, or copy ~/.cache/streampool from \
             a machine that has one.",
        ),
    }
}

/// The Python package knows which versions it supports, so it does these checks.
pub(super) fn libraries(python: &OsStr) -> Vec<Finding> {
    let mut command = Command::new(python);
    // Files in the current folder must not pass for packages.
    command.args(["-m", "streampool._doctor"]).env("PYTHONSAFEPATH", "1");
    // A site's own start-up code may print too.
    let last_line = |out: Vec<u8>| {
        let line = out.trim_ascii().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        serde_json::from_slice(line).map_err(|error| error.to_string())
    };
    output(&mut command).and_then(last_line).unwrap_or_else(|cause| {
        vec![Finding::warning(
            "libraries",
            format!("those of {} were not checked: {cause}", python.display()),
            "To use streampool from Python, install its package there, or name another \
             interpreter with --python.",
        )]
    })
}
