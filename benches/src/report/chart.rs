//! The README's chart: a panel of bars for each of six figures.

use super::{number, over_traces};
use crate::cases::{CHURN, PAIRS, PIPELINES, THREADS};
use crate::contenders::OURS;
use crate::results::{Results, Role};

const COLUMNS: usize = 3;
const MARGIN: usize = 20;
const NAMES: usize = 232;
const PANEL: usize = 230;
/// The longest bar leaves room in its panel for its figure.
const BAR: f64 = 165.0;
const HEADING: usize = 42;
const ROW: usize = 21;

/// It has a background of its own, since a page's theme need not be the one that the image sees.
const STYLE: &str = "
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.back { fill: #fff; stroke: #d1d9e0 }
.title, text.ours { font-weight: 600 }
.quiet { fill: #59636e; font-size: 12px }
rect.ours { fill: #0969da }
rect.bare { fill: #80b8f5 }
rect.peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .back { fill: #0d1117; stroke: #3d444d }
  .quiet { fill: #9198a1 }
  rect.ours { fill: #4493f8 }
  rect.bare { fill: #2a5d9f }
  rect.peer { fill: #59636e }
}
";

struct Panel<'a> {
    title: &'a str,
    unit: &'a str,
    figure: &'a dyn Fn(&str) -> Option<f64>,
}

pub(super) fn svg(results: &Results) -> String {
    let panels = [
        Panel {
            title: "Allocate and free 1 MiB",
            unit: "ns; less is better",
            figure: &|who| results.figure(PAIRS[1].0, who, "ns"),
        },
        Panel {
            title: "Churn of mixed sizes",
            unit: "ns a pair; less is better",
            figure: &|who| results.figure(CHURN, who, "ns"),
        },
        Panel {
            title: "8 threads",
            unit: "million pairs/s; more is better",
            figure: &|who| results.figure(THREADS[1].0, who, "ns").map(|ns| 1e3 / ns),
        },
        Panel {
            title: "Traces: memory held",
            unit: "times the live bytes; less is better",
            figure: &|who| over_traces(results, who, "memory"),
        },
        Panel {
            title: "Traces: time, when warm",
            unit: "ns an operation; less is better",
            figure: &|who| over_traces(results, who, "ns"),
        },
        Panel {
            title: "16 MiB between two queues",
            unit: "µs an item, in all; less is better",
            figure: &|who| results.figure(PIPELINES[1].0, who, "ns").map(|ns| ns / 1e3),
        },
    ];
    let bare = results.with_role(&[Role::Bare]);
    let contenders = results.with_role(&[Role::Ours, Role::Bare, Role::Peer, Role::UnorderedPeer]);
    let band = HEADING + ROW * contenders.len() + MARGIN;
    let (width, bottom) =
        (MARGIN + NAMES + COLUMNS * PANEL, MARGIN + panels.len() / COLUMNS * band);
    let height = bottom + MARGIN + 6;

    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" \
         width=\"{width}\" role=\"img\">\n<title>streampool beside its peers</title>\n\
         <style>{STYLE}</style>\n\
         <rect class=\"back\" x=\"0.5\" y=\"0.5\" width=\"{}\" height=\"{}\" rx=\"8\"/>\n",
        width - 1,
        height - 1,
    );
    for (at, panel) in panels.iter().enumerate() {
        let (x, y) = (MARGIN + NAMES + at % COLUMNS * PANEL, MARGIN + at / COLUMNS * band);
        svg += &(text("title", x, y + 12, panel.title) + &text("quiet", x, y + 30, panel.unit));
        let longest = contenders.iter().filter_map(|who| (panel.figure)(who)).fold(0.0, f64::max);
        for (row, &who) in contenders.iter().enumerate() {
            let (class, name) = match who {
                OURS => ("ours", "streampool, registered queues"),
                _ if bare.contains(&who) => ("bare", who),
                _ => ("peer", who),
            };
            let top = y + HEADING + row * ROW;
            if at % COLUMNS == 0 {
                svg += &text(class, MARGIN, top + 12, name);
            }
            let Some(value) = (panel.figure)(who) else {
                svg += &text("quiet", x, top + 12, "no figure");
                continue;
            };
            let length = (value / longest * BAR).max(1.0);
            svg += &format!(
                "<rect class=\"{class}\" x=\"{x}\" y=\"{top}\" width=\"{length:.1}\" height=\"15\"/>\n"
            );
            svg += &text(class, x + length as usize + 6, top + 12, &number(value));
        }
    }
    let source = format!("{}. Geometric means over the traces.", results.hardware);
    svg + &text("quiet", MARGIN, bottom + 6, &source) + "</svg>\n"
}

fn text(class: &str, x: usize, y: usize, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text class=\"{class}\" x=\"{x}\" y=\"{y}\">{words}</text>\n")
}
