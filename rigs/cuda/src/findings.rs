//! Broken rules. They go to a file, so that those of a program's children are not missed.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use crate::run::folder;

const FILE: &str = "findings";

pub fn report(finding: &str) {
    let line = format!("{finding}\n");
    let Some(folder) = folder() else { return eprint!("CUDA rig: {line}") };
    let file = File::options().create(true).append(true).open(folder.join(FILE));
    file.and_then(|mut file| file.write_all(line.as_bytes())).expect("the run's folder is there");
}

pub fn take_from(folder: &Path) -> Result<(), String> {
    let Ok(findings) = fs::read_to_string(folder.join(FILE)) else { return Ok(()) };
    fs::remove_file(folder.join(FILE)).map_err(|error| error.to_string())?;
    Err(format!("the CUDA rig found:\n{findings}"))
}

/// Takes what has been found so far in the run that this process is part of, if it is in one.
pub fn take_findings() -> Result<(), String> {
    folder().map_or(Ok(()), |folder| take_from(&folder))
}
