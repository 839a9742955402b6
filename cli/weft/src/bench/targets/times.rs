//! The targets for figures that are timed. Unless a target says otherwise, it is the most that
//! Weft's figure may be, as a multiple of its best peer's.

use std::mem;

use super::line::{Line, Unit};
use crate::bench::lineup::SOCKET;
use crate::bench::report::{Figures, Kind, Metric, Report, Row};
use crate::bench::{gin, nccl};

const KIB: usize = 1 << 10;

/// The measure, the size of message, and the target on tcp.
const TCP: [(Metric, Option<usize>, f64); 7] = [
    (Metric::Latency, Some(8), 1.0),
    (Metric::Latency, Some(8 * KIB), 1.0),
    (Metric::Ahead, Some(8), 1.0),
    (Metric::Ahead, Some(8 * KIB), 1.0),
    (Metric::Stream, Some(128 * KIB), 0.8),
    (Metric::Stream, Some(4096 * KIB), 1.0),
    (Metric::SetupTime, None, 0.5),
];
/// The most resident memory for a pair of connections.
const PAIR_KIB: f64 = 32.0;
/// Latency and NIC operations on the simulator.
const SIMULATOR: f64 = 1.0;
/// A stream of GIN's puts, as a multiple of Weft's own send and receive.
const GIN_STREAM: f64 = 2.0;
/// Latency beside many idle connections, as a multiple of that beside few.
const IDLE_GROWTH: f64 = 1.1;
/// The cost of a pair among many, as a multiple of that among few. Linear growth gives 1.
const SETUP_GROWTH: f64 = 1.2;
/// The geometric mean of NCCL's all-reduce over all sizes.
const NCCL: f64 = 0.5;
/// NCCL's all-reduce, as a multiple of the faster of its sockets with 1 and with 4 threads.
const OVER_THREADED: BySize = BySize { bytes: 512, below: 1.05, from: 0.9 };
const THREADED_SOCKETS: [&str; 2] = ["socket-1x1", "socket-4x1"];
/// NCCL's all-reduce, as a multiple of the fastest of all its sockets. Their default has no threads.
const OVER_ANY_SOCKET: BySize = BySize { bytes: 256 * KIB, below: 1.15, from: 1.0 };

/// One target below a size, and another from that size on.
struct BySize {
    bytes: usize,
    below: f64,
    from: f64,
}

impl BySize {
    fn at(&self, bytes: usize) -> f64 {
        if bytes < self.bytes { self.below } else { self.from }
    }
}

fn label(kind: Kind) -> String {
    let (size, count) = (kind.size(), kind.connections);
    match kind.measure {
        Metric::Latency => format!("latency, {size}"),
        Metric::Ahead => format!("latency, receives ahead, {size}"),
        Metric::Stream => format!("streaming, {size}"),
        Metric::Rate => format!("{count} connections, {size}"),
        Metric::Peers => format!("{count} peers, {size}"),
        Metric::Idle => format!("latency beside {count} idle"),
        Metric::StartTime => "time to the first message".into(),
        Metric::StartMemory => "memory by then".into(),
        Metric::SetupTime => format!("time a pair, of {count}"),
        Metric::SetupMemory => format!("memory a pair, of {count}"),
    }
}

/// Weft's figure in `row`, set against that of `other` if there is one.
fn compared(row: &Row, label: String, other: Option<&Figures>) -> Line {
    let unit = if row.kind.measure.is_memory() { Unit::Kib } else { Unit::Micros };
    let line = Line::new(label, row.figures[0].median, unit);
    match other.and_then(|other| Some((other, other.ratio?))) {
        Some((other, ratio)) => line.against_rounds(&other.name, other.median, ratio),
        None => line,
    }
}

/// The peer against which Weft does worst.
fn best_peer(row: &Row) -> Option<&Figures> {
    let peers = row.figures.iter().filter(|it| it.name != SOCKET);
    let ratios = peers.filter_map(|peer| Some((peer, peer.ratio?.median)));
    ratios.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(peer, _)| peer)
}

