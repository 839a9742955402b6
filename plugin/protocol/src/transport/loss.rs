//! Noticing that something which a peer has sent will never come.
//!
//! On tcp an operation completes once the sender's kernel has it, and libfabric replaces a broken
//! connection without a word. So an end that waits in silence asks its peer for a count of what has
//! completed there. All of that is in the peer's kernel, and comes even if the peer is stopped. What
//! does not come is lost.
//!
//! The `efa` fabric can drop a message at its target, after it has completed at its sender. So a
//! receive comm compares its sender's count on EFA too.

use crate::wire::Seq;

#[derive(Debug, Default)]
pub struct LossDetector {
    /// The peer's count, until that many have arrived.
    expected: Option<Seq>,
    /// Whether that count only stands for a welcome or a `Close` that has not come.
    pub has_missed_frame: bool,
    shortfall: Streak,
    silence: Streak,
}

/// For how many watches a count has stood still.
#[derive(Debug, Default)]
pub struct Streak {
    count: Option<Seq>,
    watches: u32,
}

impl Streak {
    /// Notes the `count` at this watch, and returns the streak's length. `None` ends the streak.
    pub fn watch(&mut self, count: Option<Seq>) -> u32 {
        let stands = std::mem::replace(&mut self.count, count) == count && count.is_some();
        self.watches = if stands { self.watches.saturating_add(1) } else { 0 };
        self.watches
    }
}

impl LossDetector {
    /// The peer has answered, perhaps with a count of what it has `sent`.
    pub fn on_answer(&mut self, sent: Option<Seq>) {
        (self.expected, self.silence.watches) = (sent.or(self.expected), 0);
    }

    /// Whether to ask at this watch, given the count whose change is `awaited`, if any.
    ///
    /// A request or its answer can be lost too. So requests are repeated, but after twice as long
    /// each time, so that they do not pile up for a stopped peer.
    pub fn should_ask(&mut self, awaited: Option<Seq>, interval: u32) -> bool {
        let watches = self.silence.watch(awaited);
        watches.is_multiple_of(interval) && (watches / interval).is_power_of_two()
    }

    /// For how many watches `arrived` has stood still short of the peer's count.
    pub fn shortfall(&mut self, arrived: Seq) -> u32 {
        self.expected.take_if(|expected| !arrived.is_before(*expected));
        self.has_missed_frame &= self.expected.is_some();
        self.shortfall.watch(self.expected.map(|_| arrived))
    }
}
