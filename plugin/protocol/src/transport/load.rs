//! What each local rail has in flight, and how much of that one peer may hold.

use weft_status::Traffic;

use crate::limits::MAX_RAILS;
use crate::nic::Capacity;

/// The two kinds of operation that a rail has a [`Capacity`] for.
#[derive(Clone, Copy)]
pub enum Pool {
    Packets,
    Transfers,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RailLoad {
    /// The bytes of the stripes that it has yet to finish, posted or not.
    pub bytes: u64,
    pub traffic: Traffic,
    /// Its operations in flight, by their [`Pool`].
    used: [usize; 2],
}

#[derive(Debug, Default)]
pub struct Load {
    pub capacity: Capacity,
    /// The messages and operations to and from all peers that there have been.
    pub messages: (u64, u64),
    rails: [RailLoad; MAX_RAILS],
    /// A bit for each rail that has an operation in flight.
    pub busy: u8,
}

impl Load {
    pub fn rail(&self, rail: u8) -> &RailLoad {
        &self.rails[usize::from(rail) % MAX_RAILS]
    }

    pub fn rail_mut(&mut self, rail: u8) -> &mut RailLoad {
        &mut self.rails[usize::from(rail) % MAX_RAILS]
    }

    /// Whether a peer that has `own` such operations in flight on `rail` may post another. One for a
    /// stopped peer may stay in flight for ever, so no peer may fill a rail.
    ///
    /// A peer takes at most a third of what the others have left of the first three quarters. The rest
    /// is for peers with nothing in flight, but for a sixteenth that only probes and flushes use.
    #[inline(always)]
    pub fn admits(&self, pool: Pool, rail: u8, own: u16) -> bool {
        let capacity = [self.capacity.packets, self.capacity.transfers][pool as usize];
        let used = self.rail(rail).used[pool as usize];
        match own {
            0 => used < capacity - capacity / 16,
            _ => used + 2 * usize::from(own) < capacity - capacity / 4,
        }
    }

    pub fn is_crowded(&self, rail: u8) -> bool {
        self.rail(rail).used[Pool::Packets as usize] > self.capacity.packets / 2
    }

    pub fn begin(&mut self, pool: Pool, rail: u8) {
        self.rail_mut(rail).used[pool as usize] += 1;
        self.busy |= 1 << rail;
    }

    pub fn end(&mut self, pool: Pool, rail: u8) {
        self.rail_mut(rail).used[pool as usize] -= 1;
        if self.rail(rail).used == [0; 2] {
            self.busy &= !(1 << rail);
        }
    }
}
