//! What runs on a port for sends and receives.

use std::sync::Once;
use std::time::Instant;

use weft_protocol::ReportSlice;
use weft_protocol::net::{Communicator, Endpoint};
use weft_status::Kind;

use crate::port::Machine;
use crate::rails::Rails;

pub(super) struct Net {
    pub endpoint: Endpoint,
    /// The registrations of evicted communicators that the NIC is still reading.
    draining: Vec<(Communicator, u32)>,
}

impl Net {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, draining: Vec::new() }
    }

    /// Closes one communicator's comms, listeners and regions on this port. A region that the NIC
    /// is still reading stays open until its transfers end.
    ///
    /// # Safety
    /// The provider's keys fence writes, or the communicator has no registrations.
    pub unsafe fn evict(&mut self, rails: &mut Rails, communicator: Communicator) {
        self.endpoint.evict(rails, communicator);

        for (number, is_source) in rails.registry.all_of(communicator) {
            if is_source && self.endpoint.is_transferring(number) {
                self.draining.push((communicator, number));
            } else {
                // SAFETY: the evicted comms post nothing more, and the region is not the source of
                // a running transfer. Closing it fences peers' writes, by the caller's promise.
                unsafe { rails.release(number) };
            }
        }
    }

    pub fn is_draining(&self, communicator: Communicator) -> bool {
        self.draining.iter().any(|&(owner, _)| owner == communicator)
    }

    /// Closes the regions that an eviction left open. Their numbers stay taken until their writes end.
    ///
    /// # Safety
    /// As for [`Self::evict`].
    pub unsafe fn revoke(&self, rails: &mut Rails, communicator: Communicator) {
        for &(_, number) in self.draining.iter().filter(|&&(owner, _)| owner == communicator) {
            if let Some(region) = rails.registry.take_region(number) {
                // SAFETY: the evicted comms post nothing more, and closing the region fences the
                // writes in flight, by the caller's promise.
                unsafe { rails.close_region(&region) };
            }
        }
    }
}

impl Machine for Net {
    const KIND: Kind = Kind::Net;

    fn tick(&mut self, rails: &mut Rails) -> bool {
        let has_events = self.endpoint.tick(rails, Instant::now());
        for (_, number) in self.draining.extract_if(.., |it| !self.endpoint.is_transferring(it.1)) {
            // SAFETY: the last transfer from this region has ended, and its comm posts no more.
            unsafe { rails.release(number) };
        }
        if self.endpoint.has_overflowed() {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                log::info!(
                    "more receives are posted than the completion queues have room for, so some messages \
                     take one more trip; WEFT_CQ_SIZE raises that room"
                )
            });
        }
        has_events
    }

    fn is_watching(&self) -> bool {
        self.endpoint.is_watching()
    }

    fn end(&mut self, rails: &mut Rails, abort: bool) {
        // In an orderly close, each comm has already sent its own `Close`.
        if abort {
            self.endpoint.abort(rails);
        }
    }

    fn has_ended(&self, abort: bool) -> bool {
        if abort { self.endpoint.is_silent() } else { self.endpoint.is_drained() }
    }

    fn dropped(&self) -> u64 {
        self.endpoint.dropped()
    }

    fn report(&self, rails: &Rails, start: usize) -> ReportSlice {
        self.endpoint.report(rails, Instant::now(), start)
    }

    fn failure(&self) -> Option<String> {
        self.endpoint.check().err().map(|failure| format!("every connection has failed: {failure}"))
    }
}
