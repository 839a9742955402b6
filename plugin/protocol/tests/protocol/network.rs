//! A network that reorders everything, repeats some of it, and has little room.
//!
//! It panics at what real hardware would punish: memory used outside its registration, a write from
//! a stranger, an overrun completion queue, a route removed while in use.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use weft_protocol::*;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(300);

/// One endpoint's hardware and settings.
#[derive(Clone, Debug)]
pub struct Shape {
    pub rails: usize,
    pub queue_depth: usize,
    pub eager_bytes: u16,
    pub bounce_buffers: u16,
    pub max_landings: usize,
    pub terms: &'static str,
    pub fails_over: bool,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            rails: 2,
            queue_depth: 16,
            eager_bytes: 256,
            bounce_buffers: 32,
            max_landings: 128,
            terms: "",
            fails_over: false,
        }
    }
}

pub struct Region {
    pub bytes: Vec<u8>,
    keys: Vec<u64>,
    /// The rails whose writes into GPU memory no read has pushed through yet.
    pub unflushed: u8,
    pub registered: bool,
}

#[derive(Default)]
pub struct Host {
    pub regions: Vec<Region>,
    pub dead: bool,
    /// Nothing of ours leaves, and nothing reaches us, while this is set.
    pub paused: bool,
    /// Polls pass over this rail, as if its turn had not come yet.
    pub unread_rail: Option<usize>,
    /// The next write through this rail lands, but its target is not told and its writer times out.
    pub failing_rail: Option<u8>,
    pub routes: BTreeMap<(u8, u64), usize>,
    pub packets_sent: usize,
    pub bytes_by_rail: [usize; MAX_RAILS],
    queues: [VecDeque<Event<'static>>; MAX_RAILS],
    in_flight: [usize; MAX_RAILS],
    bounces: Vec<Vec<u8>>,
    shape: Shape,
}

impl Host {
    fn bytes(&mut self, buffer: Buffer) -> &mut [u8] {
        if buffer.len == 0 {
            return &mut [];
        }
        let region = &mut self.regions[(buffer.address >> 32) as usize];
        assert!(region.registered, "memory was touched after it was deregistered");
        &mut region.bytes[buffer.address as u32 as usize..][..buffer.len as usize]
    }
}

enum Work {
    Packet(Vec<u8>),
    Write(Write),
    Flush(Buffer),
    Upload(u16, Buffer),
    /// Something has happened, and its completion is on the way.
    Report(Event<'static>),
}

struct Flight {
    from: usize,
    rail: u8,
    to: Route,
    work: Work,
    op: Option<Op>,
}

pub struct Wires {
    pub rng: SmallRng,
    pub hosts: Vec<Host>,
    /// The chance that a post is refused for no reason, and that an arrival is reported twice.
    pub mischief: f64,
    flights: Vec<Flight>,
}

fn route(host: usize, rail: u8) -> Route {
    Route((host as u64) << 8 | u64::from(rail))
}

fn parts(route: Route) -> (usize, u8) {
    ((route.0 >> 8) as usize, route.0 as u8)
}

impl Wires {
    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
            && self.hosts.iter().all(|host| host.dead || host.queues.iter().all(VecDeque::is_empty))
    }

    /// Moves one flight, chosen at random, a stage on.
    pub fn step(&mut self) {
        if self.flights.is_empty() {
            return;
        }
        let place = self.rng.random_range(0..self.flights.len());
        let Flight { from, to, .. } = self.flights[place];
        if self.hosts[from].paused || self.hosts[parts(to).0].paused {
            return;
        }
        let Flight { rail, work, op, .. } = self.flights.swap_remove(place);
        let (target, target_rail) = parts(to);
        if let Work::Report(event) = work {
            return self.complete(target, target_rail, event);
        }
        if self.hosts[from].dead {
            return;
        }
        let result = if self.hosts[target].dead {
            Err(NicError { text: "the peer is gone".into(), fault: Fault::Peer })
        } else {
            assert!(
                from == target || self.hosts[from].routes.contains_key(&(rail, to.0)),
                "a route was removed under its work"
            );
            self.perform(from, rail, to, work)
        };
        self.report(route(from, rail), Event::Finished(op.unwrap(), result));
    }

