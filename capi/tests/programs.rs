//! C programs against the real shared library.

mod common;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use common::{Program, library_folder, rig, root, run};

/// A folder with a stand-in for `libamdhip64.so`.
static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Program::new("capi/tests/c/hip_stand_in.c").flag("-shared").flag("-fPIC");
    copy_to(&library.build_alone(), "stand-in/libamdhip64.so")
});

/// Copies a file to a scratch path, and returns the folder.
fn copy_to(file: &Path, path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(path);
    let folder = path.parent().unwrap();
    std::fs::create_dir_all(folder).unwrap();
    std::fs::copy(file, &path).unwrap();
    folder.to_owned()
}

fn on_stand_in(program: Program) -> Command {
    let mut command = program.library(&STAND_IN, "amdhip64").build();
    command.env("STREAMPOOL_HIP_LIBRARY", STAND_IN.join("libamdhip64.so"));
    command
}

/// Runs one case of a program in a process of its own. It must complain of nothing.
fn case(program: &Command, name: &str, backend: &str) -> String {
    let mut command = Command::new(program.get_program());
    for (variable, value) in program.get_envs() {
        match value {
            Some(value) => command.env(variable, value),
            None => command.env_remove(variable),
        };
    }
    let (out, err) = run(command.args([name, backend]));
    assert_eq!(err, "", "{name} on {backend}");
    out
}

fn all_cases(mut program: Command, backend: &str) {
    let (names, _) = run(&mut program);
    assert!(!names.is_empty());
    names.lines().for_each(|name| _ = case(&program, name, backend));
}

fn test_program(name: &str) -> Program {
    Program::new(&format!("capi/tests/c/{name}.c"))
}

fn example(name: &str) -> Program {
    Program::new(&format!("examples/c/{name}.c"))
}

#[test]
fn pools_on_the_host() {
    all_cases(test_program("pools").build(), "host");
}

#[test]
fn pools_on_the_simulator() {
    all_cases(test_program("pools").build(), "sim");
}

#[test]
fn sleep_spilling_and_growth() {
    ["host", "sim"].into_iter().for_each(|it| all_cases(test_program("sleep").build(), it));
}

#[test]
fn frees_wait_for_held_work() {
    all_cases(test_program("order").build(), "host");
}

#[test]
fn sharing() {
    all_cases(test_program("sharing").build(), "host");
}

#[test]
fn buffers_and_what_null_stands_for() {
    for backend in ["host", "sim"] {
        all_cases(test_program("natives").build(), backend);
    }
}

#[test]
fn a_back_end_from_callbacks() {
    all_cases(test_program("backend").build(), "");
}

#[test]
fn the_shapes_of_hip_and_pytorch() {
    all_cases(on_stand_in(test_program("adoption")), "hip");
}

#[test]
fn forks_and_exits() {
    all_cases(test_program("process").build(), "host");
    all_cases(on_stand_in(test_program("process")), "hip");
}

#[test]
fn a_hundred_exits_free_after_the_driver_has_gone() {
    let program = on_stand_in(test_program("process"));
    for _ in 0..100 {
        assert_eq!(case(&program, "free_at_exit", "hip"), "freed after the driver\n");
    }
}

#[test]
fn plug_ins_with_copies_of_the_library_share_one_pool() {
    let plug_ins = ["first", "second"].map(|name| {
        let library = library_folder().join("libstreampool.so");
        let folder = copy_to(&library, &format!("{name}/libstreampool.so"));
        let plug_in = test_program("plug_in").flag("-DPLUG_IN").flag("-shared").flag("-fPIC");
        plug_in.library(&folder, "streampool").build_alone()
    });
    let mut host = Command::new(test_program("plug_in").build_alone());
    assert_eq!(run(host.env_remove("LD_LIBRARY_PATH").args(plug_ins)).0, "1\n2\n");
}

#[test]
fn the_examples_that_need_no_sdk_run() {
    assert_eq!(run(&mut example("quickstart").build()).0, "42\n");
    assert_eq!(run(&mut example("sharing").build()).0, "42\n");
    assert_eq!(run(&mut example("backend").build()).0, "1000 blocks from 1 slab\n");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_header_is_also_cpp() {
    Program::in_language("capi/include/streampool.h", "c++").check();
}

#[test]
#[ignore = "needs .ci/rigs/cuda"]
fn the_cuda_programs_compile_against_nvidias_headers() {
    let with_cuda = |program: Program| program.headers(rig("cuda", "include"));
    with_cuda(Program::in_language("examples/c/cuda.c", "c++")).check();
    with_cuda(example("cudss")).check();
    with_cuda(example("custatevec")).check();
    let build = |program| with_cuda(program).library(&rig("cuda", "lib"), "cudart").build();
    build(example("cuda"));
    for option in ["-U", "-D"] {
        let program = test_program("cuda").flag(option).flag("CUDA_API_PER_THREAD_DEFAULT_STREAM");
        case(&build(program), "the_null_stream_follows_the_compile_option", "cuda");
    }
}

#[test]
#[ignore = "needs .ci/rigs/hip-headers"]
fn the_hip_example_compiles_against_amds_headers_and_runs_on_the_stand_in() {
    let headers = rig("hip-headers", "usr/include");
    let with_hip = |it: Program| it.headers(headers.clone()).flag("-D__HIP_PLATFORM_AMD__");
    with_hip(Program::in_language("examples/c/hip.c", "c++")).check();
    assert_eq!(run(&mut on_stand_in(with_hip(example("hip")))).0, "42\n");
}

#[test]
#[ignore = "needs .ci/rigs/cuda and .ci/rigs/torch-headers"]
fn slow_the_callbacks_fit_pytorch_and_throw_where_it_is_loaded() {
    let program = Program::new("capi/tests/c/torch.cpp").headers(rig("cuda", "include"));
    let program = program.headers(rig("torch-headers", "torch/include")).flag("-Wl,--no-as-needed");
    run(&mut on_stand_in(program.library(&rig("torch-headers", "torch/lib"), "c10")));
    run(Command::new("python3").args(["-m", "ast"]).arg(root("examples/c/pytorch.py")));
}

#[test]
#[ignore = "needs .ci/rigs/opencl"]
fn a_context_of_the_callers_on_opencl() {
    all_cases(test_program("opencl").flag("-l:libOpenCL.so.1").build(), "opencl");
}
