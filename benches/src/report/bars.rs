//! What streampool aims for, and whether a run met it.

use super::{ABSENT, Section, number, over_traces, table, tables};
use crate::cases::{CHURN, HANDOVERS, LATENCY, LEADS, PAIRS, PIPELINES, THREADS, limited};
use crate::contenders::{EXPANDABLE, OURS, PYTORCH};
use crate::micro::{BUFFER, RAW};
use crate::results::{Part, Results, Role};
use crate::traces::{IRREGULAR, STEADY};

/// Whom a bar is against.
#[derive(Clone, Copy)]
struct Rivals(&'static str, &'static [Role]);

const ORDERED: Rivals = Rivals("stream-ordered peers", &[Role::Peer]);
const ALL: Rivals = Rivals("all peers", &[Role::Peer, Role::UnorderedPeer]);
const UMF: Rivals = Rivals("UMF", &[Role::UnorderedPeer]);

/// One of the cases that a bar covers.
struct Finding {
    measured: String,
    /// `None` if a figure that it needs is missing.
    met: Option<bool>,
}

impl Finding {
    fn of(self, case: &str) -> Self {
        Self { measured: format!("{case}: {}", self.measured), ..self }
    }
}

/// A row for each bar, however many cases it covers.
struct Bars<'a> {
    results: &'a Results,
    rows: Vec<Vec<String>>,
    met: Vec<Option<bool>>,
}

pub(super) fn section(results: &Results) -> Section {
    let mut bars = Bars { results, rows: Vec::new(), met: Vec::new() };
    for (part, judge) in [
        (Part::Calls, Bars::calls as fn(&mut _)),
        (Part::Queues, Bars::queues),
        (Part::Traces, Bars::traces),
        (Part::Limits, Bars::limits),
        (Part::Micro, Bars::buffers),
    ] {
        if !results.cases(part).is_empty() {
            judge(&mut bars);
        }
    }
    let count = |state| bars.met.iter().filter(|&&met| met == state).count();
    let [met, missed, unjudged] = [Some(true), Some(false), None].map(count);
    let header = ["Case", "Bar", "Measured", "Met"].map(String::from).into();
    let body = match bars.rows.is_empty() {
        true => String::new(),
        false => {
            let all = bars.rows.len();
            format!(
                "{met} of {all} met, {missed} missed, {unjudged} not judged. In brackets is the \
                 fastest stream-ordered peer, where UMF is faster still.\n\n"
            ) + &table([header].into_iter().chain(bars.rows))
        }
    };
    Section { title: "Bars", body }
}

impl<'a> Bars<'a> {
    fn calls(&mut self) {
        for (times, rivals) in [(5.0, ORDERED), (2.5, UMF)] {
            let sizes = PAIRS.map(|(case, _)| self.on_case(times, rivals, case, "ns").of(case));
            self.add("Pair, at each size", speed(times, rivals), &sizes);
        }
        for (case, times) in [(CHURN, 3.0), (THREADS[1].0, 30.0)] {
            let results = self.results;
            let figure = |who: &str| results.figure(case, who, "ns");
            self.against_all(case, times, figure(OURS), figure);
        }
        let figure = |who: &str, name| self.results.figure(LATENCY, who, name);
        let found = self.ratio(1.0, ORDERED, figure(OURS, "p99"), |who| figure(who, "p50"));
        self.add("Our p99 of an allocation, against their median", speed(1.0, ORDERED), &[found]);
    }

    fn queues(&mut self) {
        let queues = HANDOVERS.map(|(case, _)| self.on_case(1.0, ORDERED, case, "ns").of(case));
        self.add("Frees from another thread", speed(1.0, ORDERED), &queues);
        let items = PIPELINES.map(|(case, _)| {
            [("ns", "in all"), ("ns_in_calls", "in the calls")].map(|(figure, span)| {
                self.on_case(1.0, ORDERED, case, figure).of(&format!("{case}, {span}"))
            })
        });
        self.add("Producer and consumer", speed(1.0, ORDERED), items.as_flattened());
        let [.., short, long] = LEADS.map(|(case, _)| self.results.figure(case, OURS, "mib"));
        self.at_most("Memory, at a lead of 256 over that at 64", 1.0, over(long, short));
    }

    fn traces(&mut self) {
        let results = self.results;
        let warm = |who: &str| over_traces(results, who, "ns");
        // One setting for all traces, of those that ran in every round.
        let entered = results.entered(Part::Traces);
        let fastest = self
            .best(&[Role::Ours, Role::Setting], |who| warm(who).filter(|_| entered.contains(&who)));
        let name =
            format!("Warm replay, at our fastest ({})", fastest.map_or("none", |(who, _)| who));
        for (times, rivals) in [(5.0, ORDERED), (1.0, UMF)] {
            let found = self.ratio(times, rivals, warm(OURS), warm);
            self.add("Warm replay", speed(times, rivals), &[found]);
        }
        let each = |trace: &&str| self.on_case(1.5, ORDERED, trace, "ns").of(trace);
        let each: Vec<_> = tables::traces(results).iter().map(each).collect();
        self.add("Warm replay, each trace", speed(1.5, ORDERED), &each);
        let [ours, theirs] = [OURS, PYTORCH].map(|who| over_traces(results, who, "first_ms"));
        self.at_most("First pass, over PyTorch's", 1.0, over(ours, theirs));
        self.against_all(&name, 4.0, fastest.map(|(_, ns)| ns), warm);
        for (sort, traces, most) in [("steady", &STEADY[..], 1.05), ("irregular", &IRREGULAR, 1.2)]
        {
            let memory = traces.iter().map(|(trace, _)| results.figure(trace, OURS, "memory"));
            self.at_most(&format!("Reserved over live, worst {sort} trace"), most, worst(memory));
        }
    }

