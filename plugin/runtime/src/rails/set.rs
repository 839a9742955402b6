//! The rails of a port by number, whichever thread drives them.

use std::sync::Arc;

use weft_fabric::{Error, NicInfo, PacketOptions, Rail, RailOptions, Refusal, Write};
use weft_protocol::{Capacity, MAX_PACKET_BYTES, MAX_RAILS, Op};
use weft_settings::Settings;

use super::checksum::TRAILER_BYTES;
use super::worker::{self, Transfer, Worker};
use crate::network::Network;

/// Room for a checksum, rounded up to keep the buffers aligned to cache lines.
const PACKET_PADDING: usize = TRAILER_BYTES.next_multiple_of(64);

/// How rail `index` of a device is opened.
pub fn rail_options(nic: &NicInfo, settings: &Settings, index: usize) -> RailOptions {
    let packets = PacketOptions {
        max_bytes: MAX_PACKET_BYTES + PACKET_PADDING,
        own_endpoint: true,
        low_latency: settings.use_low_latency_tc,
        receive_batch: settings.receive_batch,
    };
    RailOptions {
        packets: (index == 0 || nic.profile.fails_over).then_some(packets),
        cq_size: settings.cq_size,
        batch: settings.cq_read_count,
        waitable: false,
    }
}

pub(crate) struct RailSet {
    /// The first rails, which the port's callers drive. Only these carry packets or reach a GPU.
    pub own: Vec<Rail<Op>>,
    /// The mask of the rails in `own`.
    pub own_bits: u8,
    /// The remaining rails, each of which has a thread.
    pub workers: Vec<Worker>,
    /// The name of each rail's NIC.
    pub names: Vec<String>,
}

impl RailSet {
    pub fn open(network: &Network, nics: &[Arc<NicInfo>], cq_size: usize) -> Result<Self, Error> {
        let (mut own, mut workers) = (Vec::new(), Vec::new());
        for (index, nic) in nics.iter().enumerate() {
            let waitable = index > 0 && network.rail_threads;
            let options =
                RailOptions { cq_size, waitable, ..rail_options(nic, &network.settings, index) };
            match Rail::open(nic, options)? {
                rail if waitable => workers.push(Worker::new(rail)?),
                rail => own.push(rail),
            }
        }
        let names = nics.iter().map(|nic| nic.domain.clone()).collect();
        Ok(Self { own_bits: u8::MAX >> (MAX_RAILS - own.len()), own, workers, names })
    }

    /// Prepares the rails for the packets of `peers` peers, and returns what each can have in flight.
    pub fn reserve(&mut self, peers: usize) -> Capacity {
        self.own.iter_mut().for_each(|rail| rail.expect_peers(peers));
        let packets = self.own.iter().map(Rail::packet_capacity).filter(|&count| count > 0).min();
        let threaded = self.has_workers().then_some(worker::DEPTH);
        let transfers = self.own.iter().map(Rail::transfer_capacity).chain(threaded).min();
        Capacity { packets: packets.unwrap_or(0), transfers: transfers.unwrap_or(0) }
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    pub fn has_workers(&self) -> bool {
        !self.workers.is_empty()
    }

    pub fn writes_natively(&self) -> bool {
        self.own.iter().all(Rail::writes_natively)
    }

    /// The name of a rail's NIC.
    pub fn name(&self, rail: usize) -> &str {
        &self.names[rail]
    }

    /// Lends a rail, for work that is not on the data path.
    pub fn with<T>(&mut self, rail: usize, body: impl FnOnce(&mut Rail<Op>) -> T) -> T {
        match self.own.get_mut(rail) {
            Some(rail) => body(rail),
            None => body(&mut self.worker(rail).rail()),
        }
    }

    /// Inserts a peer's address. A rail with a thread starts that, since it must be polled from now on.
    pub fn insert(&mut self, rail: usize, address: &[u8]) -> Result<u64, Error> {
        if rail >= self.own.len() {
            self.worker(rail).start()?;
        }
        self.with(rail, |rail| rail.insert(address))
    }

    /// # Safety
    /// As for [`Rail::write`], until the completion has been read.
    #[inline(always)]
    pub unsafe fn write(&mut self, rail: usize, write: Write, op: Op) -> Result<(), Refusal> {
        // SAFETY: by the caller's promise.
        unsafe {
            match self.own.get_mut(rail) {
                Some(rail) => rail.write(write, op),
                None => self.worker(rail).post(Transfer::Write(write), op),
            }
        }
    }

    /// Posts a read from `write.at` into `write.from`.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn read(&mut self, rail: usize, write: Write, op: Op) -> Result<(), Refusal> {
        // SAFETY: by the caller's promise.
        unsafe {
            match self.own.get_mut(rail) {
                Some(rail) => Transfer::Read(write).post(rail, op),
                None => self.worker(rail).post(Transfer::Read(write), op),
            }
        }
    }

    #[inline]
    fn worker(&mut self, rail: usize) -> &mut Worker {
        &mut self.workers[rail - self.own.len()]
    }
}
