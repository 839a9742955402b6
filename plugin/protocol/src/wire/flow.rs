//! The three frames that messages involve. They own nothing, and so are cheap to read.

use zerocopy::little_endian::{I32, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::numbers::{Link, Seq};
use crate::limits::MAX_RAILS;

/// A frame that moves a message along. A message's `len` bytes follow it, and end the packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Flow<'a> {
    /// The receiver offers buffer number `seq`. With no `keys`, those of the buffer before it hold.
    Grant { seq: Seq, grant: Grant, keys: &'a [U64] },
    /// Eager message number `seq`, sent when the next grant expected was `seen`. It belongs in the
    /// first buffer from there on that has its tag and no earlier eager message.
    Eager { seq: Seq, seen: Seq, tag: i32, len: u16 },
    /// The message for granted buffer number `seq`.
    Deliver { seq: Seq, len: u16 },
}

/// A buffer on offer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// The tag of the message that it awaits.
    pub tag: i32,
    /// Its size in bytes.
    pub capacity: u32,
    /// Its address, for a write.
    pub address: u64,
    /// The credits for eager messages that come with it.
    pub credits: u8,
    /// Whether it is host memory, which a [`Flow::Deliver`] can fill.
    pub on_host: bool,
    /// Whether it is the last buffer of its receive.
    pub ends_group: bool,
    /// Whether writes to it carry cookies. If not, a [`Written`](super::Control::Written) follows them.
    pub takes_cookies: bool,
}

const GRANT: u8 = 1;
const EAGER: u8 = 2;
const DELIVER: u8 = 3;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct GrantLayout {
    lead: U64,
    seq: U32,
    tag: I32,
    capacity: U32,
    address: U64,
    credits: u8,
    on_host: u8,
    /// Bit 0 is `ends_group`, and bit 1 is `takes_cookies`.
    flags: u8,
    /// How many keys follow.
    keys: u8,
}

// EFA carries 32 bytes in the work request itself, which saves the NIC a read of host memory.
const _: () = assert!(size_of::<GrantLayout>() == 32);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EagerLayout {
    lead: U64,
    seq: U32,
    seen: U32,
    tag: I32,
    len: U16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct DeliverLayout {
    lead: U64,
    seq: U32,
    len: U16,
}

impl<'a> Flow<'a> {
    /// Appends this frame, for the connection `to`, to `out`.
    #[inline(always)]
    pub fn encode(self, to: Link, out: &mut Vec<u8>) {
        match self {
            Self::Grant { seq, grant, keys } => {
                let layout = GrantLayout {
                    lead: to.lead(GRANT),
                    seq: seq.0.into(),
                    tag: grant.tag.into(),
                    capacity: grant.capacity.into(),
                    address: grant.address.into(),
                    credits: grant.credits,
                    on_host: grant.on_host.into(),
                    flags: u8::from(grant.ends_group) | u8::from(grant.takes_cookies) << 1,
                    keys: keys.len() as u8,
                };
                out.extend_from_slice(layout.as_bytes());
                if !keys.is_empty() {
                    out.extend_from_slice(keys.as_bytes());
                }
            }
            Self::Eager { seq, seen, tag, len } => {
                let (lead, seq, seen) = (to.lead(EAGER), seq.0.into(), seen.0.into());
                let layout = EagerLayout { lead, seq, seen, tag: tag.into(), len: len.into() };
                out.extend_from_slice(layout.as_bytes());
            }
            Self::Deliver { seq, len } => {
                let (lead, seq, len) = (to.lead(DELIVER), seq.0.into(), len.into());
                out.extend_from_slice(DeliverLayout { lead, seq, len }.as_bytes());
            }
        }
    }

    /// The first frame of `bytes`, if it is one of these and is well formed: the connection that it
    /// is for, the frame, and the bytes that follow it.
    #[inline(always)]
    pub fn decode(bytes: &'a [u8]) -> Option<(Link, Self, &'a [u8])> {
        // A packet that has been cut short or lengthened has no message.
        let checked = |len: U16, rest: &[u8]| (usize::from(len) == rest.len()).then(|| len.get());
        let (lead, flow, rest) = match *bytes.first()? {
            GRANT => {
                let (layout, rest) = GrantLayout::read_from_prefix(bytes).ok()?;
                let count = Some(usize::from(layout.keys)).filter(|&count| count <= MAX_RAILS)?;
                let (keys, rest) = <[U64]>::ref_from_prefix_with_elems(rest, count).ok()?;
                let grant = Grant {
                    tag: layout.tag.get(),
                    capacity: layout.capacity.get(),
                    address: layout.address.get(),
                    credits: layout.credits,
                    on_host: layout.on_host != 0,
                    ends_group: layout.flags & 1 != 0,
                    takes_cookies: layout.flags & 2 != 0,
                };
                (layout.lead, Self::Grant { seq: Seq(layout.seq.get()), grant, keys }, rest)
            }
            EAGER => {
                let (it, rest) = EagerLayout::read_from_prefix(bytes).ok()?;
                let (seq, seen, tag) = (Seq(it.seq.get()), Seq(it.seen.get()), it.tag.get());
                (it.lead, Self::Eager { seq, seen, tag, len: checked(it.len, rest)? }, rest)
            }
            DELIVER => {
                let (it, rest) = DeliverLayout::read_from_prefix(bytes).ok()?;
                let (seq, len) = (Seq(it.seq.get()), checked(it.len, rest)?);
                (it.lead, Self::Deliver { seq, len }, rest)
            }
            _ => return None,
        };
        Some((Link::from_lead(lead), flow, rest))
    }
}
