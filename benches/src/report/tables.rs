//! A table for each group of cases.

use super::{ABSENT, Section, number, over_traces, table};
use crate::cases::{CHURN, HANDOVERS, LATENCY, LEADS, PAIRS, PIPELINES, THREADS, limited};
use crate::contenders::OURS;
use crate::results::{Part, Results, Role};

pub(super) const SHARING: &str = "Sharing";

/// A figure's name, and how to show it.
type Shown = (&'static str, fn(f64) -> String);

const NS: Shown = ("ns", number);
const MEMORY: Shown = ("memory", |ratio| format!("{ratio:.3}"));

/// A column: figures of a case, with slashes between.
struct Column<'a> {
    title: String,
    case: &'a str,
    figures: Vec<Shown>,
}

fn columns<'a>(cases: impl IntoIterator<Item = &'a str>, figures: &[Shown]) -> Vec<Column<'a>> {
    let column = |case: &'a str| {
        let title = case.trim_end_matches(&limited("")).into();
        Column { title, case, figures: figures.into() }
    };
    cases.into_iter().map(column).collect()
}

fn names<const N: usize>(cases: [(&str, usize); N]) -> [&str; N] {
    cases.map(|(name, _)| name)
}

pub(super) fn traces(results: &Results) -> Vec<&str> {
    let traces = results.cases(Part::Traces);
    if traces.is_empty() { results.cases(Part::Slack) } else { traces }
}

pub(super) fn all(results: &Results) -> Vec<Section> {
    let grid = |title, part, caption: &str, columns: Vec<Column>| Section {
        title,
        body: grid(results, caption, &results.entered(part), &columns, None),
    };
    let on_traces = |title, caption: &str, figure: Shown| {
        let (who, columns) = (results.entered(Part::Traces), columns(traces(results), &[figure]));
        Section { title, body: self::grid(results, caption, &who, &columns, Some(figure)) }
    };
    let latency = ["p50", "p99", "p99.9"].map(|name| Column {
        title: name.into(),
        case: LATENCY,
        figures: vec![(name, |ns| number(ns.max(0.0)))],
    });
    let threads = columns(names(THREADS), &[("ns", |ns| number(1e3 / ns))]);
    let pipelines =
        columns(names(PIPELINES), &[("ns", |ns| number(ns / 1e3)), ("ns_in_calls", number)]);
    let leads = columns(names(LEADS), &[("mib", |mib| number(mib).trim_end_matches(".0").into())]);
    let limits = columns(results.cases(Part::Limits), &[("limit", |limit| limit.to_string()), NS]);
    let opens = columns(
        results.cases(Part::Sharing),
        &[("first_us", number), ("reopen_us", number), ("again_us", number)],
    );
    vec![
        Section { title: "The run", body: about(results) },
        grid(
            "Pairs and churn",
            Part::Calls,
            "Nanoseconds for an allocation and a free.",
            columns(names(PAIRS).into_iter().chain([CHURN]), &[NS]),
        ),
        grid(
            "Latency",
            Part::Calls,
            "Nanoseconds for one allocation of the churn.",
            latency.into(),
        ),
        grid("Threads", Part::Calls, "Million pairs a second, over all threads.", threads),
        grid(
            "Frees from another thread",
            Part::Queues,
            "Nanoseconds for a block, by the queue that the other thread frees it on.",
            columns(names(HANDOVERS), &[NS]),
        ),
        grid(
            "Producer and consumer",
            Part::Queues,
            "Microseconds for an item / nanoseconds in its allocation and free. Then the MiB held, \
             by the host's lead in items of 16 MiB.",
            pipelines.into_iter().chain(leads).collect(),
        ),
        on_traces("Memory", "Peak reserved bytes over peak live bytes.", MEMORY),
        on_traces("Warm passes", "Nanoseconds for an operation.", NS),
        on_traces("First pass", "Milliseconds, from an empty pool.", ("first_ms", number)),
        grid(
            "Smallest limit",
            Part::Limits,
            "The limit over peak live bytes / warm nanoseconds for an operation under it.",
            limits,
        ),
        grid(
            "Slack",
            Part::Slack,
            "Peak reserved over peak live bytes / warm nanoseconds for an operation.",
            columns(traces(results), &[MEMORY, NS]),
        ),
        Section { title: "Less memory and less time", body: better_on_both(results) },
        grid(
            "Rust",
            Part::Micro,
            "Nanoseconds for an allocation and a free.",
            columns(results.cases(Part::Micro), &[NS]),
        ),
        grid(
            SHARING,
            Part::Sharing,
            "Microseconds for a first open / for one after a close / for an open of what is already open.",
            opens,
        ),
    ]
}

