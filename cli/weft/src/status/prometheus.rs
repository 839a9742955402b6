//! Prometheus' text format. Each series is of one port, so that no counter falls when another closes.

use std::collections::BTreeMap;
use std::{fmt, slice};

use weft_status::{GdaComm, LaneState, Port, PortState, Traffic};

use super::process::Process;
use super::summary::{self, Party, Text};

/// In the order of [`Traffic::counts`].
const COUNTERS: [(&str, &str); 6] = [
    ("sent_bytes", "Bytes of the application's that were sent"),
    ("received_bytes", "Bytes of the application's that were received"),
    ("sent_messages", "Messages that were sent"),
    ("received_messages", "Messages that were received"),
    ("retries", "Packets and stripes that went again"),
    ("errors", "Packets, stripes and probes that failed"),
];

/// By name: a metric's help, and its value by labels.
#[derive(Default)]
pub struct Metrics(BTreeMap<String, (String, BTreeMap<Labels, f64>)>);

/// As they are written.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Labels(String);

impl Labels {
    fn and(&self, name: &str, value: impl fmt::Display) -> Self {
        let value = Text(&value.to_string()).to_string().replace('\\', r"\\").replace('"', "\\\"");
        let comma = if self.0.is_empty() { "" } else { "," };
        Self(format!("{}{comma}{name}=\"{value}\"", self.0))
    }

    /// An empty value is the same as no label.
    fn and_any(&self, name: &str, value: Option<u32>) -> Self {
        self.and(name, value.map(|value| value.to_string()).unwrap_or_default())
    }

    fn and_peer(&self, peer: &Party) -> Self {
        self.and("peer_host", &peer.host).and_any("peer_pid", peer.pid)
    }
}

impl Metrics {
    pub fn of(processes: &[Process]) -> Self {
        let mut metrics = Self::default();
        for process in processes {
            let snapshot = &process.snapshot;
            let labels = Labels::default().and("host", &snapshot.host).and("pid", process.pid);
            let about = labels.and("command", &process.command).and_any("rank", process.rank);
            let about = about.and("own_pid", snapshot.own_pid).and("version", &snapshot.version);
            metrics.add("process_info", "A process that has Weft open", &about, 1.0);
            let (age, cost) = (process.age_ms as f64 / 1e3, snapshot.cost_us as f64 / 1e6);
            for (name, help, value) in [
                (
                    "process_stopped",
                    "Whether a signal or a debugger has stopped it",
                    process.stopped.into(),
                ),
                ("snapshot_age_seconds", "How old its figures are", age),
                (
                    "snapshot_cpu_seconds_total",
                    "The processor time that reporting has cost it",
                    cost,
                ),
            ] {
                metrics.add(name, help, &labels, value);
            }
            let waited = snapshot.signal_wait_ms.unwrap_or(0) as f64 / 1e3;
            let help = "How long a batch of GIN signals has waited for the CUDA driver";
            metrics.add("gin_signal_wait_seconds", help, &labels, waited);
            for comm in &snapshot.gda {
                let labels = labels.and("gda", comm.id).and("device", &comm.device);
                metrics.add_gda(&labels.and("gin_rank", comm.rank), comm);
            }
            for port in &snapshot.ports {
                let labels = labels.and("port", port.id).and("kind", port.kind);
                metrics.add_port(&labels.and("device", &port.device), port);
            }
        }
        metrics
    }

    fn add_gda(&mut self, labels: &Labels, comm: &GdaComm) {
        for (name, help, value) in [
            ("gda_ranks", "The ranks of a communicator of GPU-driven GIN", comm.ranks.into()),
            ("gda_contexts", "Its contexts", comm.contexts.into()),
            ("gda_queue_pairs", "Its queue pairs", comm.queue_pairs.into()),
            ("gda_errors_total", "Its operations that failed", comm.errors as f64),
            ("gda_failed", "Whether it has failed", comm.failure.is_some().into()),
        ] {
            self.add(name, help, labels, value);
        }
    }

    fn add_port(&mut self, labels: &Labels, port: &Port) {
        let has_failed = port.state == PortState::Failed;
        self.add(
            "port_failed",
            "Whether a communicator has failed on a device",
            labels,
            has_failed.into(),
        );
        let alone = slice::from_ref(port);
        for ((_, index), rail) in summary::rails(alone) {
            let labels = labels.and("rail", index).and("nic", rail.nic);
            self.add_traffic("rail", &labels, rail.traffic);
            for state in [LaneState::Slow, LaneState::Down] {
                let help = format!("The peers to which the rail is {state}");
                let peers = rail.peers_in(state).len() as f64;
                self.add(&format!("rail_{state}_peers"), &help, &labels, peers);
            }
            if let Some(speed) = rail.speed() {
                let help = "The speed of recent large writes, to the middle peer";
                self.add("rail_speed_bytes_per_second", help, &labels, speed as f64);
            }
        }
        for (peer, traffic) in summary::peers(alone) {
            self.add_traffic("peer", &labels.and_peer(&peer), traffic);
        }
        for ((peer, direction, awaits), sum) in summary::stalls(alone) {
            let labels = labels.and_peer(&peer).and("direction", direction).and("awaits", awaits);
            for (name, help, value) in [
                (
                    "stalled_requests",
                    "Requests that have waited a second or more",
                    sum.requests as f64,
                ),
                ("stalled_bytes", "The size of the stalled requests", sum.bytes as f64),
                (
                    "stall_age_seconds",
                    "The age of the oldest stalled request",
                    sum.age_ms as f64 / 1e3,
                ),
            ] {
                self.add(name, help, &labels, value);
            }
        }
    }

    fn add_traffic(&mut self, by: &str, labels: &Labels, traffic: Traffic) {
        for ((name, help), count) in COUNTERS.into_iter().zip(traffic.counts()) {
            self.add(
                &format!("{by}_{name}_total"),
                &format!("{help}, by {by}"),
                labels,
                count as f64,
            );
        }
    }

    /// Two names may be written alike once escaped, and a series must not come twice.
    fn add(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        let metric = self.0.entry(name.to_owned());
        let (_, series) = metric.or_insert_with(|| (help.to_owned(), BTreeMap::new()));
        *series.entry(labels.clone()).or_default() += value;
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, (help, series)) in &self.0 {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            writeln!(f, "# HELP weft_{name} {help}.\n# TYPE weft_{name} {kind}")?;
            for (Labels(labels), value) in series {
                writeln!(f, "weft_{name}{{{labels}}} {value}")?;
            }
        }
        Ok(())
    }
}
