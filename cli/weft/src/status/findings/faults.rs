//! The faults that show in the snapshot of a single process.

use std::collections::{BTreeMap, BTreeSet};

use weft_status::{LaneState, Party, PortState, Snapshot};

use super::finding::{Finding, Kind};
use super::view::ending;
use crate::status::summary::{self, party_of};
use crate::status::survey::party;
use crate::status::text::{few, name, names, rate, seconds, within};
use crate::text::{counted, excerpt, nic_name};

pub fn of(process: &Snapshot) -> Vec<Finding> {
    let mut findings = [conditions, failures, rails]
        .map(|find| find(process))
        .into_iter()
        .flatten()
        .collect::<Vec<_>>();
    let has_failure =
        |it: &Finding| matches!(it.kind, Kind::Error | Kind::PortFailed | Kind::GdaFailed);
    if process.errors > 0 && !findings.iter().any(has_failure) {
        let errors = counted(process.errors, "error");
        let what = format!("it has returned {errors} to NCCL since it started, as its log shows");
        findings.push(Finding::new(Kind::Error, what).effect_if(true));
    }
    let party = party(process);
    let blame = |it: Finding| Finding { text: format!("{}: {}", name(&party), it.text), ..it };
    findings.into_iter().map(|finding| blame(finding).about(&[&party])).collect()
}

fn conditions(process: &Snapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |kind, what| findings.push(Finding::new(kind, what));
    if process.stopped {
        add(Kind::Stopped, "it is stopped, by a signal or a debugger".to_owned());
    }
    if process.silent {
        let age = seconds(process.age_ms);
        add(
            Kind::Silent,
            format!(
                "it has not reported for {age}; it is frozen, or stuck in libfabric or a driver"
            ),
        );
    }
    let busy = process.ports.iter().filter(|port| port.state == PortState::Busy);
    for device in BTreeSet::from_iter(busy.map(|port| &port.device)) {
        let what = format!(
            "a port on {} is too busy to read; a call holds it, and may be stuck in libfabric or a driver",
            excerpt(device)
        );
        add(Kind::Busy, what);
    }
    if let Some(waited) = process.signal_wait_ms.map(seconds) {
        add(
            Kind::SignalsStuck,
            format!("a batch of GIN signals has waited {waited} for the CUDA driver"),
        );
    }
    if let Some(ending) = process.saved_on.and_then(ending) {
        add(Kind::Ended, format!("it {ending}"));
    }
    findings
}

fn failures(process: &Snapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    for comm in &process.gda {
        let what = match &comm.failure {
            Some(failure) => format!("has failed: {}", excerpt(failure)),
            None if comm.errors == 0 => continue,
            None => {
                format!("has had {}", counted(comm.errors, "failed operation"))
            }
        };
        let (device, rank, ranks) = (excerpt(&comm.device), comm.rank, comm.ranks);
        let what = format!("GPU-driven GIN on {device} (rank {rank} of {ranks}) {what}");
        findings.push(Finding::new(Kind::GdaFailed, what));
    }
    let mut reported = BTreeSet::new();
    for communicator in &process.communicators {
        if let Some(error) = &communicator.error {
            let what =
                format!("NCCL was given an error{}: {}", within(communicator.id), excerpt(error));
            findings.push(Finding::new(Kind::Error, what).within(communicator.id));
            reported.extend(communicator.error_peer.as_ref().map(|_| communicator.id));
        }
    }
    let mut connections = BTreeMap::<_, (BTreeSet<Party>, &str)>::new();
    for port in &process.ports {
        if let Some(error) = &port.error {
            let (kind, device, error) = (port.kind, excerpt(&port.device), excerpt(error));
            let what = format!("a {kind} communicator on {device} has failed: {error}");
            findings.push(Finding::new(Kind::PortFailed, what));
            continue;
        }
        for it in port.failures.iter().filter(|it| !reported.contains(&it.communicator)) {
            let (peers, _) =
                connections.entry(it.communicator).or_insert((BTreeSet::new(), &it.error));
            peers.insert(party_of(&port.peers[it.peer]));
        }
    }
    for (id, (peers, error)) in connections {
        let peers = names(&Vec::from_iter(&peers));
        let what =
            format!("its connection with {peers}{} has failed: {}", within(id), excerpt(error));
        findings.push(Finding::new(Kind::ConnectionFailed, what).within(id));
    }
    findings
}

fn rails(process: &Snapshot) -> Vec<Finding> {
    let mut lanes = process.ports.iter().flat_map(|port| &port.peers).flat_map(|peer| &peer.lanes);
    if lanes.all(|lane| lane.state == LaneState::Up) {
        return Vec::new();
    }
    let (rails, mut findings) = (summary::rails(&process.ports), Vec::new());
    for (&(device, index), rail) in &rails {
        for (kind, state) in [(Kind::RailDown, LaneState::Down), (Kind::RailSlow, LaneState::Slow)]
        {
            let peers = rail.peers_in(state);
            if peers.is_empty() {
                continue;
            }
            let nic = excerpt(nic_name(rail.nic));
            let mut what = format!("rail {index} ({nic}) is {state} to ");
            what += &some_of(&peers, rail.peer_count());
            let others =
                rails.range((device, 0)..=(device, u8::MAX.into())).filter(|it| it.0.1 != index);
            let usual = summary::median(others.filter_map(|(_, it)| it.speed()).collect());
            // The rail's median speed is that of a slow lane only if at least half of its lanes are
            // slow.
            let is_typical = kind == Kind::RailSlow && 2 * peers.len() >= rail.peer_count();
            if let (true, Some(speed), Some(usual)) = (is_typical, rail.speed(), usual) {
                what += &format!(", at {} against {} on the other rails", rate(speed), rate(usual));
            }
            findings.push(Finding { nic: Some(rail.nic.to_owned()), ..Finding::new(kind, what) });
        }
    }
    findings
}

/// Says which peers a fault concerns. A fault towards every peer is likely this host's, and one
/// towards a few peers is likely theirs.
fn some_of(peers: &BTreeSet<&Party>, all: usize) -> String {
    let names = few(peers.iter().map(|peer| name(peer)));
    match peers.len() {
        _ if all == 1 => names,
        some if some == all => format!("all {all} peers"),
        some => format!("{some} of {all} peers ({names})"),
    }
}
