//! What runs on a GIN comm's port.

use std::time::Instant;

use weft_protocol::gin::Group;
use weft_protocol::{NicError, ReportSlice};
use weft_status::Kind;

use super::memory::Copier;
use crate::port::Machine;
use crate::rails::Rails;

/// Looks for a failure that the group cannot see. Its argument is the group's own failure, if any.
pub(crate) type Lookout = Box<dyn FnMut(Option<String>) -> Option<NicError> + Send>;

pub(super) struct Rank {
    pub group: Group,
    pub copier: Copier,
    pub lookout: Option<Lookout>,
    /// How many tests since the last tick have found their request unfinished.
    pub tests: u8,
    /// How many puts may share a doorbell, and how many are waiting for one.
    batch: usize,
    waiting: usize,
}

impl Rank {
    pub fn new(group: Group, batch: usize) -> Self {
        Self { group, copier: Copier::default(), lookout: None, tests: 0, batch, waiting: 0 }
    }

    /// Starts a put that has been queued for `rank`, unless it can wait because another `follows`.
    /// Signals alone wait for the next tick, and then share a packet.
    #[inline]
    pub fn start(&mut self, rails: &mut Rails, rank: usize, has_data: bool, follows: bool) {
        if follows && self.waiting + 1 < self.batch {
            self.waiting += 1;
        } else if self.waiting > 0 {
            self.start_waiting(rails);
        } else if has_data {
            self.group.transmit(rails, &mut self.copier, rank);
        }
    }

    #[inline(never)]
    fn start_waiting(&mut self, rails: &mut Rails) {
        let Self { group, copier, waiting, .. } = self;
        *waiting = 0;
        let posted = rails.with_one_doorbell(|rails| group.transmit_all(rails, copier));
        posted.unwrap_or_else(|error| group.fail(error));
    }
}

impl Machine for Rank {
    const KIND: Kind = Kind::Gin;

    fn tick(&mut self, rails: &mut Rails) -> bool {
        self.tests = 0;
        if self.waiting > 0 || rails.holds_writes() {
            self.start_waiting(rails);
        }
        self.group.tick(rails, &mut self.copier, Instant::now())
    }

    fn look_round(&mut self) {
        self.copier.watch();
        let failure = self.failure();
        if let Some(error) = self.lookout.as_mut().and_then(|lookout| lookout(failure)) {
            self.group.fail(error);
        }
    }

    fn is_watching(&self) -> bool {
        self.group.is_watching()
    }

    fn end(&mut self, _: &mut Rails, abort: bool) {
        if abort { self.group.abort() } else { self.group.leave() }
    }

    fn has_ended(&self, abort: bool) -> bool {
        if abort { self.group.is_silent() } else { self.group.is_drained() }
    }

    fn dropped(&self) -> u64 {
        self.group.dropped()
    }

    fn report(&self, rails: &Rails, start: usize) -> ReportSlice {
        self.group.report(rails, Instant::now(), start)
    }

    fn failure(&self) -> Option<String> {
        self.group.check().err().map(|failure| failure.to_string())
    }
}
