//! What `listen` gives NCCL to carry to the sender.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::introduction::{Address, Contact};
use super::numbers::Link;

/// The version of all wire formats. It is byte 4 of a handle in every release, and no endpoint sends
/// anything before it has seen its own version there.
pub const VERSION: u8 = 2;
const MAGIC: [u8; 4] = *b"WEFT";

/// How to reach a listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    /// Equal on endpoints whose providers understand each other.
    pub fabric: u32,
    /// The listener's endpoint.
    pub contact: Contact,
    /// The listener.
    pub listener: Link,
}

/// Why some bytes are not a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum HandleError {
    #[error("the handle is not from Weft; set NCCL_NET_PLUGIN=weft on every rank")]
    Foreign,
    #[error(
        "the peer speaks wire version {0} and this host version {VERSION}; install one release of Weft on all hosts"
    )]
    Version(u8),
    #[error("the handle is damaged")]
    Damaged,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    magic: [u8; 4],
    version: u8,
    fabric: U32,
    endpoint: U64,
    listener: [u8; 7],
    first_len: u8,
    first: [u8; Address::MAX_BYTES],
    /// 0 if there is none. EFA's addresses have 32 bytes, and one that does not fit is left out.
    second_len: u8,
    second: [u8; 38],
}

impl Handle {
    /// NCCL's `NCCL_NET_HANDLE_MAXSIZE`.
    pub const BYTES: usize = 128;

    /// The bytes for NCCL.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let [_, listener @ ..] = self.listener.lead(0).to_bytes();
        let mut layout = Layout {
            magic: MAGIC,
            version: VERSION,
            fabric: self.fabric.into(),
            endpoint: self.contact.endpoint.into(),
            listener,
            ..Layout::new_zeroed()
        };
        let fill = |place: &mut [u8], address: &Address| {
            let bytes = address.as_bytes();
            place.get_mut(..bytes.len())?.copy_from_slice(bytes);
            Some(bytes.len() as u8)
        };
        let Contact { first, second, .. } = &self.contact;
        layout.first_len = fill(&mut layout.first, first).unwrap_or(0);
        layout.second_len =
            second.as_ref().and_then(|it| fill(&mut layout.second, it)).unwrap_or(0);
        transmute!(layout)
    }

    /// Reads what [`Self::encode`] wrote.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<Self, HandleError> {
        let layout: Layout = transmute!(*bytes);
        if layout.magic != MAGIC {
            return Err(HandleError::Foreign);
        }
        if layout.version != VERSION {
            return Err(HandleError::Version(layout.version));
        }
        let address = |bytes: &[u8], len: u8| bytes.get(..len.into()).and_then(Address::new);
        let contact = Contact {
            endpoint: layout.endpoint.get(),
            first: address(&layout.first, layout.first_len).ok_or(HandleError::Damaged)?,
            second: address(&layout.second, layout.second_len),
        };
        let [a, b, c, d, e, f, g] = layout.listener;
        let listener = Link::from_lead(U64::from_bytes([0, a, b, c, d, e, f, g]));
        Ok(Self { fabric: layout.fabric.get(), contact, listener })
    }
}
