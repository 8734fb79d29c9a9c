//! `streampool exec`. The ignored tests need `.ci/rigs/cuda`, and run on the CUDA rig.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use streampool_cuda_rig::Run;

const COMMAND: &str = env!("CARGO_BIN_EXE_streampool");
const TMP: &str = env!("CARGO_TARGET_TMPDIR");
const TOOLKIT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.rigs/cuda");

fn compile(source: &str, name: &str, flags: &[&str]) -> String {
    let (driver, program) = (Run::new("").unwrap(), format!("{TMP}/{name}"));
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o", &program]);
    compiler.arg(format!("tests/exec/{source}")).arg(format!("-isystem{TOOLKIT}/include"));
    compiler.arg("-L").arg(driver.libraries()).arg(format!("-L{TOOLKIT}/lib"));
    succeeded(compiler.args(flags).arg("-ldl").output().unwrap());
    program
}

const DRIVER: &str = "-l:libcuda.so.1";
const AS_LIBRARY: [&str; 3] = ["-DLIBRARY", "-shared", "-fPIC"];
static QUESTIONS: LazyLock<String> =
    LazyLock::new(|| compile("questions.c", "questions", &[DRIVER]));
static USER: LazyLock<String> = LazyLock::new(|| compile("user.c", "user", &[DRIVER]));

/// Its standard output and error.
#[track_caller]
fn succeeded(output: Output) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{}\n{out}\n{err}", output.status);
    (out, err)
}

fn exec(arguments: &[&str]) -> Command {
    let mut command = Command::new(COMMAND);
    command.arg("exec").args(arguments).env_remove("STREAMPOOL");
    command
}

/// Runs a command on the rig, and gives what it printed and the rules that it broke.
#[track_caller]
fn on_rig(switches: &str, command: &mut Command) -> (String, String, BTreeSet<String>) {
    let run = Run::new(switches).unwrap();
    let output = run.prepare(command).output().unwrap();
    let findings = run.verdict().err().unwrap_or_default();
    assert!(output.status.success(), "{output:?}\n{findings}");
    let (out, err) = succeeded(output);
    (out, err, findings.lines().skip(1).map(str::to_owned).collect())
}

/// What `user.c` prints under `exec`, with these settings.
#[track_caller]
fn user(settings: &str, words: &str) -> (String, String) {
    let mut command = exec(&[&USER]);
    let (out, err, findings) =
        on_rig("gpus=2", command.args(words.split(' ')).env("STREAMPOOL", settings));
    assert!(findings.is_empty(), "{findings:?}");
    (out, err)
}

#[test]
#[ignore = "needs CUDA's headers"]
fn the_drivers_answers_do_not_change() {
    for (way, switches, settings) in [
        ("runtime", "gpus=2", ""),
        ("linked", "gpus=2", ""),
        ("dlsym", "gpus=2,no-register", ""),
        ("per-thread", "gpus=2", ""),
        ("runtime", "gpus=2,no-pages", ""),
        ("runtime", "gpus=3,peers=2", ""),
        ("runtime", "gpus=2", "check=true"),
    ] {
        let (expected, _, own_faults) = on_rig(switches, Command::new(&*QUESTIONS).arg(way));
        assert!(expected.lines().count() > 100 && expected.contains("a peer to ask about: 1"));
        let mut command = exec(&[&QUESTIONS, way]);
        let (answers, said, faults) = on_rig(switches, command.env("STREAMPOOL", settings));
        let changed: Vec<_> =
            expected.lines().zip(answers.lines()).filter(|(a, b)| a != b).collect();
        assert!(expected == answers, "{way} {switches}: {changed:#?}\n{said}");
        // Only the pool says this, so the answers were its own.
        assert!(said.contains("streampool: out of memory"), "{said}");
        let ours: Vec<_> = faults.difference(&own_faults).collect();
        assert!(ours.is_empty(), "{way} {switches}: {ours:#?}");
    }
}

#[test]
#[ignore = "needs CUDA's headers and runtime"]
fn nvidias_runtime_takes_the_replacements() {
    let symbols = [
        "cuMemAlloc_v2",
        "cuMemFree_v2",
        "cuMemAllocPitch_v2",
        "cuMemHostAlloc",
        "cuMemAllocAsync",
        "cuMemAllocAsync_ptsz",
        "cuMemFreeAsync",
        "cuStreamCreate",
        "cuStreamDestroy_v2",
        "cuStreamBeginCapture_v2",
        "cuPointerGetAttributes",
        "cuIpcOpenMemHandle_v2",
    ];
    let rpath = format!("-Wl,-rpath,{TOOLKIT}/lib");
    for flags in [["-lcudart_static", "-lrt"], ["-lcudart", &rpath]] {
        let program = compile("runtime.c", &format!("runtime{}", flags[0]), &flags);
        assert_eq!(
            on_rig("", Command::new(&program).args(symbols)).0,
            "driver ".repeat(symbols.len())
        );
        assert_eq!(
            on_rig("", exec(&[&program]).args(symbols)).0,
            "replacement ".repeat(symbols.len())
        );
    }
}

#[test]
#[ignore = "needs CUDA's headers"]
fn a_limit_caps_a_program_and_shows_as_the_devices_size() {
    let (out, said) = user("limit=64MiB", "alloc 40 total alloc 40 async 40 async 20");
    assert_eq!(out, "0 24/64 2 2 0 ");
    assert_eq!(said.matches("streampool: out of memory").count(), 1, "{said}");
}

