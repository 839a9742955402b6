//! What an endpoint tells a peer about itself.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_EAGER_BYTES, MAX_RAILS};

/// A provider's name for one of its endpoints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address(ArrayVec<u8, { Address::MAX_BYTES }>);

impl Address {
    /// The longest address.
    pub const MAX_BYTES: usize = 64;

    /// `None` if `bytes` is empty or too long.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        ArrayVec::try_from(bytes).ok().filter(|bytes| !bytes.is_empty()).map(Self)
    }

    /// The bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Enough to send an endpoint packets, even while one of its rails is down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// The endpoint's random identity.
    pub endpoint: u64,
    /// Where its first rail takes packets.
    pub first: Address,
    /// Where its second rail takes packets, if that rail can stand in for the first.
    pub second: Option<Address>,
}

impl Contact {
    pub(crate) fn new(endpoint: u64, inboxes: &[Address]) -> Self {
        Self { endpoint, first: inboxes[0].clone(), second: inboxes.get(1).cloned() }
    }
}

/// An endpoint's addresses, limits and required settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    /// The endpoint's random identity.
    pub endpoint: u64,
    /// The address that each rail uses for writes, in both directions. There is at least one.
    pub rails: Vec<Address>,
    /// The addresses that take packets: one for each rail if rails fail over, and otherwise rail 0's.
    pub inboxes: Vec<Address>,
    /// The address of its keepalive listener, on a network whose NICs acknowledge nothing.
    pub keepalive: Option<Address>,
    /// The largest message that it sends or takes in a packet.
    pub eager_bytes: u16,
    /// Its host's name, for logs and errors.
    pub host: String,
    /// Its process id, for logs and errors.
    pub process: u32,
    /// Its rank in its job, for logs and errors.
    pub rank: Option<u32>,
    /// Lines of `name=value` that must be equal on both ends.
    pub settings: String,
}

impl Introduction {
    /// The longest host name, which is Linux's limit.
    pub(crate) const MAX_HOST_BYTES: usize = 64;
    /// With this limit a hello always fits a packet.
    const MAX_SETTINGS_BYTES: usize = 4096;

    /// How to reach this endpoint without its introduction.
    pub fn contact(&self) -> Contact {
        Contact::new(self.endpoint, &self.inboxes)
    }

    /// Truncates the host name and the settings to their limits, at a character boundary.
    pub(crate) fn truncate(&mut self) {
        let limits = [Self::MAX_HOST_BYTES, Self::MAX_SETTINGS_BYTES];
        for (text, limit) in [&mut self.host, &mut self.settings].into_iter().zip(limits) {
            while text.len() > limit {
                text.pop();
            }
        }
    }

    /// Whether its fields are within the limits that every endpoint keeps.
    pub(crate) fn is_sound(&self) -> bool {
        (1..=MAX_RAILS).contains(&self.rails.len())
            && [1, self.rails.len()].contains(&self.inboxes.len())
            && usize::from(self.eager_bytes) <= MAX_EAGER_BYTES
    }
}
