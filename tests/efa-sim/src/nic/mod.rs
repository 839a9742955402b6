//! The NICs of one process: one state machine, which `engine` turns under its lock.
//!
//! An operation is checked in `post`, cut up and sent by `initiator`, carried by `link`, placed by
//! `target` (and `software`, on the `efa` fabric), and reported by `cq`. All scrambling is done
//! by the side that has the bytes; a target handles packets as they come, and answers at once.

mod av;
mod counter;
mod cq;
mod damage;
mod endpoint;
mod initiator;
mod link;
mod memory;
mod packet;
mod post;
mod rung;
mod software;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use counter::Counted;
pub use cq::Entry;
pub use efa_model::nic::{BLOCK, Verb};
use efa_model::paths::{Paths, Strays};
use efa_model::scramble::Scrambler;
pub use efa_model::time::Time;
pub use endpoint::{EventQueue, Limits, Options, Setup, Tag};
use link::Transfer;
use memory::Buffer;
pub use memory::{Backing, Region, is_readable};
pub use packet::Address;
use packet::{Header, Kind, Route};
pub use post::{Post, descriptor};
pub use rung::address_handle;

use crate::config::config;
use crate::error::{ENOMEM, Result, Rule, Status};
use crate::network::{ProcessId, Resource, network};

/// Names a domain, AV, CQ, counter or endpoint within its process.
pub type Id = u64;

enum Event {
    Send(Transfer),
    Complete(Id, Entry),
    /// The initiator of an operation hears its outcome.
    Answer(Header, Status),
}

pub struct Nics {
    me: ProcessId,
    serial: u64,
    regions: BTreeMap<u32, Arc<Region>>,
    avs: BTreeMap<Id, av::AddressVector>,
    cqs: BTreeMap<Id, cq::CompletionQueue>,
    endpoints: BTreeMap<Id, endpoint::Endpoint>,
    by_address: BTreeMap<Address, Id>,
    counters: BTreeMap<Id, counter::Counter>,
    /// The send queues that their owner rings with no call to the provider, by endpoint. The NICs
    /// look at the doorbells more often soon after one was rung.
    send_queues: BTreeMap<Id, rung::SendQueue>,
    last_rung: Time,
    next_look: Time,
    contexts: cq::Contexts,
    /// The operations that this process has started, until their outcome is known.
    ops: BTreeMap<u64, initiator::Op>,
    /// Other processes' operations of which a packet has been refused, and why.
    spoiled: BTreeMap<(ProcessId, u64), Status>,
    /// The NICs that have answered, by GID.
    responsive: BTreeSet<[u8; 16]>,
    links: BTreeMap<ProcessId, link::Link>,
    timers: BTreeMap<(Time, u64), Event>,
    /// Events that a broken path holds up.
    parked: Vec<Event>,
    /// When operations are next checked for dead peers and broken paths.
    next_watch: Time,
    /// When the rings next need a turn. That is at once if a turn stopped early to let calls in.
    next_packet: Time,
    paths: Paths,
    strays: Strays<Header>,
    bus: memory::Bus,
    scrambler: Scrambler,
}

impl Nics {
    pub fn new(me: ProcessId) -> Self {
        Self {
            me,
            serial: 0,
            regions: BTreeMap::new(),
            avs: BTreeMap::new(),
            cqs: BTreeMap::new(),
            endpoints: BTreeMap::new(),
            by_address: BTreeMap::new(),
            counters: BTreeMap::new(),
            send_queues: BTreeMap::new(),
            last_rung: Time::default(),
            next_look: Time::NEVER,
            contexts: Default::default(),
            ops: BTreeMap::new(),
            spoiled: BTreeMap::new(),
            responsive: BTreeSet::new(),
            links: BTreeMap::new(),
            timers: BTreeMap::new(),
            parked: Vec::new(),
            next_watch: Time::NEVER,
            next_packet: Time::NEVER,
            paths: Default::default(),
            strays: Strays::default(),
            bus: Default::default(),
            scrambler: Scrambler::new(config(), me.0),
        }
    }

    pub fn new_id(&mut self) -> Id {
        self.serial += 1;
        self.serial
    }

    /// Takes in new faults, and lets held-up events try again.
    pub fn catch_up(&mut self) {
        if self.paths.refresh(&network().ledger, config()) {
            std::mem::take(&mut self.parked).into_iter().for_each(|event| self.fire(event));
        }
    }

    /// Does a bounded amount of whatever there is to do.
    pub fn turn(&mut self) {
        self.next_packet = Time::NEVER;
        self.catch_up();
        let now = Time::now();
        self.receive(now);
        if self.next_look <= now {
            self.look_at_doorbells(now);
        }
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let event = timer.remove();
            self.fire(event);
        }
        self.bus.settle(now);
        if self.next_watch <= now {
            self.watch(now);
        }
        self.transmit();
    }

    /// When the next turn is needed, unless a packet comes first.
    pub fn due(&self) -> Time {
        let timer = self.timers.first_key_value().map_or(Time::NEVER, |(key, _)| key.0);
        timer.min(self.next_packet).min(self.next_watch).min(self.next_look).min(self.bus.due())
    }

    /// Gives a region its key.
    pub fn register(&mut self, region: Region) -> Result<u32> {
        if !network().acquire(self.me, region.nic, Resource::Mr) {
            return Err(Rule(25).refuse(ENOMEM, "the NIC has no memory region left"));
        }
        let windows = network().windows(self.me);
        let mut keys = std::iter::repeat_with(|| self.scrambler.bits())
            .filter(|key| *key != 0 && !self.regions.contains_key(key));
        let roomy = keys.by_ref().take(16).find(|&key| windows.has_room_for(key));
        let key = roomy.or_else(|| keys.next()).expect("the keys never end");
        if config().fast && region.is_plain_target() {
            windows.open(key, region.start, region.len);
        }
        self.regions.insert(key, Arc::new(region));
        Ok(key)
    }

    pub fn deregister(&mut self, key: u32) {
        let region = self.regions.remove(&key).expect("an open region");
        if let work @ 1.. = region.local_work.load(Relaxed) {
            let start = region.start;
            Rule(28)
                .flag(format_args!("the MR at {start:#x} was closed under {work} local buffers"));
        }
        network().windows(self.me).close(key);
        region.closed.store(true, Relaxed);
        if region.is_device() {
            self.bus.flush(region.nic);
        }
        network().release(self.me, region.nic, Resource::Mr);
    }

    fn after(&mut self, delay: Duration, event: Event) {
        if delay.is_zero() { self.fire(event) } else { self.at(Time::now() + delay, event) }
    }

    fn at(&mut self, due: Time, event: Event) {
        let serial = self.new_id();
        self.timers.insert((due, serial), event);
    }

    fn fire(&mut self, event: Event) {
        match event {
            Event::Send(transfer) => self.queue(transfer),
            Event::Complete(cq, entry) => self.cq(cq).push(entry),
            Event::Answer(header, status) => self.hear(header, status),
        }
    }
}
