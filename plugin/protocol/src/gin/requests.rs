//! The unfinished puts and gets of a group, and its replies to other ranks' gets.

use std::time::Instant;

use slab::Slab;

use crate::transport::Mark;
use crate::wire::Seq;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Put,
    /// A get that the other rank is asked to answer.
    Get,
    /// A get that our NICs carry out.
    Read,
    /// The answer to a get, which nobody tests.
    Reply,
}

#[derive(Debug)]
pub struct Request {
    pub kind: Kind,
    pub rank: usize,
    pub len: u64,
    pub since: Instant,
    /// Counts its queued pieces, its writes and loans that have not ended, and the answer to a get.
    pub parts: u32,
    /// The windows that it uses until `parts` is 0. Window 0 means none.
    pub windows: [u32; 2],
    /// The last packet that must be delivered for it, and the number of its last operation.
    pub last_packet: Mark,
    pub last_seq: Seq,
}

impl Request {
    pub fn new(kind: Kind, rank: usize, len: u64, windows: [u32; 2], since: Instant) -> Self {
        let (parts, last_packet, last_seq) = (1, Mark::default(), Seq::default());
        Self { kind, rank, len, since, parts, windows, last_packet, last_seq }
    }

    pub fn is_signal_alone(&self) -> bool {
        self.kind == Kind::Put && self.len == 0
    }
}

#[derive(Debug, Default)]
pub struct Requests(pub Slab<Request>);

impl Requests {
    pub fn end_part(&mut self, index: usize) {
        let request = &mut self.0[index];
        request.parts -= 1;
        if request.parts == 0 && request.kind == Kind::Reply {
            self.0.remove(index);
        }
    }

    pub fn is_using(&self, window: u32) -> bool {
        self.0.iter().any(|(_, request)| request.parts > 0 && request.windows.contains(&window))
    }
}
