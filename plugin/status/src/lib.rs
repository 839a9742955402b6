//! What a running job tells `weft status`, and how.
//!
//! The job posts a [`Snapshot`] on its [`Board`], a file in memory that has no name in any folder
//! and goes with the process. A [`Reader`] finds it through `/proc`. Neither ever waits for the
//! other: a reader may leave a request for a new snapshot, and the job answers as its [`Pace`] allows.

#![forbid(unsafe_code)]

mod board;
mod communicator;
mod launch;
mod pace;
mod reader;
mod saved;
mod snapshot;

pub use board::{Board, THREAD_NAME, check_file_size};
pub use communicator::{Communicator, CommunicatorId, Party};
pub use launch::{Launch, Launcher, NotANumber, Variables};
pub use pace::Pace;
pub use reader::{Error, Reader};
pub use saved::{Format, Saved};
pub use snapshot::*;
