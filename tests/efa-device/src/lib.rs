//! An EFA device, emulated where user space meets the kernel. See `docs/contributing/device.md`.
//!
//! One process plays the kernel's driver, every NIC and the network. A program reaches that process
//! through the preloaded library of `tests/efa-preload`, and then through rings in shared memory.
//!
//! From the top down:
//! - `server` takes the programs' connections, and gives each network a thread;
//! - `network` is that thread's loop: it answers requests, and turns the NICs;
//! - `driver` carries out the commands of rdma-core, which make and destroy `objects`;
//! - `traffic` takes work from the `rings`, moves its bytes over the `bus`, and completes it;
//! - `abi` has the layouts that the kernel and the hardware prescribe.

mod abi;
mod bus;
mod driver;
mod network;
mod objects;
mod process;
pub mod protocol;
mod rings;
mod server;
mod traffic;

pub use server::{serve, wind_down};
