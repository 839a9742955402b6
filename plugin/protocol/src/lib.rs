//! Weft's wire formats and state machines.
//!
//! All I/O and every reading of a clock goes through the [`Nic`] trait or an argument, so the tests
//! run this crate on a simulated network. It expects no more than `efa-direct` gives: packets and
//! RDMA writes that arrive in any order, and 32 bits of data on a write's completion.
//!
//! One transport does all that makes delivery reliable. It has two clients: [`net`] for NCCL's sends
//! and receives, and [`gin`] for one-sided operations. `docs/contributing/architecture.md` explains the terms.

#![forbid(unsafe_code)]

mod failure;
mod gather;
pub mod gin;
mod limits;
pub mod net;
mod nic;
mod report;
mod ring;
mod table;
mod transport;
pub mod wire;

pub use failure::Failure;
pub use limits::*;
pub use nic::*;
pub use report::{ReportSlice, collect_report};
pub use transport::{Config, Striping};
pub use weft_buffer::Buffer;
