//! Sends and receives: communicators, the ports that they have or share, and their comms.

mod comm;
mod context;
mod machine;
mod pool;
mod record;
mod tenant;

pub use comm::Comm;
pub use context::{Context, Listener};
