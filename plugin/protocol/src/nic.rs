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
    /// Prepares for so many `peers`, and says what each rail can then have in flight.
    fn reserve(&mut self, peers: usize) -> Capacity;
    /// How peers name `buffer`, which is not empty.
    fn target(&self, buffer: Buffer) -> Target<'_>;

    /// Sends `frames` followed by the host memory `payload`. Both are copied before it returns.
    fn send(&mut self, rail: u8, to: Route, frames: &[u8], payload: Buffer, op: Op) -> Post;
    /// Sends a copy of `frame`, of at most 32 bytes, followed by `source`, which the NIC reads where it
    /// lies. It takes the way of writes, and counts and ends as one of them does.
    fn send_in_place(&mut self, rail: u8, to: Route, frame: &[u8], source: Buffer, op: Op) -> Post;
    /// Starts an RDMA write.
    fn write(&mut self, write: Write, op: Op) -> Post;
    /// Starts the RDMA read that is the reverse of `write`, which has no cookie: it fills its source.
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
    /// Fails unless `buffer`, which came by `rail`, has that checksum.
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

/// How a peer names one of our buffers.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The address that it writes to: absolute or an offset, as the provider wants.
    pub address: u64,
    /// The key for each of our rails.
    pub keys: &'a [u64],
    /// It is never 0, and is the same only for the same keys.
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
    /// Where they go.
    pub address: u64,
    /// The remote rail's key.
    pub key: u64,
    /// What the target's completion carries. With none the target has no completion, and ours comes
    /// only once the bytes are in place.
    pub cookie: Option<Cookie>,
}

/// The protocol's note on a posted operation, which the [`Nic`] hands back when that ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Op {
    pub(crate) purpose: Purpose,
    /// The lane of what goes to a peer.
    pub(crate) lane: u8,
    /// The part of a transfer, and the bytes that it sends to a peer.
    pub(crate) part: u8,
    pub(crate) len: u32,
    /// The peer of a packet or a probe, or the transfer.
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
    /// It will end with an [`Event`].
    Posted,
    /// The provider cannot take it now.
    Busy,
    /// It never will.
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
    /// A packet of ours has failed. These were its bytes.
    Undelivered(Op, NicError, Vec<u8>),
    /// A write that had only been queued is handed back, since the provider will not take it yet.
    Returned(Op),
    /// A transfer with one peer has failed, and nothing says with which. That peer may never learn
    /// of it. The rail still serves the others.
    Unattributed(NicError),
    /// The rail itself has failed.
    Broken(NicError),
}

/// The completion of a peer's write.
#[derive(Clone, Copy, Debug)]
pub struct Landing {
    /// The rail that it came by.
    pub rail: u8,
    /// The writer, if the provider can tell. If not, its key alone vouches for it.
    pub from: Option<Route>,
    /// What the write is a part of.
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
