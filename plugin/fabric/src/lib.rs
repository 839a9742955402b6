//! Safe, owning wrappers over libfabric.
//!
//! [`Libfabric::load`] opens the library, [`Libfabric::discover`] picks a provider and lists its
//! NICs as [`NicInfo`]s, and [`Rail::open`] makes one of them carry traffic. What differs between
//! providers is data, in [`Profile`].

mod arena;
mod discover;
mod error;
mod fid;
pub mod gda;
mod hazard;
mod info;
mod library;
mod profile;
mod rail;
mod random;
mod status;

pub use arena::{Arena, Chunk};
pub use discover::Hints;
pub use error::Error;
pub use hazard::Hazard;
pub use info::NicInfo;
pub use library::{Libfabric, LoadError, Version};
pub use profile::{Profile, WriteStyle};
pub use rail::{
    Access, Completion, Descriptor, Local, Memory, Packet, PacketOptions, Rail, RailOptions,
    Refusal, RegionId, Remote, Source, Trouble, Write,
};
pub use random::random;