pub fn tcp(report: &Report) -> Vec<Line> {
    let mut lines = Vec::new();
    for row in &report.results {
        let (measure, bytes) = (row.kind.measure, row.kind.bytes.map(|size| size.0));
        let target = TCP.iter().find(|it| (it.0, it.1) == (measure, bytes)).map(|it| it.2);
        let (peer, socket) = (best_peer(row), row.figures.iter().find(|it| it.name == SOCKET));
        // Only the first line of a row has the label.
        let mut label = label(row.kind);
        if peer.is_some() || socket.is_none() {
            lines.push(compared(row, mem::take(&mut label), peer).at_most(target));
        }
        if socket.is_some() {
            lines.push(compared(row, label, socket));
        }
        if measure == Metric::SetupMemory {
            lines.push(Line { target: Some(PAIR_KIB), ..compared(row, String::new(), None) });
        }
    }
    lines
}

pub fn simulator(report: &Report) -> Vec<Line> {
    let profile = report.simulator.as_deref().unwrap_or_default();
    let mut lines = Vec::new();
    for row in &report.results {
        let label = format!("{profile}, {}, {}", report.buffers.name(), label(row.kind));
        if row.kind.measure == Metric::Latency {
            lines.push(compared(row, label.clone(), best_peer(row)).at_most(SIMULATOR));
        }
        // If the operations could not be counted, the report's notes say why.
        if row.figures[0].nic_operations.is_some() {
            let counts = row.figures.iter().filter_map(|it| Some((&it.name, it.nic_operations?)));
            let label = format!("{label}, NIC operations");
            lines.push(Line::against_least(label, Unit::Operations, counts).at_most(SIMULATOR));
        }
    }
    lines
}

pub fn scale(report: &Report) -> Vec<Line> {
    let line = |row: &Row| {
        let growth = row.figures[0].growth?;
        let fewest = report.results.iter().find(|it| it.kind.measure == row.kind.measure)?;
        let name = format!("with {}", fewest.kind.connections);
        let target = if row.kind.measure == Metric::Idle { IDLE_GROWTH } else { SETUP_GROWTH };
        let line = compared(row, label(row.kind), None);
        Some(line.against_rounds(&name, fewest.figures[0].median, growth).at_most(target))
    };
    report.results.iter().filter_map(line).collect()
}

pub fn gin(report: &gin::report::Report) -> Vec<Line> {
    let line = |what: &str, row: &gin::report::Comparison| {
        let line = Line::new(format!("{what}, {}", row.bytes), row.gin_us, Unit::Micros);
        line.against_rounds("send and receive", row.net_us, row.ratio)
    };
    let round_trips = report.round_trips.iter().map(|row| line("round trip", row));
    let streams = report.streams.iter().map(|row| line("streaming", row).at_most(GIN_STREAM));
    round_trips.chain(streams).collect()
}

pub fn nccl(report: &nccl::report::Report) -> Vec<Line> {
    if report.contestants[0].failure.is_some() {
        return Vec::new();
    }
    let is_socket = |name: &String| {
        let contestant = report.contestants.iter().find(|it| it.name == *name);
        contestant.is_some_and(|it| it.network.as_deref() == Some("Socket"))
    };
    let plugins = report.geometric_means.iter().filter(|mean| !is_socket(&mean.name));
    let means = plugins.map(|mean| (&mean.name, mean.us));
    let mean = Line::against_least("geometric mean".into(), Unit::Micros, means);
    let mut lines = vec![mean.at_most(NCCL)];
    for row in &report.sizes {
        let (size, ours) = (row.burst.size, &row.results[0]);
        let threaded = row.results.iter().filter(|it| THREADED_SOCKETS.contains(&&*it.name));
        let threaded = threaded.min_by(|a, b| a.median_us.total_cmp(&b.median_us));
        let fastest = row.results.iter().find(|it| Some(&it.name) == row.fastest_socket.as_ref());
        for (what, socket, ratio, target) in [
            ("1 or 4 threads", threaded, threaded.and_then(|it| it.ratio), OVER_THREADED),
            ("any socket", fastest, ours.over_socket, OVER_ANY_SOCKET),
        ] {
            lines.extend(socket.zip(ratio).map(|(socket, ratio)| {
                let line = Line::new(format!("{size}, {what}"), ours.median_us, Unit::Micros);
                line.against_rounds(&socket.name, socket.median_us, ratio)
                    .at_most(target.at(size.0))
            }));
        }
    }
    lines
}
