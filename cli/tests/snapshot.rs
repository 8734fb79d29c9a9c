//! PyTorch's snapshots: what is read from them, and what the command forecasts.

#[allow(dead_code)]
mod common;
mod pickles;

use std::io::{self, Read};

use pickles::{entry, job, pickle, segment};
use serde_json::{Value, json};
use streampool_cli::trace::Operation::*;
use streampool_cli::trace::Trace;

const MIB: usize = 1 << 20;

fn snapshot(segments: &[Value], entries: &[Value]) -> Value {
    json!({ "segments": segments, "device_traces": [entries] })
}

fn with(mut record: Value, key: &str, value: Value) -> Value {
    record[key] = value;
    record
}

fn read(snapshot: &Value) -> Trace {
    Trace::read(&pickle(snapshot)[..]).unwrap()
}

fn replay(snapshot: &Value, flags: &str) -> Value {
    common::json(&format!("replay /dev/stdin {flags}"), pickle(snapshot))
}

#[track_caller]
fn assert_warns(trace: &Trace, expected: &str) {
    assert!(trace.warnings().iter().any(|it| it.contains(expected)), "{:?}", trace.warnings());
}

#[track_caller]
fn assert_refused(source: impl Read, expected: &str) {
    let message = Trace::read(source).unwrap_err().to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

/// Each block is larger than the last, so PyTorch takes a new segment for it.
fn growing() -> Value {
    let blocks = (1..=4).map(|n| (n << 30, 100 * n * MIB));
    let actions = ["segment_alloc", "alloc", "free_requested", "free_completed"];
    let entries = blocks.clone().flat_map(|(at, size)| actions.map(|it| entry(it, at, size)));
    let entries: Vec<_> = entries.chain([entry("segment_free", 1 << 30, 100 * MIB)]).collect();
    snapshot(&blocks.skip(1).map(|(at, size)| segment(at, size, 0)).collect::<Vec<_>>(), &entries)
}

#[test]
fn the_forecast_has_both_allocators_and_the_smallest_limit() {
    let result = replay(&growing(), "");
    assert_eq!((&result["backend"], &result["warnings"]), (&json!("sim"), &json!([])));
    assert_eq!(result["peak_live_bytes"], 400 * MIB);
    assert_eq!(result["pytorch"]["peak_reserved_bytes"], 1000 * MIB);
    let forecast = result["peak_reserved_bytes"].as_u64().unwrap() as usize;
    assert!((400 * MIB..=420 * MIB).contains(&forecast), "{result}");
    assert_eq!(result["smallest_limit_bytes"], 400 * MIB);
    assert_eq!(
        replay(&growing(), "--limit 400MiB --backend host")["peak_reserved_bytes"],
        400 * MIB
    );

    let output = common::run("replay /dev/stdin --limit 398MiB", pickle(&growing()));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("(limit=400MiB)"), "{output:?}");
}

#[test]
fn a_history_may_begin_anywhere() {
    let mut random = fastrand::Rng::with_seed(1);
    let steps: Vec<_> = (0..61).map(|_| (random.u8(..12), random.u16(..))).collect();
    for lost in 0..=steps.len() {
        let (snapshot, peak) = job(&steps, lost);
        let trace = read(&snapshot);
        assert_eq!(trace.peak_live_bytes(), peak, "{lost}");
        assert_eq!(trace.cleanup().len(), snapshot["segments"].as_array().unwrap().len());
        match lost {
            0 => assert!(trace.warnings().is_empty()),
            61 => assert_warns(&trace, "no history"),
            _ => assert_warns(&trace, "begins midway"),
        }
    }
}

#[test]
fn a_block_is_free_once_other_streams_have_finished_with_it() {
    let [first, second] = [0, 4096].map(|at| entry("alloc", at, 1000));
    let entries =
        [first, entry("free_requested", 0, 1000), second, entry("free_completed", 0, 1000)];
    assert_eq!(read(&snapshot(&[], &entries)).peak_live_bytes(), 2048);
    // `skip_actions` can leave either kind of free out.
    assert_eq!(read(&snapshot(&[], &entries[..3])).peak_live_bytes(), 1024);
}

#[test]
fn gaps_and_failed_requests_are_told() {
    let failure = json!({ "action": "oom", "device_free": 5, "size": 9 * MIB, "stream": 0 });
    let later = json!({ "action": "from a later release" });
    let entries = [entry("alloc", 0, MIB), entry("alloc", 0, 2 * MIB), failure, later];
    let trace = read(&snapshot(&[segment(0, 2 * MIB, 2 * MIB)], &entries));
    assert_eq!(trace.peak_live_bytes(), 2 * MIB);
    assert_warns(&trace, "has gaps");
    assert_warns(&trace, "asked for 9.0 MiB with 2.0 MiB live");

    // The block at the end lies where the history had one, so it came after the history.
    let entries = [entry("alloc", 512, MIB), entry("free_completed", 512, MIB)];
    assert_eq!(read(&snapshot(&[segment(0, MIB, MIB)], &entries)).peak_live_bytes(), MIB);
}

#[test]
fn the_segments_of_old_releases_are_read() {
    let frames = json!([{ "filename": "old.py", "line": 7, "name": "f" }]);
    let history = json!([{ "addr": 0, "real_size": 600, "frames": frames }]);
    let blocks = json!([
        { "size": 4096, "state": "active_allocated", "history": history },
        { "size": 512, "state": "inactive", "history": history },
        { "size": 2048, "state": "active_pending_free" },
    ]);
    let result = replay(&json!([with(segment(0, 2 * MIB, 0), "blocks", blocks)]), "");
    assert_eq!(result["peak_live_bytes"], 3072);
    assert_eq!(result["lines"][1], json!({ "name": "old.py:7", "bytes": 1024, "blocks": 1 }));
}

