//! The harness for tests that load the built plugin.
//!
//! The plugin is global to a process and reads its settings once, so a [`Test`] runs in one or more
//! child processes, its *ranks*, with an environment and a deadline of their own. A rank is the
//! test binary again, told to run only that test. It goes through the tables from v12 down to v6,
//! each on a new thread, and fails on any warning that the test did not take from the log.
//!
//! The [`Rig`] is `tcp`, or an EFA rig when the suite runs under `scripts/on-sim` or `on-device`.
//! A test that needs one machine names it with [`Test::on`]. `docs/contributing/testing.md` has the variables.

pub mod artifacts;
mod footprint;
mod launch;
pub mod libfabric;
mod machine;
mod message;
mod poll;
mod rank;
mod rig;

pub use footprint::Footprint;
pub use launch::{Test, pass_on_skips, say_skipped};
pub use message::{Message, Slot, assert_carries, flush, receive_all, receive_groups, send_all};
pub use poll::{finish, for_a_while, outcome, post, until};
pub use rank::{Channel, Rank, connect_locally};
pub use rig::{GpuMemory, Rig, gpu};

/// 1024 bytes.
pub const KIB: usize = 1 << 10;
/// 1024 KiB.
pub const MIB: usize = 1 << 20;
