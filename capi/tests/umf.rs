//! UMF both ways, through the real libumf. The cases are the C programs in `umf/`.

mod common;

use std::process::Command;

use common::{Program, library_folder, rig, run};

fn with_umf(source: &str) -> Program {
    Program::new(source).headers(rig("umf", "include")).library(&rig("umf", "lib"), "umf")
}

fn cases(name: &str) -> Program {
    with_umf(&format!("capi/tests/umf/{name}.c")).flag("-std=gnu11").flag("-Wno-unused-parameter")
}

fn cuda_cases() -> Program {
    cases("cuda").headers(rig("cuda", "include"))
}

#[test]
fn the_library_needs_nothing_from_umf() {
    let library = library_folder().join("libstreampool.so");
    let (needs, _) = run(Command::new("readelf").args(["-W", "-d", "--dyn-syms"]).arg(library));
    assert!(needs.contains("streampool_umf_malloc"));
    assert!(!needs.contains("libumf") && !needs.contains("UND umf"), "{needs}");
}

#[test]
#[ignore = "needs .ci/rigs/umf"]
fn as_a_pool() {
    run(&mut cases("as_pool").build());
}

#[test]
#[ignore = "needs .ci/rigs/umf"]
fn over_a_provider() {
    run(&mut cases("as_provider").build());
}

#[test]
#[ignore = "needs .ci/rigs/umf"]
fn the_example_runs() {
    let (out, _) = run(&mut with_umf("examples/c/umf.c").build());
    assert_eq!(out, "allocated through UMF\nallocated in queue order\n");
}

#[test]
#[ignore = "needs .ci/rigs/umf and cuda"]
fn the_header_compiles_as_cpp_and_the_cuda_cases_as_c() {
    let header = Program::in_language("capi/include/streampool_umf.h", "c++");
    header.headers(rig("umf", "include")).check();
    cuda_cases().check();
}

#[test]
#[ignore = "needs .ci/rigs/umf and cuda, and an NVIDIA GPU"]
fn both_ways_on_a_gpu() {
    run(&mut cuda_cases().flag("-l:libcuda.so.1").build());
}
