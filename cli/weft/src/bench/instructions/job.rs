//! What the command asks of a process under callgrind, and what that answers.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::bench::pipes::Setup;
use crate::bench::plan::Place;
use crate::size::Size;

/// An order of calls.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// One message at a time, and an idle test
    Single,
    /// NCCL's proxy loop, on 4 channels each way between two ranks
    Ring,
    /// NCCL's proxy loop, each way between a rank and each of its peers
    AllToAll,
    /// One GIN put with a signal at a time, set against `single`
    Gin,
    /// The least that libfabric alone needs for a message, with no plugin
    Floor,
}

/// One row of the result.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Case {
    pub pattern: Pattern,
    #[serde(rename = "buffers")]
    pub place: Place,
    /// `None` for an idle `test`.
    #[serde(rename = "bytes")]
    pub size: Option<Size>,
}

/// What a child is to do: one pattern with one plugin.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub setup: Setup,
    pub pattern: Pattern,
    pub rounds: usize,
    /// Receives that are posted ahead of a single message.
    pub window: usize,
    /// The number of peers in the all-to-all.
    pub peers: usize,
    /// The turns of NCCL's loop that a packet's trip takes.
    pub trip_turns: u8,
}

/// How often the plugin was called.
#[derive(Default, Serialize, Deserialize)]
pub struct Calls {
    pub isend: f64,
    pub irecv: f64,
    pub test: f64,
    /// Only GIN has this call and `progress`.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub iput_signal: f64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub progress: f64,
}

fn is_zero(calls: &f64) -> bool {
    *calls == 0.0
}

/// What a child did in a case.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    /// Messages, or idle tests.
    pub events: usize,
    pub calls: Calls,
    /// Those of `calls` that were refused, or found nothing done.
    pub idle_calls: Calls,
}

impl Job {
    pub fn cases(&self) -> Vec<Case> {
        let (pattern, Setup { places, sizes, .. }) = (self.pattern, &self.setup);
        let sized =
            |&place| sizes.iter().map(move |&size| Case { pattern, place, size: Some(size) });
        let idle = Case { pattern, place: Place::Host, size: None };
        places.iter().flat_map(sized).chain((pattern == Pattern::Single).then_some(idle)).collect()
    }
}

impl Tally {
    /// Counts a call of this `kind`, and counts it as idle too unless it `got` something done.
    /// Returns `got`.
    pub fn count(&mut self, kind: fn(&mut Calls) -> &mut f64, got: bool) -> bool {
        *kind(&mut self.calls) += 1.0;
        *kind(&mut self.idle_calls) += f64::from(!got);
        got
    }
}

impl Calls {
    pub fn per(&self, events: usize) -> Self {
        let [isend, irecv, test, iput_signal, progress] = self.all().map(|n| n / events as f64);
        Self { isend, irecv, test, iput_signal, progress }
    }

    pub fn sum(&self) -> f64 {
        self.all().iter().sum()
    }

    fn all(&self) -> [f64; 5] {
        [self.isend, self.irecv, self.test, self.iput_signal, self.progress]
    }
}

impl Case {
    pub fn file_name(&self) -> String {
        let sized = self.size.map(|size| format!("{}-{}", self.place.name(), size.0));
        let name = sized.unwrap_or("idle".into());
        match self.pattern {
            Pattern::Single => name,
            pattern => format!("{pattern}-{name}"),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size {
            None => write!(f, "idle test"),
            Some(size) => write!(f, "{size}, {}", self.place),
        }
    }
}
