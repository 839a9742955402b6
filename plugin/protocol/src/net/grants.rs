//! How a sender matches its messages with the receiver's buffers.
//!
//! Messages with one tag fill that tag's buffers in order. Grants arrive in any order, and take
//! effect in the order in which they were sent. An eager message leaves a *debt*, which uses up the
//! next grant that has its tag.

use zerocopy::little_endian::U64;

use super::comm::WINDOW;
use crate::limits::MAX_CREDITS;
use crate::ring::Ring;
use crate::transport::Keys;
use crate::wire::{Grant, Seq};

/// The most eager messages whose grants are still to come.
const MAX_DEBTS: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    is_used: bool,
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
    /// The grants that have taken effect, from the first unused one, and the keys of the latest.
    ring: Ring<Entry>,
    keys: Keys,
    /// The grants that have overtaken an earlier one, with their keys if they have any.
    early: Vec<(Grant, Option<Keys>)>,
    /// The tag of each debt. Their order does not matter, since equal tags cannot be told apart.
    debts: Vec<i32>,
    credits: u8,
    next_eager: Seq,
    /// Whether the last buffer that was granted is in host memory, as the next will probably be.
    pub was_on_host: bool,
}

impl Grants {
    pub fn new(first: Seq) -> Self {
        let (keys, early, debts, credits) = Default::default();
        Self {
            ring: Ring::new(first),
            keys,
            early,
            debts,
            credits,
            next_eager: first,
            was_on_host: true,
        }
    }

    /// The number of the first grant that has not taken effect.
    pub fn seen(&self) -> Seq {
        self.ring.end()
    }

    pub fn is_empty(&self) -> bool {
        self.ring.len() == 0
    }

    pub fn has_credit(&self) -> bool {
        self.credits > 0 && self.debts.len() < MAX_DEBTS
    }

    pub fn add_credits(&mut self, credits: u8) {
        self.credits = self.credits.saturating_add(credits).min(MAX_CREDITS);
    }

    /// Returns false for a grant that is a repeat, or is outside the receiver's window.
    #[inline(always)]
    pub fn on_grant(&mut self, grant: Grant, keys: &[U64]) -> bool {
        let is_next = grant.seq == self.seen() && self.ring.len() < WINDOW;
        if !(is_next && keys.is_empty() && self.early.is_empty()) {
            return self.sort_in(grant, keys);
        }
        self.admit(grant);
        true
    }

    #[inline(never)]
    fn sort_in(&mut self, grant: Grant, keys: &[U64]) -> bool {
        // Eager messages can move the receiver's window past grants that are still on their way.
        let unseen = self.ring.len()..WINDOW + MAX_DEBTS;
        let is_due = grant.seq.since(self.ring.first()).is_some_and(|it| unseen.contains(&it));
        if !is_due || self.early.iter().any(|(early, _)| early.seq == grant.seq) {
            return false;
        }
        let all = std::array::from_fn(|rail| keys.get(rail).map_or(0, |key| key.get()));
        self.early.push((grant, (!keys.is_empty()).then_some(all)));
        while let Some(place) = self.early.iter().position(|(it, _)| it.seq == self.seen()) {
            let (grant, keys) = self.early.swap_remove(place);
            self.keys = keys.unwrap_or(self.keys);
            self.admit(grant);
        }
        true
    }

    /// The next grant in the receiver's order takes effect.
    #[inline(always)]
    fn admit(&mut self, grant: Grant) {
        let entry = self.ring.push();
        (entry.is_used, entry.grant) = (false, grant);
        (entry.keys, self.was_on_host) = (self.keys, grant.on_host);
        if grant.credits > 0 {
            self.add_credits(grant.credits);
        }
        if let Some(debt) = self.debts.iter().position(|&tag| tag == grant.tag) {
            self.debts.swap_remove(debt);
            self.spend_grant(grant.seq);
        }
    }

    /// A message whose tag is only in a later receive than the oldest must wait, as NCCL expects.
    #[inline]
    pub fn find(&self, tag: i32) -> Match<'_> {
        let mut in_oldest = true;
        for (_, Entry { is_used, grant, keys }) in self.ring.iter() {
            if grant.tag == tag && !is_used {
                return if in_oldest { Match::Buffer(grant, keys) } else { Match::Wait };
            }
            in_oldest &= !grant.ends_group;
        }
        if self.has_credit() { Match::Credit(self.next_eager) } else { Match::Wait }
    }

    #[inline]
    pub fn spend_grant(&mut self, seq: Seq) {
        if seq == self.ring.first() {
            self.ring.pop();
            self.ring.retire(|_, entry| entry.is_used);
        } else if let Some(entry) = self.ring.get_mut(seq) {
            entry.is_used = true;
        }
    }

    pub fn spend_credit(&mut self, tag: i32) {
        self.credits -= 1;
        self.debts.push(tag);
        self.next_eager.increment();
    }
}
