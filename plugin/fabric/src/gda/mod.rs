//! Queue pairs that a GPU drives, with the counters by which the GPU sees what they have done.
//!
//! Nothing here posts work or reads a completion. This module only opens the NIC's objects, and
//! tells where they are in memory.

mod nic;
mod queue_pairs;

pub use nic::{GdaNic, GdaRegion, rdma_core_has_counters};
pub use queue_pairs::{CounterPlace, QueuePair, QueuePairs, SendQueue, Sender};
