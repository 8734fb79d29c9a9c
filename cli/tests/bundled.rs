//! The bundled traces, and the memory that the pool may hold for them.

mod common;

use common::{json, trace};
use serde_json::Value;

const STEADY: f64 = 1.05;
const IRREGULAR: f64 = 1.2;

/// Each trace's name, operations, peak live MiB, and bar for peak reserved over peak live.
const TRACES: [(&str, u64, f64, f64); 7] = [
    ("resnet-train", 19_243, 5628.0, STEADY),
    ("gpt2-train", 115_190, 12_964.0, STEADY),
    ("lora-finetune", 111_891, 8323.0, STEADY),
    ("llama-decode", 164_848, 4991.0, STEADY),
    ("gnn-train", 27_579, 6695.0, STEADY),
    ("bert-serve", 58_651, 2256.0, IRREGULAR),
    ("cupy-analytics", 10_780, 2178.0, IRREGULAR),
];

fn replay(name: &str, flags: &str) -> Value {
    json(&format!("replay {} {flags}", trace(name)), "")
}

fn overhead(result: &Value) -> f64 {
    result["peak_reserved_bytes"].as_f64().unwrap() / result["peak_live_bytes"].as_f64().unwrap()
}

#[test]
fn every_trace_replays() {
    for flags in ["--backend host", "--backend sim", "--backend sim --backing slabs"] {
        for (name, operations, live_mib, _) in TRACES {
            let result = replay(name, flags);
            assert_eq!(result["operations"], operations);
            let measured_mib = result["peak_live_bytes"].as_f64().unwrap() / f64::from(1 << 20);
            assert!((measured_mib - live_mib).abs() < 1.0, "{result}");
            assert!(overhead(&result) >= 1.0, "{result}");
        }
    }
}

#[test]
fn fixed_shapes_settle_to_no_page_calls() {
    assert_eq!(replay("resnet-train", "--backend sim")["warm_page_calls"], 0);
}

#[test]
fn default_settings_hold_little_more_than_is_live() {
    for (name, .., bar) in TRACES {
        let overhead = overhead(&replay(name, "--backend sim"));
        assert!(overhead <= bar, "{name}: {overhead:.3} is over {bar}");
    }
}

#[test]
#[ignore = "takes a minute unless optimised; .ci/full runs it"]
fn every_trace_completes_under_a_tight_limit() {
    for (name, ..) in TRACES {
        let result = replay(name, "--backend sim --limit 1.02x");
        let [held, limit] = ["peak_reserved_bytes", "limit_bytes"].map(|k| result[k].as_u64());
        assert!(held.unwrap() <= limit.unwrap(), "{result}");
    }
}
