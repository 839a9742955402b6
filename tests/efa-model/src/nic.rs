//! How a NIC is named, and the sizes that are the same on every EFA device.

/// The largest send that the NIC takes, in bytes.
pub const MTU: usize = 8928;
/// The largest read or write that the NIC takes, in bytes.
pub const MAX_RMA: usize = 1 << 30;
/// The largest send that is copied into its work request, in bytes.
pub const INLINE: usize = 32;
/// The most bytes that are copied into a wide work request, which can hold a write as well as a
/// send.
pub const WIDE_INLINE: usize = 80;
/// The most work requests that one doorbell may ring for, in units of 64 bytes.
pub const MAX_BATCH: usize = 16;
/// The largest value of a counter, after which it wraps.
pub const MAX_COUNT: u64 = (1 << 31) - 1;
/// The unit inside which a NIC may promise order, in bytes.
pub const BLOCK: usize = 128;

/// How many hosts a network can have.
pub const MAX_HOSTS: usize = 256;
/// How many NICs a host can have.
pub const MAX_NICS: usize = 32;

const GID_PREFIX: [u8; 14] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x0e, 0xfa, 0, 0xff, 0xfe, 0];

/// One NIC of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NicId {
    /// The host, as `EFA_SIM_HOST` numbers it.
    pub host: u8,
    /// The NIC's place in the profile.
    pub index: u8,
}

impl NicId {
    /// # Panics
    /// If no network can have such a NIC.
    pub fn new(host: usize, index: usize) -> Self {
        assert!(host < MAX_HOSTS && index < MAX_NICS, "there is no NIC {index} on host {host}");
        Self { host: host as u8, index: index as u8 }
    }

    /// The NIC's address on the network.
    pub fn gid(self) -> [u8; 16] {
        let mut gid = [0; 16];
        gid[..14].copy_from_slice(&GID_PREFIX);
        gid[14..].copy_from_slice(&[self.host, self.index]);
        gid
    }

    /// The NIC that has this address, if any can.
    pub fn of_gid(gid: [u8; 16]) -> Option<Self> {
        let [prefix @ .., host, index] = gid;
        (prefix == GID_PREFIX && usize::from(index) < MAX_NICS).then_some(Self { host, index })
    }
}

/// What a work request asks of a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// A message, which takes a receive at its target.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
}
