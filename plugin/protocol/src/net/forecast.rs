//! By which rails a receive comm expects its oldest buffer to be filled.
//!
//! To read a rail that has nothing costs about as much as the rest of a `test`. A wrong forecast
//! costs only time, since calls that wait in vain read all rails now and then.

use crate::transport::{ALL_RAILS, Arrival};
use crate::wire::Seq;

/// After a message that came in a packet, another is looked for during so many messages.
const PACKET_MEMORY: u32 = 32;

/// Each set of rails has a bit for each.
#[derive(Debug)]
pub struct Forecast {
    expected: u8,
    /// The rails that the sender takes in turn, and the one whose turn it is.
    all: u8,
    next: u8,
    /// Where a packet is expected, and the count of messages when that was last so.
    packet_rails: u8,
    packet_at: Seq,
}

impl Forecast {
    /// For a comm on `all` these rails, whose count of messages starts at `first`.
    pub fn new(all: u8, first: Seq) -> Self {
        Self { expected: ALL_RAILS, all, next: 1, packet_rails: ALL_RAILS, packet_at: first }
    }

    pub fn rails(&self) -> u8 {
        self.expected
    }

    /// A message has come by `rail` in a packet, after so many `messages`.
    pub fn on_packet(&mut self, rail: u8, messages: Seq) {
        (self.packet_rails, self.packet_at) = (1 << rail, messages);
    }

    /// A buffer has been granted whose filling a packet will tell of.
    pub fn expect_packet(&mut self, messages: Seq) {
        (self.expected, self.packet_at) = (self.expected | self.packet_rails, messages);
    }

    /// The oldest buffer has left the ring, with that `arrival`.
    #[inline]
    pub fn on_retired(&mut self, arrival: Arrival) {
        if arrival.first_rail != 0 {
            self.next = (arrival.first_rail << 1 & self.all).max(1);
        }
    }

    /// If the filling of the oldest buffer has begun, the rest must come by the rails that are `missing`.
    #[inline]
    pub fn update(&mut self, missing: Option<u8>, messages: Seq) {
        let is_recent = messages.0.wrapping_sub(self.packet_at.0) < PACKET_MEMORY;
        self.expected = match missing.map(|rails| rails & self.all) {
            // Some rail carries two stripes.
            Some(0) => self.all,
            Some(rails) => rails,
            None => self.next | if is_recent { self.packet_rails } else { 0 },
        };
    }
}
