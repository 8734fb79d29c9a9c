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

/// The published run's chart, with these figures for streampool's 16 MiB items.
fn chart(figures: Value) -> String {
    let mut run: Value = serde_json::from_str(include_str!("../results.json")).unwrap();
    let mut outcomes = run["outcomes"].as_array_mut().unwrap().iter_mut();
    let ours = outcomes.find(|it| it["case"] == "16 MiB items" && it["contender"] == "streampool");
    ours.unwrap()["figures"] = figures;
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let [_, (_, chart), _] = published(&serde_json::from_value(run).unwrap(), &root).unwrap();
    chart
}

#[test]
fn the_chart_shows_both_sorts_of_queue_and_the_whole_time_of_an_item() {
    let chart = chart(json!({ "ns": [77_700], "ns_in_calls": [5] }));
    for words in [">streampool, registered queues<", ">streampool, bare handles<", ">77.7<"] {
        assert!(chart.contains(words), "{chart} lacks {words}");
    }
    assert_eq!(chart.matches("<rect class=\"bare\"").count(), 6);
}

/// The report of a run of pairs, with these rounds at 256 B. Null rounds are a failure. At the
/// other sizes streampool is ten times as fast as both peers.
fn report(ours: Value, peers: [Value; 2]) -> String {
    let [first, second] = peers;
    let all = [("streampool", "ours", ours), ("A", "peer", first), ("B", "peer", second)];
    let contenders = all.each_ref().map(|(name, role, _)| json!({ "name": name, "role": role }));
    let outcomes = all.map(|(name, role, rounds)| {
        let other = json!([if role == "ours" { 10 } else { 100 }]);
        [("256 B", rounds), ("1 MiB", other.clone()), ("64 MiB", other)].map(|(case, rounds)| {
            let failed = rounds.is_null();
            json!({
                "part": "calls", "case": case, "contender": name,
                "figures": if failed { json!({}) } else { json!({ "ns": rounds }) },
                "reason": failed.then_some("it failed"),
            })
        })
    });
    let run = json!({
        "hardware": "", "rounds": 3, "notes": [], "failures": [],
        "contenders": contenders, "outcomes": outcomes.as_flattened(),
    });
    markdown(&serde_json::from_value(run).unwrap())
}

#[track_caller]
fn assert_bar(report: &str, measured: &str, met: &str) {
    let row = format!("| 256 B: {measured}; 1 MiB: 10.0× A; 64 MiB: 10.0× A | {met} |");
    assert!(report.contains(&row), "{report}");
}

#[test]
fn a_bar_counts_once_however_many_cases_it_has() {
    for (ours, summary) in [(10, "1 of 5 met, 0 missed"), (50, "0 of 5 met, 1 missed")] {
        let report = report(json!([ours]), [json!([100]), json!([100])]);
        assert!(report.contains(summary), "{report}");
    }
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

#[test]
fn our_time_is_taken_at_the_limit_that_expandable_segments_need() {
    let ours = json!({ "limit": [1.01], "ns": [900], "1.01": [900], "1.1": [100] });
    let theirs = json!({ "limit": [1.1], "ns": [400] });
    let outcomes = [("streampool", ours), ("PyTorch, expandable", theirs)].map(|(who, figures)| {
        json!({ "part": "limits", "case": "mine, limited", "contender": who, "figures": figures })
    });
    let run = json!({
        "hardware": "", "rounds": 1, "notes": [], "failures": [],
        "contenders": [], "outcomes": outcomes,
    });
    let report = markdown(&serde_json::from_value(run).unwrap());
    assert!(
        report.contains("at their limit, worst trace | At most 1× | 0.250× | yes |"),
        "{report}"
    );
}
