//! Counters of finished work, whose values a NIC stores in GPU memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use efa_model::nic::MAX_COUNT;

use super::memory::Segment;
use super::{Buffer, Id, Nics, Region};
use crate::error::{ENOMEM, Result, Rule};
use crate::network::{NicId, Resource, network};

pub struct Counter {
    nic: NicId,
    successes: u64,
    /// The word in which the NIC stores `successes`.
    word: Buffer,
    pub errors: u64,
}

/// The counters that are bound to an endpoint, by what they count.
#[derive(Clone, Copy, Default)]
pub struct Counted {
    pub writes: Option<Id>,
    pub reads: Option<Id>,
    pub remote_writes: Option<Id>,
}

impl Nics {
    /// Opens a counter whose value is the one word of `region`.
    pub fn open_counter(&mut self, region: Region) -> Result<Id> {
        let (id, nic, start, len) = (self.new_id(), region.nic, region.start, region.len);
        if !network().acquire(self.me, nic, Resource::Counter) {
            return Err(Rule(25).refuse(ENOMEM, "the NIC has no counter left"));
        }
        let word = Segment::remote(Arc::new(region), start, len).into();
        self.counters.insert(id, Counter { nic, successes: 0, word, errors: 0 });
        Ok(id)
    }

    pub fn close_counter(&mut self, id: Id) {
        let counter = self.counters.remove(&id).expect("an open counter");
        self.bus.flush(counter.nic);
        network().release(self.me, counter.nic, Resource::Counter);
    }

    pub fn counter(&mut self, id: Id) -> &mut Counter {
        self.counters.get_mut(&id).expect("an open counter")
    }

    /// Adds to a counter. The new value follows the same path as the NIC's earlier writes, and so
    /// becomes visible after them.
    pub fn add_to_counter(&mut self, id: Id, amount: u64) {
        let counter = self.counters.get_mut(&id).expect("an open counter");
        counter.successes = counter.successes.wrapping_add(amount) & MAX_COUNT;
        self.bus.write(&counter.word, 0, &counter.successes.to_ne_bytes());
    }

    /// A peer's write has landed through the endpoint `id`.
    pub(super) fn count_arrival(&mut self, id: Id) {
        let setup = &self.endpoints[&id].setup;
        if let Some(counter) = setup.counted.remote_writes {
            network().counters(setup.nic).counted_arrivals.fetch_add(1, Relaxed);
            self.add_to_counter(counter, 1);
        }
    }
}
