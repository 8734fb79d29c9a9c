//! Runs a test in a process of its own, since the loader reads its settings at the start and
//! reports leaks at the exit.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::driver::{Config, FINDING, REFUSAL, Rig};

const CHILD: &str = "STREAMPOOL_LEVEL_ZERO_RIG";

fn installed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.rigs/level-zero").join(path)
}

pub(crate) fn driver_library() -> PathBuf {
    installed("libze_test_driver.so")
}

/// Whether `.ci/rigs/level-zero` has been run.
pub fn is_installed() -> bool {
    driver_library().exists()
}

/// The directory that holds `ze_api.h`.
pub fn headers() -> PathBuf {
    installed("usr/include/level_zero")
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
        // The validation layer logs every failed call. Those that the driver never saw are its own.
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

    /// Fails if there is any complaint.
    pub fn assert_clean(&self) {
        let complaints = self.complaints();
        let output: Vec<_> = self.output.lines().filter(|l| !l.contains("NOT_READY")).collect();
        assert!(complaints.is_empty(), "{complaints:#?}\n{}", output.join("\n"));
    }
}

/// Runs the calling test's `body` over the test driver, and fails on any complaint.
pub fn run(config: Config, body: impl FnOnce(&Rig)) {
    let thread = std::thread::current();
    if let Some(report) = run_in_child(thread.name().expect("a test's thread"), config, body) {
        report.assert_clean();
    }
}

/// Runs the test `name` of this program again, in a child. There, runs `body` and gives `None`.
pub fn run_in_child(name: &str, config: Config, body: impl FnOnce(&Rig)) -> Option<Report> {
    if std::env::var_os(CHILD).is_some() {
        let rig = Rig::start(config);
        body(rig);
        rig.finish();
        return None;
    }
    assert!(is_installed(), "the Level Zero rig is missing: run .ci/rigs/level-zero");
    let child = Command::new(std::env::current_exe().expect("the test program"))
        .args([name, "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD, "1")
        .env("LD_LIBRARY_PATH", installed("loader/lib"))
        .env("ZE_ENABLE_ALT_DRIVERS", driver_library())
        .env("ZE_ENABLE_VALIDATION_LAYER", "1")
        .env("ZE_ENABLE_PARAMETER_VALIDATION", "1")
        .env("ZEL_ENABLE_BASIC_LEAK_CHECKER", "1")
        .env("ZEL_ENABLE_LOADER_LOGGING", "1")
        .env("ZEL_LOADER_LOG_CONSOLE", "1")
        .env("ZEL_LOADER_LOGGING_LEVEL", "trace")
        .output()
        .expect("the test program starts");
    let output = String::from_utf8_lossy(&[child.stdout, child.stderr].concat()).into_owned();
    Some(Report { passed: child.status.success(), output })
}
