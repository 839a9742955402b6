//! Decides when the rails are polled, and runs the watch in slices.

use std::time::Instant;

use super::{ALL_RAILS, Client, Transport};
use crate::nic::Nic;
use crate::transport::config::WATCH_INTERVAL;
use crate::transport::peers::PeerId;

/// Of the calls that wait in vain, one in this many polls every rail.
const SWEEP_INTERVAL: u8 = 8;
/// The most peers and connections that one call watches, and the most microseconds that it takes.
const WATCH_SLICE: (usize, u32) = (256, 25);

impl Transport {
    /// Posts what waits, and polls the rails in the mask `rails`. Returns whether anything happened.
    #[inline(always)]
    pub fn poll(&mut self, nic: &mut impl Nic, client: &mut impl Client, rails: u8) -> bool {
        self.transmit(nic);
        let has_events = nic.poll(
            rails,
            #[inline(always)]
            |nic, rail, event| self.on_event(nic, client, rail, event),
        );
        if has_events {
            self.transmit(nic);
        }
        has_events
    }

    /// Like [`Self::poll`], but not inlined, to keep the caller small.
    #[inline(never)]
    pub fn poll_more(&mut self, nic: &mut impl Nic, client: &mut impl Client, rails: u8) -> bool {
        self.poll(nic, client, rails)
    }

    /// Notes that a call has polled the rails that it expected, and must still wait. Now and then
    /// this polls all rails, since a peer may use any.
    #[inline]
    pub fn on_idle(&mut self, nic: &mut impl Nic, client: &mut impl Client) {
        self.idle_calls = self.idle_calls.wrapping_add(1);
        if self.idle_calls.is_multiple_of(SWEEP_INTERVAL)
            && (self.config.is_offloaded || !self.endings.is_empty())
        {
            self.poll_all(nic, client);
        }
    }

    /// Like [`Self::poll`] for every rail, after which it reports the [`Ending`]s that are due.
    #[inline(never)]
    pub fn poll_all(&mut self, nic: &mut impl Nic, client: &mut impl Client) -> bool {
        self.transmit(nic);
        let is_ending = !self.endings.is_empty();
        let has_events = self.poll_more(nic, client, ALL_RAILS);
        has_events | (is_ending && self.report_ended(nic, client, !has_events))
    }

    /// Polls every rail, and does a slice of what is due at `now`. Returns whether anything happened.
    #[inline(never)]
    pub fn tick(&mut self, nic: &mut impl Nic, client: &mut impl Client, now: Instant) -> bool {
        self.now = now;
        let has_events = self.poll_all(nic, client);
        if self.watching.is_none() && now >= self.next_watch {
            (self.next_watch, self.watching) = (now + WATCH_INTERVAL, Some(0));
            self.watches += 1;
            self.put_held_questions();
        }
        if let Some(first) = self.watching {
            self.watch(nic, client, first);
        }
        has_events
    }

    /// Whether [`Self::tick`] has more of this second's watch to do.
    pub fn is_watching(&self) -> bool {
        self.watching.is_some()
    }

    /// Watches the client's connections from `index` on, and then the peers.
    #[cold]
    fn watch(&mut self, nic: &mut impl Nic, client: &mut impl Client, mut index: usize) {
        // Peers have the upper half of the indices, so that none moves when a connection is added.
        const PEERS: usize = usize::MAX / 2;
        let start = nic.micros();
        for _ in 0..WATCH_SLICE.0 {
            match index.checked_sub(PEERS) {
                None if index < client.watch_len() => client.watch(&mut self.with(nic), index),
                None => index = PEERS - 1,
                Some(id) if id < self.peers.id_limit() => self.watch_peer(nic, id),
                Some(_) => return self.watching = None,
            }
            index += 1;
            if nic.micros().wrapping_sub(start) >= WATCH_SLICE.1 {
                break;
            }
        }
        self.watching = Some(index);
    }

    fn watch_peer(&mut self, nic: &mut impl Nic, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| peer.loss.is_none()) {
            match self.peers[id].watch(nic, &self.config) {
                Ok(()) if self.peers[id].has_work() => self.take_extra_turn(nic, id),
                Ok(()) => {}
                Err(error) => self.lose(id, error),
            }
        }
    }
}
