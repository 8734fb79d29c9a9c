//! The limits that the system puts on a process.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{MembarrierCommand, membarrier_query};

use super::Finding;
use crate::size;

const CHECK: &str = "limits";
/// Linux's defaults.
const USUAL_FILES: u64 = 1024;
const USUAL_MAPPINGS: u64 = 65530;

pub(super) fn check() -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut warn = |message, advice| findings.push(Finding::warning(CHECK, message, advice));
    if let Some(bytes) = getrlimit(Resource::As).current {
        warn(
            format!(
                "addresses are limited to {}; drivers and pools reserve many more than they use",
                size(bytes as usize)
            ),
            "Run `ulimit -v unlimited`, and limit memory with a cgroup or STREAMPOOL=limit=SIZE.",
        );
    }
    if let Some(bytes) = getrlimit(Resource::Fsize).current {
        warn(
            format!(
                "files are limited to {}, and so are recordings and the pages of `host`",
                size(bytes as usize)
            ),
            "Run `ulimit -f unlimited`.",
        );
    }
    if let Some(files) = getrlimit(Resource::Nofile).current.filter(|&it| it < USUAL_FILES) {
        warn(
            format!("only {files} files can be open, and sharing blocks needs descriptors"),
            "Run `ulimit -n 4096`.",
        );
    }
    let mappings = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
    if let Some(count @ ..USUAL_MAPPINGS) = mappings.and_then(|text| text.trim().parse().ok()) {
        warn(
            format!("a process can have only {count} mappings, and each page may need one"),
            "Run `sysctl vm.max_map_count=1048576` as root.",
        );
    }
    if !membarrier_query().contains_command(MembarrierCommand::PrivateExpedited) {
        warn(
            "`membarrier` is not available, so each allocation costs an atomic instruction".into(),
            "Allow that system call in the sandbox, if nanoseconds matter.",
        );
    }
    if findings.is_empty() {
        findings.push(Finding::ok(CHECK, "addresses, files and mappings are not in short supply"));
    }
    findings
}
