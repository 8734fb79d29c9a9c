//! Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use streampool::internal::holder_rows;

use super::Processes;

pub(crate) fn prometheus(processes: &Processes) -> String {
    let mut families = BTreeMap::<String, MetricFamily>::new();
    for process in &processes.0 {
        let pid = process.watched.pid.to_string();
        let mut add = |name: &str, labels: &[(&str, &str)], value: u64| {
            let (family, is_count) =
                (families.entry(name.into()).or_default(), name.ends_with("_total"));
            family.set_name(format!("streampool_{name}"));
            family.set_field_type(if is_count { MetricType::COUNTER } else { MetricType::GAUGE });
            family.mut_metric().push(metric(&[&[("pid", &*pid)], labels].concat(), value as f64));
        };
        add("answered", &[], process.report.is_some().into());
        for pool in process.pools() {
            pool.figures
                .iter()
                .for_each(|(name, value)| add(name, &[("pool", &pool.name)], *value));
        }
        let holders = process.report.iter().flat_map(|report| &report.holders);
        for (group, name, size) in holders.flat_map(holder_rows) {
            add("holder_bytes", &[("group", group), ("name", name)], size as u64);
        }
    }
    let families: Vec<_> = families.into_values().collect();
    TextEncoder::new().encode_to_string(&families).expect("each family has a name and a metric")
}

/// Its family's type says which of the two values is read.
fn metric(labels: &[(&str, &str)], value: f64) -> Metric {
    let label = |&(name, text): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(text.into());
        pair
    };
    let (mut metric, mut counter, mut gauge) =
        (Metric::default(), Counter::default(), Gauge::default());
    counter.set_value(value);
    gauge.set_value(value);
    metric.set_label(labels.iter().map(label).collect());
    metric.set_counter(counter);
    metric.set_gauge(gauge);
    metric
}
