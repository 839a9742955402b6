//! How a group fails and closes, and which ranks it keeps an eye on.
//!
//! A kernel that waits for a signal makes no call, so no rank can tell whom it depends on. Each
//! therefore watches the next, and a failure spreads from there.

use std::time::Instant;

use super::Group;
use crate::paths::WATCH_INTERVAL;
use crate::{Failure, Nic};

impl Group {
    /// Starts to close: what is queued still goes, and the ranks that we have met are told.
    pub fn leave(&mut self) {
        self.leaving = true;
        for rank in 0..self.members.len() {
            // One that we have only written to owes us an acknowledgement too.
            let member = &self.members[rank];
            if member.met || member.outbound.in_flight() > 0 {
                self.activate(rank);
            }
        }
    }

    /// Fails the group, and tells the others. The rails are about to be closed.
    pub fn abort(&mut self) {
        self.fail(Failure::Aborted);
    }

    /// Whether every packet has been sent and has completed.
    pub fn is_silent(&self) -> bool {
        self.packets_in_flight == 0
            && !self.active.iter().any(|&rank| self.has_something_to_say(rank))
    }

    /// Whether closing the rails now would keep nothing from any rank.
    pub fn is_drained(&self) -> bool {
        let is_served = |member: &super::Member| {
            member.left
                || member.gone
                || (member.outbound.is_idle() && member.outbound.in_flight() == 0)
        };
        self.is_silent() && (self.failure.is_some() || self.members.iter().all(is_served))
    }

    /// The news goes to the neighbours, which pass it on, and so reaches every rank.
    pub(super) fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.failure = Some(failure);
            self.members.iter_mut().for_each(super::Member::drop_items);
            self.neighbours().for_each(|rank| self.activate(rank));
        }
    }

    /// A packet could not reach `rank`. That is no failure if either of us is closing.
    pub(super) fn lose(&mut self, rank: usize, cause: Failure) {
        let member = &mut self.members[rank];
        member.gone = true;
        if !member.left && !self.leaving {
            self.fail(self.blame(rank, cause));
        }
    }

    pub(super) fn expect_present(&self, rank: usize) -> Result<(), Failure> {
        let member = &self.members[rank];
        if member.left || member.gone { Err(self.blame(rank, Failure::PeerClosed)) } else { Ok(()) }
    }

    pub(super) fn watch(&mut self, nic: &mut impl Nic, now: Instant) {
        self.next_watch = now + WATCH_INTERVAL.min(self.config.connect_timeout);
        if self.failure.is_some() {
            return;
        }
        let (awaited, next) = (self.awaited_rank(), (self.rank + 1) % self.members.len());
        if self.depth == 0 && now >= self.gathering_since + self.config.connect_timeout {
            return self.fail(self.blame(
                awaited.unwrap_or(self.rank),
                Failure::TimedOut(self.config.connect_timeout),
            ));
        }
        for rank in 0..self.members.len() {
            let member = &self.members[rank];
            let needed = awaited == Some(rank)
                || (rank == next && rank != self.rank)
                || member.listed
                || member.paths.packets_in_flight > 0;
            // Before the introductions tcp has no pulse, and nothing to say of a probe.
            let waiting = needed && (self.depth > 0 || !self.config.connects);
            if waiting && !self.pair_now(nic, rank) {
                continue;
            }
            let member = &mut self.members[rank];
            if !member.left
                && !member.gone
                && let Err(error) = member.paths.watch(nic, waiting, now, self.config.peer_timeout)
            {
                self.lose(rank, error.into());
            }
            if self.is_lossy() && self.depth > 0 && !self.leaving {
                self.watch_for_loss(rank, needed);
            }
        }
    }
}
