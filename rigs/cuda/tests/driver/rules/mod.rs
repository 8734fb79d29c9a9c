//! What the rig and one of NVIDIA's GPUs must agree on.

mod captures;
mod memory;
mod streams;

/// Runs `body` in device 0's primary context, on the rig unless the real driver is required.
fn rule(body: impl FnOnce()) {
    let test = || {
        crate::calls::enter(0);
        body();
    };
    let required = std::env::var("STREAMPOOL_REQUIRE").unwrap_or_default();
    if required.split(',').any(|name| name == "cuda") {
        test();
    } else {
        streampool_cuda_rig::run_test("", test);
    }
}
