//! The snapshot that a job posts. The names of its fields are also those of `weft status --json`,
//! and of saved snapshots.
//!
//! A board's encoding has no field names, so any change here needs a new [`LAYOUT`]. Saved snapshots
//! must open in every later release, so a new field needs `#[serde(default)]`.

use std::ops::AddAssign;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::communicator::{Communicator, CommunicatorId};

/// The version of the encoding.
pub const LAYOUT: u32 = 2;

/// How long something has waited before it is reported.
pub const STALLED_AFTER: Duration = Duration::from_secs(1);

/// The time now, in microseconds since the Unix epoch.
pub fn unix_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64)
}

/// The state of one process at one time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The process id that its reader sees.
    pub pid: u32,
    /// The name of its program.
    pub command: String,
    /// The rank that its launcher gave it.
    pub rank: Option<u32>,
    /// How many ranks its launcher started.
    #[serde(default)]
    pub ranks: Option<u32>,
    /// The name of its job, if the launcher gives one.
    #[serde(default)]
    pub job: Option<String>,
    /// Whether its reader found it stopped, by a signal or a debugger.
    pub stopped: bool,
    /// Whether its reader asked for a newer snapshot, and got none in time.
    #[serde(default)]
    pub silent: bool,
    /// How old this snapshot was when it was read.
    pub age_ms: u64,
    /// Why the process saved this snapshot in a file, if it did.
    #[serde(default)]
    pub saved_on: Option<Occasion>,
    /// The version of the plugin.
    pub version: String,
    /// The name by which peers know its host.
    pub host: String,
    /// The process id by which peers know it. In a container, this differs from `pid`.
    pub own_pid: u32,
    /// When the process first used Weft. This tells apart two processes that have had the same id.
    #[serde(default)]
    pub started_unix_us: u64,
    /// When the process began to take this snapshot.
    pub taken_unix_us: u64,
    /// The processor time that all earlier snapshots have taken.
    pub cost_us: u64,
    /// About how long the process rests before it answers the next request.
    #[serde(default)]
    pub rest_ms: u64,
    /// How many errors it has returned to NCCL since it started.
    #[serde(default)]
    pub errors: u64,
    /// What the process has moved through each NIC since it started, including the traffic of ports
    /// that have closed.
    #[serde(default)]
    pub nics: Vec<Rail>,
    /// Its NCCL communicators, oldest first.
    #[serde(default)]
    pub communicators: Vec<Communicator>,
    /// Its ports, oldest first.
    pub ports: Vec<Port>,
    /// Its communicators of GPU-driven GIN, oldest first.
    #[serde(default)]
    pub gda: Vec<GdaComm>,
    /// How long a batch of GIN signals has waited for the CUDA driver, if for a second or more.
    #[serde(default)]
    pub signal_wait_ms: Option<u64>,
}

/// One rank of a communicator of GPU-driven GIN. The GPU posts its work, so it has no port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GdaComm {
    /// A number that is never used twice in a process.
    pub id: u64,
    /// The name by which NCCL knows the device.
    pub device: String,
    /// Its rank in the GIN group.
    pub rank: u32,
    /// The size of that group.
    pub ranks: u32,
    /// How many GIN contexts it has.
    pub contexts: u32,
    /// How many queue pairs those contexts have.
    pub queue_pairs: u32,
    /// How many of its operations have failed.
    pub errors: u64,
    /// Why it no longer works.
    pub failure: Option<String>,
}

/// One communicator on one device, or one rank of a GIN group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// A number that is never used twice in a process.
    pub id: u64,
    /// Whether the port carries sends and receives, or GIN.
    pub kind: Kind,
    /// The name by which NCCL knows the device.
    pub device: String,
    /// Whether it works.
    pub state: PortState,
    /// Why it has failed.
    pub error: Option<String>,
    /// The port's traffic with all peers, including those that have gone.
    pub traffic: Traffic,
    /// The port's rails, in the order of their numbers.
    pub rails: Vec<Rail>,
    /// The peers that the port has now.
    pub peers: Vec<Peer>,
    /// The requests that have waited a second or more, oldest first.
    pub stalls: Vec<Stall>,
    /// Its connections that have failed, and that NCCL has not closed yet.
    #[serde(default)]
    pub failures: Vec<Failure>,
}

/// Counts of traffic, which only grow. Only the application's bytes are counted, and each of them
/// once.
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
    /// The name of the peer's host, or its address until it has introduced itself.
    pub host: String,
    /// The peer's process id on that host, once it has introduced itself.
    pub pid: Option<u32>,
    /// The rank that its launcher gave it.
    #[serde(default)]
    pub rank: Option<u32>,
    /// Its rank in a GIN group.
    pub gin_rank: Option<u32>,
    /// The traffic with this peer, over all lanes.
    pub traffic: Traffic,
    /// The lanes that lead to this peer.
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

/// A request that has waited for a second or more, or a call that NCCL has had to repeat for as
/// long.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Stall {
    /// An index into its port's `peers`.
    pub peer: usize,
    pub direction: Direction,
    pub awaits: Awaited,
    pub bytes: u64,
    pub age_ms: u64,
    #[serde(default)]
    pub communicator: Option<CommunicatorId>,
}

/// A connection that has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Failure {
    /// An index into its port's `peers`.
    pub peer: usize,
    pub communicator: Option<CommunicatorId>,
    pub error: String,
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

    /// The health of a lane, from best to worst.
    #[derive(Default)]
    LaneState { #[default] Up: "up", Slow: "slow", Down: "down", }

    /// What made a process save a snapshot.
    Occasion {
        /// Something had waited for a long time.
        Stall: "stall",
        /// An error went back to NCCL.
        Error: "error",
        /// NCCL gave up a communicator that still waited.
        Abort: "abort",
        /// The process exited with a status other than 0.
        Exit: "exit",
    }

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

impl Snapshot {
    /// Whether every index of a peer or a rail in the snapshot is in range.
    pub fn is_sound(&self) -> bool {
        self.ports.iter().all(|port| {
            let stalls = port.stalls.iter().map(|stall| stall.peer);
            let mut places = stalls.chain(port.failures.iter().map(|failure| failure.peer));
            let mut lanes = port.peers.iter().flat_map(|peer| &peer.lanes);
            places.all(|place| place < port.peers.len())
                && lanes.all(|lane| usize::from(lane.rail) < port.rails.len())
        })
    }

    /// Whether a call held some port for too long for it to be read.
    pub fn is_busy(&self) -> bool {
        self.ports.iter().any(|port| port.state == PortState::Busy)
    }

    /// The age of the oldest wait of any kind, if one has lasted a second.
    pub fn longest_wait_ms(&self) -> Option<u64> {
        let stalls = self.ports.iter().flat_map(|port| &port.stalls).map(|stall| stall.age_ms);
        let meetings = self.communicators.iter().filter_map(Communicator::wait_ms);
        stalls.chain(meetings).chain(self.signal_wait_ms).max()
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

/// The sums saturate, since the counts may come from any file.
impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        let add = |ours: &mut u64, theirs| *ours = ours.saturating_add(theirs);
        add(&mut self.sent_bytes, other.sent_bytes);
        add(&mut self.received_bytes, other.received_bytes);
        add(&mut self.sent_messages, other.sent_messages);
        add(&mut self.received_messages, other.received_messages);
        add(&mut self.retries, other.retries);
        add(&mut self.errors, other.errors);
    }
}
