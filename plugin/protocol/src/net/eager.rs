//! A receive comm's credits, and the eager messages that wait in bounce buffers.

use crate::limits::MAX_CREDITS;
use crate::transport::Budget;
use crate::wire::{Eager, Seq};

/// An eager message in a bounce buffer.
#[derive(Clone, Copy, Debug)]
pub struct Stashed {
    pub eager: Eager,

    pub bounce: u16,
}

#[derive(Debug)]
pub struct EagerQueue {
    /// Credits that the sender has, or that are on their way there or back.
    credits: usize,
    next: Seq,
    /// Messages that cannot be matched yet, since an earlier one is missing.
    early: Vec<Stashed>,
    /// Messages, in order, that wait for a buffer with their tag.
    unmatched: Vec<Stashed>,
}

impl EagerQueue {
    pub fn new(first: Seq) -> Self {
        Self { credits: 0, next: first, early: Vec::new(), unmatched: Vec::new() }
    }

    /// Borrows credits up to this comm's limit, and returns how many it got.
    pub fn top_up(&mut self, budget: &mut Budget) -> u8 {
        let held = self.credits + self.early.len() + self.unmatched.len();
        let lent = budget.lend_credits(usize::from(MAX_CREDITS).saturating_sub(held));
        self.credits += lent;
        lent as u8
    }

    /// Whether message `seq` has come before.
    pub fn has_seen(&self, seq: Seq) -> bool {
        seq.is_before(self.next) || self.early.iter().any(|early| early.eager.seq == seq)
    }

    /// Returns false if the sender had no credit to spend.
    pub fn spend_credit(&mut self) -> bool {
        self.credits.checked_sub(1).map(|left| self.credits = left).is_some()
    }

    /// Whether message `seq` is the next in order, with none stashed behind it.
    pub fn is_alone_and_next(&self, seq: Seq) -> bool {
        seq == self.next && self.early.is_empty()
    }

    /// The next message has gone straight into its buffer.
    pub fn skip(&mut self) {
        self.next.increment();
    }

    pub fn stash(&mut self, stashed: Stashed) {
        self.early.push(stashed);
    }

    /// The next message in order, if it is stashed.
    pub fn take_next(&mut self) -> Option<Stashed> {
        let place = self.early.iter().position(|early| early.eager.seq == self.next)?;
        self.next.increment();
        Some(self.early.swap_remove(place))
    }

    pub fn keep_unmatched(&mut self, stashed: Stashed) {
        self.unmatched.push(stashed);
    }

    /// The message for a buffer that is being posted with this `tag`.
    #[inline]
    pub fn take_unmatched(&mut self, tag: i32) -> Option<Stashed> {
        let place = self.unmatched.iter().position(|stashed| stashed.eager.tag == tag)?;
        Some(self.unmatched.remove(place))
    }

    /// Returns its credits and bounce buffers to the `budget`.
    pub fn release(self, budget: &mut Budget) {
        budget.return_credits(self.credits);
        self.early.iter().chain(&self.unmatched).for_each(|it| budget.free_bounce(it.bounce));
    }
}
