//! What an operator should look at first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use weft_status::{Awaited, LaneState};

use super::process::Process;
use super::summary::{self, Party, StallSum, Text};
use super::table::{count, rate, seconds};

/// The most peers that one finding names.
const NAMED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    PortFailed,
    GdaFailed,
    SignalsStuck,
    RailDown,
    RailSlow,
    Stopped,
    Awaited,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    /// The process to look at.
    #[serde(flatten)]
    pub party: Party,
    /// For a rail.
    pub nic: Option<String>,
    pub text: String,
}

impl Process {
    fn party(&self) -> Party {
        Party { host: self.snapshot.host.clone(), pid: Some(self.snapshot.own_pid) }
    }
}

/// The gravest first.
pub fn of(processes: &[Process]) -> Vec<Finding> {
    let mut findings: Vec<_> = processes.iter().flat_map(faults).collect();
    findings.sort_by_key(|finding| finding.kind);
    findings.extend(awaited(processes));
    findings
}

fn faults(process: &Process) -> Vec<Finding> {
    let (party, ports, mut findings) = (process.party(), &process.snapshot.ports, Vec::new());
    let mut add = |kind, nic: Option<&str>, what: String| {
        let (nic, text) = (nic.map(str::to_owned), format!("{party}: {what}"));
        findings.push(Finding { kind, party: party.clone(), nic, text });
    };
    if process.stopped {
        add(Kind::Stopped, None, "it is stopped, by a signal or a debugger".to_owned());
    }
    for port in ports {
        if let Some(error) = &port.error {
            let (kind, device, error) = (port.kind, Text(&port.device), Text(error));
            add(
                Kind::PortFailed,
                None,
                format!("a {kind} communicator on {device} has failed: {error}"),
            );
        }
    }
    for comm in &process.snapshot.gda {
        let failed =
            (comm.errors > 0).then(|| count(comm.errors, "failed operation", "failed operations"));
        let what = match (&comm.failure, failed) {
            (Some(failure), _) => format!("has failed: {}", Text(failure)),
            (None, Some(failed)) => format!("has had {failed}"),
            (None, None) => continue,
        };
        let (device, rank, ranks) = (Text(&comm.device), comm.rank, comm.ranks);
        add(
            Kind::GdaFailed,
            None,
            format!("GPU-driven GIN on {device} (rank {rank} of {ranks}) {what}"),
        );
    }
    if let Some(waited) = process.snapshot.signal_wait_ms.map(seconds) {
        let what = format!("a batch of GIN signals has waited {waited} for the CUDA driver");
        add(Kind::SignalsStuck, None, what);
    }
    let rails = summary::rails(ports);
    for (&(device, index), rail) in &rails {
        for (kind, state) in [(Kind::RailDown, LaneState::Down), (Kind::RailSlow, LaneState::Slow)]
        {
            let peers = rail.peers_in(state);
            if peers.is_empty() {
                continue;
            }
            let mut what = format!("rail {index} ({}) is {state} to ", Text(rail.nic));
            what += &some_of(&peers, rail.peer_count());
            let others = rails.iter().filter(|(key, _)| key.0 == device && key.1 != index);
            let usual = summary::median(others.filter_map(|(_, it)| it.speed()).collect());
            // With fewer, the rail's middle lane is not one of the slow ones.
            let is_typical = kind == Kind::RailSlow && 2 * peers.len() >= rail.peer_count();
            if let (true, Some(speed), Some(usual)) = (is_typical, rail.speed(), usual) {
                what += &format!(", at {} against {} on the other rails", rate(speed), rate(usual));
            }
            add(kind, Some(rail.nic), what);
        }
    }
    findings
}

/// A fault towards every peer is likely ours, and one towards a few is likely theirs.
fn some_of(peers: &BTreeSet<&Party>, all: usize) -> String {
    let names: Vec<_> = peers.iter().take(NAMED).map(ToString::to_string).collect();
    let (names, more) = (names.join(", "), if peers.len() > NAMED { ", ..." } else { "" });
    match peers.len() {
        _ if all == 1 => names,
        some if some == all => format!("all {all} peers"),
        some => format!("{some} of {all} peers ({names}{more})"),
    }
}

/// Those that requests wait for. One that is known to wait for another in turn comes last.
fn awaited(processes: &[Process]) -> Vec<Finding> {
    let mut waits = BTreeMap::<_, (BTreeSet<u32>, StallSum)>::new();
    // Whom each running process has waited for longest.
    let mut onward = BTreeMap::new();
    for process in processes.iter().filter(|process| !process.stopped) {
        let mut stalls = Vec::from_iter(summary::stalls(&process.snapshot.ports));
        stalls.sort_by_key(|(_, sum)| sum.age_ms);
        for ((peer, _, awaits), sum) in stalls {
            let is_nic = matches!(awaits, Awaited::Nic | Awaited::Flush);
            if !is_nic && peer != process.party() {
                onward.insert(process.party(), peer.clone());
            }
            let (waiters, total) = waits.entry((peer, is_nic)).or_default();
            waiters.insert(process.pid);
            total.add(sum);
        }
    }
    let mut waits = Vec::from_iter(waits);
    waits.sort_by_key(|((peer, _), (waiters, sum))| {
        (onward.contains_key(peer), Reverse(waiters.len()), Reverse(sum.age_ms))
    });
    let findings = waits.into_iter().map(|((party, is_nic), (waiters, sum))| {
        let here = processes.iter().find(|process| process.party() == party);
        let rank = here.and_then(|it| it.rank).map(|rank| format!(" (rank {rank})"));
        let sequel = onward.get(&party).map(|next| format!("; it waits for {next} in turn"));
        let text = format!(
            "{}{party}{} has kept {} of {} waiting for up to {}{}",
            if is_nic { "the way to " } else { "" },
            rank.unwrap_or_default(),
            count(sum.requests, "request", "requests"),
            count(waiters.len() as u64, "process", "processes"),
            seconds(sum.age_ms),
            sequel.unwrap_or_default(),
        );
        Finding { kind: Kind::Awaited, party, nic: None, text }
    });
    findings.collect()
}
