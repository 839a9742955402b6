//! From samples to figures. Serialised, they are the JSON; [`show`] makes the table and the plot.

mod show;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::plan::Location;
use super::rank::Identity;
use super::statistics::{Ratio, Rounds, medians, percentile};
use super::{Measure, Test};
use crate::size::Size;

#[derive(Serialize)]
pub struct Report {
    pub table: u8,
    pub buffers: Location,
    pub hosts: usize,
    /// The simulator's profile, if the run was on it.
    pub simulator: Option<String>,
    /// The first is the plugin under test.
    pub contestants: Vec<Profile>,
    pub results: Vec<Row>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Profile {
    pub name: String,
    pub path: Option<PathBuf>,
    pub env: BTreeMap<String, String>,
    #[serde(flatten)]
    pub identity: Identity,
}

/// What a row measures.
#[derive(Clone, Copy)]
pub enum Kind {
    Burst(Test),
    StartTime,
    StartMemory,
    /// Per pair, of so many.
    SetupTime(usize),
    SetupMemory(usize),
}

/// All that was measured of one contestant for one row.
#[derive(Clone, Default)]
pub struct Series {
    pub rounds: Rounds,
    /// Per message, by round. Only the simulator counts them.
    pub nic_operations: Vec<f64>,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(skip)]
    kind: Kind,
    measure: &'static str,
    bytes: Option<Size>,
    connections: usize,
    window: Option<usize>,
    rounds: usize,
    unit: &'static str,
    /// In the order of the contestants.
    figures: Vec<Figures>,
}

#[derive(Serialize)]
struct Figures {
    name: String,
    median: f64,
    /// The quartiles of the rounds' medians.
    p25: f64,
    p75: f64,
    /// Of single messages, which only a ping-pong times.
    p99: Option<f64>,
    nic_operations: Option<f64>,
    /// The first contestant's figure over this one's.
    ratio: Option<Ratio>,
    /// This figure over the same contestant's with the fewest connections.
    growth: Option<Ratio>,
}

impl Kind {
    /// Whether its rows differ only in the number of connections.
    pub fn grows(&self) -> bool {
        self.test().is_none_or(|test| test.measure == Measure::Idle)
    }

    fn test(&self) -> Option<&Test> {
        if let Self::Burst(test) = self { Some(test) } else { None }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Burst(test) => match test.measure {
                Measure::Latency => "latency",
                Measure::Ahead => "ahead",
                Measure::Stream => "stream",
                Measure::Rate => "rate",
                Measure::Peers => "peers",
                Measure::Idle => "idle",
                Measure::Setup => "setup",
            },
            Self::StartTime => "start_time",
            Self::StartMemory => "start_memory",
            Self::SetupTime(_) => "setup_time",
            Self::SetupMemory(_) => "setup_memory",
        }
    }

    fn connections(&self) -> usize {
        match *self {
            Self::Burst(test) => test.connections,
            Self::StartTime | Self::StartMemory => 1,
            Self::SetupTime(pairs) | Self::SetupMemory(pairs) => pairs,
        }
    }
}

impl Series {
    pub fn extend(&mut self, more: Self) {
        self.rounds.extend(more.rounds);
        self.nic_operations.extend(more.nic_operations);
    }
}

impl Row {
    /// `fewest` is what growth is taken against.
    pub fn new(kind: Kind, names: &[String], series: &[Series], fewest: Option<&[Series]>) -> Self {
        let test = kind.test();
        let figures =
            series.iter().enumerate().map(|(index, Series { rounds, nic_operations })| {
                let (mut samples, mut by_round) = (rounds.concat(), medians(rounds));
                Figures {
                    name: names[index].clone(),
                    median: percentile(&mut samples, 50),
                    p25: percentile(&mut by_round, 25),
                    p75: percentile(&mut by_round, 75),
                    p99: test.is_some_and(Test::is_ping_pong).then(|| percentile(&mut samples, 99)),
                    nic_operations: (!nic_operations.is_empty())
                        .then(|| percentile(&mut nic_operations.clone(), 50)),
                    ratio: (index > 0).then(|| Ratio::new(&series[0].rounds, rounds)),
                    growth: fewest.map(|fewest| Ratio::new(rounds, &fewest[index].rounds)),
                }
            });
        Self {
            kind,
            measure: kind.name(),
            bytes: test.map(|test| test.size),
            connections: kind.connections(),
            window: test.map(|test| test.window),
            rounds: series[0].rounds.len(),
            unit: if matches!(kind, Kind::StartMemory | Kind::SetupMemory(_)) {
                "KiB"
            } else {
                "us"
            },
            figures: figures.collect(),
        }
    }
}
