//! By which rails a receive comm expects its oldest buffer to be filled.
//!
//! Polling an empty rail costs about as much as the rest of a `test`. A wrong forecast costs only
//! time, since calls that wait in vain poll all rails now and then.

use crate::transport::{ALL_RAILS, Arrival};
use crate::wire::Seq;

/// After a message has come in a packet, its rail is polled for this many more messages.
const PACKET_MEMORY: u32 = 32;

/// Every set of rails here is a mask.
#[derive(Debug)]
pub struct Forecast {
    expected: u8,
    /// The rails that the sender takes in turn, and the one whose turn it is.
    all: u8,
    next: u8,
    /// The rails on which packets are expected, and the message count when one last came or was due.
    packet_rails: u8,
    packet_at: Seq,
}

impl Forecast {
    /// `all` is the mask of the comm's rails, and `first` is where its count of messages starts.
    pub fn new(all: u8, first: Seq) -> Self {
        Self { expected: ALL_RAILS, all, next: 1, packet_rails: ALL_RAILS, packet_at: first }
    }

    pub fn rails(&self) -> u8 {
        self.expected
    }

    /// A message has come by `rail` in a packet. `messages` is the comm's count so far.
    pub fn on_packet(&mut self, rail: u8, messages: Seq) {
        (self.packet_rails, self.packet_at) = (1 << rail, messages);
    }

    /// A buffer has been granted without cookies, so only a packet will say that it is filled.
    pub fn expect_packet(&mut self, messages: Seq) {
        (self.expected, self.packet_at) = (self.expected | self.packet_rails, messages);
    }

    /// The oldest buffer is done. The next should start on the rail after that of its first stripe.
    #[inline]
    pub fn on_retired(&mut self, arrival: Arrival) {
        if arrival.first_rail != 0 {
            self.next = (arrival.first_rail << 1 & self.all).max(1);
        }
    }

    /// Renews the forecast. If the oldest buffer is partly filled, the rest is due on `missing`.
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
