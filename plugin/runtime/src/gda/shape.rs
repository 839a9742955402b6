//! The contexts that NCCL asks for, and what they take of the NICs.
//!
//! EFA has no atomics. So a signal is the count of the writes that have landed through one queue
//! pair, and a counter is the count of the work that one queue pair has finished. A queue pair can
//! do both. Each context has a row of queue pairs: the first [`Shape::senders`] of them post work,
//! and the first [`Shape::signals`] of them count signals.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};

/// The places of the queue pairs that post, in a context's row. There is one for each counter from
/// `FIRST_COUNTER` on.
pub const DATA: usize = 0;
pub const PUT_VALUE: usize = 1;
pub const FIRST_COUNTER: usize = 2;

/// What NCCL asks of `createContext`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Request {
    pub contexts: i32,
    /// The number of signals, like that of counters, is for each context.
    pub signals: i32,
    pub counters: i32,
    /// This is 0 or less if any depth will do.
    pub queue_depth: i32,
    pub backend_version: i32,
}

/// Which NCCL the application's kernels were built against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    /// NCCL 2.31, in which a put-value is written from a pool in GPU memory.
    V1 = 1,
    /// NCCL 2.32, in which a put-value is inside its work request, which must be wide.
    V2,
}

/// A [`Request`] that has been checked.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub contexts: usize,
    pub signals: usize,
    pub counters: usize,
    pub queue_depth: Option<usize>,
    pub backend: Backend,
}

/// The resources that are left on one NIC.
pub struct Room {
    pub nic: String,
    /// How many queue pairs are left, and why there are no more.
    pub queue_pairs: (usize, String),
    pub counters: Option<usize>,
    pub has_wide_entries: bool,
}

impl Shape {
    pub fn of(request: Request) -> Result<Self> {
        let Request { contexts, signals, counters, queue_depth, backend_version } = request;
        let backend = match backend_version {
            1 => Backend::V1,
            2 => Backend::V2,
            other => {
                let text = format!(
                    "the kernels have version {other} of EFA-GDA, and Weft serves 1 (built against NCCL 2.31) \
                     and 2 (against 2.32); build them against one of those, or use NCCL_GIN_TYPE=2"
                );
                return Err(Error::new(ErrorKind::Usage, text));
            }
        };
        if contexts < 1 || signals < 0 || counters < 0 {
            return Err(Error::argument(format_args!(
                "there can be no {contexts} contexts of {signals} signals and {counters} counters"
            )));
        }
        let [contexts, signals, counters] =
            [contexts, signals, counters].map(|count| count as usize);
        let queue_depth = (queue_depth > 0).then_some(queue_depth as usize);
        Ok(Self { contexts, signals, counters, queue_depth, backend })
    }

    /// How many queue pairs of a context post.
    pub fn senders(&self) -> usize {
        FIRST_COUNTER + self.counters
    }

    pub fn row_len(&self) -> usize {
        self.signals.max(self.senders())
    }

    /// How many of the NIC's counters a context takes.
    pub fn nic_counters(&self) -> usize {
        self.signals + self.senders()
    }

    /// Fails unless so many `contexts` fit in the `room` of a NIC. Beside their rows they need one
    /// queue pair that counts nothing, as the target of writes with no signal.
    pub fn check(&self, contexts: usize, room: &Room) -> Result<()> {
        let Room { nic, queue_pairs: (left, why), counters: most, has_wide_entries } = room;
        let Self { signals, counters, .. } = self;
        let (queue_pairs, nic_counters) =
            (contexts * self.row_len() + 1, contexts * self.nic_counters());
        let asked = format!("{contexts} contexts of {signals} signals and {counters} counters");
        let text = match most {
            _ if self.backend == Backend::V2 && !has_wide_entries => format!(
                "kernels that were built against NCCL 2.32 need wide work requests, which libfabric does not offer \
                 on {nic}; use a libfabric after 2.6.0, or build them against NCCL 2.31"
            ),
            _ if queue_pairs > *left => format!(
                "{asked} take {contexts} x max({signals}, 2 + {counters}) + 1 = {queue_pairs} queue pairs on {nic}, \
                 but {why}, which leaves {left}; ask for fewer contexts, signals or barriers"
            ),
            Some(most) if nic_counters > *most => format!(
                "{asked} take {contexts} x ({signals} + 2 + {counters}) = {nic_counters} counters on {nic}, \
                 which has {most}; ask for fewer contexts, signals or counters"
            ),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Usage, text))
    }
}
