//! Safe, owning wrappers over libfabric.
//!
//! [`Libfabric::load`] opens the library, [`Libfabric::discover`] picks a provider and lists its
//! NICs as [`Offer`]s, and [`Rail::open`] makes one of them carry traffic. What differs between
//! providers is data, in [`Capabilities`].

mod arena;
mod capabilities;
mod discover;
mod error;
mod fid;
mod hazard;
mod library;
mod offer;
mod rail;
mod random;
mod status;

pub use arena::{Arena, Chunk};
pub use capabilities::{Capabilities, WriteStyle};
pub use discover::Wishes;
pub use error::Error;
pub use hazard::Hazard;
pub use library::{Libfabric, LoadError, Version};
pub use offer::Offer;
pub use rail::{
    Access, Completion, Descriptor, Local, Memory, Packet, PacketOptions, Rail, RailOptions,
    Refusal, RegionId, Remote, Source, Trouble,
};
pub use random::{Dice, random};
