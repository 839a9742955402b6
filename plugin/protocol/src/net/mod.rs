//! NCCL's sends and receives. An [`Endpoint`] holds the comms that one port has.
//!
//! A message travels in one of three ways:
//!
//! - **Written.** The receiver *grants* a buffer, and the sender writes into it in stripes.
//! - **Delivered.** A small message whose grant is known rides in a packet that had to go anyway.
//! - **Eager.** A small message with no grant yet spends a *credit*, which stands for a bounce
//!   buffer at the receiver.

mod comm;
mod comms;
mod dispatch;
mod eager;
mod endpoint;
mod forecast;
mod grants;
mod handshake;
mod receive;
mod send;
mod unattributed;

pub use comm::{CommId, Communicator, Options, Polled, RecvId, RequestId, SendId};
pub use endpoint::Endpoint;
pub use handshake::ListenerId;
