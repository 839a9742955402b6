//! The ways in which a connection ends badly.

use std::time::Duration;

use crate::nic::NicError;
use crate::wire::Reason;

/// The outcome of a call that can fail a connection.
pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// Why a connection, or the making of one, failed. The first failure stays.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Failure {
    #[error(
        "a message of {len} bytes is larger than its receive of {capacity} bytes; \
         either the ranks differ in their calls, counts or NCCL settings, or NCCL has registered \
         the buffer at only one end (with CUDA graphs, try NCCL_GRAPH_REGISTER=0)"
    )]
    Oversized { len: u32, capacity: u32 },
    #[error("the peer closed the connection")]
    PeerClosed,
    #[error("the peer aborted the connection; its own log says why")]
    PeerAborted,
    #[error(
        "data that was sent never arrived, though both ends are alive; a TCP connection between \
         them was probably broken, as by a firewall or a NAT that resets or forgets connections"
    )]
    Lost,
    #[error(
        "a message that the peer sent never reached its buffer, and libfabric reported no error; its efa \
         fabric does that if a copy into GPU memory fails, as it can before libfabric 2.2 when another \
         communicator closes"
    )]
    Dropped,
    #[error("the communicator was aborted: memory was released with transfers in flight")]
    Aborted,
    #[error("the peer refused the connection: its listener is closed, or has too many to accept")]
    Refused,
    #[error(
        "no answer in {0:?}; check that the peer is running and that the network \
         (on EFA, the security group) allows all traffic between the two hosts"
    )]
    TimedOut(Duration),
    #[error("the two ends must agree, but this one has {ours} and the peer has {theirs}")]
    Disagreement { ours: String, theirs: String },
    #[error(
        "the handle is from another provider or fabric; \
         use one instance type, libfabric, FI_PROVIDER and WEFT_CHECKSUM on all hosts"
    )]
    OtherFabric,
    #[error("the endpoint has reached its limit of {0} connections")]
    TooManyConnections(usize),
    #[error("the group is larger than its limit of {0} ranks")]
    TooManyRanks(usize),
    #[error("it could not register its part of the window; its own log says why")]
    NoWindow,
    #[error("the {role}, {len} bytes at offset {offset}, is outside its window of {size} bytes")]
    OutsideWindow { role: &'static str, offset: u64, len: u64, size: u64 },
    /// Something that another rank of a group did, or that happened to it.
    #[error("rank {rank}{}{host}: {cause}", if host.is_empty() { "" } else { " on " })]
    Rank { rank: usize, host: String, cause: Box<Self> },
    #[error("it has died or aborted, as rank {0} has told this one")]
    ReportedBy(usize),
    #[error("the peer broke the protocol: {0}")]
    Violation(&'static str),
    #[error("{0}")]
    Misuse(&'static str),
    #[error(transparent)]
    Nic(#[from] NicError),
}

impl Failure {
    /// The data path passes a failure in a box, so that its results fit in registers.
    #[cold]
    #[inline(never)]
    pub(crate) fn boxed(&self) -> Box<Self> {
        Box::new(self.clone())
    }

    /// The reason that our `Close` gives the peer for this failure.
    pub(crate) fn reason(&self) -> Reason {
        match *self {
            Self::Oversized { len, capacity } => Reason::Oversized(len, capacity),
            Self::PeerClosed => Reason::Done,
            Self::Lost => Reason::Lost,
            _ => Reason::Aborted,
        }
    }

    /// The failure that a peer's `Close` causes here, or `None` if the peer closed in good order.
    pub(crate) fn of(reason: Reason) -> Option<Self> {
        match reason {
            Reason::Done => None,
            Reason::Lost => Some(Self::Lost),
            Reason::Aborted | Reason::RankFailed(_) => Some(Self::PeerAborted),
            Reason::Oversized(len, capacity) => Some(Self::Oversized { len, capacity }),
        }
    }

    /// Names the lines in which two ends' required settings differ.
    pub(crate) fn disagreement(ours: &str, theirs: &str) -> Self {
        let only = |these: &str, those: &str| {
            let lines: Vec<_> = these.lines().filter(|&a| those.lines().all(|b| a != b)).collect();
            if lines.is_empty() { "no such setting".to_owned() } else { lines.join(", ") }
        };
        Self::Disagreement { ours: only(ours, theirs), theirs: only(theirs, ours) }
    }
}
