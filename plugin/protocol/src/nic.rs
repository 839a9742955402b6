//! What the protocol asks of the network.

use std::borrow::Cow;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::{Address, ConnectionId, Cookie, MAX_RAILS, RequestId, peer::PeerId};

/// A range of registered memory. The protocol never looks inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// The registration that holds it: a small index, meaningless when `len` is 0.
    pub region: u32,
    /// Its address in this process.
    pub address: u64,
    /// Its length in bytes.
    pub len: u32,
    /// Whether the CPU can read and write it.
    pub on_host: bool,
}

impl Buffer {
    /// No memory at all.
    pub const EMPTY: Self = Self { region: 0, address: 0, len: 0, on_host: true };

    #[inline]
    pub(crate) fn slice(self, offset: u32, len: u32) -> Self {
        Self { address: self.address + u64::from(offset), len, ..self }
    }
}

/// The remote keys of one registration, by rail.
pub type Keys = ArrayVec<u64, MAX_RAILS>;

/// How a peer names one of our buffers.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The address that it writes to: absolute or an offset, as the provider wants.
    pub address: u64,
    /// The key for each of our rails.
    pub keys: &'a [u64],
}

/// A remote address as one local rail knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route(pub u64);

/// One RDMA write.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    /// The local rail that carries it.
    pub rail: u8,
    /// The remote rail.
    pub to: Route,
    /// The bytes, at least one.
    pub source: Buffer,
    /// Where they go.
    pub address: u64,
    /// The remote rail's key.
    pub key: u64,
    /// What the receiver is told once they are there.
    pub cookie: Cookie,
}

/// The protocol's note on a posted operation, which the [`Nic`] hands back when that ends.
#[derive(Clone, Copy, Debug)]
pub struct Op {
    pub(crate) purpose: Purpose,
    pub(crate) lane: u8,
    /// [`Nic::micros`] when it was posted, or 0 if it is not timed.
    pub(crate) posted: u32,
}

impl Op {
    /// Whether it works on the memory of that connection.
    pub fn is_job_of(&self, id: ConnectionId) -> bool {
        matches!(self.purpose, Purpose::Job { connection, .. } if connection == id)
    }
}

/// What a [`Nic`] may keep in a place that is not in use.
impl Default for Op {
    fn default() -> Self {
        Self { purpose: Purpose::Frames { peer: 0 }, lane: 0, posted: 0 }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Purpose {
    /// A packet with no message.
    Frames {
        peer: PeerId,
    },
    /// A packet with the `len` bytes of a send.
    Message {
        request: RequestId,
        len: u32,
        connection: ConnectionId,
    },
    Job {
        job: Job,
        connection: ConnectionId,
    },
    Group(crate::group::Note),
    Probe {
        peer: usize,
    },
}

/// An operation on the application's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub rail: u8,
    pub part_of: Part,
}

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Part {
    /// A stripe of a send.
    Send { lane: u8, request: RequestId, cookie: Cookie },
    /// One rail's read for a flush.
    Flush(RequestId),
    /// The move of an eager message of `len` bytes from its bounce buffer into GPU memory.
    Upload { tries: u8, bounce: u16, slot: u32, len: u32 },
}

/// What became of an attempt to post.
#[derive(Clone, Debug)]
#[must_use]
#[repr(u8)]
pub enum Post {
    /// It will end with an [`Event::Finished`].
    Posted,
    /// Not now, though one to another peer may go.
    Busy,
    /// Not now, to any peer.
    Full,
    /// It never will.
    Failed(NicError),
}

/// Why an operation failed, in the provider's words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct NicError {
    /// The operation, the NIC and the cause.
    pub text: Arc<str>,
    /// Where the fault lies.
    pub fault: Fault,
}

/// Where the cause of a [`NicError`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// On this host.
    Local,
    /// With the peer, which has gone or has refused.
    Peer,
    /// Somewhere on the way. The operation may have taken effect, and another rail may work.
    Path,
}

