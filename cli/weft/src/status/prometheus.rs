//! The metrics of `--prometheus`. Each series is of one port, so that no counter falls when another closes.

use std::slice;

use weft_status::{Communicator, GdaComm, LaneState, Party, Port, PortState, Snapshot, Traffic};

use super::metrics::{Labels, Metrics};
use super::summary;
use super::survey::Survey;

/// The name and the help text of each counter, in the order of [`Traffic::counts`].
const COUNTERS: [(&str, &str); 6] = [
    ("sent_bytes", "Bytes of the application's that were sent"),
    ("received_bytes", "Bytes of the application's that were received"),
    ("sent_messages", "Messages that were sent"),
    ("received_messages", "Messages that were received"),
    ("retries", "Packets and stripes that went again"),
    ("errors", "Packets, stripes and probes that failed"),
];

pub fn of(survey: &Survey) -> Metrics {
    let mut metrics = Metrics::default();
    survey.processes.iter().for_each(|process| add_process(&mut metrics, process));
    for unread in &survey.unread {
        let labels = Labels::default().and_any("host", unread.host.as_ref());
        let help = "Processes, hosts or files that could not be read";
        metrics.add("unreadable", help, &labels.and_any("pid", unread.pid), 1.0);
    }
    metrics
}

fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1e3
}

fn add_each<const N: usize>(metrics: &mut Metrics, labels: &Labels, each: [(&str, &str, f64); N]) {
    each.into_iter().for_each(|(name, help, value)| metrics.add(name, help, labels, value));
}

fn add_process(metrics: &mut Metrics, process: &Snapshot) {
    let labels = Labels::of("host", &process.host).and("pid", process.pid);
    let about = labels.and("command", &process.command).and_any("rank", process.rank);
    let about = about.and("own_pid", process.own_pid).and("version", &process.version);
    metrics.add("process_info", "A process that has Weft open", &about, 1.0);
    let (cost, signals) = (process.cost_us as f64 / 1e6, process.signal_wait_ms.unwrap_or(0));
    let each = [
        (
            "process_stopped",
            "Whether a signal or a debugger has stopped it",
            process.stopped.into(),
        ),
        ("process_errors_total", "Errors that it has returned to NCCL", process.errors as f64),
        ("snapshot_age_seconds", "How old its figures are", seconds(process.age_ms)),
        ("snapshot_cpu_seconds_total", "The processor time that reporting has cost it", cost),
        (
            "gin_signal_wait_seconds",
            "How long GIN's signals have waited for the CUDA driver",
            seconds(signals),
        ),
    ];
    add_each(metrics, &labels, each);
    let meeting = process.communicators.iter().filter_map(Communicator::wait_ms).max();
    let help = "How long a communicator has waited for ranks that it has no connection to";
    metrics.add("rank_wait_seconds", help, &labels, seconds(meeting.unwrap_or(0)));
    for comm in &process.gda {
        let labels = labels.and("gda", comm.id).and("device", &comm.device);
        add_gda(metrics, &labels.and("gin_rank", comm.rank), comm);
    }
    for port in &process.ports {
        let labels = labels.and("port", port.id).and("kind", port.kind);
        add_port(metrics, &labels.and("device", &port.device), port);
    }
}

fn add_gda(metrics: &mut Metrics, labels: &Labels, comm: &GdaComm) {
    let each = [
        ("gda_ranks", "The ranks of a communicator of GPU-driven GIN", comm.ranks.into()),
        ("gda_contexts", "Its contexts", comm.contexts.into()),
        ("gda_queue_pairs", "Its queue pairs", comm.queue_pairs.into()),
        ("gda_errors_total", "Its operations that failed", comm.errors as f64),
        ("gda_failed", "Whether it has failed", comm.failure.is_some().into()),
    ];
    add_each(metrics, labels, each);
}

fn add_port(metrics: &mut Metrics, labels: &Labels, port: &Port) {
    let has_failed = port.state == PortState::Failed;
    metrics.add(
        "port_failed",
        "Whether a communicator has failed on a device",
        labels,
        has_failed.into(),
    );
    let alone = slice::from_ref(port);
    for ((_, index), rail) in summary::rails(alone) {
        let labels = labels.and("rail", index).and("nic", rail.nic);
        add_traffic(metrics, "rail", &labels, rail.traffic);
        for state in [LaneState::Slow, LaneState::Down] {
            let help = format!("The peers to which the rail is {state}");
            let peers = rail.peers_in(state).len() as f64;
            metrics.add(&format!("rail_{state}_peers"), &help, &labels, peers);
        }
        if let Some(speed) = rail.speed() {
            let help = "The speed of recent large writes, to the middle peer";
            metrics.add("rail_speed_bytes_per_second", help, &labels, speed as f64);
        }
    }
    let and_peer = |peer: &Party| labels.and("peer_host", &peer.host).and_any("peer_pid", peer.pid);
    for (peer, traffic) in summary::peers(alone) {
        add_traffic(metrics, "peer", &and_peer(&peer), traffic);
    }
    for ((peer, (direction, awaits)), sum) in summary::stalls(alone, |it| (it.direction, it.awaits))
    {
        let each = [
            ("stalled_requests", "Requests that have waited a second or more", sum.requests as f64),
            ("stalled_bytes", "The size of the stalled requests", sum.bytes as f64),
            ("stall_age_seconds", "The age of the oldest stalled request", seconds(sum.age_ms)),
        ];
        add_each(metrics, &and_peer(&peer).and("direction", direction).and("awaits", awaits), each);
    }
}

fn add_traffic(metrics: &mut Metrics, by: &str, labels: &Labels, traffic: Traffic) {
    for ((name, help), count) in COUNTERS.into_iter().zip(traffic.counts()) {
        let (name, help) = (format!("{by}_{name}_total"), format!("{help}, by {by}"));
        metrics.add(&name, &help, labels, count as f64);
    }
}
