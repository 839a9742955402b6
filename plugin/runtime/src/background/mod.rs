//! The one thread that drives ports while NCCL makes no calls, and that takes the snapshots for
//! `weft status`. It runs while a port or a [`Source`] is open.

mod aftermath;
mod publisher;
mod recorder;
mod source;
mod thread;
mod watched;

pub use source::Source;
pub use thread::on_error;
pub(crate) use thread::{add, on_abort, remove};
pub(crate) use watched::Pollable;
