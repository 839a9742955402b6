//! One NIC in use: endpoints, queues, addresses and registrations on a domain.

mod addresses;
mod completion;
mod contexts;
mod domain;
mod errors;
mod open;
mod pools;
mod post;
mod region;
mod sockets;
mod trouble;
mod wait;

use libfabric_sys as sys;
use slab::Slab;

use self::addresses::Addresses;
use self::completion::Batch;
pub use self::completion::Completion;
use self::contexts::Contexts;
use self::domain::DomainLease;
pub(crate) use self::domain::{Domain, Nic};
pub(crate) use self::open::{Endpoint, address_of, enable, open_eq};
pub use self::open::{PacketOptions, RailOptions};
use self::pools::Pools;
pub use self::post::{Local, Refusal, Write};
pub(crate) use self::region::Region;
pub use self::region::{Access, Descriptor, Memory, RegionId, Remote, Source};
use self::sockets::Sweeper;
pub use self::trouble::Trouble;
use crate::fid::Fid;
use crate::{Chunk, Error, Libfabric, Profile};

/// A rail whose operations each carry a `T`, which comes back with their completion.
///
/// Its endpoints, queues and address vector are its own, so dropping it ends every transfer on it
/// and no other. Rails that share a domain may be driven by different threads at once.
///
/// The fields are in the order in which they must be closed.
pub struct Rail<T> {
    /// Set if packets have an endpoint of their own.
    control: Option<Endpoint>,
    data: Endpoint,
    regions: Slab<Region>,
    cq: Fid<sys::fid_cq>,
    eq: Option<Fid<sys::fid_eq>>,
    addresses: Addresses,
    domain: DomainLease,
    sweeper: Sweeper,

    pools: Pools,
    contexts: Contexts<T>,
    batch: Batch,
    cq_size: usize,
    /// The size of the completion queue, including the entries that were added for the pools to
    /// grow into.
    cq_entries: usize,
    /// The descriptor of the rail's own region, which holds the sink.
    own: Descriptor,
    /// Receives the bytes that nobody reads: those of flushes, and of sends to the data endpoint.
    sink: Chunk,
    library: Libfabric,
    profile: Profile,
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

// SAFETY: nothing else touches the packet's buffer until the packet is recycled.
unsafe impl Send for Packet {}

impl Packet {
    /// # Safety
    /// The packet's rail stays open while the bytes are used.
    #[inline]
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the rail keeps the buffer mapped, and does not post it before `recycle`.
        unsafe { &*self.bytes }
    }
}

impl<T: Copy + Default> Rail<T> {
    /// The name of the rail's NIC.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// [`RailOptions::cq_size`], or less if the NIC has no completion queue so large.
    pub fn cq_size(&self) -> usize {
        self.cq_size
    }

    /// The address to which peers write.
    pub fn data_address(&self) -> &[u8] {
        &self.data_address
    }

    /// The address to which peers send packets, if the rail was opened for packets.
    pub fn control_address(&self) -> &[u8] {
        &self.control_address
    }

    /// Whether the NIC has promised to place each aligned 128 bytes of a write once and in order.
    /// It is `None` unless the NIC itself does the writes.
    pub fn writes_in_order(&self) -> Option<Result<(), Error>> {
        self.writes.in_order.clone()
    }

    /// Whether the NIC is known to do the writes, and not a CPU.
    pub fn writes_natively(&self) -> bool {
        self.writes.native
    }

    #[inline]
    fn packet_endpoint(&self) -> &Endpoint {
        self.control.as_ref().unwrap_or(&self.data)
    }
}
