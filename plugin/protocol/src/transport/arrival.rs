//! Which stripes of a write have landed at its target, and which attempt at each one counts.

use std::collections::BTreeMap;

use crate::nic::Landing;
use crate::wire::{Cookie, Seq};

/// The stripes that have landed for one buffer or operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    /// Masks of stripes: those that have landed, and all that the write has.
    landed: u8,
    all: u8,
    /// Masks of rails: all that stripes have come by, and the one that stripe 0 came by.
    pub rails: u8,
    pub first_rail: u8,
    pub bytes: u32,
}

impl Arrival {
    /// A complete arrival of `bytes` that came without cookies.
    pub fn whole(bytes: u32) -> Self {
        Self { landed: 1, all: 1, bytes, ..Self::default() }
    }

    /// A complete arrival of one stripe, which came by `rail`.
    pub fn by(rail: u8, bytes: u32) -> Self {
        Self { rails: 1 << rail, first_rail: 1 << rail, ..Self::whole(bytes) }
    }

    pub fn has_begun(self) -> bool {
        self.landed != 0
    }

    pub fn is_whole(self) -> bool {
        self.has_begun() && self.landed == self.all
    }

    pub fn lacks(self, cookie: Cookie) -> bool {
        self.landed >> cookie.index() & 1 == 0
    }

    /// Adds a stripe. Returns false for a repeat, or if its index or stripe count does not fit.
    #[inline]
    pub fn add(&mut self, Landing { rail, cookie, len, .. }: Landing) -> bool {
        let (bit, all) = (1 << cookie.index(), u8::MAX >> (8 - cookie.count()));
        let is_new = all & bit & !self.landed != 0 && (self.all == all || !self.has_begun());
        if is_new {
            (self.landed, self.all) = (self.landed | bit, all);
            self.bytes = self.bytes.saturating_add(len);
            self.rails |= 1 << rail;
            if cookie.index() == 0 {
                self.first_rail = 1 << rail;
            }
        }
        is_new
    }
}

/// Which attempt counts for each stripe of one write, in two bits each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempts(u16);

impl Attempts {
    pub fn of(self, index: u8) -> u8 {
        (self.0 >> (2 * (index & 7))) as u8 & 3
    }

    /// Stops counting the attempt that `cookie` names, in favour of the next. A repeat does nothing.
    pub fn disown(&mut self, cookie: Cookie) {
        let (index, attempt) = (cookie.index(), cookie.attempt());
        if self.of(index) == attempt {
            self.0 ^= u16::from(attempt ^ (attempt + 1) & 3) << (2 * index);
        }
    }
}

/// The [`Attempts`] of one direction of a connection, by the 8 bits of sequence number in a cookie.
///
/// A stripe that has been reported missing must stay so until it is written again. Otherwise a late
/// completion of the old write would give the buffer back, with the new write still to land. Entries
/// outlast their writes, so that such a completion fits nothing when the number comes round again.
/// Both ends keep the same log.
#[derive(Debug, Default)]
pub struct AttemptLog(BTreeMap<u8, Attempts>);

impl AttemptLog {
    #[inline]
    pub fn get(&self, seq: Seq) -> Attempts {
        if self.is_empty() {
            Attempts(0)
        } else {
            self.0.get(&(seq.0 as u8)).copied().unwrap_or_default()
        }
    }

    pub fn disown(&mut self, seq: Seq, cookie: Cookie) {
        self.0.entry(seq.0 as u8).or_default().disown(cookie);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