    fn perform(&mut self, from: usize, rail: u8, to: Route, work: Work) -> Result<(), NicError> {
        let (target, target_rail) = parts(to);
        let copies = 1 + usize::from(self.rng.random_bool(self.mischief));
        match work {
            Work::Packet(bytes) => {
                (0..copies).for_each(|_| self.report(to, Event::Packet(bytes.clone().into())))
            }
            Work::Write(write) => {
                let bytes = self.hosts[from].bytes(write.source).to_vec();
                let (host, writer) = (&mut self.hosts[target], route(from, rail));
                assert!(
                    host.routes.contains_key(&(target_rail, writer.0)),
                    "the target does not know the writer"
                );
                let buffer = Buffer {
                    region: (write.address >> 32) as u32,
                    address: write.address,
                    ..write.source
                };
                host.bytes(buffer).copy_from_slice(&bytes);
                let region = &mut host.regions[buffer.region as usize];
                assert_eq!(write.key, region.keys[usize::from(target_rail)], "wrong key");
                region.unflushed |= 1 << target_rail;
                self.hosts[from].bytes_by_rail[usize::from(rail)] += bytes.len();
                if self.hosts[from].failing_rail.take_if(|failing| *failing == rail).is_some() {
                    return Err(NicError { text: "it timed out".into(), fault: Fault::Path });
                }
                // A duplicate comes right behind, since 6 bits of generation cannot outlast any delay.
                let landed =
                    || Event::Landed { from: Some(writer), cookie: write.cookie, len: buffer.len };
                if copies == 1 {
                    self.report(to, landed());
                } else {
                    self.complete(target, target_rail, landed());
                    self.hosts[target].queues[usize::from(target_rail)].push_back(landed());
                }
            }
            Work::Flush(buffer) => {
                self.hosts[from].bytes(buffer);
                self.hosts[from]
                    .regions
                    .iter_mut()
                    .for_each(|region| region.unflushed &= !(1 << rail));
            }
            Work::Upload(bounce, buffer) => {
                let host = &mut self.hosts[from];
                let bytes = host.bounces[usize::from(bounce)].clone();
                host.bytes(buffer).copy_from_slice(&bytes);
                host.regions[buffer.region as usize].unflushed |= 1;
            }
            Work::Report(_) => unreachable!(),
        }
        Ok(())
    }

    fn report(&mut self, to: Route, event: Event<'static>) {
        self.flights.push(Flight {
            from: parts(to).0,
            rail: 0,
            to,
            work: Work::Report(event),
            op: None,
        });
    }

    fn complete(&mut self, host: usize, rail: u8, event: Event<'static>) {
        let host = &mut self.hosts[host];
        let queue = &mut host.queues[usize::from(rail)];
        queue.push_back(event);
        let cookies = queue.iter().filter_map(|event| {
            if let Event::Landed { cookie, .. } = event { Some(cookie.0) } else { None }
        });
        let landings = cookies.collect::<std::collections::BTreeSet<_>>().len();
        assert!(
            self.mischief > 0.0 || landings <= host.shape.max_landings,
            "the completion queue overflowed"
        );
    }

    /// Puts a packet or a write's completion straight into a host's queue, as a stranger might.
    pub fn inject(&mut self, host: usize, event: Event<'static>) {
        self.hosts[host].queues[0].push_back(event);
    }
}

pub struct SimNic {
    host: usize,
    wires: Rc<RefCell<Wires>>,
    keys: Vec<Vec<u64>>,
    rails: usize,
}

impl SimNic {
    fn post(&mut self, rail: u8, to: Route, work: Work, op: Op) -> Post {
        let wires = &mut *self.wires.borrow_mut();
        let host = &mut wires.hosts[self.host];
        if host.in_flight[usize::from(rail)] >= host.shape.queue_depth {
            return Post::Full;
        }
        if wires.rng.random_bool(wires.mischief) {
            return Post::Busy;
        }
        host.in_flight[usize::from(rail)] += 1;
        host.packets_sent += usize::from(matches!(work, Work::Packet(_)));
        wires.flights.push(Flight { from: self.host, rail, to, work, op: Some(op) });
        Post::Posted
    }

