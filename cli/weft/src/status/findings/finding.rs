//! One thing to look at.

use serde::Serialize;
use weft_status::{CommunicatorId, Party};

/// The most ranks that one finding lists.
pub const MOST_RANKS: usize = 1024;

/// The kinds of finding, with the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    PortFailed,
    GdaFailed,
    SignalsStuck,
    RailDown,
    Stopped,
    Silent,
    Busy,
    Cycle,
    Lost,
    Absent,
    Awaited,
    Error,
    ConnectionFailed,
    RailSlow,
    Ended,
    Unreadable,
    Unseen,
    Mixed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    /// The process to look at, as far as it is known.
    pub host: Option<String>,
    pub pid: Option<u32>,
    pub rank: Option<u32>,
    /// All ranks to look at, where there may be several.
    pub ranks: Vec<u32>,
    pub communicator: Option<CommunicatorId>,
    /// The NIC, if the finding is about a rail.
    pub nic: Option<String>,
    pub text: String,
    /// Whether this is most likely the effect of another finding.
    #[serde(skip)]
    pub is_effect: bool,
}

impl Finding {
    pub fn new(kind: Kind, text: String) -> Self {
        let (host, pid, rank, ranks, communicator, nic, is_effect) = Default::default();
        Self { kind, host, pid, rank, ranks, communicator, nic, text, is_effect }
    }

    /// Makes the finding name these processes. The first is the one to look at.
    pub fn about(mut self, parties: &[&Party]) -> Self {
        if let Some(Party { host, pid, rank }) = parties.first() {
            (self.host, self.pid, self.rank) = (Some(host.clone()), *pid, *rank);
        }
        self.ranks = parties.iter().filter_map(|party| party.rank).take(MOST_RANKS).collect();
        self
    }

    /// Makes the finding name ranks whose hosts and processes are not known.
    pub fn about_ranks(mut self, ranks: impl Iterator<Item = u32>) -> Self {
        self.ranks = ranks.take(MOST_RANKS).collect();
        self.rank = self.ranks.first().copied();
        self
    }

    pub fn within(self, communicator: Option<CommunicatorId>) -> Self {
        Self { communicator, ..self }
    }

    pub fn effect_if(self, is_effect: bool) -> Self {
        Self { is_effect, ..self }
    }
}
