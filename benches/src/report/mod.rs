//! Results as Markdown and as a chart.

mod bars;
mod chart;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::results::Results;

const END: &str = "<!-- end -->";
/// What stands for a figure that was not measured.
const ABSENT: &str = "-";

/// A piece of the report.
struct Section {
    title: &'static str,
    /// Empty if none of its cases ran.
    body: String,
}

/// The whole report.
pub fn markdown(results: &Results) -> String {
    let sections = tables::all(results).into_iter().chain([bars::section(results)]);
    let sections = sections.filter(|section| !section.body.is_empty());
    sections.map(|Section { title, body }| format!("## {title}\n\n{body}\n")).collect()
}

/// The files that publish a run, with their paths in the checkout at `root`.
///
/// The page has `<!-- TITLE -->` and `<!-- end -->` round each section. One whose cases did not run
/// says so, since figures of different runs do not compare.
pub fn published(results: &Results, root: &Path) -> Result<[(PathBuf, String); 3]> {
    let path = root.join("docs/performance.md");
    let mut page = fs::read_to_string(&path)
        .with_context(|| format!("cannot read {}; run this in a checkout", path.display()))?;
    for Section { title, body } in tables::all(results) {
        if title == tables::SHARING {
            continue; // it is measured in a run of its own
        }
        let place = page.split_once(&format!("<!-- {title} -->\n"));
        let place = place.and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
        let (before, after) =
            place.with_context(|| format!("the page has no place for {title}"))?;
        let body = if body.is_empty() { "This run left that part out.\n" } else { &body };
        page = format!("{before}<!-- {title} -->\n{body}\n{END}{after}");
    }
    Ok([
        (path, page),
        (root.join("docs/performance.svg"), chart::svg(results)),
        (root.join("benches/results.json"), results.to_json()?),
    ])
}

/// A Markdown table, whose first row is its header.
fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut text = String::new();
    for (index, row) in rows.into_iter().enumerate() {
        text += &format!("| {} |\n", row.join(" | "));
        if index == 0 {
            text += &format!("|{}\n", "---|".repeat(row.len()));
        }
    }
    text
}

/// A number with three significant digits or all its whole ones, and commas.
fn number(value: f64) -> String {
    match value.abs() {
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        ..999.5 => format!("{value:.0}"),
        _ => {
            let whole = value.round() as u64;
            let mut text = whole.to_string();
            for at in (1..text.len()).rev().skip(2).step_by(3) {
                text.insert(at, ',');
            }
            text
        }
    }
}

/// The geometric mean of a figure over the traces, if the contender has it for all of them.
fn over_traces(results: &Results, who: &str, figure: &str) -> Option<f64> {
    let traces = tables::traces(results);
    let logs = traces.iter().map(|trace| results.figure(trace, who, figure).map(f64::ln));
    (!traces.is_empty()).then_some((logs.sum::<Option<f64>>()? / traces.len() as f64).exp())
}
