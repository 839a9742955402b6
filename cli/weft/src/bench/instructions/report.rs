//! The counts, as a table or as JSON.

use std::fmt;

use serde::Serialize;

use super::count::Count;
use super::job::{Calls, Case, Job, Pattern, Tally};
use super::proxy::{CHANNELS, STEPS};
use crate::bench::lineup::Entrant;
use crate::bench::simulator;
use crate::bench::table::{Table, number};

#[derive(Serialize)]
pub struct Report {
    /// The simulated machine.
    profile: String,
    rig: &'static str,
    window: usize,
    /// Messages, or idle tests, in each of `cases`.
    messages: usize,
    /// The plugin under test comes first.
    contestants: Vec<Entrant>,
    /// One message at a time.
    cases: Vec<Row>,
    /// The other patterns.
    patterns: Vec<Section>,
}

#[derive(Serialize)]
struct Section {
    pattern: Pattern,
    /// The pattern and its terms, in words.
    title: String,
    /// In each case.
    messages: usize,
    cases: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    case: Case,
    results: Vec<Figure>,
}

/// One plugin in one case, per message or idle test.
#[derive(Serialize)]
pub struct Figure {
    name: String,
    #[serde(skip)]
    events: usize,
    #[serde(flatten)]
    count: Count,
    calls: Calls,
    idle_calls: Calls,
    /// For a peer: the `own` of the plugin under test over this one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    ratio: Option<f64>,
    /// The same for `total`.
    #[serde(skip_serializing_if = "Option::is_none")]
    total_ratio: Option<f64>,
}

impl Figure {
    pub fn new(name: &str, count: Count, tally: &Tally) -> Self {
        let events = tally.events;
        let (calls, idle_calls) = (tally.calls.per(events), tally.idle_calls.per(events));
        Self { name: name.into(), events, count, calls, idle_calls, ratio: None, total_ratio: None }
    }
}

impl Report {
    pub fn new(profile: String, window: usize, contestants: Vec<Entrant>) -> Self {
        let (rig, cases, patterns) = (simulator::rig(), Vec::new(), Vec::new());
        Self { profile, rig, window, messages: 0, contestants, cases, patterns }
    }

    /// `columns` has each contestant's figures, by case.
    pub fn add(&mut self, job: &Job, columns: Vec<Vec<Figure>>) {
        let messages = columns[0][0].events;
        let mut cases: Vec<_> =
            job.cases().into_iter().map(|case| Row { case, results: Vec::new() }).collect();
        for column in columns {
            for (row, figure) in cases.iter_mut().zip(column) {
                let first = row.results.first().map(|first| &first.count);
                let ratio = first.map(|first| first.own / figure.count.own);
                let total_ratio = first.map(|first| first.total / figure.count.total);
                row.results.push(Figure { ratio, total_ratio, ..figure });
            }
        }
        let Job { pattern, peers, trip_turns, .. } = *job;
        let trip = format!("a trip takes {trip_turns} turns");
        let title = match pattern {
            Pattern::Single => return (self.messages, self.cases) = (messages, cases),
            Pattern::Ring => format!("NCCL's ring: {CHANNELS} channels of {STEPS} steps, {trip}"),
            Pattern::AllToAll => format!("NCCL's all-to-all: {peers} peers, {trip}"),
        };
        self.patterns.push(Section { pattern, title, messages, cases });
    }
}

fn table(rows: &[Row]) -> Table {
    let heading = ["", "", "own", "in its file", "libfabric", "sum", "calls", "idle", "ratio"];
    let mut table = Table::new(2, heading);
    for Row { case, results } in rows {
        for (index, figure) in results.iter().enumerate() {
            let Count { own, own_object, libfabric, total, .. } = figure.count;
            let label = if index == 0 { case.to_string() } else { String::new() };
            let (calls, idle) = (figure.calls.sum(), figure.idle_calls.sum());
            let numbers = [own, own_object, libfabric, total, calls, idle].map(number);
            let ratio = figure.total_ratio.map(|ratio| format!("{ratio:.2}x"));
            table.row([label, figure.name.clone()].into_iter().chain(numbers).chain(ratio));
        }
    }
    table
}

const LEGEND: &str = "\
Own is the plugin's file, and libfabric includes rdma-core. Each has its calls to the C and C++
runtime. The rig, the CUDA driver, the kernel and the plugin's timers are left out. Idle calls are
those that were refused or found nothing done.";

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { profile, rig, window, messages, contestants, cases, patterns } = self;
        writeln!(f, "Instructions per message, sender plus receiver")?;
        writeln!(f, "On {rig} as {profile}, table v11\n")?;
        if !cases.is_empty() {
            writeln!(f, "One at a time: window {window}; mean of {messages}\n{}", table(cases))?;
        }
        for Section { title, messages, cases, .. } in patterns {
            writeln!(f, "{title}; mean of {messages}\n{}", table(cases))?;
        }
        writeln!(f, "{LEGEND}")?;
        if contestants.len() > 1 {
            writeln!(f, "A ratio is {}'s sum over that row's.", contestants[0].name)?;
        }
        Ok(())
    }
}
