//! Queue pairs that a GPU drives, with the counters by which it sees what they have done.
//!
//! Nothing here posts work or reads a completion. It opens the NIC's objects, and tells where they are.

mod nic;
mod queue_pairs;

pub use nic::{GdaNic, GdaRegion, rdma_core_has_counters};
pub use queue_pairs::{CounterPlace, QueuePair, QueuePairs, SendQueue, Sender};
