//! Failures that the provider puts down to no peer.
//!
//! Nearly always a peer has died or aborted, which its farewell or a probe soon shows by name, and the
//! other peers' connections go on. But a living peer may have lost a transfer, for which both ends
//! would wait for ever. So the error is held for the peer timeout. If no peer has failed around
//! that time, every connection then fails. If one has, that may be a coincidence, so the receives
//! that the error could have hit still fail unless they have finished.

use std::time::Instant;

use super::{ConnectionId, Endpoint};
use crate::wire::{Link, Seq};
use crate::{Nic, NicError};

#[derive(Debug, Default)]
pub(super) struct Unattributed {
    held: Option<Held>,
    /// When a peer was last found to have died or aborted.
    peer_failed_at: Option<Instant>,
}

/// The latest error. It stands for any earlier ones that were still held when it came.
#[derive(Debug)]
struct Held {
    error: NicError,
    at: Instant,
    /// Each connection that had buffers granted, with the number of the first buffer after them.
    suspects: Vec<(Link, Seq)>,
}

impl Unattributed {
    pub fn on_peer_failed(&mut self, now: Instant) {
        self.peer_failed_at = Some(now);
    }
}

impl Endpoint {
    #[cold]
    #[inline(never)]
    pub(super) fn on_unattributed(&mut self, error: NicError) {
        let suspects = self.connections.iter_mut().filter_map(|(_, connection)| {
            let receiver = connection.role.receiver().filter(|receiver| receiver.granted > 0)?;
            Some((connection.link, receiver.first.plus(receiver.granted)))
        });
        self.unattributed.held = Some(Held { error, at: self.now, suspects: suspects.collect() });
    }

    /// Acts on an error that has been held for the peer timeout.
    pub(super) fn watch_unattributed(&mut self, nic: &mut impl Nic) {
        let (timeout, Unattributed { held, peer_failed_at }) =
            (self.config.peer_timeout, &mut self.unattributed);
        let Some(Held { error, at, suspects }) = held.take_if(|held| self.now >= held.at + timeout)
        else {
            return;
        };
        if peer_failed_at.is_none_or(|failed| failed + timeout < at) {
            return self.fail_all(nic, error.into());
        }
        for (link, end) in suspects {
            if let Some(id) = self.resolve(link).filter(|&id| self.awaits_a_buffer_before(id, end))
            {
                self.fail(nic, id, error.clone().into());
            }
        }
    }

    fn awaits_a_buffer_before(&mut self, id: ConnectionId, end: Seq) -> bool {
        let connection = &mut self.connections[id.0];
        !connection.is_ending()
            && connection.role.receiver().is_some_and(|it| it.first.since(end).is_none())
    }
}
