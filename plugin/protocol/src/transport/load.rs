//! What each local rail has in flight, and how much of that one peer may hold.

use weft_status::Traffic;

use crate::limits::MAX_RAILS;
use crate::nic::Capacity;

#[derive(Clone, Copy, Debug, Default)]
pub struct RailLoad {
    /// The bytes of the stripes that it has yet to finish, posted or not.
    pub bytes: u64,
    pub traffic: Traffic,
    packets: usize,
    transfers: usize,
}

#[derive(Debug, Default)]
pub struct Load {
    pub capacity: Capacity,
    /// The messages and operations to and from all peers that there have been.
    pub messages: (u64, u64),
    rails: [RailLoad; MAX_RAILS],
    /// A bit for each rail that has an operation in flight.
    busy: u8,
}

impl Load {
    pub fn rail(&self, rail: u8) -> &RailLoad {
        &self.rails[usize::from(rail) % MAX_RAILS]
    }

    pub fn rail_mut(&mut self, rail: u8) -> &mut RailLoad {
        &mut self.rails[usize::from(rail) % MAX_RAILS]
    }

    pub fn busy_rails(&self) -> u8 {
        self.busy
    }

    /// Whether a peer that has `own` packets in flight on `rail` may post another.
    pub fn admits_packet(&self, rail: u8, own: u16) -> bool {
        admits(self.capacity.packets, self.rail(rail).packets, own)
    }

    /// Whether a peer that has `own` writes in flight on `rail` may post another.
    pub fn admits_write(&self, rail: u8, own: u16) -> bool {
        admits(self.capacity.transfers, self.rail(rail).transfers, own)
    }

    pub fn begin_packet(&mut self, rail: u8) {
        self.rail_mut(rail).packets += 1;
        self.busy |= 1 << rail;
    }

    pub fn end_packet(&mut self, rail: u8) {
        self.rail_mut(rail).packets -= 1;
        self.note_if_idle(rail);
    }

    pub fn begin_transfer(&mut self, rail: u8) {
        self.rail_mut(rail).transfers += 1;
        self.busy |= 1 << rail;
    }

    pub fn end_transfer(&mut self, rail: u8) {
        self.rail_mut(rail).transfers -= 1;
        self.note_if_idle(rail);
    }

    fn note_if_idle(&mut self, rail: u8) {
        if self.rail(rail).packets | self.rail(rail).transfers == 0 {
            self.busy &= !(1 << rail);
        }
    }
}

/// An operation for a stopped peer may stay in flight for ever, so no peer may fill a rail.
///
/// A peer takes at most a third of what the others have left of the first three quarters. The rest is
/// for peers with nothing in flight, but for a sixteenth that only probes and flushes use.
fn admits(capacity: usize, used: usize, own: u16) -> bool {
    match own {
        0 => used < capacity - capacity / 16,
        _ => used + 2 * usize::from(own) < capacity - capacity / 4,
    }
}
