//! What the rig and one of NVIDIA's GPUs must agree on.

mod captures;
mod memory;
mod streams;

use std::env;
use std::process::Command;

const CHILD: &str = "STREAMPOOL_TEST_CHILD";

/// Runs `body` in device 0's primary context, on the rig unless the real driver is required.
fn rule(body: impl FnOnce()) {
    let test = || {
        crate::calls::enter(0);
        body();
    };
    let required = env::var("STREAMPOOL_REQUIRE").unwrap_or_default();
    if !required.split(',').any(|name| name == "cuda") {
        streampool_cuda_rig::run_test("", test);
    } else if env::var_os(CHILD).is_some() {
        test();
    } else {
        // A held stream would hold up those that share its hardware queue, and lazy loading.
        let settings = [("CUDA_DEVICE_MAX_CONNECTIONS", "32"), ("CUDA_MODULE_LOADING", "EAGER")];
        let mut child = Command::new(env::current_exe().unwrap());
        let ran = streampool_rig_kit::repeat_test(child.env(CHILD, "1").envs(settings));
        ran.unwrap_or_else(|printed| panic!("{printed}"));
    }
}