#[test]
fn each_device_is_a_pool() {
    let segments = [segment(0, 2 * MIB, MIB), with(segment(0, 8 * MIB, 0), "device", json!(2))];
    let both =
        json!({ "segments": segments, "device_traces": [[], [], [entry("alloc", 0, 3 * MIB)]] });
    let result = replay(&both, "");
    assert_eq!(result["pool"], "cuda:2");
    assert_eq!(result["pytorch"]["peak_reserved_bytes"], 8 * MIB);
    assert_eq!(result["other_pools"], json!([{ "pool": "cuda:0", "peak_live_bytes": MIB }]));
    assert_eq!(replay(&both, "--pool cuda:0")["pytorch"]["peak_reserved_bytes"], 2 * MIB);
}

#[test]
fn a_private_pool_keeps_its_memory_until_it_is_released() {
    const SIZE: usize = 64 * MIB;
    let graph = ["segment_alloc", "alloc", "free_completed"].map(|it| entry(it, 0, SIZE));
    let ordinary = [entry("alloc", 1 << 30, SIZE)];
    let segments = [with(segment(0, SIZE, 0), "segment_pool_id", json!([0, 1]))];
    let limit = |snapshot| replay(&snapshot, "")["smallest_limit_bytes"].clone();
    assert_eq!(limit(snapshot(&segments, &[&graph[..], &ordinary].concat())), 2 * SIZE);

    // The same addresses were no private pool's before.
    let trace = read(&snapshot(&segments, &[&graph[1..], &graph].concat()));
    assert!(matches!(
        trace.operations(),
        [Alloc { .. }, Free { .. }, AllocPrivate { .. }, FreePrivate { .. }]
    ));

    let named = |it| with(it, "pool_id", json!([0, 1]));
    let (graph, release) = (graph.map(named), [named(entry("segment_free", 0, SIZE))]);
    assert_eq!(limit(snapshot(&[], &[&graph[..], &ordinary].concat())), 2 * SIZE);
    assert_eq!(limit(snapshot(&[], &[&graph[..], &release, &ordinary].concat())), SIZE);
}

#[test]
fn a_line_is_the_users_own_and_stays_text() {
    let torch = "/env/lib/python3.12/site-packages/torch/nn/modules/linear.py";
    let package = "/env/lib/python3.12/site-packages/transformers/model.py";
    let python = "/usr/lib/python3.12/runpy.py";
    let stacks: [&[_]; 4] = [
        &["??", "Blas.cpp", torch, package, "/tmp/torchinductor_a/b.py", "\x1b[2J.py", "main.py"],
        &["<frozen runpy>", torch, package, python],
        &["Blas.cpp", torch],
        &["??"],
    ];
    let entries = stacks.iter().enumerate().map(|(n, files)| {
        let frames = files.iter().map(|it| json!({ "filename": it, "line": 9, "name": "f" }));
        let entry = with(entry("alloc", n << 30, (4 - n) * MIB), "frames", frames.collect());
        with(entry, "user_metadata", json!(if n < 2 { "weights" } else { "" }))
    });
    let snapshot = snapshot(&[], &entries.collect::<Vec<_>>());
    let result = replay(&snapshot, "");
    let names: Value =
        result["lines"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect();
    assert_eq!(names, json!(["\x1b[2J.py:9", format!("{package}:9"), format!("{torch}:9"), null]));
    assert_eq!(result["tags"][0], json!({ "name": "weights", "bytes": 7 * MIB, "blocks": 2 }));
    let text =
        String::from_utf8(common::run("replay /dev/stdin", pickle(&snapshot)).stdout).unwrap();
    assert!(text.contains("4.0 MiB  \\u{1b}[2J.py:9"), "{text}");
}

#[test]
fn other_pickles_are_refused_by_cause() {
    let whole = pickle(&growing());
    assert_refused(&whole[..whole.len() / 2], "cut short");
    assert_refused(&b"\x80\x02ccollections\nOrderedDict\n)R."[..], "names a Python class");
    assert_refused(&pickle(&json!({ "weights": [1] }))[..], "not a PyTorch memory snapshot");
    assert_refused(&pickle(&snapshot(&[], &[]))[..], "no allocations");
    assert_refused(&pickle(&snapshot(&[], &[json!({ "action": "alloc" })]))[..], "no `addr`");
    assert_refused(&pickle(&snapshot(&[], &[entry("alloc", 0, usize::MAX)]))[..], "1 PiB");
}

#[test]
fn a_pickle_past_a_limit_is_refused() {
    let under = |key: &str, value: &[u8]| {
        [b"\x80\x04}(\x8c\x08segments]\x8c", &[key.len() as u8][..], key.as_bytes(), value, b"u."]
            .concat()
    };
    let nested = |depth: usize| under("x", &[b"]".repeat(depth), b"a".repeat(depth - 1)].concat());
    assert_refused(&nested(31)[..], "no allocations");
    assert_refused(&nested(32)[..], "passes a limit");
    assert_refused(&nested(100_000)[..], "passes a limit");
    // Each tuple holds the one before it twice.
    assert_refused(&under("x", &[&b"N"[..], &b"2\x86".repeat(28)].concat())[..], "passes a limit");
    assert_refused(
        &under("device_traces", b"](](}\x8c\x06action\x8c\x03ooms222ee")[..],
        "repeated",
    );
    assert_refused(b"\x80\x04".chain(io::repeat(b'N').take(20_000_001)), "more values");
}