    fn with_host<T>(&self, body: impl FnOnce(&mut Host) -> T) -> T {
        body(&mut self.wires.borrow_mut().hosts[self.host])
    }
}

impl Nic for SimNic {
    /// Every counter starts from one of these, so each is about to wrap.
    fn random(&mut self) -> u64 {
        let rng = &mut self.wires.borrow_mut().rng;
        let wrap = if rng.random() { u64::MAX } else { i32::MAX as u64 };
        wrap - rng.random_range(0..4)
            - if rng.random_bool(0.5) { 0 } else { rng.random_range(0..60) }
    }

    fn micros(&self) -> u32 {
        0
    }

    fn report(&mut self, _: u8, _: &str, news: RailNews) {
        let may_fail = self.with_host(|host| host.shape.fails_over);
        assert!(may_fail, "no rail fails here, but one is said to be {news:?}");
    }

    fn take_pulse(&mut self, _: u64, _: &Address) -> Result<(), NicError> {
        unreachable!("no endpoint here has a pulse")
    }

    fn forget_pulse(&mut self, _: u64) {}

    fn checksum(&mut self, _: Buffer) -> Result<u32, NicError> {
        unreachable!("checksums are off")
    }

    fn verify(&mut self, _: u8, _: Buffer, _: u32) -> Result<(), NicError> {
        unreachable!("checksums are off")
    }

    fn insert(&mut self, rail: u8, address: &Address) -> Result<Route, NicError> {
        let &[host, remote_rail] = address.as_bytes() else {
            return Err(NicError { text: "a bad address".into(), fault: Fault::Local });
        };
        let route = route(host.into(), remote_rail);
        self.with_host(|host| *host.routes.entry((rail, route.0)).or_default() += 1);
        Ok(route)
    }

    fn remove(&mut self, rail: u8, route: Route) {
        self.with_host(|host| {
            let references = host.routes.get_mut(&(rail, route.0)).unwrap();
            *references -= 1;
            if *references == 0 {
                host.routes.remove(&(rail, route.0));
            }
        });
    }

    fn target(&self, buffer: Buffer) -> Target<'_> {
        Target { address: buffer.address, keys: &self.keys[buffer.region as usize] }
    }

    fn send(&mut self, rail: u8, to: Route, frames: &[u8], payload: Buffer, op: Op) -> Post {
        assert!(payload.on_host && frames.len() + payload.len as usize <= MAX_PACKET_BYTES);
        let packet = self.with_host(|host| [frames, host.bytes(payload)].concat());
        self.post(rail, to, Work::Packet(packet), op)
    }

    fn write(&mut self, write: &Write, op: Op) -> Post {
        assert!(write.source.len > 0);
        self.post(write.rail, write.to, Work::Write(*write), op)
    }

    fn flush(&mut self, rail: u8, buffer: Buffer, op: Op) -> Post {
        self.post(rail, route(self.host, rail), Work::Flush(buffer), op)
    }

    fn upload(&mut self, rail: u8, bounce: u16, to: Buffer, op: Op) -> Post {
        self.post(rail, route(self.host, rail), Work::Upload(bounce, to), op)
    }

    fn place(&mut self, bytes: &[u8], to: Buffer) {
        assert!(to.on_host || bytes.is_empty(), "the CPU touched GPU memory");
        self.with_host(|host| host.bytes(to)[..bytes.len()].copy_from_slice(bytes));
    }

    fn stash(&mut self, bytes: &[u8], bounce: u16) {
        self.with_host(|host| host.bounces[usize::from(bounce)] = bytes.to_vec());
    }

    fn unstash(&mut self, bounce: u16, to: Buffer) {
        let bytes = self.with_host(|host| host.bounces[usize::from(bounce)].clone());
        self.place(&bytes, to);
    }

