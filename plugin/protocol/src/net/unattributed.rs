//! Failures that the provider attributes to no peer.
//!
//! Nearly always a peer has died or aborted, which its `Close` or a probe soon shows by name, and the
//! other peers' comms go on. But a living peer may have lost a transfer, for which both ends would
//! wait for ever. So the error is held for the peer timeout. If no peer has failed around that time,
//! every comm then fails. If one has, that may be a coincidence, so the receives that the error could
//! have hit still fail unless they have finished.

use std::time::{Duration, Instant};

use crate::nic::NicError;
use crate::wire::{Link, Seq};

/// Each receive comm that had buffers granted, with the number of the first buffer after them.
pub type Suspects = Vec<(Link, Seq)>;

#[derive(Debug, Default)]
pub struct Unattributed {
    /// The latest error. It stands for any earlier ones that were still held when it came.
    held: Option<(NicError, Instant, Suspects)>,
    /// When a peer was last found to have died or aborted.
    peer_failed_at: Option<Instant>,
}

impl Unattributed {
    pub fn hold(&mut self, error: NicError, now: Instant, suspects: Suspects) {
        self.held = Some((error, now, suspects));
    }

    pub fn on_peer_failed(&mut self, now: Instant) {
        self.peer_failed_at = Some(now);
    }

    /// An error that has been held for `timeout`, with its suspects, or with `None` if all must fail.
    pub fn due(&mut self, now: Instant, timeout: Duration) -> Option<(NicError, Option<Suspects>)> {
        let (error, at, suspects) = self.held.take_if(|(_, at, _)| now >= *at + timeout)?;
        let is_explained = self.peer_failed_at.is_some_and(|failed| failed + timeout >= at);
        Some((error, is_explained.then_some(suspects)))
    }
}