/// A change in how a rail serves one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum RailNews {
    Failed(NicError),
    Recovered,
    Slow,
    Fast,
}

/// A completion.
#[derive(Debug)]
pub enum Event<'a> {
    /// An operation of ours has ended.
    Finished(Op, Result<(), NicError>),
    /// A packet of ours has failed. These were its bytes.
    Undelivered(Op, NicError, Vec<u8>),
    /// A packet came.
    Packet(Cow<'a, [u8]>),
    /// A peer's write is in our memory.
    Landed {
        /// The writer, if the provider can tell. If not, its key alone vouches for it.
        from: Option<Route>,
        /// What it said.
        cookie: Cookie,
        /// How many bytes it wrote.
        len: u32,
    },
    /// A transfer with one peer has failed, and nothing says with which. That peer may never learn
    /// of it. The rail still serves the others.
    Unattributed(NicError),
    /// The rail itself has failed.
    Broken(NicError),
}

/// The rails of one endpoint, with their packet and bounce buffers. Packets use rail 0, unless it
/// has failed and [`Introduction::fails_over`](crate::Introduction::fails_over).
pub trait Nic: Sized {
    /// A number that no peer can guess.
    fn random(&mut self) -> u64;
    /// A clock in microseconds that wraps, for timing writes.
    fn micros(&self) -> u32;
    /// Tells the user how `rail` now serves the peer on `host`.
    fn report(&mut self, rail: u8, host: &str, news: RailNews);

    /// Fails once the kernel behind `address`, which is the pulse of `peer`, has stopped answering
    /// or has closed it. The first call starts to listen.
    fn take_pulse(&mut self, peer: u64, address: &Address) -> Result<(), NicError>;
    /// Stops listening to that pulse, if it does.
    fn forget_pulse(&mut self, peer: u64);

    /// The checksum of `buffer`.
    fn checksum(&mut self, buffer: Buffer) -> Result<u32, NicError>;
    /// Fails unless `buffer`, which came by `rail`, has that checksum.
    fn verify(&mut self, rail: u8, buffer: Buffer, sum: u32) -> Result<(), NicError>;

    /// Makes `address` known to `rail`. Calls are counted: each needs its own [`Self::remove`].
    fn insert(&mut self, rail: u8, address: &Address) -> Result<Route, NicError>;
    /// Undoes one [`Self::insert`].
    fn remove(&mut self, rail: u8, route: Route);
    /// How peers name `buffer`, which is not empty.
    fn target(&self, buffer: Buffer) -> Target<'_>;

    /// Sends `frames` followed by the host memory `payload`. Both are copied before it returns.
    fn send(&mut self, rail: u8, to: Route, frames: &[u8], payload: Buffer, op: Op) -> Post;
    /// Starts an RDMA write.
    fn write(&mut self, write: &Write, op: Op) -> Post;
    /// Takes back the writes of `connection` that it has only queued. They get no event.
    fn recall(&mut self, _connection: ConnectionId) -> Vec<Op> {
        Vec::new()
    }
    /// Reads `buffer` through `rail`, which pushes that rail's earlier writes into GPU memory.
    fn flush(&mut self, rail: u8, buffer: Buffer, op: Op) -> Post;
    /// Fills the GPU memory `to` from a bounce buffer, by a write from `rail` to itself.
    fn upload(&mut self, rail: u8, bounce: u16, to: Buffer, op: Op) -> Post;

    /// Fills the start of the host memory `to` with `bytes`, if any, in the order that LL and LL128 rely on.
    fn place(&mut self, bytes: &[u8], to: Buffer);
    /// Keeps `bytes` in a bounce buffer.
    fn stash(&mut self, bytes: &[u8], bounce: u16);
    /// As [`Self::place`], from a bounce buffer.
    fn unstash(&mut self, bounce: u16, to: Buffer);

    /// Takes a batch of completions from `all` rails, or else from the first, and gives each to
    /// `handle` with its rail. Returns whether there were any.
    fn poll(&mut self, all: bool, handle: impl FnMut(&mut Self, u8, Event<'_>)) -> bool;
}
