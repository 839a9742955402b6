//! Failures that the provider puts down to no peer.
//!
//! Nearly always a peer has died or aborted, which its farewell or a probe shows by name, and the
//! other peers' connections go on. If no peer fails around that time, then a living peer has lost a
//! transfer and both ends would wait for it for ever. Every connection must then fail.

use std::time::{Duration, Instant};

use crate::NicError;

#[derive(Debug, Default)]
pub(super) struct Unattributed {
    /// The first error that no peer's failure accounts for yet, and when it came.
    held: Option<(NicError, Instant)>,
    /// When a peer was last found to have died or aborted.
    peer_failed_at: Option<Instant>,
}

impl Unattributed {
    #[cold]
    #[inline(never)]
    pub fn on_error(&mut self, error: NicError, now: Instant) {
        self.held.get_or_insert((error, now));
    }

    pub fn on_peer_failed(&mut self, now: Instant) {
        self.peer_failed_at = Some(now);
    }

    /// Gives the held error once no peer has failed within `window` before or after it.
    pub fn overdue(&mut self, now: Instant, window: Duration) -> Option<NicError> {
        self.held
            .take_if(|(_, at)| self.peer_failed_at.is_some_and(|failed| failed + window >= *at));
        self.held.take_if(|(_, at)| now >= *at + window).map(|(error, _)| error)
    }
}
