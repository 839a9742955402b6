//! Addresses, and the packets that NICs exchange.

use std::fmt;

use super::{Time, Verb};
use crate::error::Status;
use crate::network::NicId;

/// An endpoint's name. It may name a NIC that does not exist.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub gid: [u8; 16],
    pub qpn: u16,
    /// Tells apart the endpoints that have had one QP number.
    pub qkey: u32,
}

impl Address {
    pub const LEN: usize = 32;

    pub fn new(nic: NicId, qpn: u16, qkey: u32) -> Self {
        Self { gid: nic.gid(), qpn, qkey }
    }

    pub fn nic(&self) -> Option<NicId> {
        NicId::of_gid(self.gid)
    }

    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let [gid @ .., q0, q1, _, _, k0, k1, k2, k3, _, _, _, _, _, _, _, _] = bytes;
        Self { gid, qpn: u16::from_ne_bytes([q0, q1]), qkey: u32::from_ne_bytes([k0, k1, k2, k3]) }
    }

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..16].copy_from_slice(&self.gid);
        bytes[16..18].copy_from_slice(&self.qpn.to_ne_bytes());
        bytes[20..24].copy_from_slice(&self.qkey.to_ne_bytes());
        bytes
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "fi_addr_efa://[{}]:{}:{}",
            std::net::Ipv6Addr::from(self.gid),
            self.qpn,
            self.qkey
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A piece of a send or a write, or the whole of a read.
    Work,
    /// On `efa`: asks the target's software whether the work may come.
    Request,
    /// Withdraws an operation that its initiator has given up.
    Cancel,
    /// On `efa`: answers a request, or is the handshake.
    Go,
    /// A piece of what a read asked for.
    Fetched,
    Ack(Status),
}

/// How an operation travels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// `efa-direct`.
    Direct,
    /// `efa`, by the NIC's own read or write.
    Device,
    /// `efa`, in one packet that the target's software handles.
    Eager,
    /// `efa`, after a request. The target's software handles the last packet.
    Long,
}

/// The header of a packet. It describes the whole operation, so that a target keeps little state.
#[derive(Clone, Copy)]
pub struct Header {
    pub kind: Kind,
    pub verb: Verb,
    pub route: Route,
    /// The initiator's number for the operation.
    pub op: u64,
    pub initiator: Address,
    pub target: Address,
    pub key: u64,
    pub address: u64,
    pub len: usize,
    /// Where this packet's payload belongs, within `len`.
    pub offset: usize,
    pub data: Option<u32>,
    pub tag: Option<u64>,
    /// With this packet every byte has come, and the target's CQ is told.
    pub completes: bool,
    /// This is the last packet, and the initiator awaits an answer.
    pub last: bool,
    /// The initiator's QP has unsolicited write receive.
    pub unsolicited: bool,
    /// The initiator's NIC gives up when no receive is posted.
    pub impatient: bool,
    /// `FI_DELIVERY_COMPLETE`.
    pub delivery: bool,
    /// On `efa`: a loopback that goes by shared memory and never crosses PCIe.
    pub bypasses_nic: bool,
    /// When the packet reaches the far end of the wire.
    pub arrives: Time,
}

impl Header {
    pub fn with(self, kind: Kind) -> Self {
        Self { kind, offset: 0, completes: true, last: true, ..self }
    }

    /// The initiator's NIC and the target's, if both exist.
    pub fn nics(&self) -> Option<[NicId; 2]> {
        Some([self.initiator.nic()?, self.target.nic()?])
    }

    pub fn is_emulated(&self) -> bool {
        matches!(self.route, Route::Eager | Route::Long)
    }
}
