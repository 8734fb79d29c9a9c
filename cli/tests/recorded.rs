//! From a recording to a replay and its report.

#[allow(dead_code, reason = "no bundled trace is needed")]
mod common;

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::os::fd::FromRawFd;
use std::process::Stdio;
use std::ptr::{null, null_mut};

use common::{command, json, run};
use serde_json::Value;

const POOLS: &str = "op,id,bytes,stream,pool\nalloc,1,100,0,small\nalloc,2,8000000,0,</script>\n";

/// A path where there is no file.
fn scratch(name: &str) -> String {
    let path = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    _ = fs::remove_file(&path);
    path
}

#[track_caller]
fn refusal(arguments: &str, input: &str, status: i32) -> String {
    let output = run(arguments, input);
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// What a report's script is given.
fn data_of(report: &str) -> Value {
    let page = fs::read_to_string(report).unwrap();
    let (_, data) = page.split_once("id=\"data\">").unwrap();
    serde_json::from_str(data.split_once('<').unwrap().0).unwrap()
}

#[test]
fn a_recorded_stress_run_replays_with_every_kind_of_row() {
    let path = scratch("stress.csv");
    let mut stress = command("stress --backend sim --sim-lag 100 --threads 2 --seconds 1");
    let output = stress.env("STREAMPOOL", format!("record={path}")).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let text = fs::read_to_string(&path).unwrap();
    for word in ["\nalloc,", "\nfree,", "\nuse,", "\nrecord,", "\nwait,", ",none,"] {
        assert!(text.contains(word), "{word:?}");
    }
    for backend in ["host", "sim --sim-lag 100"] {
        let result = json(&format!("replay /dev/stdin --backend {backend}"), &text);
        assert!(result["pool"].as_str().unwrap().starts_with("sim:0/"), "{result}");
    }
}

#[test]
fn stress_finds_nothing_wrong_in_either_debugging_mode() {
    for backend in ["host", "sim --sim-lag 500 --sim-devices 2 --peers"] {
        for mode in ["check", "passthrough"] {
            let flags = format!("--seconds 0.5 --backend {backend} --settings {mode}=true");
            let output = run(&format!("stress {flags}"), "");
            assert!(output.status.success() && output.stderr.is_empty(), "{flags}: {output:?}");
        }
    }
}

#[test]
fn uses_hold_memory_back_and_waits_let_it_pass() {
    let held = |middle: &str, stream| {
        let rows =
            format!("op,id,bytes,stream alloc,1,{0},0 {middle} alloc,2,{0},{stream}", 64 << 20);
        let result =
            json("replay /dev/stdin --backend sim --sim-lag 1000", rows.replace(' ', "\n"));
        result["peak_reserved_bytes"].as_u64().unwrap() >> 26
    };
    assert_eq!([held("free,1,,0", 0), held("use,1,,1 free,1,,0", 0)], [1, 2]);
    assert_eq!(held("free,1,,0 record,9,,0 wait,9,,1", 1), 1);
    assert_eq!(held("record,9,,0 free,1,,0 wait,9,,1", 1), 2);
    assert_eq!([held("free,1,,idle", 1), held("free,1,,0", 1)], [1, 2]);
}

#[test]
fn the_largest_pool_is_replayed_unless_another_is_named() {
    let replay = "replay /dev/stdin --backend sim";
    let result = json(replay, POOLS);
    assert_eq!((&result["pool"], &result["operations"]), (&"</script>".into(), &1.into()));
    assert_eq!(result["other_pools"][0]["pool"], "small");
    assert!(String::from_utf8(run(replay, POOLS).stdout).unwrap().contains("left out       small"));
    assert_eq!(json(&format!("{replay} --pool small"), POOLS)["peak_live_bytes"], 100);
    let said = refusal(&format!("{replay} --pool tiny"), POOLS, 2);
    assert!(said.contains(r#"no pool "tiny"; its largest are "</script>", "small""#), "{said}");
}

#[test]
fn a_report_has_the_exact_peak_and_is_written_when_memory_runs_out() {
    let report = scratch("report.html");
    let replay = format!("replay /dev/stdin --backend sim --report {report}");
    let pair = |id| format!("alloc,0,{},0,\nfree,0,,0,\n", if id == 4321 { 1 << 30 } else { 512 });
    let result =
        json(&replay, &(POOLS.replace("</script>", "") + &(0..9000).map(pair).collect::<String>()));
    let data = data_of(&report);
    let picture = &data["picture"];
    let peak = &picture["samples"][picture["moment"].as_u64().unwrap() as usize];
    assert_eq!((&peak["live"], &peak["operation"]), (&result["peak_live_bytes"], &8644.into()));
    assert!(picture["samples"].as_array().unwrap().len() < 4000 && picture["peak"]["blocks"] == 2);

    assert!(refusal(&format!("{replay} --limit 2MiB"), POOLS, 1).contains("out of memory"));
    let data = data_of(&report);
    assert!(data["picture"]["failure"].as_str().unwrap().starts_with("out of memory"));
    assert_eq!(data["about"]["pool"], "</script>");
}

#[test]
fn a_report_that_cannot_be_written_is_refused_and_the_trace_is_kept() {
    let trace = scratch("kept.csv");
    fs::write(&trace, POOLS).unwrap();
    let replay = format!("replay {trace} --backend sim --report");
    assert!(refusal(&format!("{replay} {trace}"), "", 2).contains("it is the trace"));
    assert!(refusal(&format!("{replay} no/such.html"), "", 2).contains("no/such.html"));
    assert!(refusal(&format!("{replay} /dev/full"), "", 1).contains("No space left"));
    assert_eq!(fs::read_to_string(trace).unwrap(), POOLS);
}

#[test]
fn progress_shows_on_a_terminal_only() {
    let trace = scratch("progress.csv");
    fs::write(&trace, POOLS).unwrap();
    let replay = format!("replay {trace} --backend sim --report {}", scratch("progress.html"));
    let stress = "stress --backend sim --seconds 0.3";
    for (arguments, words) in [(&replay[..], "reading replaying drawing"), (stress, "stressing")] {
        assert_eq!(run(arguments, "").stderr, b"");
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: the last three arguments are optional, and the two descriptors are new.
        let [mut ours, theirs] = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()), 0);
            [ours, theirs].map(|fd| File::from_raw_fd(fd))
        };
        let status =
            command(arguments).env("TERM", "xterm").stdout(Stdio::null()).stderr(theirs).status();
        let mut shown = Vec::new();
        // A terminal that has been closed gives an error in place of an end.
        ours.read_to_end(&mut shown).unwrap_err();
        let shown = String::from_utf8_lossy(&shown);
        assert!(
            status.unwrap().success() && words.split(' ').all(|it| shown.contains(it)),
            "{shown}"
        );
    }
}

