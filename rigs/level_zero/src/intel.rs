//! Runs a test on Intel's real driver, with no GPU. Nothing executes, but the driver's checks of
//! arguments, its events' states and its handling of descriptors are real.

use std::process::Command;

use crate::process::installed;

const CHILD: &str = "STREAMPOOL_LEVEL_ZERO_INTEL";

/// Runs the calling test's `body` in a process of its own, on what `.ci/rigs/level-zero-intel`
/// installs.
pub fn run_on_intel(body: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        return body();
    }
    let rig = installed("../level-zero-intel");
    let (front, libraries) = (rig.join("front"), rig.join("usr/lib/x86_64-linux-gnu"));
    assert!(front.exists(), "Intel's driver is missing: run .ci/rigs/level-zero-intel");
    // The driver needs a newer C library than the system's, and so that library's own linker.
    let mut linker = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    linker
        .arg("--library-path")
        .arg(std::env::join_paths([&front, &libraries]).expect("the paths have no colon"))
        .arg("--preload")
        .arg(front.join("kernel.so"))
        .arg(std::env::current_exe().expect("the test program"))
        .env(CHILD, "1")
        .env("ZE_ENABLE_ALT_DRIVERS", libraries.join("libze_intel_gpu.so.1"))
        .envs([("NEOReadDebugKeys", "1"), ("NEO_CACHE_PERSISTENT", "0")])
        .envs([("EnableNullHardware", "1"), ("EnableDirectSubmission", "0")])
        // Events behave as on Max and Battlemage cards.
        .env("EnableImplicitConvertionToCounterBasedEvents", "1");
    streampool_rig_kit::repeat_test(&mut linker).unwrap_or_else(|printed| panic!("{printed}"));
}
