//! A strict simulator of AWS EFA, as a libfabric provider named `efa`. See `docs/contributing/simulator.md`.
//!
//! From the top down:
//! - `provider` is what libfabric's callers see: hints, objects, options and tables of functions;
//! - `engine` holds one process's NICs behind a lock, and runs them on a thread or from polls;
//! - `nic` is their behaviour: queues, packets, scrambling and failures;
//! - `network` is what processes share through `EFA_SIM_DIR`;
//! - the crate `efa_model` is what the simulator shares with the emulated device.
//!
//! Tests link this crate for [`Network`], which reads counts and injects faults from outside.

mod config;
mod engine;
mod error;
mod network;
mod nic;
mod provider;

pub use efa_model::counts::Counts;
pub use efa_model::fault::{CALLS, GDA_CALLS};
pub use network::Network;
