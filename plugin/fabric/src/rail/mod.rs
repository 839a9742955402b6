//! One NIC in use: a domain of its own, with its endpoints, queues and registrations.

mod addresses;
mod completion;
mod contexts;
mod domain;
mod errors;
mod open;
mod post;
mod region;
mod wait;

use libfabric_sys as sys;
use slab::Slab;

use self::addresses::Addresses;
use self::completion::Batch;
pub use self::completion::{Completion, Trouble};
use self::contexts::Contexts;
use self::domain::Domain;
pub use self::open::{PacketOptions, RailOptions};
pub use self::post::{Local, Refusal, Remote};
use self::region::Region;
pub use self::region::{Access, Descriptor, Memory, RegionId, Source};
use crate::fid::Fid;
use crate::{Capabilities, Chunk, Error, Libfabric};

/// A rail whose operations each carry a `T`, which comes back with their completion.
///
/// No other rail uses its domain, so the provider needs no lock, and dropping the rail ends every
/// transfer on it. The fields are in the order in which they must be closed.
pub struct Rail<T> {
    /// Set if packets have an endpoint of their own.
    control: Option<Fid<sys::fid_ep>>,
    data: Fid<sys::fid_ep>,
    regions: Slab<Region>,
    cq: Fid<sys::fid_cq>,
    eq: Option<Fid<sys::fid_eq>>,
    domain: Domain,

    addresses: Addresses,
    contexts: Contexts<T>,
    batch: Batch,
    cq_size: usize,
    /// Of the region that holds the packet buffers and the sink.
    own: Descriptor,
    /// Takes the bytes that nobody reads: those of flushes, and of sends to the data endpoint.
    sink: Chunk,
    library: Libfabric,
    capabilities: Capabilities,
    name: String,
    data_address: Vec<u8>,
    control_address: Vec<u8>,
    writes: Writes,
}

/// What the provider has said of its writes.
#[derive(Debug, Default)]
struct Writes {
    in_order: Option<Result<(), Error>>,
    native: bool,
}

/// A received packet. Its buffer is posted again by [`Rail::recycle`].
pub struct Packet {
    bytes: *const [u8],
    context: usize,
}

// SAFETY: its buffer is its own until it is recycled.
unsafe impl Send for Packet {}

impl Packet {
    /// # Safety
    /// Its rail stays open while they are used.
    #[inline]
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the rail keeps the buffer mapped, and does not post it before `recycle`.
        unsafe { &*self.bytes }
    }
}

impl<T: Copy + Default> Rail<T> {
    /// The name of its NIC.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The entries of its completion queue, which may be fewer than were asked for.
    pub fn cq_size(&self) -> usize {
        self.cq_size
    }

    /// Where it takes writes.
    pub fn data_address(&self) -> &[u8] {
        &self.data_address
    }

    /// Where it takes packets, if it was opened for them.
    pub fn control_address(&self) -> &[u8] {
        &self.control_address
    }

    /// Whether the NIC has promised to place each aligned 128 bytes of a write once and in order.
    /// `None` if there was no NIC to ask.
    pub fn writes_in_order(&self) -> Option<Result<(), Error>> {
        self.writes.in_order.clone()
    }

    /// Whether the NIC is known to do the writes, and not a CPU.
    pub fn writes_natively(&self) -> bool {
        self.writes.native
    }

    #[inline]
    fn packet_endpoint(&self) -> &Fid<sys::fid_ep> {
        self.control.as_ref().unwrap_or(&self.data)
    }
}
