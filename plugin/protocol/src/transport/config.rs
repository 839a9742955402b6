//! The transport's configuration.

use std::time::Duration;

use super::stripe::Striping;
use crate::wire::Introduction;

/// How often the transport *watches*, or checks on, each peer and each connection.
pub const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// How many watches it takes to ask for a peer's count and get the answer.
const WATCHES_TO_ASK: u32 = 2;
/// The fewest watches for which something must be missing to be taken for lost.
const LEAST_PATIENCE: u32 = 3;

/// What an endpoint is and how its transport behaves.
#[derive(Clone, Debug)]
pub struct Config {
    /// What the endpoint tells its peers.
    pub introduction: Introduction,
    /// Equal on endpoints whose providers understand each other.
    pub fabric: u32,
    /// Whether every rail takes packets, and one can stand in for another.
    pub fails_over: bool,
    /// Whether the NICs move data by themselves, so that a rail is polled only for its completions.
    pub is_offloaded: bool,
    /// How messages are spread over the rails.
    pub striping: Striping,
    /// How many completions of peers' writes one rail's queue has room for.
    pub max_landings: usize,
    /// How long a peer that has never answered is waited for.
    pub connect_timeout: Duration,
    /// How long a peer's host may be silent.
    pub peer_timeout: Duration,
}

impl Config {
    /// Whether data can be lost after it completes, as on tcp, where that only means the kernel has it.
    pub(crate) fn is_lossy(&self) -> bool {
        self.introduction.keepalive.is_some()
    }

    /// For how many watches something must be missing to be taken for lost.
    pub(crate) fn patience(&self) -> u32 {
        watches_in(self.peer_timeout).saturating_sub(WATCHES_TO_ASK).max(LEAST_PATIENCE)
    }
}

/// How many watches make up `time`. Waits are counted in watches, so that a time in which this
/// process was stopped counts for nothing.
pub fn watches_in(time: Duration) -> u32 {
    time.div_duration_f32(WATCH_INTERVAL) as u32
}
