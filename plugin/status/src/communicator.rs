//! What a snapshot says of one NCCL communicator, and how it names one and its peers.

use std::fmt;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One communicator in one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Communicator {
    /// NCCL gives none before 2.28.
    pub id: Option<CommunicatorId>,
    /// How long NCCL has waited for the other ranks to create it too, if for a second or more.
    pub creating_ms: Option<u64>,
    /// How long its oldest listener has waited for a first connection, if for a second or more.
    pub listening_ms: Option<u64>,
    /// How long ago it last opened a listener or a connection, if it ever has.
    pub last_opened_ms: Option<u64>,
    /// The first error that it has returned to NCCL, or the first that concerned a peer.
    pub error: Option<String>,
    /// The other end of the connection that gave that error.
    pub error_peer: Option<Party>,
}

impl Communicator {
    /// How long it has waited for ranks that it has no connection to yet.
    pub fn wait_ms(&self) -> Option<u64> {
        self.creating_ms.or(self.listening_ms)
    }
}

/// A process, as its peers know it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Party {
    /// Its host's name, or until it has introduced itself its address.
    pub host: String,
    /// Its process id there, once it has.
    pub pid: Option<u32>,
    /// As its launcher numbered it.
    pub rank: Option<u32>,
}

/// NCCL's hash of a communicator, which is the same on all its ranks. In JSON it is a string in hex,
/// since many readers round a number of 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommunicatorId(pub u64);

impl fmt::Display for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl Serialize for CommunicatorId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => self.0.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for CommunicatorId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return u64::deserialize(deserializer).map(Self);
        }
        let text = String::deserialize(deserializer)?;
        let id = text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        id.map(Self).ok_or_else(|| D::Error::custom("a communicator is named like 0x1f"))
    }
}
