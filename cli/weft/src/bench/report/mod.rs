//! The figures of a race. Serialised, they are the JSON. [`show`] makes the table and the plot of
//! them.

mod show;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::plan::{Measure, Place, Test};
use super::rank::Identity;
use super::statistics::{Ratio, Rounds, medians, percentile};
use crate::size::Size;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub table: u8,
    pub buffers: Place,
    pub hosts: usize,
    /// The simulator's profile, if the run was on it.
    pub simulator: Option<String>,
    /// The first is the plugin under test.
    pub contestants: Vec<Profile>,
    pub results: Vec<Row>,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub path: Option<PathBuf>,
    pub env: BTreeMap<String, String>,
    #[serde(flatten)]
    pub identity: Identity,
}

/// The quantity in a row. A [`Measure`] gives one of these, except set-up, which gives four.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Latency,
    Ahead,
    Stream,
    Rate,
    Peers,
    Idle,
    StartTime,
    StartMemory,
    /// The time for each pair of connections.
    SetupTime,
    /// The memory for each pair of connections.
    SetupMemory,
}

/// What a row measures.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Kind {
    pub measure: Metric,
    pub bytes: Option<Size>,
    pub connections: usize,
    pub window: Option<usize>,
}

/// All that was measured of one contestant for one row.
#[derive(Clone, Default)]
pub struct Series {
    pub rounds: Rounds,
    /// The NIC operations per message, by round. Only the simulator counts them.
    pub nic_operations: Vec<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub kind: Kind,
    pub rounds: usize,
    /// `us` or `KiB`.
    pub unit: String,
    /// In the order of the contestants.
    pub figures: Vec<Figures>,
}

#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub name: String,
    pub median: f64,
    /// The quartiles of the rounds' medians.
    pub p25: f64,
    pub p75: f64,
    /// The 99th percentile of single messages. Only a ping-pong times those.
    pub p99: Option<f64>,
    pub nic_operations: Option<f64>,
    /// The first contestant's figure over this one's.
    pub ratio: Option<Ratio>,
    /// This figure over the same contestant's with the fewest connections.
    pub growth: Option<Ratio>,
}

impl Metric {
    pub fn is_memory(self) -> bool {
        matches!(self, Self::StartMemory | Self::SetupMemory)
    }

    fn is_ping_pong(self) -> bool {
        matches!(self, Self::Latency | Self::Ahead | Self::Idle)
    }
}

impl Kind {
    pub fn of(test: &Test) -> Self {
        let measure = match test.measure {
            Measure::Latency => Metric::Latency,
            Measure::Ahead => Metric::Ahead,
            Measure::Stream => Metric::Stream,
            Measure::Rate => Metric::Rate,
            Measure::Peers => Metric::Peers,
            Measure::Idle => Metric::Idle,
            Measure::Setup => Metric::SetupTime,
        };
        let (bytes, window) = (Some(test.size), Some(test.window));
        Self { measure, bytes, connections: test.connections, window }
    }

    pub fn setup(measure: Metric, pairs: usize) -> Self {
        Self { measure, bytes: None, connections: pairs, window: None }
    }

    /// Whether the rows of this measure differ only in the number of connections.
    pub fn grows(&self) -> bool {
        matches!(self.measure, Metric::Idle | Metric::SetupTime | Metric::SetupMemory)
    }

    /// The size of the messages in words, or nothing for set-up.
    pub fn size(&self) -> String {
        self.bytes.map(|size| size.to_string()).unwrap_or_default()
    }
}

impl Series {
    pub fn extend(&mut self, more: Self) {
        self.rounds.extend(more.rounds);
        self.nic_operations.extend(more.nic_operations);
    }
}

impl Row {
    /// `fewest` has the series with the fewest connections, against which growth is taken.
    pub fn new(kind: Kind, names: &[String], series: &[Series], fewest: Option<&[Series]>) -> Self {
        let figures =
            series.iter().enumerate().map(|(index, Series { rounds, nic_operations })| {
                let (mut samples, mut by_round) = (rounds.concat(), medians(rounds));
                Figures {
                    name: names[index].clone(),
                    median: percentile(&mut samples, 50),
                    p25: percentile(&mut by_round, 25),
                    p75: percentile(&mut by_round, 75),
                    p99: kind.measure.is_ping_pong().then(|| percentile(&mut samples, 99)),
                    nic_operations: (!nic_operations.is_empty())
                        .then(|| percentile(&mut nic_operations.clone(), 50)),
                    ratio: (index > 0).then(|| Ratio::new(&series[0].rounds, rounds)),
                    growth: fewest.map(|fewest| Ratio::new(rounds, &fewest[index].rounds)),
                }
            });
        let unit = if kind.measure.is_memory() { "KiB" } else { "us" }.into();
        Self { kind, rounds: series[0].rounds.len(), unit, figures: figures.collect() }
    }
}