    fn poll(&mut self, all: bool, mut handle: impl FnMut(&mut Self, u8, Event<'_>)) -> bool {
        let mut news = false;
        let unread = self.with_host(|host| host.unread_rail);
        for rail in (0..if all { self.rails } else { 1 }).filter(|&rail| Some(rail) != unread) {
            let batch: Vec<_> = {
                let wires = &mut *self.wires.borrow_mut();
                let host = &mut wires.hosts[self.host];
                let count = host.queues[rail].len().min(wires.rng.random_range(1..=16));
                let batch = host.queues[rail].range(..count);
                host.in_flight[rail] -=
                    batch.filter(|it| matches!(it, Event::Finished(..))).count();
                host.queues[rail].drain(..count).collect()
            };
            news |= !batch.is_empty();
            batch.into_iter().for_each(|event| handle(self, rail as u8, event));
        }
        news
    }
}

pub fn introduction(host: usize, shape: &Shape) -> Introduction {
    let address = |rail| Address::new(&[host as u8, rail as u8]).unwrap();
    Introduction {
        endpoint: 1000 + host as u64,
        control: address(0),
        rails: (0..shape.rails).map(address).collect(),
        fails_over: shape.fails_over,
        pulse: None,
        eager_bytes: shape.eager_bytes,
        host: format!("host{host}"),
        process: 100 + host as u32,
        terms: shape.terms.into(),
    }
}

pub struct Node {
    pub endpoint: Endpoint,
    pub nic: SimNic,
}

/// A connection from node `from` to node `to`.
#[derive(Clone, Copy)]
pub struct Pipe {
    pub from: usize,
    pub to: usize,
    pub sender: ConnectionId,
    pub receiver: ConnectionId,
}

pub struct World {
    pub wires: Rc<RefCell<Wires>>,
    pub nodes: Vec<Node>,
    pub now: Instant,
}

impl World {
    pub fn new(seed: u64, mischief: f64, shapes: &[Shape]) -> Self {
        let host = |shape: &Shape| Host {
            shape: shape.clone(),
            bounces: vec![Vec::new(); shape.bounce_buffers.into()],
            ..Host::default()
        };
        let wires = Wires {
            rng: SmallRng::seed_from_u64(seed),
            hosts: shapes.iter().map(host).collect(),
            mischief,
            flights: Vec::new(),
        };
        let (wires, now) = (Rc::new(RefCell::new(wires)), Instant::now());
        let node = |(host, shape): (usize, &Shape)| {
            let introduction = introduction(host, shape);
            let &Shape { bounce_buffers, max_landings, .. } = shape;
            let config = Config {
                introduction,
                fabric: 7,
                min_stripe_bytes: 128,
                threaded_bytes: None,
                small_bytes: u32::MAX,
                bounce_buffers,
                max_landings,
                connect_timeout: CONNECT_TIMEOUT,
                peer_timeout: CONNECT_TIMEOUT,
                checksums: false,
            };
            let mut nic =
                SimNic { host, wires: Rc::clone(&wires), keys: Vec::new(), rails: shape.rails };
            Node { endpoint: Endpoint::new(&mut nic, config, now), nic }
        };
        Self { nodes: shapes.iter().enumerate().map(node).collect(), wires, now }
    }

    pub fn pair(seed: u64) -> (Self, Pipe) {
        let mut world = Self::new(seed, 0.0, &[Shape::default(), Shape::default()]);
        let pipe = world.connect(0, 1);
        (world, pipe)
    }

    pub fn on<T>(&mut self, node: usize, body: impl FnOnce(&mut Endpoint, &mut SimNic) -> T) -> T {
        let Node { endpoint, nic } = &mut self.nodes[node];
        body(endpoint, nic)
    }

    pub fn host<T>(&self, node: usize, body: impl FnOnce(&mut Host) -> T) -> T {
        body(&mut self.wires.borrow_mut().hosts[node])
    }

