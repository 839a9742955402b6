//! What an endpoint or a group tells `weft status`. It is read in slices, so that the data path's
//! lock is never held for long, and put together outside that lock.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use weft_status::{
    Awaited, CommunicatorId, Direction, Peer, Port, Rail, STALLED_AFTER, Stall, Traffic,
};

use crate::failure::Failure;

/// How many peers, comms or requests a slice covers.
const SLICE_LEN: usize = 32;
/// A slice ends early once it has so many stalls.
const SLICE_STALLS: usize = 256;

/// Adds to a slice what is known at one index.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(&mut ReportSlice, usize);
type Wait = (Direction, Awaited);

/// What was read in one hold of the lock. Its stalls name peers by their ids.
#[derive(Debug)]
pub struct ReportSlice {
    now: Instant,
    /// The index at which the next slice starts, unless this is the last.
    next: Option<usize>,
    pub(crate) traffic: Traffic,
    pub(crate) rails: Vec<Traffic>,
    pub(crate) peers: Vec<(usize, Peer)>,
    /// Whose comm is being read.
    pub(crate) communicator: Option<CommunicatorId>,
    stalls: Vec<Stall>,
    failures: Vec<(usize, Option<CommunicatorId>, Failure)>,
}

impl ReportSlice {
    /// Calls `visit` for the first few of these `indices`.
    pub(crate) fn read(now: Instant, indices: Range<usize>, visit: Visit) -> Self {
        let (next, traffic, rails, peers, communicator, stalls, failures) = Default::default();
        let mut slice = Self { now, next, traffic, rails, peers, communicator, stalls, failures };
        for (count, index) in indices.enumerate() {
            if count == SLICE_LEN || slice.stalls.len() >= SLICE_STALLS {
                return Self { next: Some(index), ..slice };
            }
            visit(&mut slice, index);
        }
        slice
    }

    /// Records that `bytes` to or from `peer` have waited `since` then, if that is long enough.
    pub(crate) fn add_wait(&mut self, peer: usize, wait: Wait, bytes: u64, since: Instant) {
        let age = self.now.saturating_duration_since(since);
        if age >= STALLED_AFTER {
            let ((direction, awaits), age_ms) = (wait, age.as_millis() as u64);
            let communicator = self.communicator;
            self.stalls.push(Stall { peer, direction, awaits, bytes, age_ms, communicator });
        }
    }

    /// Records that a connection to `peer` has failed. It is put into words outside the lock.
    pub(crate) fn add_failure(&mut self, peer: usize, failure: &Failure) {
        self.failures.push((peer, self.communicator, failure.clone()));
    }

    /// What each rail has carried.
    pub fn rails(&self) -> &[Traffic] {
        &self.rails
    }
}

/// Puts together the slices that `read` gives for each index at which it is told to start.
///
/// The protocol does not know the port's id, kind, device and state, or the names of its NICs. Those
/// are left for the caller to fill in.
pub fn collect_report<E>(mut read: impl FnMut(usize) -> Result<ReportSlice, E>) -> Result<Port, E> {
    let (mut port, mut places, mut start) = (Port::default(), BTreeMap::new(), Some(0));
    while let Some(slice) = start.map(&mut read).transpose()? {
        (start, port.traffic) = (slice.next, slice.traffic);
        let rail = |traffic| Rail { nic: String::new(), traffic };
        port.rails = slice.rails.into_iter().map(rail).collect();
        port.stalls.extend(slice.stalls);
        port.failures.extend(slice.failures.into_iter().map(|(peer, communicator, why)| {
            weft_status::Failure { peer, communicator, error: why.to_string() }
        }));
        for (id, peer) in slice.peers {
            places.insert(id, port.peers.len());
            port.peers.push(peer);
        }
    }
    // A peer may have come or gone between two slices.
    let place = |peer: &mut usize| places.get(peer).map(|&at| *peer = at).is_some();
    port.stalls.retain_mut(|stall| place(&mut stall.peer));
    port.failures.retain_mut(|failure| place(&mut failure.peer));
    port.stalls.sort_by_key(|stall| std::cmp::Reverse(stall.age_ms));
    Ok(port)
}
