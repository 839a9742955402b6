//! What rank 0 asks of a host, and what comes back. Each order has one answer.
//!
//! A round is `Open`, `Connect`, then `Drive` on one host of a pair and `Serve` on the other, and
//! `Close`. Each list has an entry for each link of the pair.

use serde::{Deserialize, Serialize};

use super::survey::Nic;

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// The answer is a [`Survey`](super::survey::Survey).
    Survey,
    /// The answer has each NIC's [`Address`], or why the NIC cannot be used. Each pair of hosts
    /// gets its own `seed` for the data.
    Open { nics: Vec<Nic>, seed: u64 },
    /// Names the other end of each link, unless that end could not be opened.
    Connect(Vec<Option<Address>>),
    /// The answer has each link's [`Outcome`], or `None` if the link could not be tried.
    Drive(Vec<Effort>),
    /// The host answers its partner's bursts until the next order comes.
    Serve,
    /// The answer has what went wrong at this end of each link, if anything did.
    Close,
    /// The host has no part in this step.
    Rest,
    /// The host exits with this verdict, and does not answer.
    Finish { is_ok: bool },
}

/// What a writer needs to know of the other end.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    pub name: Vec<u8>,
    /// The address and the key of the buffer, and likewise of the mailbox.
    pub buffer: (u64, u64),
    pub mailbox: (u64, u64),
}

/// How long to go on with a link that works.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Effort {
    /// How many bursts are timed each way.
    pub turns: u32,
    /// The link is tested no further once it has reached this rate.
    pub goal_mbps: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// All data arrived intact. The rate is that of the best burst in the slower direction, since
    /// noise can only slow a burst down.
    Intact {
        mbps: f64,
        bytes: u64,
    },
    Corrupt,
    Failed(String),
}
