//! Devices, comms, registrations and threads: what joins the protocol to libfabric and CUDA.
//!
//! From the longest-lived down:
//!
//! - A [`Network`] is what `init` found: the devices, or why there are none to use.
//! - A [`Context`] is one NCCL communicator. On each device that it uses it has a *port*: a
//!   protocol endpoint and its rails, behind one lock.
//! - A [`Listener`] or a [`Comm`] is one end of a connection on a port.
//!
//! A [`gin::Comm`] is one rank of a GIN group, and has a port to itself.

mod comm;
mod context;
mod error;
pub mod gin;
mod housekeeping;
mod network;
mod port;
mod setup;

pub use comm::{Comm, DmaBuf, MemoryKind, Message};
pub use context::{Context, Listener};
pub use error::{Error, ErrorKind, Result};
pub use network::{GpuDirect, Nccl, Network, Properties};
pub use port::MemoryHandle;
pub use weft_protocol::{MAX_CONNECTIONS, MAX_GROUP, MAX_MESSAGE_BYTES, MAX_REQUESTS, RequestId};
pub use weft_settings::{NET_ALIASES, NET_NAME};
pub use weft_topology::protocols;

/// The bytes that `listen` gives and `connect` takes.
pub type HandleBytes = [u8; weft_protocol::Handle::BYTES];
