//! What is missing from a survey.

use std::collections::{BTreeMap, BTreeSet};

use weft_status::Party;

use super::finding::{Finding, Kind};
use super::graph::Directory;
use super::view::{Job, View, job_of};
use crate::status::summary::party_of;
use crate::status::survey::Scope;
use crate::status::text::{self, names, verb};
use crate::text::{counted, excerpt};

/// Gives a finding for everything that the survey could not see.
pub fn of(view: &View) -> Vec<Finding> {
    let unread = view.survey.unread.iter().map(|it| Finding {
        host: it.host.clone(),
        pid: it.pid,
        ..Finding::new(Kind::Unreadable, excerpt(&it.text))
    });
    let mut findings: Vec<_> = unread.collect();
    for (&(_, size), job) in &view.jobs {
        let size = size.unwrap_or(0);
        if !job.idle.is_empty() {
            let (idle, has) = (Vec::from_iter(&job.idle), verb(job.idle.len(), "has", "have"));
            let text = format!("{} of a job of {size} {has} no communicator on Weft", names(&idle));
            findings.push(Finding::new(Kind::Unseen, text).about(&idle));
        }
        if view.scope == Scope::Job && !job.unseen.is_empty() {
            let text = format!("{} of a job of {size} gave no status", text::ranks(&job.unseen));
            findings.push(Finding::new(Kind::Unseen, text).about_ranks(job.unseen_ranks()));
        }
        findings.extend(mixture(view, job));
    }
    let peers = if view.scope == Scope::Job { unseen_peers(view) } else { BTreeSet::new() };
    if !peers.is_empty() {
        let (peers, is) = (Vec::from_iter(&peers), verb(peers.len(), "is", "are"));
        let text = format!("{} {is} connected to the job, and gave no status", names(&peers));
        findings.push(Finding::new(Kind::Unseen, text).about(&peers));
    }
    findings.into_iter().map(|finding| finding.effect_if(true)).collect()
}

/// Says how many ranks are not in the survey, if any is known to be missing.
pub fn unseen_ranks(view: &View) -> Option<String> {
    let ranks: u64 = view.jobs.values().map(Job::unseen_count).sum();
    match unseen_peers(view).len() as u64 {
        0 => (ranks > 0).then(|| counted(ranks, "rank")),
        peers => Some(format!("at least {}", counted(ranks + peers, "rank"))),
    }
}

/// Gives the peers that have no snapshot, and that the launcher's ranks do not already show to be
/// missing. Ray's workers have no such ranks, and a peer may belong to another launch.
fn unseen_peers(view: &View) -> BTreeSet<Party> {
    let (directory, mut unseen) = (Directory::of(view), BTreeSet::new());
    for process in &view.survey.processes {
        let job = &view.jobs[&job_of(process)];
        for peer in process.ports.iter().flat_map(|port| &port.peers) {
            // Until a peer has introduced itself, only its address is known.
            if peer.pid.is_some()
                && !directory.knows(peer)
                && !peer.rank.is_some_and(|rank| job.lacks(rank))
            {
                unseen.insert(party_of(peer));
            }
        }
    }
    unseen
}

/// Reports a survey that mixes several runs. That shows when one process started after another
/// process with the same rank was last seen.
fn mixture(view: &View, job: &Job) -> Option<Finding> {
    let mut lives = BTreeMap::new();
    let mut processes = job.free.iter().chain(&job.waiting).map(|&at| &view.survey.processes[at]);
    let rank = processes.find_map(|it| {
        let (start, end) = lives.insert(it.rank?, (it.started_unix_us, it.taken_unix_us))?;
        it.rank.filter(|_| end < it.started_unix_us || it.taken_unix_us < start)
    })?;
    let text = format!(
        "rank {rank} comes twice, so these findings mix several runs; give each run a folder of its own"
    );
    Some(Finding::new(Kind::Mixed, text).about_ranks([rank].into_iter()))
}
