//! What rank 0 asks of a host, and what comes back. Each order has one answer.
//!
//! A round is `Open`, `Connect`, then `Drive` on one host of a pair and `Serve` on the other, and
//! `Close`. Each list has an entry for each link of the pair.

use serde::{Deserialize, Serialize};

use super::survey::Nic;

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// Gives a [`Survey`](super::survey::Survey).
    Survey,
    /// Gives for each NIC its [`Address`], or why it cannot be used. `seed` is the pair's own.
    Open { nics: Vec<Nic>, seed: u64 },
    /// Names the other end of each link, unless that could not be opened.
    Connect(Vec<Option<Address>>),
    /// Gives for each link its [`Outcome`], or `None` if it could not be tried.
    Drive(Vec<Effort>),
    /// Answers the other host until the next order.
    Serve,
    /// Gives for each link what went wrong at this end, if anything.
    Close,
    /// For a host that has no part in this step.
    Rest,
    /// Has no answer.
    Finish { is_ok: bool },
}

/// What a writer needs to know of the other end.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    pub name: Vec<u8>,
    /// The address and the key of each.
    pub buffer: (u64, u64),
    pub mailbox: (u64, u64),
}

/// How long to go on with a link that works.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Effort {
    /// How many bursts are timed each way.
    pub turns: u32,
    /// A rate that is enough, after which no more are.
    pub goal_mbps: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// The rate is that of the best burst in the slower direction, since noise only slows one down.
    Intact {
        mbps: f64,
        bytes: u64,
    },
    Corrupt,
    Failed(String),
}
