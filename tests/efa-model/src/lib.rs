//! What Weft believes of an EFA network, whichever rig plays it.
//!
//! The simulator and the emulated device both take from here the `EFA_SIM_*` variables, the fault
//! language and its effects, the counts, the seeded choices, and the way to GPU memory.

pub mod config;
pub mod counts;
pub mod cuda;
pub mod error;
pub mod fault;
pub mod hidden;
pub mod ledger;
pub mod mapping;
pub mod nic;
pub mod paths;
#[allow(missing_docs)]
pub mod queues;
pub mod scramble;
pub mod script;
pub mod time;
