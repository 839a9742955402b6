//! What crosses the network: the [`Handle`], packets of frames, and the [`Cookie`] of a write.
//!
//! A packet is a run of frames. Each starts with 8 bytes: its kind, and the [`Link`] that it is for.
//! The [`Flow`] frames, which every message involves, have fixed layouts in little-endian. All others
//! are a [`Control`] in postcard's encoding. Every decoder gives up on anything malformed.

mod control;
mod cookie;
mod flow;
mod handle;
mod introduction;
mod numbers;

pub use control::{Action, Answer, Close, Control, Place, Pull, Question, Reason, Sums};
pub use cookie::Cookie;
pub use flow::{Deliver, Eager, Flow, Grant};
pub use handle::{Handle, HandleError, VERSION};
pub use introduction::{Address, Contact, Introduction};
pub use numbers::{Link, Seq};

/// A packet that says nothing. It is sent so that the peer's NIC acknowledges it.
pub const PROBE: &[u8] = &[0];
