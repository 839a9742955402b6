//! The counts, as a table or as JSON.

use std::fmt;

use serde::Serialize;

use super::callgrind::Count;
use super::{Calls, Case, Job};
use crate::bench::lineup::Entrant;
use crate::bench::table::{Table, number};

#[derive(Serialize)]
pub struct Report {
    /// The simulator's.
    profile: String,
    window: usize,
    /// Messages, or idle tests, in each case.
    messages: usize,
    /// The plugin under test comes first.
    contestants: Vec<Entrant>,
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
pub(super) struct Figure {
    pub name: String,
    #[serde(flatten)]
    pub count: Count,
    pub calls: Calls,
    /// For a peer: the `own` of the plugin under test over this one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<f64>,
}

impl Report {
    /// `columns` has each contestant's figures, by case.
    pub(super) fn new(
        profile: String,
        job: &Job,
        contestants: Vec<Entrant>,
        columns: Vec<Vec<Figure>>,
    ) -> Self {
        let mut cases: Vec<_> =
            job.cases.iter().map(|&case| Row { case, results: Vec::new() }).collect();
        for column in columns {
            for (row, figure) in cases.iter_mut().zip(column) {
                let ratio = row.results.first().map(|first| first.count.own / figure.count.own);
                row.results.push(Figure { ratio, ..figure });
            }
        }
        Self { profile, window: job.window, messages: job.events, contestants, cases }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { profile, window, messages, contestants, cases } = self;
        writeln!(f, "Instructions per message, sender plus receiver")?;
        let rig = crate::bench::simulator::rig();
        writeln!(f, "On {rig} as {profile}, table v11, window {window}, mean of {messages}\n")?;
        let mut table = Table::new(2, ["", "", "own", "in its file", "calls", "ratio"]);
        for Row { case, results } in cases {
            for (index, Figure { name, count, calls, ratio }) in results.iter().enumerate() {
                table.row([
                    if index == 0 { case.to_string() } else { String::new() },
                    name.clone(),
                    number(count.own),
                    number(count.own_object),
                    number(calls.isend + calls.irecv + calls.test),
                    ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default(),
                ]);
            }
        }
        writeln!(f, "{table}")?;
        writeln!(
            f,
            "Own is the plugin's file plus its calls to the C and C++ runtime. libfabric, the"
        )?;
        writeln!(f, "provider, the CUDA driver and the kernel are left out.")?;
        if contestants.len() > 1 {
            writeln!(f, "A ratio is {}'s own over that row's.", contestants[0].name)?;
        }
        Ok(())
    }
}
