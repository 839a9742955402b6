//! Whether a peer is still there.
//!
//! A peer is alive while its transport answers, whatever its process is doing: on EFA its NIC
//! acknowledges a probe, and on tcp its kernel keeps a keepalive connection up. Only a peer that is
//! waited for, and that has been silent since the last watch, is asked.

use std::mem::take;

use super::config::{Config, watches_in};
use crate::nic::{Fault, NicError};

/// What has happened since the last watch, and for how many watches things have stood still.
#[derive(Debug, Default)]
pub struct Liveness {
    /// Whether the peer has given a sign of life.
    pub is_heard: bool,
    /// Whether a call has had to wait for the peer.
    pub is_awaited: bool,
    pub packets: Backpressure,
    pub writes: Backpressure,
    silent_watches: u32,
}

/// Whether the provider takes one kind of operation. It refuses all while it has no connection.
#[derive(Debug, Default)]
pub struct Backpressure {
    pub was_refused: bool,
    pub has_moved: bool,
    watches: u32,
}

impl Backpressure {
    /// Returns for how many watches all posts were refused. This watch is added only if it `counts`.
    fn watch(&mut self, counts: bool) -> u32 {
        let is_stuck = self.was_refused && !self.has_moved;
        let watches = if is_stuck { self.watches + u32::from(counts) } else { 0 };
        *self = Self { watches, ..Self::default() };
        watches
    }
}

impl Liveness {
    /// Returns whether the peer must be asked for a sign of life. An error means that it is lost.
    ///
    /// A packet to a stopped peer waits for a receive, for ever and with no error. So silence alone
    /// proves nothing, and the NIC's own timeout must have shown that a `lane_is_down`.
    pub fn watch(&mut self, config: &Config, lane_is_down: bool) -> Result<bool, NicError> {
        let mut is_heard = take(&mut self.is_heard);
        if config.is_lossy() {
            self.check_connections(config, is_heard)?;
        } else {
            // Here a completion means that the peer's NIC has answered.
            is_heard |= take(&mut self.packets.has_moved) | take(&mut self.writes.has_moved);
        }
        let is_silent = take(&mut self.is_awaited) && !is_heard;
        self.silent_watches = if is_silent && lane_is_down { self.silent_watches + 1 } else { 0 };
        let timeout = config.peer_timeout;
        if self.silent_watches > watches_in(timeout) {
            let text = format!(
                "no rail has answered for {timeout:?}; its host is probably down or cut off"
            );
            return Err(NicError { text: text.into(), fault: Fault::Path });
        }
        Ok(is_silent)
    }

    /// Fails if no TCP connection could be made for too long. A stopped peer accepts none either, so
    /// for writes only the time in which it is heard from counts. For packets there is no such test.
    fn check_connections(&mut self, config: &Config, is_heard: bool) -> Result<(), NicError> {
        let longest = config.connect_timeout.max(config.peer_timeout);
        let (what, timeout) = if self.writes.watch(is_heard) >= watches_in(config.peer_timeout) {
            ("data, although the peer answers", config.peer_timeout)
        } else if self.packets.watch(true) > watches_in(longest) + 1 {
            ("packets", longest)
        } else {
            return Ok(());
        };
        let text = format!(
            "for {timeout:?} no TCP connection could be made for {what}; check the peer's \
             `ulimit -n`, and that no firewall blocks its ports"
        );
        Err(NicError { text: text.into(), fault: Fault::Path })
    }
}
