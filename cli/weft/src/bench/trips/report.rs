//! The trips and doorbells, as a table or as JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::case::{Case, Figures};
use crate::bench::lineup::Entrant;
use crate::bench::table::Table;

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// The emulated machine.
    pub profile: String,
    /// The number of messages in each case.
    pub messages: u16,
    /// The plugin under test comes first.
    pub contestants: Vec<Entrant>,
    pub cases: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    pub results: Vec<Named>,
}

#[derive(Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

impl Report {
    /// `columns` has each contestant's figures, by case.
    pub fn new(
        profile: String,
        messages: u16,
        contestants: Vec<Entrant>,
        cases: &[Case],
        columns: Vec<Vec<Figures>>,
    ) -> Self {
        let mut cases: Vec<_> =
            cases.iter().map(|&case| Row { case, results: Vec::new() }).collect();
        for (entrant, column) in contestants.iter().zip(columns) {
            for (row, figures) in cases.iter_mut().zip(column) {
                row.results.push(Named { name: entrant.name.clone(), figures });
            }
        }
        Self { profile, messages, contestants, cases }
    }
}

const LEGEND: &str = "\
Ahead, the receive was posted long before the send; together, at the same moment. Trips are one-way,
from the first isend until the receive is done. Doorbells are of both ends and of both kinds of queue,
and a queue that one call rings twice counts once. Operations are sends, writes and reads.";

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { profile, messages, cases, .. } = self;
        writeln!(f, "Trips and doorbells per message")?;
        writeln!(f, "On the emulated device as {profile}, table v11, mean of {messages}\n")?;
        let columns = |first| [first, "doorbells", "operations"];
        let heading = [&["", ""][..], &columns("ahead: trips"), &columns("together: trips")];
        let mut table = Table::new(2, heading.concat());
        for Row { case, results } in cases {
            let mut label = Some(format!("{}, {}", case.size, case.place));
            for Named { name, figures } in results {
                let costs = [figures.ahead, figures.together].into_iter();
                let numbers = costs.flat_map(|it| [it.trips, it.doorbells, it.operations]);
                let numbers = numbers.map(|number| ((number * 100.0).round() / 100.0).to_string());
                table.row(
                    [label.take().unwrap_or_default(), name.clone()].into_iter().chain(numbers),
                );
            }
        }
        writeln!(f, "{table}\n{LEGEND}")
    }
}
