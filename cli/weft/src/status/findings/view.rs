//! Arranges a survey by job and by rank.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use weft_status::{Communicator, Occasion, Party, Snapshot};

use crate::status::summary::party_of;
use crate::status::survey::{Scope, Survey, party};
use crate::status::text::{self, seconds, verb, within};
use crate::text::excerpt;

/// A job's name and its number of ranks.
pub type JobKey<'a> = (Option<&'a str>, Option<u32>);

/// A survey, arranged by job. A process is identified by its `place`, which is its index in the
/// survey.
pub struct View<'a> {
    pub survey: &'a Survey,
    pub scope: Scope,
    pub parties: Vec<Party>,
    /// For each process, whether it waits for anything on the network.
    pub is_waiting: Vec<bool>,
    pub jobs: BTreeMap<JobKey<'a>, Job>,
}

#[derive(Default)]
pub struct Job {
    /// The job's processes that wait for nothing. `waiting` has the others.
    pub free: Vec<usize>,
    pub waiting: Vec<usize>,
    /// The job's ranks that run, and have no communicator on Weft.
    pub idle: Vec<Party>,
    /// The job's ranks that are not in the survey.
    pub unseen: Vec<RangeInclusive<u32>>,
}

impl Job {
    pub fn unseen_count(&self) -> u64 {
        self.unseen.iter().map(|range| u64::from(range.end() - range.start()) + 1).sum()
    }

    /// Whether `rank` is unseen or idle.
    pub fn lacks(&self, rank: u32) -> bool {
        let range = self.unseen.get(self.unseen.partition_point(|range| *range.end() < rank));
        range.is_some_and(|range| range.contains(&rank))
            || self.idle.binary_search_by_key(&Some(rank), |party| party.rank).is_ok()
    }

    pub fn unseen_ranks(&self) -> impl Iterator<Item = u32> {
        self.unseen.iter().cloned().flatten()
    }
}

pub fn job_of(process: &Snapshot) -> JobKey<'_> {
    (process.job.as_deref(), process.ranks)
}

/// Whether the process is stopped or silent, so that its snapshot may be out of date.
pub fn is_frozen(process: &Snapshot) -> bool {
    process.stopped || process.silent
}

impl<'a> View<'a> {
    pub fn of(survey: &'a Survey, scope: Scope) -> Self {
        let waits = |process: &Snapshot| {
            let has_stalls = process.ports.iter().any(|port| !port.stalls.is_empty());
            let meets = process.communicators.iter().any(|it| it.wait_ms().is_some());
            (has_stalls || meets) && !is_frozen(process)
        };
        let is_waiting = Vec::from_iter(survey.processes.iter().map(waits));
        let mut jobs = BTreeMap::<_, (Job, BTreeSet<u32>)>::new();
        for (place, process) in survey.processes.iter().enumerate() {
            let (job, seen) = jobs.entry(job_of(process)).or_default();
            if is_waiting[place] { &mut job.waiting } else { &mut job.free }.push(place);
            seen.extend(process.rank);
        }
        for idle in &survey.idle {
            let (job, seen) =
                jobs.entry((idle.launch.job.as_deref(), idle.launch.ranks)).or_default();
            if idle.launch.rank.is_some_and(|rank| seen.insert(rank)) {
                job.idle.push(idle.party());
            }
        }
        let jobs = jobs.into_iter().map(|(key, (mut job, seen))| {
            job.idle.sort_by_key(|party| party.rank);
            (key, Job { unseen: gaps(&seen, key.1.unwrap_or(0)), ..job })
        });
        let parties = survey.processes.iter().map(party).collect();
        Self { survey, scope, parties, is_waiting, jobs: jobs.collect() }
    }

    pub fn parties_at(&self, places: impl IntoIterator<Item = usize>) -> Vec<&Party> {
        places.into_iter().map(|place| &self.parties[place]).collect()
    }

    /// Completes a sentence whose subject is `count` ranks that are not in the survey.
    pub fn unseen(&self, count: usize) -> String {
        match self.scope {
            Scope::Host => format!(
                "{} not seen from here; --all-hosts follows the wait",
                verb(count, "is", "are")
            ),
            Scope::Job => "gave no status".to_owned(),
        }
    }

    /// What the process at `place` is doing, as a clause.
    pub fn state(&self, place: usize) -> String {
        let process = &self.survey.processes[place];
        let meeting = |it: &&Communicator| it.wait_ms().is_some();
        let error = process.communicators.iter().find_map(|it| it.error.as_ref());
        let error = error.or(process.ports.iter().find_map(|port| port.error.as_ref()));
        let stall = process.ports.iter().find_map(|port| Some((port, port.stalls.first()?)));
        if process.stopped {
            "it is stopped".to_owned()
        } else if process.silent || process.is_busy() {
            "it is stuck in a call, and cannot be read".to_owned()
        } else if let Some(error) = error.or(process.gda.iter().find_map(|it| it.failure.as_ref()))
        {
            format!("it has failed: {}", excerpt(error))
        } else if let Some(waited) = process.signal_wait_ms {
            format!("its GIN signals have waited {} for the CUDA driver", seconds(waited))
        } else if let Some(it) = process.communicators.iter().find(meeting) {
            format!("it waits for ranks to come{}", within(it.id))
        } else if let Some((port, stall)) = stall {
            let peer = text::name(&party_of(&port.peers[stall.peer]));
            format!("it waits on a transfer with {peer}{}", within(stall.communicator))
        } else if let Some(ending) = process.saved_on.and_then(ending) {
            format!("it {ending}")
        } else {
            "it waits for nothing on the network, so look at its stack".to_owned()
        }
    }
}

/// Says how a process that saved a snapshot on this occasion has ended. The text follows the word
/// "it".
pub fn ending(occasion: Occasion) -> Option<&'static str> {
    match occasion {
        Occasion::Stall | Occasion::Error => None,
        Occasion::Abort => Some("aborted a communicator that still waited"),
        Occasion::Exit => Some("exited with an error of its own, which its log should give"),
    }
}

/// The numbers below `limit` that are not `seen`.
fn gaps(seen: &BTreeSet<u32>, limit: u32) -> Vec<RangeInclusive<u32>> {
    let (mut gaps, mut next) = (Vec::new(), 0);
    for rank in seen.range(..limit).copied().chain([limit]) {
        gaps.extend((next < rank).then(|| next..=rank - 1));
        next = rank.saturating_add(1);
    }
    gaps
}
