//! Devices, comms, registrations and threads: what joins the protocol to libfabric and CUDA.
//!
//! From the longest-lived down:
//!
//! - A [`Network`] is what `init` found: the devices, or why there are none to use.
//! - A *port* is a protocol endpoint and its rails on one device, behind one lock.
//! - A [`Context`] is one NCCL communicator. On each device that it uses it is a *tenant* of a port,
//!   which it has to itself while the NIC has plenty of queue pairs.
//! - A [`Listener`] or a [`Comm`] is one end of a connection on a port.
//!
//! A [`gin::Comm`] is one rank of a GIN group, and has a port to itself. A [`gda::Comm`] is one
//! rank of GPU-driven GIN, and uses a [`gin::Comm`] for its set-up.

mod background;
mod environment;
mod error;
mod fork;
pub mod gda;
pub mod gin;
mod memory;
mod nccl;
mod net;
mod network;
mod port;
pub mod provider;
mod queue_pairs;
mod rails;
mod registration;
mod setup;
pub mod tuning;

/// `tests/loom` replaces this module with loom's, for the files that it checks.
use std::sync::atomic;

pub use background::on_error;
pub use error::{Error, ErrorKind, Result};
pub use memory::{DmaBuf, MemoryHandle, MemoryKind, Message};
pub use nccl::identify_nccl;
pub use net::{Comm, Context, Listener};
pub use network::{GpuDirect, HandleBytes, Network, Properties};
pub use setup::discover;
pub use weft_protocol::net::RequestId;
pub use weft_protocol::{MAX_CONNECTIONS, MAX_GROUP, MAX_MESSAGE_BYTES, MAX_REQUESTS};
pub use weft_settings::{NET_ALIASES, NET_NAME};
pub use weft_tuner::Nccl;
