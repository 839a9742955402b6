//! The packets for one peer, from their first frame until the network has delivered them.

use std::collections::VecDeque;

use crate::limits::MAX_PACKET_BYTES;

/// How far a packet's number may be past that of the oldest undelivered one.
const WINDOW: u64 = u64::BITS as u64;

/// Tracks a frame's delivery: the number of its packet, plus one. The default is always delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark(u64);

#[derive(Debug, Default)]
pub struct Outbox {
    /// The packet that frames are being added to, which has the number `next`.
    open: Vec<u8>,
    next: u64,
    /// The packets that go before the open one, with their numbers: first retries, then full ones.
    sealed: VecDeque<(u64, Vec<u8>)>,
    /// The first packet that has not been delivered, and a bit for each later one that has.
    undelivered: u64,
    delivered: u64,
}

impl Outbox {
    /// Adds the frame that `encode` appends.
    #[inline]
    pub fn push(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> Mark {
        let start = self.open.len();
        encode(&mut self.open);
        if self.open.len() > MAX_PACKET_BYTES {
            self.seal(start);
        }
        Mark(self.next + 1)
    }

    #[cold]
    fn seal(&mut self, len: usize) {
        self.sealed.push_back((self.next, self.open.drain(..len).collect()));
        self.next += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.sealed.is_empty()
    }

    /// How many full packets wait.
    pub fn backlog(&self) -> usize {
        self.sealed.len()
    }

    /// Whether `len` more bytes would leave in the next packet.
    pub fn has_room(&self, len: usize) -> bool {
        self.sealed.is_empty() && self.open.len() + len <= MAX_PACKET_BYTES
    }

    /// The packet to post next and the low bits of its number, unless the window is full.
    pub fn front(&self) -> Option<(u32, &[u8])> {
        let (number, bytes) =
            self.sealed.front().map_or((self.next, &self.open), |it| (it.0, &it.1));
        (number < self.undelivered + WINDOW).then_some((number as u32, bytes))
    }

    /// The front packet has been posted.
    pub fn pop(&mut self) {
        if self.sealed.pop_front().is_none() {
            self.open.clear();
            self.next += 1;
        }
    }

    /// The length of the open packet, to which [`Self::truncate`] can go back.
    pub fn open_len(&self) -> usize {
        self.open.len()
    }

    pub fn truncate(&mut self, len: usize) {
        self.open.truncate(len);
    }

    /// A packet has failed, and goes again before all others.
    pub fn requeue(&mut self, number: u32, bytes: Vec<u8>) {
        self.sealed.push_front((self.undelivered + u64::from(self.offset(number)), bytes));
    }

    /// Drops the waiting packets. Their marks never count as delivered.
    pub fn clear(&mut self) {
        (self.open, self.sealed) = Default::default();
        self.next += 1;
    }

    pub fn on_delivered(&mut self, number: u32) {
        self.delivered |= 1 << self.offset(number);
        let run = self.delivered.trailing_ones();
        self.undelivered += u64::from(run);
        self.delivered = self.delivered.unbounded_shr(run);
    }

    /// Whether the packet of `mark` and all before it have been delivered.
    pub fn is_delivered(&self, mark: Mark) -> bool {
        mark.0 <= self.undelivered
    }

    fn offset(&self, number: u32) -> u32 {
        number.wrapping_sub(self.undelivered as u32) % WINDOW as u32
    }
}
