//! Stands in for NCCL: loads any net plugin and drives it through one of its tables, v6 to v12.
//!
//! [`Plugin::load`] opens the library and [`Plugin::init`] gives a [`Context`], which is one NCCL
//! communicator. It listens and connects; the resulting [`SendComm`] and [`RecvComm`] register
//! [`Memory`] and move it. Each object keeps alive what it came from, so whatever order they are
//! dropped in, the plugin sees NCCL's order: deregister, close, finalize, unload.
//!
//! The host is as unhelpful as NCCL may be. Out-parameters hold stale values, properties are
//! poisoned and handles are unaligned. A plugin that breaks a rule gets [`Error::Contract`].
//! [`raw::Table`] makes the same calls with no checks, for passing arguments that NCCL never would.
//!
//! [`gin`] does the same for the tables of GPU-initiated networking.

mod comm;
mod connect;
mod dispatch;
mod error;
pub mod gin;
mod handle;
pub mod log;
mod memory;
mod opaque;
mod pattern;
mod plugin;
pub mod profiler;
mod properties;
pub mod raw;
mod version;

pub use comm::{Comm, RecvComm, Region, Registration, Request, SendComm, Sizes};
pub use connect::Listener;
pub use error::{Code, Error, Result};
pub use handle::Handle;
pub use memory::{HostMemory, Memory, MemoryKind};
pub use pattern::{Mismatch, Pattern};
pub use plugin::{Context, Plugin};
pub use properties::Properties;
pub use raw::MAX_GROUP;
pub use version::Version;