fn about(results: &Results) -> String {
    let mut facts = vec![results.hardware.clone()];
    let mut packages: Vec<_> =
        results.contenders.iter().filter_map(|who| who.package.clone()).collect();
    packages.dedup();
    facts.extend((!packages.is_empty()).then(|| packages.join(", ")));
    facts.push(format!("Rounds: {}", results.rounds));
    let mut text = facts.join(". ") + ".\n";
    for note in &results.notes {
        text += &format!("\n{note}\n");
    }
    let missing = results.contenders.iter().filter_map(|who| {
        Some(format!("- **{} did not run:** {}.\n", who.name, who.missing.as_ref()?))
    });
    text + &after_a_gap(missing.collect())
}

fn after_a_gap(lines: String) -> String {
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

/// A row for each contender, with the mean of a figure at its end; then why any cell is empty.
fn grid(
    results: &Results,
    caption: &str,
    contenders: &[&str],
    columns: &[Column],
    mean: Option<Shown>,
) -> String {
    if contenders.is_empty() {
        return String::new();
    }
    let titles = columns.iter().map(|column| column.title.clone());
    let header =
        [String::new()].into_iter().chain(titles).chain(mean.map(|_| "Geometric mean".into()));
    let rows = contenders.iter().map(|&who| {
        let cells = columns.iter().map(|column| {
            let show = |&(name, show): &Shown| results.figure(column.case, who, name).map(show);
            let figures: Option<Vec<_>> = column.figures.iter().map(show).collect();
            figures.map(|figures| figures.join(" / "))
        });
        let mean = mean.map(|(name, show)| over_traces(results, who, name).map(show));
        let cells = cells.chain(mean).map(|cell| cell.unwrap_or(ABSENT.into()));
        [who.to_owned()].into_iter().chain(cells).collect()
    });
    let table = table([header.collect()].into_iter().chain(rows));
    let reasons = contenders.iter().map(|who| reasons(results, who, columns));
    format!("{caption}\n\n{table}{}", after_a_gap(reasons.collect()))
}

/// A line for each reason that a contender lacks figures.
fn reasons(results: &Results, who: &str, columns: &[Column]) -> String {
    let mut lines: Vec<(&str, Vec<&str>)> = Vec::new();
    for column in columns {
        let Some(outcome) = results.outcome(column.case, who) else { continue };
        let lacks = |&(name, _): &Shown| !outcome.figures.contains_key(name);
        let up_front = column.figures.iter().any(lacks).then_some("it takes its memory up front");
        let Some(reason) = outcome.reason.as_deref().or(up_front) else { continue };
        match lines.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, titles)) => titles.push(&column.title),
            None => lines.push((reason, vec![&column.title])),
        }
    }
    let line = |(reason, titles): (&str, Vec<&str>)| match titles.len() == columns.len() {
        true => format!("- {who}: {reason}.\n"),
        false => format!("- {who} ({}): {reason}.\n", titles.join(", ")),
    };
    lines.into_iter().map(line).collect()
}

/// For each peer and trace, our fastest setting that holds less than the peer and is faster.
fn better_on_both(results: &Results) -> String {
    let (traces, settings) = (traces(results), results.with_role(&[Role::Ours, Role::Setting]));
    let both = |trace, who| {
        Some((results.figure(trace, who, "memory")?, results.figure(trace, who, "ns")?))
    };
    let cell = |trace, peer| {
        let (memory, ns) = both(trace, peer)?;
        let ours = settings.iter().filter_map(|&who| Some((who, both(trace, who)?)));
        let better = ours.filter(|(_, ours)| ours.0 < memory && ours.1 < ns);
        Some(better.min_by(|a, b| a.1.1.total_cmp(&b.1.1)).map_or(
            "**none**".into(),
            |(who, ours)| {
                let setting = who.strip_prefix(&format!("{OURS}, ")).unwrap_or("default");
                format!("{setting}: {:.1}×", ns / ours.1)
            },
        ))
    };
    let row = |peer| {
        let cells: Option<Vec<_>> = traces.iter().map(|trace| cell(trace, peer)).collect();
        Some([peer.to_owned()].into_iter().chain(cells?).collect())
    };
    let rows: Vec<_> =
        results.with_role(&[Role::Peer, Role::UnorderedPeer]).into_iter().filter_map(row).collect();
    if rows.is_empty() || results.cases(Part::Slack).is_empty() {
        return String::new();
    }
    let header = [""].iter().chain(&traces).map(|&title| title.into()).collect();
    "Our fastest setting that holds less than the peer, and its warm speed over the peer's.\n\n"
        .to_owned()
        + &table([header].into_iter().chain(rows))
}
