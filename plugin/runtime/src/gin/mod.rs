//! GPU-initiated networking: one rank of a group, with its windows.
//!
//! Each comm has a port to itself, so that its failure leaves send and receive working.

mod comm;
mod listener;
mod loopback;
mod memory;
mod rank;
mod windows;

pub use comm::Comm;
pub use listener::Listener;
pub use weft_protocol::MAX_RANKS;
pub use weft_protocol::gin::{Place, Signal};
