//! Runs a test in a process of its own, since the loader reads its settings at the start and
//! reports leaks at the exit.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::driver::{Config, FINDING, REFUSAL, Rig};

const CHILD: &str = "STREAMPOOL_LEVEL_ZERO_RIG";
pub(crate) const DRIVER: &str = "libze_test_driver.so";

pub(crate) fn installed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.rigs/level-zero").join(path)
}

pub(crate) fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// The directory that holds `ze_api.h`.
pub fn headers() -> PathBuf {
    installed("../level-zero-headers/usr/include/level_zero")
}

/// What a test's process did.
pub struct Report {
    passed: bool,
    output: String,
}

impl Report {
    /// Everything that fails the test, of which the loader's complaints leave the exit status 0.
    pub fn complaints(&self) -> Vec<&str> {
        let lines = |word: &'static str| self.output.lines().filter(move |l| l.contains(word));
        let mut complaints: Vec<_> = lines("LEAK").chain(lines(FINDING)).collect();
        // The validation layer traces every failed call. Those that the driver never saw are its own.
        let failures: Vec<_> = lines("ERROR (ZE_").filter(|l| !l.contains("NOT_READY")).collect();
        if failures.len() > lines(REFUSAL).count() {
            complaints.extend(failures);
        }
        if lines("zeContextDestroy =").next().is_none() {
            complaints.push("the leak checker did not report");
        }
        if !self.passed {
            complaints.push("the test failed");
        }
        complaints
    }

    /// What the process printed, without the loader's routine log.
    pub fn printed(&self) -> String {
        let routine =
            |line: &&str| ["NOT_READY", "[info]", "[trace]"].iter().any(|it| line.contains(it));
        self.output.lines().filter(|line| !routine(line)).collect::<Vec<_>>().join("\n")
    }
}

/// Runs the calling test's `body` over the test driver, and fails on any complaint.
pub fn run(config: Config, body: impl FnOnce(&Rig)) {
    if let Some(report) = run_in_child(config, body) {
        let complaints = report.complaints();
        assert!(complaints.is_empty(), "{complaints:#?}\n{}", report.printed());
    }
}

/// Runs the calling test again, in a child. There, runs `body` and gives `None`.
pub fn run_in_child(config: Config, body: impl FnOnce(&Rig)) -> Option<Report> {
    if let Some(rig) = Rig::start(config) {
        body(rig);
        rig.finish();
        return None;
    }
    let mut test = Command::new(std::env::current_exe().expect("the test program"));
    test.arg(std::thread::current().name().expect("a test's thread has its name"));
    Some(under_rig(test.args(["--exact", "--include-ignored", "--nocapture"])))
}

/// Runs a program that calls [`Rig::start`], with the loader's checks on.
pub fn under_rig(command: &mut Command) -> Report {
    assert!(installed(DRIVER).exists(), "the Level Zero rig is missing: run .ci/rigs/level-zero");
    let child = command
        .env(CHILD, "1")
        .env("ZE_ENABLE_ALT_DRIVERS", installed(DRIVER))
        .env("ZE_ENABLE_VALIDATION_LAYER", "1")
        .env("ZE_ENABLE_PARAMETER_VALIDATION", "1")
        .env("ZEL_ENABLE_BASIC_LEAK_CHECKER", "1")
        .env("ZEL_ENABLE_LOADER_LOGGING", "1")
        .env("ZEL_LOADER_LOG_CONSOLE", "1")
        .env("ZEL_LOADER_LOGGING_LEVEL", "trace")
        .output()
        .expect("the program starts");
    let output = String::from_utf8_lossy(&[child.stdout, child.stderr].concat()).into_owned();
    Report { passed: child.status.success(), output }
}