#[test]
#[ignore = "needs CUDA's headers"]
fn children_are_on_the_pool_too() {
    let mut command = exec(&["sh", "-c", "\"$0\" alloc 100; true", &USER]);
    assert_eq!(on_rig("", command.env("STREAMPOOL", "limit=64MiB")).0, "2 ");
}

#[test]
#[ignore = "needs CUDA's headers"]
fn a_forked_child_is_refused_as_the_driver_refuses_it() {
    assert_eq!(on_rig("", &mut exec(&[&USER, "alloc", "1", "fork", "alloc", "1"])).0, "0 3 0 ");
}

#[test]
#[ignore = "needs CUDA's headers"]
fn spilling_recording_and_checking_apply() {
    assert_eq!(user("limit=64MiB,spill=64MiB", "alloc 60 alloc 60 alloc 60").0, "0 0 2 ");

    let trace = format!("{TMP}/exec.csv");
    user(&format!("record={trace}"), "alloc 3 async 5");
    let trace = fs::read_to_string(trace).unwrap();
    assert!(trace.contains(",3145728") && trace.contains(",5242880"), "{trace}");

    let said = user("check=true", "overrun alloc 3").1;
    assert!(
        said.contains("overrun: a write at offset 1000")
            && said.contains("3.0 MiB in 1 block live"),
        "{said}"
    );
}

#[test]
#[ignore = "needs CUDA's headers"]
fn a_bad_setting_fails_aloud() {
    let (out, said) = user("limt=1GiB", "alloc 1");
    assert!(out != "0 " && said.contains("bad setting `limt`"), "{out} {said}");
}

#[test]
#[ignore = "needs CUDA's headers"]
fn networking_and_named_libraries_keep_the_drivers_allocator() {
    let flags = [&AS_LIBRARY[..], &[DRIVER]].concat();
    // The statuses of a plain and a stream-ordered allocation, each over the limit.
    for (file, options, expected) in [
        ("libnccl.so.2", &[][..], "02 2 "),
        ("libother.so", &[], "22 2 "),
        ("libother.so", &["--exclude", "none,other"], "00 2 "),
        ("libother.so", &["--exclude", "/usr/lib/libother.so"], "00 2 "),
    ] {
        let library = compile("user.c", file, &flags);
        let mut command = exec(options);
        command.args([&USER, "library", &library, "100", "alloc", "100"]);
        assert_eq!(on_rig("", command.env("STREAMPOOL", "limit=64MiB")).0, expected, "{options:?}");
    }
}

#[test]
#[ignore = "needs CUDA's headers"]
fn it_says_when_cuda_was_used_behind_its_back() {
    assert!(user("", "unseen").1.contains("none of its calls was caught"));
    assert_eq!(user("", "alloc 1").1, "");
    // This one is linked to the driver, and never starts it.
    assert_eq!(on_rig("", &mut exec(&[&USER])), Default::default());
}

#[test]
fn a_program_with_no_cuda_is_untouched() {
    let library = compile("bystander.c", "libbystander.so", &AS_LIBRARY);
    let program = compile("bystander.c", "bystander", &[]);
    let expected = "found 0, with an error 1\nfound 1, with an error 0\ngetpid -1\na namesake 42\n";
    for mut command in [Command::new(&program), exec(&[&program])] {
        let output = command.arg(&library).env("LD_PRELOAD", &library).output().unwrap();
        assert_eq!(succeeded(output), (expected.into(), String::new()));
    }
}

#[test]
fn arguments_statuses_and_signals_pass_through() {
    let printed = exec(&["printf", "%s|", "--json", "--help", "a b", "--", ""]).output().unwrap();
    assert_eq!(succeeded(printed).0, "--json|--help|a b|--||");
    assert_eq!(succeeded(exec(&["echo", "--json"]).output().unwrap()).0, "--json\n");
    assert_eq!(exec(&["--", "sh", "-c", "exit 7"]).status().unwrap().code(), Some(7));
    for signal in [libc::SIGTERM, libc::SIGPIPE] {
        let status = exec(&["sh", "-c", &format!("kill -{signal} $$")]).status().unwrap();
        assert_eq!(status.signal(), Some(signal));
    }
}

#[test]
fn a_program_that_cannot_run_is_named() {
    for (program, status) in [("no-such-program", 127), ("./Cargo.toml", 126)] {
        let output = exec(&[program]).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("cannot run {program}")));
    }
    assert_eq!(exec(&[]).output().unwrap().status.code(), Some(2));
}

#[test]
fn the_library_is_found_beside_a_copy_of_the_command() {
    let folder = PathBuf::from(TMP).join("exec with spaces");
    _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    fs::hard_link(COMMAND, folder.join("streampool")).unwrap();
    let run = || {
        let mut command = Command::new(folder.join("streampool"));
        command
            .args(["exec", "cat", "/proc/self/maps"])
            .env_remove("LD_LIBRARY_PATH")
            .output()
            .unwrap()
    };
    let name = "libstreampool_preload.so";
    assert_eq!(run().status.code(), Some(3));
    assert!(String::from_utf8_lossy(&run().stderr).contains(name));

    fs::hard_link(Path::new(COMMAND).with_file_name("deps").join(name), folder.join(name)).unwrap();
    let (maps, said) = succeeded(run());
    assert!(maps.contains(&format!("exec with spaces/{name}")) && said.is_empty(), "{said}");
}
