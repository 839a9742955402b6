//! What is posted. The names are also those of `weft status --json`.
//!
//! The encoding has no field names, so any change here needs a new [`LAYOUT`].

use std::ops::AddAssign;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The version of the encoding.
pub const LAYOUT: u32 = 2;

/// How long something has waited before it is reported.
pub const STALLED_AFTER: Duration = Duration::from_secs(1);

/// The time as a snapshot gives it.
pub fn unix_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64)
}

/// One process at one time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The plugin's.
    pub version: String,
    /// The name by which peers know its host.
    pub host: String,
    /// The process id by which they know it, which in a container is not the host's.
    pub own_pid: u32,
    /// When it was begun.
    pub taken_unix_us: u64,
    /// The processor time that all snapshots before it have taken.
    pub cost_us: u64,
    /// Oldest first.
    pub ports: Vec<Port>,
    /// Its communicators of GPU-driven GIN, oldest first.
    pub gda: Vec<GdaComm>,
    /// How long a batch of GIN signals has waited for the CUDA driver, if for a second or more.
    pub signal_wait_ms: Option<u64>,
}

/// One rank of a communicator of GPU-driven GIN. The GPU posts its work, so it has no port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GdaComm {
    /// Never the same twice in a process.
    pub id: u64,
    /// As NCCL names it.
    pub device: String,
    /// Its rank in the GIN group.
    pub rank: u32,
    /// The size of that group.
    pub ranks: u32,
    /// How many GIN contexts it has.
    pub contexts: u32,
    /// How many queue pairs those have.
    pub queue_pairs: u32,
    /// How many of its operations have failed.
    pub errors: u64,
    /// Why it no longer works.
    pub failure: Option<String>,
}

/// One communicator on one device, or one rank of a GIN group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// Never the same twice in a process.
    pub id: u64,
    /// What runs on it.
    pub kind: Kind,
    /// As NCCL names it.
    pub device: String,
    /// Whether it works.
    pub state: PortState,
    /// Why it has failed.
    pub error: Option<String>,
    /// With all peers that there have been.
    pub traffic: Traffic,
    /// In the order of their numbers.
    pub rails: Vec<Rail>,
    /// Those that it has now.
    pub peers: Vec<Peer>,
    /// Oldest first.
    pub stalls: Vec<Stall>,
}

/// Counts that only grow. Bytes are the application's, and each counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Traffic {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sent_messages: u64,
    pub received_messages: u64,
    pub retries: u64,
    pub errors: u64,
}

/// A port's use of one NIC.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Rail {
    pub nic: String,
    pub traffic: Traffic,
}

/// A port of another process, or of this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    /// Its host's name, or until it has introduced itself its address.
    pub host: String,
    /// Its process id there, once it has.
    pub pid: Option<u32>,
    /// Its rank in a GIN group.
    pub gin_rank: Option<u32>,
    /// Over all lanes.
    pub traffic: Traffic,
    /// The ways to it.
    pub lanes: Vec<Lane>,
}

/// One of our rails, paired with one of a peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Lane {
    pub rail: u8,
    pub peer_rail: u8,
    pub state: LaneState,
    /// The speed of its recent large writes, where that is measured.
    pub bytes_per_second: Option<u64>,
    pub traffic: Traffic,
}

/// A request that has waited for a second or more, or a call that has been put off for as long.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Stall {
    /// A place in its port's `peers`.
    pub peer: usize,
    pub direction: Direction,
    pub awaits: Awaited,
    pub bytes: u64,
    pub age_ms: u64,
}

/// Defines enums whose variants are the same word in every format.
macro_rules! words {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident: $word:literal,)+ })+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[allow(missing_docs)]
        $(#[$meta])*
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant,)+
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)+ })
            }
        }
    )+};
}

words! {
    #[derive(Default)]
    Kind { #[default] Net: "net", Gin: "gin", }

    #[derive(Default)]
    PortState {
        #[default]
        Up: "up",
        /// A call held its lock for too long, so nothing else is known of it.
        Busy: "busy",
        Failed: "failed",
    }

    /// From best to worst.
    #[derive(Default)]
    LaneState { #[default] Up: "up", Slow: "slow", Down: "down", }

    Direction { Send: "send", Receive: "receive", }

    /// What would end a stall.
    Awaited {
        Connect: "connect",
        Grant: "grant",
        Data: "data",
        Acknowledgement: "acknowledgement",
        Window: "window",
        Nic: "nic",
        Flush: "flush",
    }
}

impl Port {
    /// Whether every place that it names exists.
    pub(crate) fn is_sound(&self) -> bool {
        let mut lanes = self.peers.iter().flat_map(|peer| &peer.lanes);
        self.stalls.iter().all(|stall| stall.peer < self.peers.len())
            && lanes.all(|lane| usize::from(lane.rail) < self.rails.len())
    }
}

impl Traffic {
    /// The counts, in the order of the fields.
    pub fn counts(&self) -> [u64; 6] {
        let Self { sent_bytes, received_bytes, sent_messages, received_messages, retries, errors } =
            *self;
        [sent_bytes, received_bytes, sent_messages, received_messages, retries, errors]
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.sent_bytes += other.sent_bytes;
        self.received_bytes += other.received_bytes;
        self.sent_messages += other.sent_messages;
        self.received_messages += other.received_messages;
        self.retries += other.retries;
        self.errors += other.errors;
    }
}
