//! The counts, as a table or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::count::Count;
use super::floor::Errand;
use super::job::{Calls, Case, Job, Pattern, Tally};
use super::proxy::{CHANNELS, STEPS};
use crate::bench::lineup::Entrant;
use crate::bench::plot::{Bar, Group, Panel, Plot};
use crate::bench::simulator;
use crate::bench::table::{Table, number};

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// The simulated machine.
    pub profile: String,
    pub rig: String,
    pub window: usize,
    /// Messages, or idle tests, in each of `cases`.
    pub messages: usize,
    /// The plugin under test comes first.
    pub contestants: Vec<Entrant>,
    /// One message at a time.
    pub cases: Vec<Row>,
    /// The other patterns.
    pub patterns: Vec<Section>,
    /// What libfabric alone needs.
    pub floor: Option<BTreeMap<Errand, f64>>,
    /// Why a contestant is missing from a pattern.
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Section {
    pub pattern: Pattern,
    /// The pattern and its terms, in words.
    pub title: String,
    /// The number of messages in each case.
    pub messages: usize,
    pub cases: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    pub results: Vec<Figure>,
}

/// One plugin in one case, per message or idle test.
#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    #[serde(skip)]
    pub events: usize,
    #[serde(flatten)]
    pub count: Count,
    pub calls: Calls,
    pub idle_calls: Calls,
    /// For a peer: the `own` of the plugin under test over this one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<f64>,
    /// For a peer: the `total` of the plugin under test over this one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_ratio: Option<f64>,
    /// For a put: its `total` over that of the same plugin's single message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub over_message: Option<f64>,
}

impl Figure {
    pub fn new(name: &str, count: Count, tally: &Tally) -> Self {
        let events = tally.events;
        let (calls, idle_calls) = (tally.calls.per(events), tally.idle_calls.per(events));
        let (name, [ratio, total_ratio, over_message]) = (name.into(), [None; 3]);
        Self { name, events, count, calls, idle_calls, ratio, total_ratio, over_message }
    }
}

impl Report {
    pub fn new(profile: String, window: usize, contestants: Vec<Entrant>) -> Self {
        let (rig, (cases, patterns, floor, notes)) = (simulator::rig().into(), Default::default());
        Self { profile, rig, window, messages: 0, contestants, cases, patterns, floor, notes }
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
                let message = self.single(row.case, &figure.name);
                let over_message = (message.filter(|_| job.pattern == Pattern::Gin))
                    .map(|message| figure.count.total / message.count.total);
                row.results.push(Figure { ratio, total_ratio, over_message, ..figure });
            }
        }
        let Job { pattern, peers, trip_turns, .. } = *job;
        let trip = format!("a trip takes {trip_turns} turns");
        let title = match pattern {
            Pattern::Single => return (self.messages, self.cases) = (messages, cases),
            Pattern::Ring => format!("NCCL's ring: {CHANNELS} channels of {STEPS} steps, {trip}"),
            Pattern::AllToAll => format!("NCCL's all-to-all: {peers} peers, {trip}"),
            Pattern::Gin => "GIN: one put with a signal at a time".into(),
            Pattern::Floor => unreachable!("the floor has no contestants"),
        };
        self.patterns.push(Section { pattern, title, messages, cases });
    }

    /// The figure of the contestant `name` for one message at a time, of the kind in `case`.
    fn single(&self, case: Case, name: &str) -> Option<&Figure> {
        let is_alike = |row: &&Row| (row.case.place, row.case.size) == (case.place, case.size);
        self.cases.iter().find(is_alike)?.results.iter().find(|figure| figure.name == name)
    }

    pub fn plot(&self) -> Plot {
        let series: Vec<_> = self.contestants.iter().map(|it| it.name.clone()).collect();
        let bar = |figure: &Figure| Bar {
            series: series.iter().position(|name| *name == figure.name).unwrap_or_default(),
            value: figure.count.total,
            spread: [figure.count.own, figure.count.total],
        };
        let group = |row: &Row| Group {
            label: row.case.to_string(),
            bars: row.results.iter().map(bar).collect(),
        };
        let (idle, messages): (Vec<_>, Vec<_>) =
            self.cases.iter().partition(|row| row.case.size.is_none());
        let others = self.patterns.iter().map(|it| (&*it.title, it.cases.iter().collect()));
        let sections = [("One message at a time", messages), ("A call that finds nothing", idle)];
        let panels = sections.into_iter().chain(others).filter(|(_, rows)| !rows.is_empty());
        let panels = panels.map(|(title, rows)| Panel {
            title: title.into(),
            groups: rows.into_iter().map(group).collect(),
        });
        let (rig, profile) = (&self.rig, &self.profile);
        let mut notes = vec![
            format!("On {rig}, as {profile}: nothing here has run on EFA hardware."),
            "Shorter is better. The line in a bar spans libfabric's share.".into(),
        ];
        let floor = self.floor.iter().flatten().filter(|(errand, _)| **errand == Errand::Message);
        notes.extend(
            floor.map(|(errand, cost)| format!("libfabric alone needs {cost:.0} for {errand}.")),
        );
        let title = "Instructions per message, sender plus receiver".into();
        Plot { title, notes, panels: panels.collect(), series }
    }
}

fn table(rows: &[Row]) -> Table {
    let heading = ["", "", "own", "in its file", "libfabric", "sum", "calls", "idle", "ratio"];
    let mut table = Table::new(2, heading.into_iter().chain(["over a message"]));
    for Row { case, results } in rows {
        for (index, figure) in results.iter().enumerate() {
            let Count { own, own_object, libfabric, total, .. } = figure.count;
            let label = if index == 0 { case.to_string() } else { String::new() };
            let (calls, idle) = (figure.calls.sum(), figure.idle_calls.sum());
            let numbers = [own, own_object, libfabric, total, calls, idle].map(number);
            let ratio = [figure.total_ratio, figure.over_message]
                .map(|ratio| ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default());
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
        let Self { profile, rig, window, messages, contestants, cases, patterns, floor, notes } =
            self;
        writeln!(f, "Instructions per message, sender plus receiver")?;
        writeln!(f, "On {rig} as {profile}, table v11\n")?;
        if !cases.is_empty() {
            writeln!(f, "One at a time: window {window}; mean of {messages}\n{}", table(cases))?;
        }
        for Section { title, messages, cases, .. } in patterns {
            writeln!(f, "{title}; mean of {messages}\n{}", table(cases))?;
        }
        if let Some(floor) = floor {
            let mut table = Table::new(1, ["The floor", "libfabric"]);
            floor.iter().for_each(|(errand, cost)| table.row([errand.to_string(), number(*cost)]));
            writeln!(f, "{table}")?;
        }
        writeln!(f, "{LEGEND}")?;
        if contestants.len() > 1 {
            writeln!(f, "A ratio is {}'s sum over that row's.", contestants[0].name)?;
        }
        notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}
