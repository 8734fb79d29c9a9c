//! What streampool aims for, and whether a run met it.

use super::{Section, number, over_traces, table};
use crate::cases::{CHURN, HANDOVERS, LATENCY, LEADS, PAIRS, PIPELINES, THREADS, limited};
use crate::contenders::OURS;
use crate::results::{Part, Results, Role};
use crate::traces::{IRREGULAR, STEADY};

/// Whom a bar is against.
#[derive(Clone, Copy)]
struct Rivals(&'static str, &'static [Role]);

const ORDERED: Rivals = Rivals("stream-ordered peers", &[Role::Peer]);
const ALL: Rivals = Rivals("all peers", &[Role::Peer, Role::UnorderedPeer]);
const UMF: Rivals = Rivals("UMF", &[Role::UnorderedPeer]);

struct Bars<'a> {
    results: &'a Results,
    rows: Vec<Vec<String>>,
    /// Of each row. `None` if a figure that it needs is missing.
    met: Vec<Option<bool>>,
}

pub(super) fn section(results: &Results) -> Section {
    let mut bars = Bars { results, rows: Vec::new(), met: Vec::new() };
    for (part, judge) in [
        (Part::Calls, Bars::calls as fn(&mut _)),
        (Part::Queues, Bars::queues),
        (Part::Traces, Bars::traces),
        (Part::Limits, Bars::limits),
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
            format!("{met} met, {missed} missed, {unjudged} not judged.\n\n")
                + &table([header].into_iter().chain(bars.rows))
        }
    };
    Section { title: "Bars", body }
}

impl<'a> Bars<'a> {
    fn calls(&mut self) {
        for (case, _) in PAIRS {
            self.faster(&format!("Pair, {case}"), 5.0, ORDERED, case, "ns");
            self.faster(&format!("Pair, {case}"), 2.5, UMF, case, "ns");
        }
        for rivals in [ALL, ORDERED] {
            self.faster(CHURN, 4.0, rivals, CHURN, "ns");
        }
        let (case, _) = THREADS[1];
        self.faster(case, 30.0, ALL, case, "ns");
        let figure = |who: &str, name| self.results.figure(LATENCY, who, name);
        let name = "Our p99 of an allocation, against their median";
        self.ratio(name, 1.0, ORDERED, figure(OURS, "p99"), |who| figure(who, "p50"));
    }

    fn queues(&mut self) {
        for (case, _) in HANDOVERS {
            let name = format!("Frees from another thread, {}", case.to_lowercase());
            self.faster(&name, 1.0, ORDERED, case, "ns");
        }
        for (case, _) in PIPELINES {
            let name = format!("Producer and consumer, {case}");
            self.faster(&format!("{name}, in all"), 1.0, ORDERED, case, "ns");
            self.faster(&format!("{name}, in the calls"), 1.0, ORDERED, case, "ns_in_calls");
        }
        let [.., short, long] = LEADS.map(|(case, _)| self.results.figure(case, OURS, "mib"));
        let growth = long.zip(short).map(|(long, short)| long / short);
        self.at_most("Memory, at a lead of 256 over that at 64", 1.0, growth);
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
        for rivals in [ALL, ORDERED] {
            self.ratio("Warm replay", 2.5, rivals, warm(OURS), warm);
            self.ratio(&name, 4.0, rivals, fastest.map(|(_, ns)| ns), warm);
        }
        for (sort, traces, most) in [("steady", &STEADY[..], 1.05), ("irregular", &IRREGULAR, 1.2)]
        {
            let memory = traces.iter().map(|(trace, _)| results.figure(trace, OURS, "memory"));
            self.at_most(&format!("Reserved over live, worst {sort} trace"), most, worst(memory));
        }
    }

    fn limits(&mut self) {
        let limit = |(trace, _): &(&str, _)| self.results.figure(&limited(trace), OURS, "limit");
        let worst = worst(STEADY.iter().chain(&IRREGULAR).map(limit));
        self.at_most("Smallest limit over live, worst trace", 1.02, worst);
    }

    /// The contender with the least of a figure.
    fn best(&self, roles: &[Role], figure: impl Fn(&str) -> Option<f64>) -> Option<(&'a str, f64)> {
        let all = self.results.with_role(roles).into_iter();
        all.filter_map(|who| Some((who, figure(who)?))).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn faster(&mut self, name: &str, times: f64, rivals: Rivals, case: &str, figure: &str) {
        let figure = |who: &str| self.results.figure(case, who, figure);
        self.ratio(name, times, rivals, figure(OURS), figure);
    }

    /// A bar is missed if one rival says so, but met only if all that were asked have a figure.
    fn ratio(
        &mut self,
        name: &str,
        times: f64,
        Rivals(them, roles): Rivals,
        ours: Option<f64>,
        figure: impl Fn(&str) -> Option<f64>,
    ) {
        let mut rivals = self.results.contenders.iter().filter(|who| roles.contains(&who.role));
        let all_ran = rivals.all(|who| figure(&who.name).is_some());
        let speed = ours.zip(self.best(roles, figure)).map(|(ours, (who, ns))| (who, ns / ours));
        let met = speed.map(|(_, speed)| speed >= times).filter(|&met| all_ran || !met);
        let measured = speed.map(|(who, speed)| format!("{}× {who}", number(speed)));
        let bar = match times {
            1.0 => format!("Faster than {them}"),
            _ => format!("{times}× the speed of {them}"),
        };
        self.add(name, bar, measured, met);
    }

    fn at_most(&mut self, name: &str, most: f64, ratio: Option<f64>) {
        let measured = ratio.map(|ratio| format!("{ratio:.3}×"));
        self.add(name, format!("At most {most}×"), measured, ratio.map(|ratio| ratio <= most));
    }

    fn add(&mut self, name: &str, bar: String, measured: Option<String>, met: Option<bool>) {
        let verdict = met.map_or("not judged", |met| if met { "yes" } else { "**no**" });
        self.rows.push(vec![name.into(), bar, measured.unwrap_or("-".into()), verdict.into()]);
        self.met.push(met);
    }
}

/// The greatest, if none is missing.
fn worst(mut figures: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    figures.try_fold(0.0, |worst: f64, figure| Some(worst.max(figure?)))
}
