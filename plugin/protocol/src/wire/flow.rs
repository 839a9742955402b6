//! The three frames of the data path. Their wire format is their layout in memory.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, transmute};

use super::numbers::{Link, Seq};
use crate::limits::MAX_RAILS;

const _: () = assert!(cfg!(target_endian = "little"));
// EFA carries 32 bytes in the work request itself, which saves the NIC a read of host memory.
const _: () = assert!(size_of::<(U64, Grant)>() == 32);

/// The upper four bits of a grant's kind say how many keys follow the grant.
const GRANT: u8 = 1;
const EAGER: u8 = 2;
const DELIVER: u8 = 3;

/// A frame of the data path. A message's `len` bytes follow its frame, and end the packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Flow<'a> {
    /// A grant and its keys. If it has none, the keys of the previous grant apply.
    Grant(Grant, &'a [U64]),
    Eager(Eager),
    Deliver(Deliver),
}

/// The receiver offers buffer number `seq` for the next message with this `tag`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Grant {
    pub seq: Seq,
    pub tag: i32,
    pub address: u64,
    pub capacity: u32,
    /// The credits for eager messages that come with this grant.
    pub credits: u8,
    /// Whether the buffer is host memory, which a [`Deliver`] can fill.
    pub on_host: bool,
    /// Whether the buffer is the last of its receive.
    pub ends_group: bool,
    /// Whether the writes carry cookies. If not, a [`Written`](super::Control::Written) follows them.
    pub takes_cookies: bool,
}

/// Eager message number `seq`, sent when the next grant expected was `seen`. It belongs in the first
/// buffer from there on that has its `tag` and no earlier eager message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Eager {
    pub seq: Seq,
    pub seen: Seq,
    pub tag: i32,
    pub len: u32,
}

/// The message for granted buffer number `seq`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Deliver {
    pub seq: Seq,
    pub len: u32,
}

/// A frame as it lies in a packet: its kind and its link, and its body.
#[derive(TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct Frame<T>(U64, T);

impl<'a> Flow<'a> {
    /// The frame of an eager message for the connection `to`.
    pub fn eager_bytes(to: Link, eager: Eager) -> [u8; 24] {
        transmute!(Frame(to.lead(EAGER), eager))
    }
    /// Appends this frame, for the connection `to`, to `out`.
    #[inline(always)]
    pub fn encode(self, to: Link, out: &mut Vec<u8>) {
        match self {
            Self::Grant(grant, keys) => {
                out.extend_from_slice(
                    Frame(to.lead(GRANT | (keys.len() as u8) << 4), grant).as_bytes(),
                );
                if !keys.is_empty() {
                    out.extend_from_slice(keys.as_bytes());
                }
            }
            Self::Eager(eager) => out.extend_from_slice(&Self::eager_bytes(to, eager)),
            Self::Deliver(it) => out.extend_from_slice(Frame(to.lead(DELIVER), it).as_bytes()),
        }
    }

    /// A fast path of [`Self::decode`] for the commonest frame, a grant with no keys.
    #[inline]
    pub fn decode_grant(bytes: &[u8]) -> Option<(Link, Grant, &[u8])> {
        let (&Frame(lead, grant), rest) = Frame::try_ref_from_prefix(bytes).ok()?;
        (bytes[0] == GRANT).then_some((Link::from_lead(lead), grant, rest))
    }

    /// Decodes the first frame of `bytes`, if it is a well-formed `Flow`. Returns the link that it
    /// is for, the frame, and the bytes that follow it.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Option<(Link, Self, &'a [u8])> {
        let (lead, body) = U64::read_from_prefix(bytes).ok()?;
        let to = Link::from_lead(lead);
        // A message must fill the rest of its packet exactly.
        let message = |flow, len, rest: &'a [u8]| (len == rest.len()).then_some((to, flow, rest));
        match (bytes[0] & 0xf, usize::from(bytes[0] >> 4)) {
            (GRANT, count @ ..=MAX_RAILS) => {
                let (&Frame(_, grant), rest) = Frame::try_ref_from_prefix(bytes).ok()?;
                let (keys, rest) = <[U64]>::ref_from_prefix_with_elems(rest, count).ok()?;
                Some((to, Self::Grant(grant, keys), rest))
            }
            (EAGER, 0) => {
                let (eager, rest) = Eager::read_from_prefix(body).ok()?;
                message(Self::Eager(eager), eager.len as usize, rest)
            }
            (DELIVER, 0) => {
                let (deliver, rest) = Deliver::read_from_prefix(body).ok()?;
                message(Self::Deliver(deliver), deliver.len as usize, rest)
            }
            _ => None,
        }
    }
}
