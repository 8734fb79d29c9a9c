//! `streampool doctor`.

use std::ffi::OsString;
use std::fmt;

use serde::Serialize;

use super::{Failure, print};
use crate::doctor::{Finding, Status, examine};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(super) struct Arguments {
    /// The interpreter whose libraries are checked
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: OsString,
}

#[derive(Serialize)]
struct Output {
    findings: Vec<Finding>,
}

pub(super) fn run(arguments: &Arguments, json: bool) -> Result<(), Failure> {
    let output = Output { findings: examine(&arguments.python) };
    print(&output, json)?;
    match output.findings.iter().filter(|finding| finding.status == Status::Error).count() {
        0 => Ok(()),
        errors => Err(Failure::Run(format!("{errors} of the checks failed"))),
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Messages quote variables and other programs' output.
        let plain = |text: &str| text.replace(char::is_control, " ");
        for Finding { check, status, message, advice } in &self.findings {
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Error => "error",
            };
            writeln!(f, "{status:<8} {check:<10} {}", plain(message))?;
            if let Some(advice) = advice {
                writeln!(f, "{:<19} {}", "", plain(advice))?;
            }
        }
        Ok(())
    }
}
