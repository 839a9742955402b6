//! The rails of a port by number, whichever thread drives them.

use weft_fabric::{Error, NicInfo, PacketOptions, Rail, RailOptions, Refusal, Write};
use weft_protocol::{MAX_PACKET_BYTES, Op};
use weft_settings::Settings;

use super::worker::{Order, Worker};
use crate::network::{Device, Network};
use crate::port::checksum::TRAILER_BYTES;

/// Room for a checksum, which keeps the buffers on cache lines.
const PACKET_PADDING: usize = TRAILER_BYTES.next_multiple_of(64);

/// How rail `index` of a device is opened.
pub(crate) fn rail_options(offer: &NicInfo, settings: &Settings, index: usize) -> RailOptions {
    let packets = PacketOptions {
        max_bytes: MAX_PACKET_BYTES + PACKET_PADDING,
        own_endpoint: index == 0,
        low_latency: settings.use_low_latency_tc,
    };
    RailOptions {
        packets: (index == 0 || offer.profile.fails_over).then_some(packets),
        cq_size: settings.cq_size,
        batch: settings.cq_read_count,
        waitable: false,
    }
}

pub(crate) struct Bank {
    /// The first rails, which the port's callers drive. Only these carry packets or reach a GPU.
    pub own: Vec<Rail<Op>>,
    /// The rest.
    pub workers: Vec<Worker>,
    /// Of each rail's NIC.
    pub names: Vec<String>,
}

impl Bank {
    pub fn open(network: &Network, device: &Device, cq_size: usize) -> Result<Self, Error> {
        let settings = &network.settings;
        let names = device.rails.iter().map(|offer| offer.domain.clone()).collect();
        let mut bank = Self { own: Vec::new(), workers: Vec::new(), names };
        for (index, offer) in device.rails.iter().enumerate() {
            let waitable = index > 0 && network.rail_threads;
            let options = RailOptions { cq_size, waitable, ..rail_options(offer, settings, index) };
            match Rail::open(offer, options)? {
                rail if waitable => bank.workers.push(Worker::new(rail)?),
                rail => bank.own.push(rail),
            }
        }
        Ok(bank)
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    pub fn has_workers(&self) -> bool {
        !self.workers.is_empty()
    }

    /// The name of a rail's NIC.
    pub fn name(&self, rail: usize) -> &str {
        &self.names[rail]
    }

    /// Where a rail takes writes.
    pub fn data_address(&self, rail: usize) -> Vec<u8> {
        match self.own.get(rail) {
            Some(rail) => rail.data_address().to_vec(),
            None => self.workers[rail - self.own.len()].rail().data_address().to_vec(),
        }
    }

    /// Lends a rail, for work that is not on the data path.
    pub fn with<T>(&mut self, rail: usize, body: impl FnOnce(&mut Rail<Op>) -> T) -> T {
        match self.own.get_mut(rail) {
            Some(rail) => body(rail),
            None => body(&mut self.worker(rail).rail()),
        }
    }

    /// Makes a peer known to a rail, which must be driven from then on.
    pub fn insert(&mut self, rail: usize, address: &[u8]) -> Result<u64, Error> {
        if rail >= self.own.len() {
            self.worker(rail).start()?;
        }
        self.with(rail, |rail| rail.insert(address))
    }

    /// # Safety
    /// As for [`Rail::write`], until the completion has been read.
    #[inline(always)]
    pub unsafe fn write(&mut self, rail: usize, order: Order) -> Result<(), Refusal> {
        let Order { to, from, at, data, op } = order;
        // SAFETY: by the caller's promise.
        unsafe {
            match self.own.get_mut(rail) {
                Some(rail) => rail.write(Write { to, from, at, data: Some(data) }, op),
                None => self.worker(rail).write(Order { to, from, at, data, op }),
            }
        }
    }

    #[inline]
    fn worker(&mut self, rail: usize) -> &mut Worker {
        &mut self.workers[rail - self.own.len()]
    }
}
