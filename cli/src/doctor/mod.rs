//! Checks of the machine and the environment. They make no pool, so they act on no setting.

mod conflicts;
mod devices;
mod limits;
mod programs;

use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Ok,
    /// Something is slower, missing or without effect.
    Warning,
    /// Programs will fail.
    Error,
}

/// The names are the command's JSON keys.
#[derive(Serialize, Deserialize)]
pub(crate) struct Finding {
    pub check: String,
    pub status: Status,
    pub message: String,
    /// What to do, unless all is well.
    pub advice: Option<String>,
}

impl Finding {
    fn ok(check: &str, message: impl Into<String>) -> Self {
        Self { check: check.into(), status: Status::Ok, message: message.into(), advice: None }
    }

    fn warning(check: &str, message: impl Into<String>, advice: &str) -> Self {
        Self { status: Status::Warning, advice: Some(advice.into()), ..Self::ok(check, message) }
    }

    fn error(check: &str, message: impl Into<String>, advice: &str) -> Self {
        Self { status: Status::Error, ..Self::warning(check, message, advice) }
    }
}

pub(crate) fn examine(python: &OsStr) -> Vec<Finding> {
    let mut findings = devices::check();
    findings.push(programs::compiler());
    findings.extend(programs::libraries(python));
    findings.extend(limits::check());
    findings.extend(conflicts::check());
    findings
}
