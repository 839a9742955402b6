//! The rails of a port, with their registrations: the protocol's `Nic`, made of libfabric.

mod adapter;
mod checksum;
mod completions;
mod doorbells;
mod health;
mod keepalive;
mod placement;
mod registry;
mod set;
mod state;
mod wake;
mod worker;

pub(crate) use placement::order_stores;
pub(crate) use registry::{Backing, Owner, Region, Wanted};
pub use set::rail_options;
pub(crate) use state::{Plan, Rails};
