//! Communicators that wait for ranks to which they have no connection yet.
//!
//! NCCL makes ranks meet over its own sockets when it creates a communicator, and when a collective
//! needs new connections. The ranks that wait there cannot tell Weft for whom they wait. So the
//! absent ranks are found by comparing the snapshots of all ranks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use weft_status::{Communicator, CommunicatorId, Party, STALLED_AFTER, Snapshot};

use super::finding::{Finding, Kind, MOST_RANKS};
use super::view::{Job, JobKey, View, is_frozen, job_of};
use crate::status::text::{self, names, ranks_of, seconds, verb, within};

pub struct Meeting<'a> {
    pub id: Option<CommunicatorId>,
    is_creating: bool,
    pub waiters: Vec<usize>,
    pub age_ms: u64,
    /// The processes that are most likely awaited.
    pub absent: Vec<usize>,
    job: &'a Job,
}

/// A process, and what it says of a communicator.
type Member<'a> = (usize, &'a Snapshot, &'a Communicator);

/// Finds every meeting. Those with the most waiters come first.
pub fn of<'a>(view: &'a View) -> Vec<Meeting<'a>> {
    let mut communicators = BTreeMap::<(_, Option<JobKey>), Vec<Member>>::new();
    for (place, process) in view.survey.processes.iter().enumerate() {
        for it in &process.communicators {
            // Communicators that have no id can only be told apart by their jobs.
            let key = (it.id, it.id.is_none().then(|| job_of(process)));
            communicators.entry(key).or_default().push((place, process, it));
        }
    }
    let mut meetings =
        Vec::from_iter(communicators.values().filter_map(|it| Meeting::of(view, it)));
    meetings.sort_by_key(|meeting| Reverse((meeting.waiters.len(), meeting.age_ms)));
    meetings
}

/// Gives the time of an event that was `age_ms` old in the snapshot of `process`.
fn unix_ms(process: &Snapshot, age_ms: u64) -> u64 {
    (process.taken_unix_us / 1000).saturating_sub(age_ms)
}

impl<'a> Meeting<'a> {
    fn of(view: &'a View, members: &[Member<'a>]) -> Option<Self> {
        let waiting = members.iter().filter(|(_, process, _)| !is_frozen(process));
        let waiting = waiting.filter_map(|member| Some((member, member.2.wait_ms()?)));
        let (&(_, process, oldest), age_ms) = waiting.clone().max_by_key(|&(_, age)| age)?;
        let waiters = BTreeSet::from_iter(waiting.map(|(member, _)| member.0));
        let (job, is_creating) = (&view.jobs[&job_of(process)], oldest.creating_ms.is_some());
        let absent = match is_creating {
            true => strangers(job, members),
            false => laggards(view, members, &waiters, unix_ms(process, age_ms)),
        };
        let waiters = Vec::from_iter(waiters);
        Some(Self { id: oldest.id, is_creating, waiters, age_ms, absent, job })
    }

    pub fn finding(&self, view: &View) -> Finding {
        let (waiters, age) = (view.parties_at(self.waiters.iter().copied()), seconds(self.age_ms));
        let (who, has) = (ranks_of(&waiters), verb(waiters.len(), "has", "have"));
        let wait = match self.id.filter(|_| self.is_creating) {
            Some(id) => format!("{who} {has} waited {age} to create communicator {id}"),
            None => format!("{who} {has} waited {age} for connections{}", within(self.id)),
        };
        let mut absent = view.parties_at(self.absent.iter().copied());
        if self.is_creating || absent.is_empty() {
            absent.splice(..0, self.job.idle.iter().take(MOST_RANKS));
        }
        let waits_too = self.absent.iter().any(|&place| view.is_waiting[place]);
        let finding = match (&absent[..], &self.job.unseen[..]) {
            ([], []) => Finding::new(
                Kind::Absent,
                format!("{wait}; no rank is missing, so NCCL's own sockets may be at fault"),
            ),
            ([], unseen) => {
                let fate = view.unseen(self.job.unseen_count() as usize);
                let text = format!("{wait}; {} {fate}", text::ranks(unseen));
                Finding::new(Kind::Absent, text).about_ranks(self.job.unseen_ranks())
            }
            (absent, _) => {
                let text =
                    format!("{} never came: {wait}{}", names(absent), self.sequel(view, absent));
                Finding::new(Kind::Absent, text).about(absent)
            }
        };
        finding.within(self.id).effect_if(waits_too)
    }

    fn sequel(&self, view: &View, absent: &[&Party]) -> String {
        match (absent, &self.absent[..]) {
            ([_], &[place]) => format!("; {}", view.state(place)),
            ([_], _) => "; it runs, and has no communicator on Weft".to_owned(),
            _ => "; not all of those may be needed".to_owned(),
        }
    }
}

/// Gives the job's processes that have not begun to create the communicator. It is not known which
/// of them should, so those that wait for something else are suspected only if no other process can
/// be.
fn strangers(job: &Job, members: &[Member]) -> Vec<usize> {
    let present = members.iter().filter(|(_, process, _)| !is_frozen(process));
    let present = BTreeSet::from_iter(present.map(|member| member.0));
    let lacking = |places: &[usize]| {
        Vec::from_iter(places.iter().copied().filter(|it| !present.contains(it)).take(MOST_RANKS))
    };
    match lacking(&job.free) {
        free if free.is_empty() && job.idle.is_empty() && job.unseen.is_empty() => {
            lacking(&job.waiting)
        }
        free => free,
    }
}

/// Gives the members that have opened no connection or listener since the wait began. Members that
/// wait for nothing else are suspected first, and then those that have never opened one.
fn laggards(view: &View, members: &[Member], waiters: &BTreeSet<usize>, since: u64) -> Vec<usize> {
    let mut last_opened = BTreeMap::new();
    for &(place, process, it) in members.iter().filter(|member| !waiters.contains(&member.0)) {
        let last = last_opened.entry(place).or_insert(None);
        *last = it.last_opened_ms.map(|age| unix_ms(process, age)).max(*last);
    }
    // The clocks of two hosts differ a little, and ranks do not begin at one instant.
    let too_early = since.saturating_sub(STALLED_AFTER.as_millis() as u64);
    last_opened.retain(|_, last| *last < Some(too_early));
    let excuse = |(&place, last): (&usize, &Option<u64>)| (view.is_waiting[place], last.is_some());
    let least = last_opened.iter().map(excuse).min();
    let suspects = last_opened.iter().filter(|&it| Some(excuse(it)) == least);
    suspects.map(|(&place, _)| place).take(MOST_RANKS).collect()
}
