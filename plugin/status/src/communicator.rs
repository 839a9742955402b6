//! What a snapshot says about an NCCL communicator, and the names of communicators and peers.

use std::fmt;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One communicator in one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Communicator {
    /// The communicator's id. NCCL gives none before 2.28.
    pub id: Option<CommunicatorId>,
    /// How long NCCL has waited for the other ranks to create the communicator too, if that is a
    /// second or more.
    pub creating_ms: Option<u64>,
    /// How long its oldest listener has waited for a first connection, if for a second or more.
    pub listening_ms: Option<u64>,
    /// How long ago it last opened a listener or a connection, if it ever has.
    pub last_opened_ms: Option<u64>,
    /// The first error that the communicator has returned to NCCL, or the first that concerned a
    /// peer.
    pub error: Option<String>,
    /// The other end of the connection that gave that error.
    pub error_peer: Option<Party>,
}

impl Communicator {
    /// How long the communicator has waited for ranks to which it has no connection yet.
    pub fn wait_ms(&self) -> Option<u64> {
        self.creating_ms.or(self.listening_ms)
    }
}

/// A process, as its peers know it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Party {
    /// The name of its host, or its address until it has introduced itself.
    pub host: String,
    /// Its process id on that host, once it has introduced itself.
    pub pid: Option<u32>,
    /// The rank that its launcher gave it.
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
