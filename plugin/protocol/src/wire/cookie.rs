//! The 32 bits that a write's completion brings to its target.

use serde::{Deserialize, Serialize};

use super::numbers::Seq;

/// From the top: 2 bits that count the attempts at this stripe, 16 of the connection's index at the
/// target, the low 8 of the sequence number, 3 of stripe index, and 3 of stripe count less one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cookie(pub u32);

impl Cookie {
    /// How many connections can be named.
    pub const CONNECTIONS: usize = 1 << 16;
    /// How far a sequence number may be past the oldest unfinished one. It is well short of 256, so
    /// that a completion which the provider repeats fits nothing later.
    pub const SPAN: usize = 192;

    /// The highest attempt number, after which the numbers wrap to 0.
    pub const LAST_ATTEMPT: u8 = 3;

    /// The cookie of the first attempt at stripe 0 of `count` stripes, where `count` is 1 to 8.
    pub fn new(connection: usize, seq: Seq, count: u8) -> Self {
        let name = u32::from(connection as u16) << 8 | seq.0 & 0xff;
        Self(name << 6 | u32::from(count.wrapping_sub(1) & 7))
    }

    /// Turns a cookie from [`Self::new`] into the cookie of an `attempt` at stripe `index`.
    #[must_use]
    pub fn stripe(self, index: u8, attempt: u8) -> Self {
        Self(self.0 | u32::from(attempt) << 30 | u32::from(index & 7) << 3)
    }

    /// The index of the connection.
    pub fn connection(self) -> usize {
        usize::from((self.0 >> 14) as u16)
    }

    /// The sequence number, given that it is not before `first`.
    pub fn seq(self, first: Seq) -> Seq {
        first.plus(((self.0 >> 6) as u8).wrapping_sub(first.0 as u8).into())
    }

    /// Whether this is the first attempt at a message's only stripe.
    pub fn is_plain(self) -> bool {
        self.0 & (3 << 30 | 0x3f) == 0
    }

    /// Which stripe this is.
    pub fn index(self) -> u8 {
        (self.0 >> 3) as u8 & 7
    }

    /// How many stripes there are.
    pub fn count(self) -> u8 {
        (self.0 as u8 & 7) + 1
    }

    /// Which attempt this is, modulo 4.
    pub fn attempt(self) -> u8 {
        (self.0 >> 30) as u8
    }
}
