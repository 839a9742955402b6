//! A set of Prometheus metrics whose values are already known.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::text::excerpt;

/// For each metric's name, its help text and the value of each of its series.
#[derive(Default)]
pub struct Metrics(BTreeMap<String, (String, BTreeMap<Labels, f64>)>);

/// The labels of one series, in the order in which they are written.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Vec<(&'static str, String)>);

impl Labels {
    pub fn of(name: &'static str, value: impl Display) -> Self {
        Self::default().and(name, value)
    }

    /// Adds a label. Its value is made printable, since it ends up in alerts and on terminals.
    pub fn and(&self, name: &'static str, value: impl Display) -> Self {
        let mut labels = self.clone();
        labels.0.push((name, excerpt(&value.to_string())));
        labels
    }

    /// Adds a label that may have no value. To Prometheus, an empty value is the same as no label.
    pub fn and_any(&self, name: &'static str, value: Option<impl Display>) -> Self {
        self.and(name, value.map(|value| value.to_string()).unwrap_or_default())
    }
}

impl Metrics {
    /// Adds to the series of `weft_NAME` that has these `labels`. It is a counter if the name ends in
    /// `_total`, and otherwise a gauge.
    pub fn add(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        let metric = self.0.entry(format!("weft_{name}"));
        let (_, series) = metric.or_insert_with(|| (format!("{help}."), BTreeMap::new()));
        *series.entry(labels.clone()).or_default() += value;
    }

    /// Writes the metrics in Prometheus' text format.
    pub fn encode(self) -> Result<String> {
        let families = self.0.into_iter().map(|(name, (help, series))| {
            let kind =
                if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
            let mut family = MetricFamily::default();
            family.set_name(name);
            family.set_help(help);
            family.set_field_type(kind);
            family.set_metric(series.into_iter().map(|it| metric(kind, it)).collect());
            family
        });
        Ok(TextEncoder.encode_to_string(&Vec::from_iter(families))?)
    }
}

fn metric(kind: MetricType, (labels, value): (Labels, f64)) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value);
        pair
    };
    let mut metric = Metric::from_label(labels.0.into_iter().map(pair).collect());
    if kind == MetricType::COUNTER {
        let mut counter = Counter::default();
        counter.set_value(value);
        metric.set_counter(counter);
    } else {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        metric.set_gauge(gauge);
    }
    metric
}