/// Replays `operations` rows of every kind. Returns the processor's seconds and the peak of memory.
#[allow(clippy::zombie_processes, reason = "`wait4` reaps it")]
fn cost(operations: u64) -> [f64; 2] {
    let report = scratch("long.html");
    let mut replay = command(&format!("replay /dev/stdin --backend host --report {report}"));
    let mut child = replay.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut rows = BufWriter::new(child.stdin.take().unwrap());
    writeln!(rows, "op,id,bytes,stream,pool\nalloc,0,8,none,other").unwrap();
    for id in 1..=operations / 10 {
        // One block in four stays live, and no id is used twice.
        let (a, b, size, id) = (id % 4, (id + 1) % 4, 256 + id * 7919 % 4096, 4 * id);
        let (second, third) = (id + 1, id + 2);
        writeln!(rows, "alloc,{id},{size},{a},main\nrecord,{id},,{a},\nwait,{id},,{b},").unwrap();
        writeln!(rows, "use,{id},,{b},\nalloc,{second},{},{b},main", size << 10).unwrap();
        writeln!(rows, "alloc,{third},{size},none,main\nfree,{third},,idle,").unwrap();
        writeln!(rows, "free,{id},,{a},\nfree,{second},,{b},\nalloc,{},256,{a},main", id + 3)
            .unwrap();
    }
    rows.into_inner().unwrap();
    // SAFETY: zeros are a valid `rusage`, and the child is ours.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0);
        (status, usage)
    };
    assert_eq!((status, &data_of(&report)["picture"]["operations"]), (0, &operations.into()));
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    [seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss as f64]
}

#[test]
#[ignore = "slow: run it with --release"]
fn ten_million_operations_cost_about_ten_times_one_million() {
    let ([time, memory], [long_time, long_memory]) = (cost(1_000_000), cost(10_000_000));
    println!("{time:.1} s and {memory} KiB, then {long_time:.1} s and {long_memory} KiB");
    // Growth with the square would give 100, so the bounds are far from any noise.
    assert!(long_time < 30.0 * time && long_memory < 15.0 * memory);
}
