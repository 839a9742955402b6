//! Reliable packets and writes to peers, over any number of rails. It knows no message and no window.
//!
//! A client embeds a [`Connection`] for each ordered exchange that it has with a peer, and is called
//! back through [`Client`]. Nothing here waits, and no call fails: what cannot be posted is queued,
//! and a failure is reported by a later poll.

mod arrival;
mod budget;
mod config;
mod connection;
mod driver;
mod lanes;
mod liveness;
mod load;
mod loss;
mod outbox;
mod pace;
mod peer;
mod peers;
mod stripe;
mod transfer;

pub use arrival::Arrival;
pub use budget::Budget;
pub use config::Config;
pub use config::watches_in;
pub use connection::{Connection, Counts, State};
pub use driver::{ALL_RAILS, Client, Io, Transport};
pub use loss::Streak;
pub use outbox::Mark;
pub use peers::PeerId;
pub use stripe::Striping;
pub use transfer::{Destination, Finished, Keys, Kind, TransferId};
