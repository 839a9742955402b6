//! The protocol's view of the network.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rand::Rng;
use weft_protocol::wire::{Address, Handle, Introduction, Link};
use weft_protocol::*;

use crate::memory::Memory;
use crate::network::{Network, Spot, Work};
use crate::scenario::{CONNECT_TIMEOUT, PEER_TIMEOUT, Scenario};

pub fn error(fault: Fault) -> NicError {
    let text = if fault == Fault::Path { "timed out" } else { "the peer is gone" };
    NicError { text: text.into(), fault }
}

pub fn key(region: u32, rail: u8) -> u64 {
    u64::from(region) << 8 | u64::from(rail)
}

#[derive(Clone)]
pub struct SimNic {
    pub rank: usize,
    pub identity: u64,
    network: Rc<RefCell<Network>>,
    /// By region and rail.
    keys: Vec<Vec<u64>>,
    drawn: u64,
}

impl SimNic {
    /// One for each rank of the `network`.
    pub fn all(network: Network) -> Vec<Self> {
        let (ranks, network) = (network.hosts.len(), Rc::new(RefCell::new(network)));
        let nic = |rank| {
            let (identity, network) = (1000 + rank as u64, network.clone());
            Self { rank, identity, network, keys: Vec::new(), drawn: 0 }
        };
        (0..ranks).map(nic).collect()
    }

    pub fn net(&self) -> RefMut<'_, Network> {
        self.network.borrow_mut()
    }

    pub fn memory(&self) -> RefMut<'_, Memory> {
        RefMut::map(self.net(), |network| &mut network.hosts[self.rank].memory)
    }

    pub fn now(&self) -> Instant {
        self.network.borrow().instant()
    }

    pub fn rails(&self) -> usize {
        self.net().scenario.rails[self.rank]
    }

    /// Makes a region of that communicator's.
    pub fn register(&mut self, owner: u64) -> u32 {
        let region = self.keys.len() as u32;
        self.keys.push((0..self.rails() as u8).map(|rail| key(region, rail)).collect());
        self.memory().owners.push(owner);
        region
    }

    /// A buffer with a region of its own.
    pub fn lend(&mut self, owner: u64, bytes: Vec<u8>, on_host: bool) -> Buffer {
        let region = self.register(owner);
        self.memory().lend(region, bytes, on_host)
    }

    pub fn config(&self) -> Config {
        let address = |rail| Address::new(&[self.rank as u8, rail as u8]).unwrap();
        let Scenario { fails_over, keepalive, max_landings, .. } = self.net().scenario;
        let introduction = Introduction {
            endpoint: self.identity,
            rails: (0..self.rails()).map(address).collect(),
            inboxes: (0..if fails_over { self.rails() } else { 1 }).map(address).collect(),
            keepalive: keepalive.then(|| address(0)),
            eager_bytes: 256,
            host: format!("høst{}", self.rank),
            process: 100 + self.rank as u32,
            rank: Some(self.rank as u32),
            settings: String::new(),
        };
        Config {
            introduction,
            fabric: 7,
            fails_over,
            is_offloaded: fails_over,
            striping: Striping {
                stripe_bytes: 128,
                rounds_up: false,
                threaded_bytes: None,
                packet_bytes: 0,
            },
            max_landings,
            connect_timeout: Duration::from_micros(CONNECT_TIMEOUT),
            peer_timeout: Duration::from_micros(PEER_TIMEOUT),
        }
    }

    pub fn endpoint(
        &mut self,
        config: Config,
        bounces: usize,
        options: net::Options,
    ) -> net::Endpoint {
        let bounces = self.lend(0, vec![0; bounces * MAX_EAGER_BYTES], true);
        let checksums = self.net().scenario.checksums;
        net::Endpoint::new(config, net::Options { bounces, checksums, ..options }, self.now())
    }

    /// Its handle for a GIN group.
    pub fn handle(&mut self) -> Handle {
        let contact = self.config().introduction.contact();
        Handle { fabric: 7, contact, listener: Link::new(0, self.random() as u32) }
    }

    /// Puts together the slices that `read` gives.
    pub fn collect(&self, read: impl Fn(&Self, usize) -> ReportSlice) -> weft_status::Port {
        collect_report(|start| Ok::<_, ()>(read(self, start))).unwrap()
    }

    fn spot(&self, rail: u8) -> Spot {
        Spot(self.rank, rail)
    }
}

impl Host for SimNic {
    /// Counters start from these, so each is about to wrap. They are secrets too, so none comes twice.
    fn random(&mut self) -> u64 {
        let rng = &mut self.network.borrow_mut().rng;
        self.drawn += rng.random_range(1..8);
        (if rng.random() { u64::MAX } else { i32::MAX as u64 }) - self.drawn
    }

    fn micros(&self) -> u32 {
        (self.net().now as u32).wrapping_sub(1000)
    }

