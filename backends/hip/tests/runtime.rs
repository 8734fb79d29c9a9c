//! Finding the runtime. Each test asks in a process of its own, since the answer is kept.

use std::process::Command;

const LIBRARY: &str = "STREAMPOOL_HIP_LIBRARY";
const RIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../.rigs/hip/lib");

/// The reason why there is no platform, with one variable set. Runs the calling test again.
fn reason_with(variable: &str, value: &str) -> String {
    const CHILD: &str = "STREAMPOOL_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        eprint!("{}", streampool_hip::platform().unwrap_err());
        std::process::exit(0);
    }
    let child = Command::new(std::env::current_exe().unwrap())
        .args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--include-ignored",
            "--nocapture",
        ])
        .env_remove(LIBRARY)
        // An empty list hides any real card.
        .envs([(CHILD, "1"), ("ROCR_VISIBLE_DEVICES", ""), (variable, value)])
        .output()
        .unwrap();
    assert!(child.status.success(), "{child:?}");
    String::from_utf8(child.stderr).unwrap()
}

#[test]
fn a_missing_library_is_named() {
    let reason = reason_with(LIBRARY, "/nowhere/libamdhip64.so");
    assert!(reason.contains("no HIP runtime: /nowhere/libamdhip64.so"), "{reason}");
}

#[test]
fn another_library_is_refused() {
    let reason = reason_with(LIBRARY, "libc.so.6");
    assert!(reason.contains("lacks hipRuntimeGetVersion"), "{reason}");
}

/// Devices are counted only once every function is found and the version is read.
#[test]
#[ignore = "needs AMD's runtime, which .ci/rigs/hip installs"]
fn amds_runtime_has_every_function_and_no_device() {
    let reason = reason_with("LD_LIBRARY_PATH", RIG);
    assert!(reason.contains("HIP 6.3 found no device"), "{reason}");
}
