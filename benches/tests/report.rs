//! The report, and the pages that are made from it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use streampool_bench::report::{markdown, published};

#[test]
fn the_docs_show_the_published_run() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let results = serde_json::from_slice(&fs::read(root.join("benches/results.json")).unwrap());
    for (path, text) in published(&results.unwrap(), &root).unwrap() {
        let cure = "run `streampool-bench --publish benches/results.json`";
        assert!(fs::read_to_string(&path).unwrap() == text, "{} differs; {cure}", path.display());
    }
}

/// The report of a run whose only case is a pair of 256 B. Null rounds are a failure.
fn report(ours: Value, peers: [Value; 2]) -> String {
    let [first, second] = peers;
    let all = [("streampool", "ours", ours), ("A", "peer", first), ("B", "peer", second)];
    let contenders = all.each_ref().map(|(name, role, _)| json!({ "name": name, "role": role }));
    let outcomes = all.map(|(name, _, rounds)| {
        let failed = rounds.is_null();
        json!({
            "part": "calls", "case": "256 B", "contender": name,
            "figures": if failed { json!({}) } else { json!({ "ns": rounds }) },
            "reason": failed.then_some("it failed"),
        })
    });
    let run = json!({
        "hardware": "", "rounds": 3, "notes": [], "failures": [],
        "contenders": contenders, "outcomes": outcomes,
    });
    markdown(&serde_json::from_value(run).unwrap())
}

#[track_caller]
fn assert_bar(report: &str, measured: &str, met: &str) {
    let row =
        format!("| Pair, 256 B | 5× the speed of stream-ordered peers | {measured} | {met} |");
    assert!(report.contains(&row), "{report}");
}

#[test]
fn a_bar_sets_our_median_round_against_the_fastest_peer() {
    let peers = || [json!([1200, 1200, 1200]), json!([200, 190, 900])];
    let met = report(json!([500, 40, 30]), peers());
    assert_bar(&met, "5.00× B", "yes");
    assert!(met.contains("| A | 1,200 |"), "{met}");
    assert_bar(&report(json!([50, 50, 30]), peers()), "4.00× B", "**no**");
}

#[test]
fn a_peer_that_fails_can_win_us_no_bar() {
    let peers = || [json!([1000]), Value::Null];
    let unjudged = report(json!([10]), peers());
    assert_bar(&unjudged, "100× A", "not judged");
    assert!(unjudged.contains("- B (256 B): it failed."), "{unjudged}");
    assert_bar(&report(json!([500]), peers()), "2.00× A", "**no**");
}
