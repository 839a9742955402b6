//! Gauges that sum up the state of the host's processes. Every series is exported even while it is
//! 0.

use std::collections::{BTreeMap, BTreeSet};

use weft_status::{Awaited, Communicator, LaneState, PortState, Snapshot};

use super::totals::Totals;
use crate::status::metrics::{Labels, Metrics};
use crate::status::summary::StallSum;

const AWAITED: [Awaited; 7] = [
    Awaited::Connect,
    Awaited::Grant,
    Awaited::Data,
    Awaited::Acknowledgement,
    Awaited::Window,
    Awaited::Nic,
    Awaited::Flush,
];

fn state(process: &Snapshot) -> &'static str {
    match process {
        Snapshot { stopped: true, .. } => "stopped",
        Snapshot { silent: true, .. } => "silent",
        _ if process.is_busy() => "busy",
        _ => "running",
    }
}

pub fn of_host(metrics: &mut Metrics, processes: &[Snapshot], unreadable: usize) {
    let none = Labels::default();
    let ports = || processes.iter().flat_map(|process| &process.ports);
    let communicators = || processes.iter().flat_map(|process| &process.communicators);
    let gda = || processes.iter().flat_map(|process| &process.gda);

    let in_state = |name| (name, processes.iter().filter(|it| state(it) == name).count());
    let states = ["running", "stopped", "silent", "busy"].map(in_state);
    for (state, count) in states.into_iter().chain([("unreadable", unreadable)]) {
        let (help, labels) = ("Processes that run Weft", Labels::of("state", state));
        metrics.add("host_processes", help, &labels, count as f64);
    }
    for (of, count) in [
        ("communicator", communicators().filter(|it| it.error_peer.is_some()).count()),
        ("connection", ports().map(|port| port.failures.len()).sum()),
        ("port", ports().filter(|port| port.state == PortState::Failed).count()),
        ("gda", gda().filter(|it| it.failure.is_some() || it.errors > 0).count()),
    ] {
        let help = "What has failed, and has not been closed yet";
        metrics.add("host_failures", help, &Labels::of("of", of), count as f64);
    }
    let signals = processes.iter().filter_map(|process| process.signal_wait_ms).max().unwrap_or(0);
    for (name, help, value) in [
        ("host_communicators", "Open communicators", communicators().count() as f64),
        ("host_ports", "Open ports", ports().count() as f64),
        ("host_gda_communicators", "Communicators of GPU-driven GIN", gda().count() as f64),
        (
            "host_gda_queue_pairs",
            "Their queue pairs",
            gda().map(|it| f64::from(it.queue_pairs)).sum(),
        ),
        (
            "host_gda_errors",
            "Their operations that have failed",
            gda().map(|it| it.errors as f64).sum(),
        ),
        (
            "host_signal_wait_seconds",
            "How long GIN's signals have waited for the CUDA driver",
            signals as f64 / 1e3,
        ),
    ] {
        metrics.add(name, help, &none, value);
    }

    let mut stalls = BTreeMap::from(AWAITED.map(|awaits| (awaits, StallSum::default())));
    for stall in ports().flat_map(|port| &port.stalls) {
        stalls.entry(stall.awaits).or_default().add(StallSum::of(stall));
    }
    let mut add_age = |labels: &Labels, age_ms: u64| {
        let help = "The age of the oldest wait that has lasted a second or more";
        metrics.add("host_stall_age_seconds", help, labels, age_ms as f64 / 1e3);
    };
    let meeting = communicators().filter_map(Communicator::wait_ms).max();
    add_age(&Labels::of("awaits", "ranks"), meeting.unwrap_or(0));
    stalls.iter().for_each(|(awaits, sum)| add_age(&Labels::of("awaits", awaits), sum.age_ms));
    for (awaits, sum) in stalls {
        let (help, labels) =
            ("Requests that have waited a second or more", Labels::of("awaits", awaits));
        metrics.add("host_stalled_requests", help, &labels, sum.requests as f64);
    }
}

pub fn of_nics(metrics: &mut Metrics, processes: &[Snapshot], totals: &Totals) {
    for state in [LaneState::Slow, LaneState::Down] {
        let mut peers = BTreeMap::from_iter(totals.labels().map(|nic| (nic, BTreeSet::new())));
        for port in processes.iter().flat_map(|process| &process.ports) {
            for peer in &port.peers {
                for lane in peer.lanes.iter().filter(|lane| lane.state == state) {
                    let nic = totals.label(&port.rails[usize::from(lane.rail)].nic);
                    peers.entry(nic).or_default().insert((&peer.host, peer.pid));
                }
            }
        }
        let (name, help) =
            (format!("nic_{state}_peers"), format!("The peers to which the NIC is {state}"));
        for (nic, peers) in peers {
            metrics.add(&name, &help, &Labels::of("nic", nic), peers.len() as f64);
        }
    }
}
