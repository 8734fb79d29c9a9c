//! The command, end to end: its output and exit statuses.

mod common;

use std::process::Stdio;

use common::{command, json, run, trace};
use serde_json::Value;

const SMALL: &str = "op,id,bytes,stream\nalloc,0,3000000,0\nalloc,1,0,1\nalloc,2,5000000,1\n\
                     free,0,3000000,1\nfree,1,0,1\n";

#[track_caller]
fn assert_fails(arguments: &str, input: &str, status: i32, message: &str) {
    let output = run(arguments, input);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{arguments}: {stderr}");
    assert!(stderr.contains(message), "{arguments}: {stderr:?} lacks {message:?}");
}

fn backends() -> Vec<Value> {
    json("devices", "").as_array().unwrap().clone()
}

#[test]
fn devices_lists_each_back_end_with_its_devices_or_a_reason() {
    let text = String::from_utf8(run("devices", "").stdout).unwrap();
    for entry in backends() {
        let name = entry["backend"].as_str().unwrap();
        let none = entry["devices"].as_array().unwrap().is_empty();
        assert_eq!(none, entry["reason"].is_string(), "{entry}");
        assert!(!none || !["host", "sim"].contains(&name), "{entry}");
        assert!(text.contains(name), "{text}");
        if none {
            let reason = entry["reason"].as_str().unwrap();
            assert_fails(&format!("replay /dev/stdin --backend {name}"), SMALL, 3, reason);
            assert_fails(&format!("stress --backend {name}"), "", 3, reason);
        }
    }
    assert!(["host", "sim", "cuda"].iter().all(|name| text.contains(name)), "{text}");
}

#[test]
fn replay_reports_every_promised_key() {
    for backing in ["pages", "slabs"] {
        let result = json(&format!("replay /dev/stdin --backend sim --backing {backing}"), SMALL);
        assert_eq!((&result["backend"], &result["backing"]), (&"sim".into(), &backing.into()));
        assert_eq!(result["operations"], 5);
        assert_eq!(result["peak_live_bytes"], 8_000_000);
        assert!(result["peak_reserved_bytes"].as_u64().unwrap() >= 8_000_000);
        for key in ["first_pass_ms", "first_pass_driver_calls", "warm_ns_per_op"] {
            assert!(result[key].as_f64().unwrap() > 0.0, "{key}");
        }
        assert!(result["warm_page_calls"].is_u64());
    }
}

#[test]
fn auto_says_which_back_end_it_took() {
    let taken = json("replay /dev/stdin", SMALL)["backend"].clone();
    assert!(taken != "sim" && backends().iter().any(|entry| entry["backend"] == taken), "{taken}");
    let text = String::from_utf8(run("replay /dev/stdin", SMALL).stdout).unwrap();
    assert!(text.contains(&format!("back end       {}", taken.as_str().unwrap())), "{text}");
    assert!(text.contains("peak live      7.6 MiB"), "{text}");
}

#[test]
fn a_limit_is_a_size_or_a_multiple_rounded_up() {
    assert!(
        json("replay /dev/stdin --backend SIM --limit None --slack Auto", SMALL)["limit_bytes"]
            .is_null()
    );
    assert_eq!(
        json("stress --seconds 0.1 --backend sim --limit 1% --slack 5% --max-size 1e6", "")["limit_bytes"],
        (80_u64 << 30) / 100
    );
    let sizes = [("8GiB", 8_u64 << 30), ("16777216", 16 << 20), ("8e9", 8_000_000_000)];
    for (limit, bytes) in sizes.into_iter().chain([("1.6x", 14 << 20), ("80%", 64 << 30)]) {
        let result = json(&format!("replay /dev/stdin --backend sim --limit {limit}"), SMALL);
        assert_eq!(result["limit_bytes"], bytes);
        assert!(result["peak_reserved_bytes"].as_u64().unwrap() <= bytes);
    }
    assert_fails("replay /dev/stdin --backend sim --limit 0.5x", SMALL, 1, "out of memory");
}

#[test]
fn lines_and_tags_are_summed_at_the_peak() {
    let trace = "op,id,bytes,stream,pool,line,tag\nalloc,9,1,0,other,no.py:1,no\n\
        alloc,1,500,0,p,gone.py:1,\nfree,1,,0,,,\nalloc,2,300,0,p,\"a,\"\"b.py:2\",kv\n\
        alloc,3,400,0,p,,kv\nalloc,4,200,0,p,\"a,\"\"b.py:2\",\nfree,4,,0\nalloc,5,8,0,p,\"cut";
    let result = json("replay /dev/stdin --backend sim", trace);
    let holder = |name: Option<&str>, bytes, blocks| serde_json::json!({ "name": name, "bytes": bytes, "blocks": blocks });
    assert_eq!(
        result["lines"],
        Value::from([holder(Some("a,\"b.py:2"), 500, 2), holder(None, 400, 1)])
    );
    assert_eq!(result["tags"], Value::from([holder(Some("kv"), 700, 2), holder(None, 200, 1)]));
    assert_fails("replay /dev/stdin --backend sim", trace, 0, "line 9: the last row is cut off");
}

#[test]
fn replay_runs_on_a_lagging_second_device() {
    let flags = "--backend sim --sim-devices 2 --device 1 --sim-lag 1000";
    assert_eq!(json(&format!("replay {} {flags}", trace("bert-serve")), "")["device"], 1);
}

#[test]
fn bad_arguments_and_input_exit_with_2() {
    for (flags, message) in [
        ("--backend metal", "expected auto, host"),
        ("--limit lots", "expected a size"),
        ("--limit 0x", "positive multiple"),
        ("--limit NaNx", "positive multiple"),
        ("--backing heap", "pages or slabs"),
        ("--backend sim --device 1", "no device 1"),
        ("--backend sim --sim-devices 65", "--sim-devices"),
        ("--backend host --sim-lag 5", "need --backend sim"),
        ("--backend sim --settings colour=red", "colour"),
        ("--backend sim --slack=-1", "slack"),
    ] {
        assert_fails(&format!("replay /dev/stdin {flags}"), SMALL, 2, message);
    }
    assert_fails("", "", 2, "Usage");
    assert_fails("replay no-such-file.csv", "", 2, "no-such-file.csv");
    assert_fails("replay /dev/stdin", &format!("{SMALL}free,9,1,0\n"), 2, "line 7: block 9");
    assert_fails("stress --seconds 0", "", 2, "positive number");
    assert_fails("stress --backend sim --peers", "", 2, "several devices");
    assert!(run("--help", "").status.success());
}

#[test]
fn a_closed_pipe_is_no_failure() {
    for arguments in ["devices", "devices --json", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn stress_finds_nothing_wrong() {
    for flags in [
        "--backend host",
        "--backend host --backing slabs",
        "--backend host --limit 32MiB",
        "--backend sim",
        "--backend sim --sim-lag 500 --limit 32MiB",
        "--backend sim --sim-lag 500 --sim-devices 2 --peers --backing slabs",
    ] {
        let result = json(&format!("stress --seconds 0.5 --seed 7 {flags}"), "");
        assert_eq!(result["violations"], 0, "{flags}");
        assert!(result["operations"].as_u64().unwrap() > 0, "{flags}");
    }
}