    fn report(&mut self, rail: u8, host: &str, change: RailChange) {
        assert!(!host.is_empty(), "a report on a rail names no peer");
        let mut network = self.net();
        trace!(network, "{:?} to {host}: {change:?}", self.spot(rail));
        let name = match change {
            RailChange::Failed(_) => "rails reported as failed",
            RailChange::Recovered => "rails reported as recovered",
            RailChange::Slow => "rails reported as slow",
            RailChange::Fast => "rails reported as fast again",
        };
        network.count(name);
    }

    fn describe(&self, address: &Address) -> String {
        format!("{:?}", address.as_bytes())
    }

    fn check_keepalive(&mut self, identity: u64, address: &Address) -> Result<(), NicError> {
        let (mut network, peer) = (self.net(), usize::from(address.as_bytes()[0]));
        network.count("keepalives checked");
        let is_cut = network.is_down(Spot(peer, 0)) || network.is_down(self.spot(0));
        let answers = !is_cut && !network.hosts[peer].gone && identity == 1000 + peer as u64;
        if answers { Ok(()) } else { Err(error(Fault::Peer)) }
    }

    fn end_keepalive(&mut self, _: u64) {}

    fn checksum(&mut self, buffer: Buffer) -> Result<u32, NicError> {
        let mut hasher = DefaultHasher::new();
        hasher.write(self.memory().bytes(buffer));
        Ok(hasher.finish() as u32)
    }

    fn verify(&mut self, _: u8, buffer: Buffer, sum: u32) -> Result<(), NicError> {
        assert_eq!(self.checksum(buffer)?, sum, "{buffer:x?} was checked before it was whole");
        Ok(())
    }

    fn place(&mut self, bytes: &[u8], to: Buffer) {
        assert!(to.on_host() || bytes.is_empty(), "the CPU touched GPU memory");
        self.memory().fill(to.slice(0, bytes.len() as u64).address(), bytes);
    }

    fn stash(&mut self, bytes: &[u8], bounce: Buffer) {
        self.place(bytes, bounce);
    }

    fn unstash(&mut self, bounce: Buffer, to: Buffer) {
        let bytes = self.memory().bytes(bounce).to_vec();
        self.place(&bytes, to);
    }
}

impl Nic for SimNic {
    fn reserve(&mut self, _: usize) -> Capacity {
        let capacity = self.net().scenario.capacity;
        Capacity { packets: capacity, transfers: capacity }
    }

    fn insert(&mut self, rail: u8, address: &Address) -> Result<Route, NicError> {
        let &[rank, remote] = address.as_bytes() else { panic!("{address:?} is nobody's") };
        let to = Spot(rank.into(), remote);
        self.net().rail(self.spot(rail)).routes.push(to);
        Ok(to.into())
    }

    fn remove(&mut self, rail: u8, route: Route) {
        let mut network = self.net();
        let routes = &mut network.rail(self.spot(rail)).routes;
        let place = routes.iter().position(|&known| known == route.into());
        routes.swap_remove(place.expect("a route was removed twice"));
    }

    fn target(&self, buffer: Buffer) -> Target<'_> {
        let (keys, serial) = (&self.keys[buffer.region() as usize], u64::from(buffer.region()) + 1);
        Target { address: buffer.address(), keys, serial }
    }

    fn send(&mut self, rail: u8, to: Route, frames: &[u8], payload: Buffer, op: Op) -> Post {
        assert!(payload.on_host() && frames.len() + payload.len() as usize <= MAX_PACKET_BYTES);
        let packet = [frames, self.memory().bytes(payload)].concat();
        self.net().post(self.spot(rail), to.into(), Work::Packet(packet), op)
    }

    fn send_in_place(&mut self, rail: u8, to: Route, frame: &[u8], source: Buffer, op: Op) -> Post {
        assert!(frame.len() <= 32 && !source.is_empty());
        self.net().count("messages sent in place");
        self.net().post(self.spot(rail), to.into(), Work::InPlace(frame.into(), source), op)
    }

    fn write(&mut self, write: Write, op: Op) -> Post {
        assert!(!write.source.is_empty());
        self.net().post(self.spot(write.rail), write.to.into(), Work::Write(write), op)
    }

    fn read(&mut self, write: Write, op: Op) -> Post {
        self.net().count("reads of other ranks");
        self.net().post(self.spot(write.rail), write.to.into(), Work::Read(write), op)
    }

    fn flush(&mut self, rail: u8, buffer: Buffer, op: Op) -> Post {
        self.net().post(self.spot(rail), self.spot(rail), Work::Flush(buffer), op)
    }

    fn upload(&mut self, rail: u8, from: Buffer, to: Buffer, op: Op) -> Post {
        self.net().post(self.spot(rail), self.spot(rail), Work::Upload { from, to }, op)
    }

    fn poll(&mut self, rails: u8, mut handle: impl FnMut(&mut Self, u8, Event<'_>)) -> bool {
        let (mut batch, mut has_events) = (VecDeque::new(), false);
        for rail in (0..self.rails() as u8).filter(|rail| rails >> rail & 1 == 1) {
            self.net().poll(self.spot(rail), &mut batch);
            has_events |= !batch.is_empty();
            batch.drain(..).for_each(|event| handle(self, rail, event));
        }
        has_events
    }
}
