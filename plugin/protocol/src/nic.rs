//! What the protocol asks of the network, and of the host that it runs on.

use std::borrow::Cow;
use std::sync::Arc;

use weft_buffer::Buffer;

use crate::wire::{Address, Cookie};

/// The rails of one endpoint.
pub trait Nic: Host + Sized {
    /// Makes `address` known to `rail`. Calls are counted: each needs its own [`Self::remove`].
    fn insert(&mut self, rail: u8, address: &Address) -> Result<Route, NicError>;
    /// Undoes one [`Self::insert`].
    fn remove(&mut self, rail: u8, route: Route);
    /// Prepares for this number of `peers`, and returns what each rail can then have in flight.
    fn reserve(&mut self, peers: usize) -> Capacity;
    /// The address and keys by which peers reach `buffer`, which is not empty.
    fn target(&self, buffer: Buffer) -> Target<'_>;

    /// Sends `frames` followed by the host memory `payload`. Both are copied before it returns.
    fn send(&mut self, rail: u8, to: Route, frames: &[u8], payload: Buffer, op: Op) -> Post;
    /// Sends a copy of `frame`, of at most 32 bytes, followed by `source`, which the NIC reads in
    /// place. It leaves from the queue pair for writes, and is counted and completed as a write is.
    fn send_in_place(&mut self, rail: u8, to: Route, frame: &[u8], source: Buffer, op: Op) -> Post;
    /// Starts an RDMA write.
    fn write(&mut self, write: Write, op: Op) -> Post;
    /// Starts an RDMA read from the memory that `write` names into its `source`. It has no cookie.
    fn read(&mut self, write: Write, op: Op) -> Post;
    /// Fills the GPU memory `to` from a bounce buffer, by a write from `rail` to itself.
    fn upload(&mut self, rail: u8, from: Buffer, to: Buffer, op: Op) -> Post;
    /// Reads `buffer` through `rail`, which pushes that rail's earlier writes into GPU memory.
    fn flush(&mut self, rail: u8, buffer: Buffer, op: Op) -> Post;

    /// Takes a batch of completions from each rail that has its bit set in `rails`, and gives each to
    /// `handle` with its rail. Returns whether there were any.
    fn poll(&mut self, rails: u8, handle: impl FnMut(&mut Self, u8, Event<'_>)) -> bool;
}

/// What the CPU and the kernel do for an endpoint.
pub trait Host {
    /// A number that no peer can guess.
    fn random(&mut self) -> u64;
    /// A clock in microseconds that wraps.
    fn micros(&self) -> u32;
    /// Tells the user how `rail` now serves the peer on `host`.
    fn report(&mut self, rail: u8, host: &str, change: RailChange);
    /// An address as the provider prints it.
    fn describe(&self, address: &Address) -> String;

    /// Fails once `peer` no longer answers at its keepalive `address`. The first call connects to it.
    fn check_keepalive(&mut self, peer: u64, address: &Address) -> Result<(), NicError>;
    /// Closes the keepalive connection to `peer`, if there is one.
    fn end_keepalive(&mut self, peer: u64);

    /// The checksum of `buffer`.
    fn checksum(&mut self, buffer: Buffer) -> Result<u32, NicError>;
    /// Fails unless `buffer`, which came by `rail`, has the checksum `sum`.
    fn verify(&mut self, rail: u8, buffer: Buffer, sum: u32) -> Result<(), NicError>;

    /// Fills the start of the host memory `to` with `bytes`, in the order that LL and LL128 rely on.
    fn place(&mut self, bytes: &[u8], to: Buffer);
    /// Copies `bytes` to the start of a bounce buffer, or of a staging slot.
    fn stash(&mut self, bytes: &[u8], bounce: Buffer);
    /// Like [`Self::place`], with the bytes of a bounce buffer.
    fn unstash(&mut self, bounce: Buffer, to: Buffer);
}

/// How many operations one rail can have in flight, to all peers together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    /// Sends.
    pub packets: usize,
    /// Writes and reads.
    pub transfers: usize,
}

/// The address and keys by which a peer reaches one of our buffers.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The remote address: absolute or an offset, as the provider wants.
    pub address: u64,
    /// The key for each of our rails.
    pub keys: &'a [u64],
    /// Identifies the keys: equal serials mean equal keys. It is never 0.
    pub serial: u64,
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
    /// The address in the target's memory.
    pub address: u64,
    /// The remote rail's key.
    pub key: u64,
    /// The immediate data for the target's completion. Without a cookie the target gets no
    /// completion, and ours comes only once the bytes are in place.
    pub cookie: Option<Cookie>,
}

/// The protocol's note on a posted operation, which the [`Nic`] hands back when that ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Op {
    pub(crate) purpose: Purpose,
    /// The lane, for an operation that goes to a peer.
    pub(crate) lane: u8,
    /// For a transfer: the index of this part, and the bytes that it moves to or from the peer.
    pub(crate) part: u8,
    pub(crate) len: u32,
    /// The peer's number for a packet or a probe, and otherwise the transfer's.
    pub(crate) id: u32,
    /// The low bits of a packet's number, or [`Host::micros`] when a timed write was posted.
    pub(crate) stamp: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Transfer,
    Packet,
    Probe,
}

/// What became of an attempt to post.
#[derive(Clone, Debug)]
#[must_use]
pub enum Post {
    /// The operation is posted, and will end with an [`Event`].
    Posted,
    /// The provider cannot take the operation now.
    Busy,
    /// The provider will never take the operation.
    Failed(Box<NicError>),
}

/// A completion.
#[derive(Debug)]
pub enum Event<'a> {
    /// An operation of ours has succeeded.
    Finished(Op),
    /// A packet came.
    Packet(Cow<'a, [u8]>),
    /// A peer's write is in our memory.
    Landed(Landing),
    /// A write or a read of ours has failed.
    Failed(Op, NicError),
    /// A packet of ours has failed. Its bytes come back, so that it can be sent again.
    Undelivered(Op, NicError, Vec<u8>),
    /// A write that had only been queued is handed back, since the provider will not take it yet.
    Returned(Op),
    /// A transfer has failed, and the provider does not say whose it was. That peer may never learn
    /// of the failure. The rail still serves the other peers.
    Unattributed(NicError),
    /// The rail itself has failed.
    Broken(NicError),
}

/// The completion of a peer's write.
#[derive(Clone, Copy, Debug)]
pub struct Landing {
    /// The local rail that the write came by.
    pub rail: u8,
    /// The writer, if the provider can tell. If not, a write with a valid key is trusted.
    pub from: Option<Route>,
    /// Names the connection, the buffer, the stripe and the attempt.
    pub cookie: Cookie,
    /// How many bytes it wrote.
    pub len: u32,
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
pub enum RailChange {
    Failed(NicError),
    Recovered,
    Slow,
    Fast,
}
