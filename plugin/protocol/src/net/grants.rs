//! How a sender matches its messages with the receiver's buffers.
//!
//! Messages with one tag fill that tag's buffers in order. Grants arrive in any order, each into its
//! own place in a ring, and take effect in the receiver's order. An eager message leaves a *debt*,
//! which uses up the next grant that has its tag.

use zerocopy::little_endian::U64;

use super::comm::WINDOW;
use crate::limits::MAX_CREDITS;
use crate::ring::Ring;
use crate::transport::Keys;
use crate::wire::{Grant, Seq};

/// The most eager messages whose grants are still to come.
const MAX_DEBTS: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Missing,
    /// It has come before an earlier one, and has keys of its own or not.
    Early(bool),
    Unused,
    Used,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    stage: Stage,
    grant: Grant,
    keys: Keys,
}

/// Where the next message with some tag can go.
#[derive(Debug)]
pub enum Match<'a> {
    Buffer(&'a Grant, &'a Keys),
    /// No buffer is known, but there is credit for the eager message with this number.
    Credit(Seq),
    Wait,
}

#[derive(Debug)]
pub struct Grants {
    ring: Ring<Entry>,
    /// The number of the first grant that has not taken effect, and the keys of the one before it.
    seen: Seq,
    keys: Keys,
    /// The tags owed. Their order does not matter, since equal ones cannot be told apart.
    debts: Vec<i32>,
    credits: u8,
    next_eager: Seq,
}

impl Grants {
    pub fn new(first: Seq) -> Self {
        let (keys, debts, credits) = Default::default();
        Self { ring: Ring::new(first), seen: first, keys, debts, credits, next_eager: first }
    }

    pub fn seen(&self) -> Seq {
        self.seen
    }

    pub fn add_credits(&mut self, credits: u8) {
        self.credits = self.credits.saturating_add(credits).min(MAX_CREDITS);
    }

    /// Returns false for a grant that has come before, or that no true receiver could have sent.
    #[inline(always)]
    pub fn on_grant(&mut self, grant: Grant, keys: &[U64]) -> bool {
        // Eager messages can move the receiver's window past grants that are still on their way.
        let entry = self.ring.reach(grant.seq, WINDOW + MAX_DEBTS);
        let Some(entry) = entry.filter(|entry| entry.stage == Stage::Missing) else { return false };
        (entry.stage, entry.grant) = (Stage::Early(!keys.is_empty()), grant);
        entry.keys.iter_mut().zip(keys).for_each(|(place, key)| *place = key.get());

        while let Some(entry) = self.ring.get_mut(self.seen)
            && let Stage::Early(has_keys) = entry.stage
        {
            self.keys = if has_keys { entry.keys } else { self.keys };
            let debt = self.debts.iter().position(|&tag| tag == entry.grant.tag);
            let paid = debt.map(|debt| self.debts.swap_remove(debt));
            (entry.keys, entry.stage) = (self.keys, paid.map_or(Stage::Unused, |_| Stage::Used));
            let credits = entry.grant.credits;
            self.add_credits(credits);
            self.seen.increment();
        }
        self.ring.retire(|_, entry| entry.stage == Stage::Used);
        true
    }

    /// A message whose tag is only in a later receive than the oldest must wait, as NCCL expects.
    #[inline(always)]
    pub fn find(&self, tag: i32) -> Match<'_> {
        let mut in_oldest = true;
        let in_effect = self.ring.iter().take_while(|it| it.0 != self.seen);
        for (_, Entry { stage, grant, keys }) in in_effect {
            if grant.tag == tag && *stage == Stage::Unused {
                return if in_oldest { Match::Buffer(grant, keys) } else { Match::Wait };
            }
            in_oldest &= !grant.ends_group;
        }
        let has_credit = self.credits > 0 && self.debts.len() < MAX_DEBTS;
        if has_credit { Match::Credit(self.next_eager) } else { Match::Wait }
    }

    #[inline(always)]
    pub fn spend_grant(&mut self, seq: Seq) {
        if let Some(entry) = self.ring.get_mut(seq) {
            entry.stage = Stage::Used;
        }
        self.ring.retire(|_, entry| entry.stage == Stage::Used);
    }

    pub fn spend_credit(&mut self, tag: i32) {
        self.credits -= 1;
        self.debts.push(tag);
        self.next_eager.increment();
    }
}
