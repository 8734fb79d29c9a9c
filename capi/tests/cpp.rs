//! `streampool.hpp` against the real CCCL and RMM. The cases are the programs in `cpp/`.

mod common;

use std::path::Path;
use std::process::Command;

use common::{Program, library_folder, rig, root, run};

fn with_cccl(source: &str) -> Program {
    // CCCL comes first, so that no other copy is found.
    let program = Program::new(source).headers(rig("rmm", "librmm/include/rapids"));
    program.headers(rig("cuda", "include"))
}

fn with_rmm(source: &str) -> Program {
    let program = with_cccl(source).flag("-std=c++20").headers(rig("rmm", "librmm/include"));
    program.library(&rig("rmm", "librmm/lib64"), "rmm")
}

fn with_nvcc(source: &str) -> Command {
    let (toolkit, rmm) = (rig("nvcc", "nvidia/cu13"), rig("rmm", "librmm"));
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(source.replace(['/', '.'], "-"));
    let mut nvcc = Command::new(toolkit.join("bin/nvcc"));
    nvcc.args(["-std=c++20", "-O2", "-arch=sm_90", "-Werror=all-warnings", "-o"])
        .arg(&program)
        .arg(root(source));
    for folder in [rmm.join("include/rapids"), rmm.join("include"), root("capi/include")] {
        nvcc.arg("-I").arg(folder);
    }
    for folder in [&toolkit.join("lib"), &rmm.join("lib64"), library_folder()] {
        nvcc.arg("-L").arg(folder).args(["-Xlinker", &format!("-rpath={}", folder.display())]);
    }
    run(nvcc.args(["-lrmm", "-lstreampool"]));
    Command::new(program)
}

#[track_caller]
fn run_the_cases(program: Program) {
    let (_, printed) = run(&mut program.build());
    // That is the one free which they get wrong.
    assert!(printed.lines().count() == 1 && printed.contains("in no pool"), "{printed}");
}

#[test]
#[ignore = "needs .ci/rigs/rmm and cuda"]
fn with_rmms_exceptions() {
    run_the_cases(with_rmm("capi/tests/cpp/resource.cpp"));
}

#[test]
#[ignore = "needs .ci/rigs/rmm and cuda"]
fn with_cccl_alone_and_per_thread_default_streams() {
    let program = with_cccl("capi/tests/cpp/resource.cpp");
    run_the_cases(program.flag("-DCUDA_API_PER_THREAD_DEFAULT_STREAM"));
}

#[test]
#[ignore = "needs .ci/rigs/rmm and cuda"]
fn the_example_builds() {
    with_rmm("examples/cpp/rmm.cpp").library(&rig("cuda", "lib"), "cudart").build();
}

#[test]
#[ignore = "needs .ci/rigs/rmm and nvcc"]
fn nvcc_builds_the_sort() {
    with_nvcc("capi/tests/cpp/sort.cu");
}

#[test]
#[ignore = "needs .ci/rigs/rmm and nvcc, and an NVIDIA GPU"]
fn thrust_sorts_rmms_vectors_on_a_gpu() {
    run(&mut with_nvcc("capi/tests/cpp/sort.cu"));
}
