//! What runs on a GIN comm's port.

use std::time::Instant;

use weft_protocol::ReportSlice;
use weft_protocol::gin::Group;
use weft_status::Kind;

use super::memory::Copier;
use crate::port::Machine;
use crate::rails::Rails;

pub(super) struct Rank {
    pub group: Group,
    pub copier: Copier,
    /// The unfinished tests since the last tick.
    pub tests: u8,
}

impl Rank {
    pub fn new(group: Group) -> Self {
        Self { group, copier: Copier::default(), tests: 0 }
    }
}

impl Machine for Rank {
    const KIND: Kind = Kind::Gin;

    fn tick(&mut self, rails: &mut Rails) -> bool {
        self.tests = 0;
        self.group.tick(rails, &mut self.copier, Instant::now())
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
