//! What send comms and receive comms have in common.

use std::time::Instant;

use weft_buffer::Buffer;

use crate::failure::{Failure, Result};
use crate::nic::{Fault, Nic, NicError};
use crate::report::ReportSlice;
use crate::transport::{Connection, Counts, Io, PeerId, Transport};
use crate::wire::{Close, Link, Reason, Seq};

/// The most buffers between a receive comm's oldest unfilled one and its newest.
pub const WINDOW: usize = 512;

/// How the comms of an endpoint behave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// A message up to this size is cheaper to copy into a packet than a second packet is to send.
    pub small_bytes: u32,
    /// If set, an eager message larger than this is not copied into a packet. The NIC reads it in
    /// place, and it leaves from the queue pair for writes.
    pub copied_bytes: Option<u32>,
    /// Whether a message in GPU memory may be eager, by being read in place.
    pub is_eager_from_gpu: bool,
    /// Whether a message may be eager while earlier ones of its comm are being written. That costs
    /// a copy, although the receiver needs the earlier messages first.
    pub is_eager_behind_writes: bool,
    /// The host memory that is cut into bounce buffers. The endpoint alone uses it.
    pub bounces: Buffer,
    /// Whether written messages have checksums. Both ends of a connection must agree.
    pub checksums: bool,
}

/// The caller's number for the NCCL communicator that a listener or a comm belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Communicator(pub u64);

/// A send comm, from `connect` until `close`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SendId(pub(super) usize);

/// A receive comm, from `accept` until `close`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecvId(pub(super) usize);

/// A comm of either kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum CommId {
    Send(SendId),
    Recv(RecvId),
}

impl CommId {
    /// In the index of a link, this bit tells the two kinds apart.
    const SEND_BIT: usize = 1 << 23;

    pub(super) fn link_index(self) -> usize {
        match self {
            Self::Send(SendId(index)) => index | Self::SEND_BIT,
            Self::Recv(RecvId(index)) => index,
        }
    }

    pub(super) fn at_link_index(index: usize) -> Self {
        match index.checked_sub(Self::SEND_BIT) {
            Some(index) => Self::Send(SendId(index)),
            None => Self::Recv(RecvId(index)),
        }
    }
}

/// Names a request on its comm. The number is reused once the request has been reported done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub u16);

/// The outcome of a call that may have to be made again: `Ok(None)` means "not yet".
pub type Polled<T> = Result<Option<T>, Box<Failure>>;

/// What a test finds.
pub enum Tested {
    Done,
    /// The request is not done. Holds the mask of rails to poll for it.
    Awaits(u8),
}

pub const NO_SUCH_REQUEST: Failure = Failure::Misuse("the request was already reported done");

/// The part of a comm that does not depend on its direction.
#[derive(Debug)]
pub struct Base {
    pub connection: Connection,
    pub communicator: Communicator,
    /// Its first failure, which later calls repeat.
    pub failure: Option<Failure>,
    pub opened_at: Instant,
    /// When the application closed the comm, if it has. It is kept for a while, to answer its peer.
    pub released_at: Option<Instant>,
}

impl Base {
    pub fn new(
        io: &mut Io<impl Nic>,
        id: CommId,
        communicator: Communicator,
        peer: PeerId,
        remote: Option<Link>,
    ) -> Self {
        let link = Link::new(id.link_index(), io.nic.random() as u32);
        let connection = Connection::new(io.transport, peer, link, remote);
        Self {
            connection,
            communicator,
            failure: None,
            opened_at: io.transport.now,
            released_at: None,
        }
    }

    #[inline]
    pub fn check(&self) -> Result<(), Box<Failure>> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.boxed()))
    }

    /// The listener has turned this comm down, so no `Close` is owed or awaited.
    pub fn refuse(&mut self, failure: Failure) {
        let text = failure.to_string().into();
        self.connection.on_unreachable(NicError { text, fault: Fault::Peer });
        self.failure.get_or_insert(failure);
    }

    /// Fails this end too, if the peer's `Close` tells of a failure.
    pub fn adopt_peer_failure(&mut self) {
        let theirs = self.connection.peer_close().and_then(|close| Failure::of(close.reason));
        self.failure = self.failure.take().or(theirs);
    }

    /// Sends its `Close`, unless that has been sent.
    pub fn close(&mut self, transport: &mut Transport, count: Option<Seq>) {
        let reason = self.failure.as_ref().map_or(Reason::Done, Failure::reason);
        self.connection.close(transport, Close { count, reason });
    }
}

/// The operations that both kinds of comm have. None is on the data path.
pub trait Comm {
    fn base(&self) -> &Base;
    fn base_mut(&mut self) -> &mut Base;

    /// Does all that follows from a failure, a release, or a change in the state of its connection.
    fn settle(&mut self, transport: &mut Transport);

    /// Called each second. Fails if work that involves no peer will never end.
    fn watch(&mut self, _: &Transport) -> Result {
        Ok(())
    }

    fn counts(&self, transport: &Transport) -> Counts;
    /// Whether the application waits for something that only the peer can bring about.
    fn is_waiting(&self) -> bool;
    fn has_unfinished_requests(&self, transport: &Transport) -> bool;
    /// Whether a transfer may still touch the registration `region`, or with `None` any memory.
    fn is_using(&self, region: Option<u32>) -> bool;
    fn report(&self, transport: &Transport, slice: &mut ReportSlice);
}