    pub fn register(&mut self, node: usize, bytes: Vec<u8>, on_host: bool) -> Buffer {
        let (nic, len) = (&mut self.nodes[node].nic, bytes.len() as u32);
        let (host, region) = (&mut self.wires.borrow_mut().hosts[node], nic.keys.len() as u32);
        let keys: Vec<_> =
            (0..host.shape.rails as u64).map(|rail| u64::from(region) << 8 | rail).collect();
        nic.keys.push(keys.clone());
        host.regions.push(Region { bytes, keys, unflushed: 0, registered: true });
        Buffer { region, address: u64::from(region) << 32, len, on_host }
    }

    pub fn read(&self, node: usize, buffer: Buffer) -> Vec<u8> {
        self.host(node, |host| host.bytes(buffer).to_vec())
    }

    pub fn write(&self, node: usize, buffer: Buffer, bytes: &[u8]) {
        self.host(node, |host| host.bytes(buffer).copy_from_slice(bytes));
    }

    /// Another way to the same memory.
    pub fn view(&self) -> Self {
        Self { wires: Rc::clone(&self.wires), nodes: Vec::new(), now: self.now }
    }

    /// Lets the network run, with no help from any node, until `poll` has an answer.
    pub fn until<T>(&mut self, mut poll: impl FnMut(&mut Self) -> Option<T>) -> T {
        let answer = (0..100_000).find_map(|_| {
            self.wires.borrow_mut().step();
            poll(self)
        });
        answer.expect("it hangs")
    }

    pub fn tick(&mut self) {
        for node in 0..self.nodes.len() {
            let now = self.now;
            if !self.host(node, |host| host.dead) {
                self.on(node, |endpoint, nic| endpoint.tick(nic, now));
            }
        }
    }

    /// Runs the network and every node until nothing more happens.
    pub fn settle(&mut self) {
        let mut quiet = 0;
        self.until(|world| {
            world.tick();
            quiet = if world.wires.borrow().is_idle() { quiet + 1 } else { 0 };
            (quiet == 40).then_some(())
        });
    }

    /// The outcomes of a connect and its accept.
    pub fn try_connect(&mut self, from: usize, to: usize) -> [Result<ConnectionId, Failure>; 2] {
        let (listener, handle) = self.on(to, |endpoint, nic| endpoint.listen(nic)).unwrap();
        let handle = Handle::decode(&handle.encode()).unwrap();
        let (now, mut sender, mut receiver) = (self.now, None, None);
        let ends = self.until(|world| {
            sender = sender.take().or_else(|| {
                world.on(from, |endpoint, nic| endpoint.connect(nic, &handle, now)).transpose()
            });
            receiver = receiver.take().or_else(|| {
                world.on(to, |endpoint, nic| endpoint.accept(nic, listener, now)).transpose()
            });
            world.tick();
            sender.clone().zip(receiver.clone())
        });
        self.on(to, |endpoint, nic| endpoint.close_listener(nic, listener));
        ends.into()
    }

    pub fn connect(&mut self, from: usize, to: usize) -> Pipe {
        let [sender, receiver] = self.try_connect(from, to).map(Result::unwrap);
        Pipe { from, to, sender, receiver }
    }

    pub fn send(
        &mut self,
        pipe: Pipe,
        buffer: Buffer,
        tag: i32,
    ) -> Result<Option<RequestId>, Failure> {
        self.on(pipe.from, |endpoint, nic| endpoint.send(nic, pipe.sender, buffer, tag))
    }

    pub fn receive(
        &mut self,
        pipe: Pipe,
        group: &[(Buffer, i32)],
    ) -> Result<Option<RequestId>, Failure> {
        self.on(pipe.to, |endpoint, nic| endpoint.receive(nic, pipe.receiver, group))
    }

    pub fn test(
        &mut self,
        node: usize,
        id: ConnectionId,
        request: RequestId,
    ) -> Result<Option<Vec<u32>>, Failure> {
        self.on(node, |endpoint, nic| endpoint.test(nic, id, request).map(|it| it.copied()))
            .map(|sizes| sizes.map(|sizes| sizes.to_vec()))
    }
}
