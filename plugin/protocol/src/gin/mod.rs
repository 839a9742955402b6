//! GPU-initiated networking: one-sided puts, gets and signals among the ranks of a [`Group`].
//!
//! Each rank numbers its operations to each other rank. Their data lands in any order, and the target
//! carries out their actions in the order of those numbers, so that a signal shows only after all that
//! came before it. Acknowledgements bound how many are in flight.
//!
//! A group is *direct* if every rank's NICs can write to every kind of window: data then goes by
//! RDMA. Otherwise it goes in packets, which the target checks and places. That is the only safe
//! way on tcp, where a write that is under way keeps landing after its window is deregistered.

mod dispatch;
mod group;
mod inbound;
mod local;
mod member;
mod memory;
mod outbound;
mod pulls;
mod ranks;
mod records;
mod requests;
mod windows;

pub use group::{Group, Signal};
pub use local::Options;
pub use memory::{BLOCK_BYTES, BLOCKS, Memory};
pub use records::Record;

pub use crate::wire::Place;
