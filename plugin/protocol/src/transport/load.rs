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
    /// The bytes of the transfers with peers that are in flight on this rail.
    pub bytes: u64,
    pub traffic: Traffic,
    /// Its operations in flight, by their [`Pool`].
    used: [u32; 2],
}

#[derive(Debug, Default)]
pub struct Load {
    /// For each [`Pool`], a rail's limit for peers that have operations in flight, and for the others.
    limits: [(u32, u32); 2],
    /// How many messages and operations have been sent and received, over all peers.
    pub messages: (u64, u64),
    rails: [RailLoad; MAX_RAILS],
}

impl Load {
    pub fn set_capacity(&mut self, Capacity { packets, transfers }: Capacity) {
        self.limits = [packets as u32, transfers as u32].map(|it| (it - it / 4, it - it / 16));
    }

    pub fn rail(&self, rail: u8) -> &RailLoad {
        &self.rails[usize::from(rail) % MAX_RAILS]
    }

    pub fn rail_mut(&mut self, rail: u8) -> &mut RailLoad {
        &mut self.rails[usize::from(rail) % MAX_RAILS]
    }

    /// Whether a peer with `own` operations of this `pool` in flight on `rail` may post another. An
    /// operation for a stopped peer may stay in flight for ever, so no peer may fill a rail.
    ///
    /// A peer takes at most a third of what the others have left of the first three quarters. The rest
    /// is for peers with nothing in flight, but for a sixteenth that only probes and flushes use.
    #[inline]
    pub fn admits(&self, pool: Pool, rail: u8, own: u16) -> bool {
        let (used, (shared, all)) =
            (self.rail(rail).used[pool as usize], self.limits[pool as usize]);
        used + 2 * u32::from(own) < shared || (own == 0 && used < all)
    }

    /// Whether packets take more than half of the rail's capacity for them.
    pub fn is_crowded(&self, rail: u8) -> bool {
        self.rail(rail).used[Pool::Packets as usize] > self.limits[Pool::Packets as usize].0 * 2 / 3
    }

    pub fn begin(&mut self, pool: Pool, rail: u8, len: u32) {
        self.rail_mut(rail).used[pool as usize] += 1;
        self.rail_mut(rail).bytes += u64::from(len);
    }

    pub fn end(&mut self, pool: Pool, rail: u8, len: u32) {
        self.rail_mut(rail).used[pool as usize] -= 1;
        self.rail_mut(rail).bytes -= u64::from(len);
    }
}
