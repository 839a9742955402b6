//! The numbers that name connections and count what passes on them.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Names a connection or a listener at its own endpoint: 24 bits of index, and above them a 32-bit
/// secret that a frame must match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Link(u64);

impl Link {
    /// Keeps the low 24 bits of `index`.
    pub fn new(index: usize, secret: u32) -> Self {
        Self(u64::from(secret) << 24 | index as u64 & 0xff_ffff)
    }

    /// The index in the endpoint's table of comms, listeners or ranks.
    pub fn index(self) -> usize {
        self.0 as usize & 0xff_ffff
    }

    /// The link with the same secret and another index.
    #[must_use]
    pub fn with_index(self, index: usize) -> Self {
        Self::new(index, self.first_seq().0)
    }

    /// The first sequence number of the connection whose sender has this link. A random start makes
    /// a stale number unlikely to match, and makes wrapping an everyday event.
    pub fn first_seq(self) -> Seq {
        Seq((self.0 >> 24) as u32)
    }

    /// The start of a frame of this `kind` for this link.
    pub(super) fn lead(self, kind: u8) -> U64 {
        U64::new(self.0 << 8 | u64::from(kind))
    }

    pub(super) fn from_lead(lead: U64) -> Self {
        Self(lead.get() >> 8)
    }
}

/// A sequence number, which wraps.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(transparent)]
pub struct Seq(pub u32);

impl Seq {
    /// The value `n` steps on.
    #[must_use]
    pub fn plus(self, n: usize) -> Self {
        Self(self.0.wrapping_add(n as u32))
    }

    /// How many steps this is after `earlier`, or `None` if it is before.
    pub fn since(self, earlier: Self) -> Option<usize> {
        usize::try_from(self.0.wrapping_sub(earlier.0) as i32).ok()
    }

    /// Whether this comes before `other`.
    pub fn is_before(self, other: Self) -> bool {
        self.since(other).is_none()
    }

    /// Steps on by one.
    pub fn increment(&mut self) {
        *self = self.plus(1);
    }
}