    fn limits(&mut self) {
        let limit = |(trace, _): &(&str, _)| self.results.figure(&limited(trace), OURS, "limit");
        let smallest = worst(STEADY.iter().chain(&IRREGULAR).map(limit));
        self.at_most("Smallest limit over live, worst trace", 1.02, smallest);
        let results = self.results;
        let beside_expandable = |case: &&str| {
            let limit = results.figure(case, EXPANDABLE, "limit");
            let ours = limit.and_then(|limit| results.figure(case, OURS, &limit.to_string()));
            over(ours, results.figure(case, EXPANDABLE, "ns"))
        };
        let slowest = worst(results.cases(Part::Limits).iter().map(beside_expandable));
        self.at_most("Time over expandable segments' at their limit, worst trace", 1.0, slowest);
    }

    fn buffers(&mut self) {
        let ns = |case, who| self.results.figure(case, who, "ns");
        let ratios = PAIRS.map(|(case, _)| over(ns(case, BUFFER), ns(case, RAW)));
        self.at_most("A `Buffer` pair over a raw one, worst size", 2.0, worst(ratios.into_iter()));
    }

    /// The contender with the least of a figure.
    fn best(&self, roles: &[Role], figure: impl Fn(&str) -> Option<f64>) -> Option<(&'a str, f64)> {
        let all = self.results.with_role(roles).into_iter();
        all.filter_map(|who| Some((who, figure(who)?))).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// If UMF is the fastest, also shows the fastest stream-ordered peer, which decides nothing.
    fn against_all(
        &mut self,
        name: &str,
        times: f64,
        ours: Option<f64>,
        figure: impl Fn(&str) -> Option<f64>,
    ) {
        let [mut found, ordered] =
            [ALL, ORDERED].map(|them| self.ratio(times, them, ours, &figure));
        if ![&found.measured, ABSENT].contains(&&*ordered.measured) {
            found.measured += &format!(" ({})", ordered.measured);
        }
        self.add(name, speed(times, ALL), &[found]);
    }

    fn on_case(&self, times: f64, rivals: Rivals, case: &str, figure: &str) -> Finding {
        let figure = |who: &str| self.results.figure(case, who, figure);
        self.ratio(times, rivals, figure(OURS), figure)
    }

    /// A case is missed if one rival says so, but met only if all that were asked have a figure.
    fn ratio(
        &self,
        times: f64,
        Rivals(_, roles): Rivals,
        ours: Option<f64>,
        figure: impl Fn(&str) -> Option<f64>,
    ) -> Finding {
        let mut rivals = self.results.contenders.iter().filter(|who| roles.contains(&who.role));
        let all_ran = rivals.all(|who| figure(&who.name).is_some());
        let speed = ours.zip(self.best(roles, figure)).map(|(ours, (who, ns))| (who, ns / ours));
        let met = speed.map(|(_, speed)| speed >= times).filter(|&met| all_ran || !met);
        let measured = speed.map(|(who, speed)| format!("{}× {who}", number(speed)));
        Finding { measured: measured.unwrap_or(ABSENT.into()), met }
    }

    fn at_most(&mut self, name: &str, most: f64, ratio: Option<f64>) {
        let measured = ratio.map_or(ABSENT.into(), |ratio| format!("{ratio:.3}×"));
        let found = Finding { measured, met: ratio.map(|ratio| ratio <= most) };
        self.add(name, format!("At most {most}×"), &[found]);
    }

    /// A bar is missed if one of its cases is, and met only if all are.
    fn add(&mut self, name: &str, bar: String, cases: &[Finding]) {
        let any = |state| cases.iter().any(|case| case.met == state);
        let met = if any(Some(false)) { Some(false) } else { (!any(None)).then_some(true) };
        let verdict = met.map_or("not judged", |met| if met { "yes" } else { "**no**" });
        let measured: Vec<_> = cases.iter().map(|case| &*case.measured).collect();
        self.rows.push(vec![name.into(), bar, measured.join("; "), verdict.into()]);
        self.met.push(met);
    }
}

fn speed(times: f64, Rivals(them, _): Rivals) -> String {
    match times {
        1.0 => format!("Faster than {them}"),
        _ => format!("{times}× the speed of {them}"),
    }
}

fn over(above: Option<f64>, below: Option<f64>) -> Option<f64> {
    Some(above? / below?)
}

/// The greatest, if none is missing.
fn worst(mut figures: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    figures.try_fold(0.0, |worst: f64, figure| Some(worst.max(figure?)))
}
