//! The protocol's [`Nic`], made of libfabric rails.

mod bank;
mod news;
mod worker;

use std::fmt::Display;

use rustix::time::{ClockId, Timespec, clock_gettime};
use weft_fabric::{
    Access, Arena, Chunk, Descriptor, Error, Local, Memory, Rail, Refusal, Remote, Source,
};
use weft_protocol::{
    Address, Buffer, ConnectionId, Event, Fault, Introduction, MAX_EAGER_BYTES, Nic, NicError, Op,
    Post, RailNews, Route, Target, Write,
};

use self::bank::Bank;
pub(crate) use self::bank::rail_options;
use self::worker::Order;
use super::checksum::Checksums;
use super::health::Health;
use super::keepalive::Keepalive;
use super::placement::place;
use super::registry::Registry;
use crate::Network;
use crate::network::Device;

/// Enough for 32 connections to have a full pipeline of eager messages.
const BOUNCE_BUFFERS: usize = 256;

/// The unsafe calls below rest on two promises of the protocol. It names a route only between its
/// `insert` and its `remove`. It names a buffer only as the registry gave it, and only while
/// `is_using` says so, which keeps `deregister` from returning with the rails still open.
pub(crate) struct Rails {
    /// First, so that they close before the memory that they use goes.
    pub(super) bank: Bank,
    pub registry: Registry,
    /// How many remote writes one rail's completion queue has room for.
    pub max_landings: usize,
    bounces: Vec<Chunk>,
    /// By rail. Empty unless there is GPU memory, which only a NIC can reach.
    loopback: Vec<Loopback>,
    /// The random number by which peers know this port.
    identity: u64,
    keepalive: Option<Keepalive>,
    pub(super) checksums: Option<Checksums>,
    pub health: Health,
    fails_over: bool,
}

/// What one rail needs to reach our own GPU memory.
struct Loopback {
    route: u64,
    bounces: Descriptor,
}

impl Rails {
    pub fn open(
        network: &Network,
        device: &Device,
        eager: bool,
        cq_size: usize,
    ) -> Result<Self, Error> {
        let (first, settings) = (&device.rails[0], &network.settings);
        let count = if eager { BOUNCE_BUFFERS } else { 0 };
        let mut arena = Arena::new(count * MAX_EAGER_BYTES)?;
        let open = || Bank::open(network, device, cq_size);
        // NCCL may connect while another thread captures a graph, which an allocation would spoil.
        let driver = first.profile.domains_call_cuda.then(|| network.driver().ok()).flatten();
        let relaxed = driver.and_then(|driver| {
            driver.outside_capture(|| Ok(weft_gpu::keeping_current_context(open))).ok()
        });
        let mut bank = relaxed.unwrap_or_else(open)?;
        let memory = Memory { address: arena.address(), len: arena.size(), source: Source::Host };
        let loopback = bank.own.iter_mut().filter(|_| network.gpudirect.is_some()).map(|rail| {
            // SAFETY: only bounce buffers are named in it, and they keep the arena mapped.
            let bounces = unsafe { rail.register(&memory, Access::Source) }?;
            Ok(Loopback { route: rail.insert_itself()?, bounces: rail.descriptor(bounces) })
        });
        let loopback = loopback.collect::<Result<_, Error>>()?;
        let identity = weft_fabric::random();
        let keepalive = first
            .ip
            .filter(|_| first.profile.loses_silently)
            .map(|ip| Keepalive::open(ip, identity, settings.peer_timeout))
            .transpose();
        Ok(Self {
            identity,
            keepalive: keepalive.map_err(|error| Error::of_system("listen", &error))?,
            max_landings: bank.own.iter().map(Rail::room_for_writes).fold(usize::MAX, usize::min),
            registry: Registry::new(!settings.mr_cache_disable),
            bounces: (0..count).map(|_| arena.take(MAX_EAGER_BYTES)).collect(),
            checksums: settings.checksum.then(Checksums::default),
            health: Health::default(),
            fails_over: first.profile.fails_over,
            bank,
            loopback,
        })
    }

    /// What peers are told.
    pub fn introduce(&self, network: &Network) -> Result<Introduction, Error> {
        let address = |bytes: &[u8]| {
            Address::new(bytes)
                .ok_or_else(|| Error::invalid("fi_getname", "the address does not fit a handle"))
        };
        Ok(Introduction {
            endpoint: self.identity,
            control: address(self.bank.own[0].control_address())?,
            rails: (0..self.bank.len())
                .map(|rail| address(&self.bank.data_address(rail)))
                .collect::<Result<_, _>>()?,
            fails_over: self.fails_over,
            pulse: self.keepalive.as_ref().and_then(Keepalive::address),
            eager_bytes: network.settings.eager_max_size.unwrap_or(0) as u16,
            host: network.host.clone(),
            process: std::process::id(),
            terms: network.terms.clone(),
        })
    }

    /// Whether the NICs themselves write, so that closing a region stops the writes into it.
    pub fn writes_natively(&self) -> bool {
        self.bank.own.iter().all(Rail::writes_natively)
    }

    /// Whether threads of their own drive the rails after the first.
    pub fn has_threads(&self) -> bool {
        self.bank.has_workers()
    }

    pub fn bounce_buffers(&self) -> u16 {
        self.bounces.len() as u16
    }

    pub fn describe(&self, address: &Address) -> String {
        self.bank.own[0].describe(address.as_bytes())
    }

    /// Returns whether it has left work undone, and should be called again soon.
    pub fn check_events(&mut self) -> bool {
        self.bank.own.iter_mut().for_each(Rail::check_events);
        self.keepalive.as_mut().is_some_and(Keepalive::tidy)
    }

    #[inline(always)]
    fn outcome(&self, rail: u8, result: Result<(), Refusal>) -> Post {
        match result {
            Ok(()) => Post::Posted,
            Err(Refusal::Busy) => Post::Busy,
            Err(Refusal::Full) => Post::Full,
            Err(Refusal::Failed(error)) => Post::Failed(self.blame(rail.into(), *error)),
        }
    }

    #[cold]
    #[inline(never)]
    fn blame(&self, rail: usize, error: Error) -> NicError {
        let fault = if error.is_timeout() {
            Fault::Path
        } else if error.is_remote() {
            Fault::Peer
        } else {
            Fault::Local
        };
        let cause = error.likely_cause().map(|cause| format!("; {cause}")).unwrap_or_default();
        self.on_rail(rail, fault, format_args!("{error}{cause}"))
    }

    #[cold]
    fn on_rail(&self, rail: usize, fault: Fault, what: impl Display) -> NicError {
        NicError { text: format!("rail {rail} ({}): {what}", self.bank.name(rail)).into(), fault }
    }

    /// How `rail` reaches our own GPU memory `buffer`.
    fn loop_to(&self, rail: u8, buffer: Buffer) -> (&Loopback, Remote) {
        let Target { address, keys } = self.target(buffer);
        (&self.loopback[usize::from(rail)], Remote { address, key: keys[usize::from(rail)] })
    }
}

impl Nic for Rails {
    fn random(&mut self) -> u64 {
        weft_fabric::random()
    }

    fn micros(&self) -> u32 {
        let Timespec { tv_sec, tv_nsec } = clock_gettime(ClockId::Monotonic);
        (tv_sec as u32).wrapping_mul(1_000_000).wrapping_add(tv_nsec as u32 / 1000)
    }

    fn report(&mut self, rail: u8, host: &str, news: RailNews) {
        self.health.report(rail, self.bank.name(rail.into()), host, &news);
    }

    fn take_pulse(&mut self, peer: u64, address: &Address) -> Result<(), NicError> {
        let taken = self.keepalive.as_mut().map_or(Ok(()), |it| it.check(peer, address));
        taken.map_err(|cause| self.on_rail(0, Fault::Peer, cause))
    }

    fn forget_pulse(&mut self, peer: u64) {
        self.keepalive.iter_mut().for_each(|keepalive| keepalive.forget(peer));
    }

    fn checksum(&mut self, buffer: Buffer) -> Result<u32, NicError> {
        // SAFETY: it is registered memory that NCCL has lent us for this send.
        let sum = unsafe { self.checksums.get_or_insert_default().sum(buffer) };
        sum.map_err(|why| self.on_rail(0, Fault::Local, format_args!("no checksum: {why}")))
    }

    fn verify(&mut self, rail: u8, buffer: Buffer, sum: u32) -> Result<(), NicError> {
        // SAFETY: it is registered memory that NCCL has lent us for this receive.
        let (fault, what) =
            match unsafe { self.checksums.get_or_insert_default().matches(buffer, sum) } {
                Ok(true) => return Ok(()),
                Ok(false) => {
                    (Fault::Peer, format!("a stripe of {} bytes has a bad checksum", buffer.len))
                }
                Err(why) => (Fault::Local, format!("no checksum: {why}")),
            };
        Err(self.on_rail(rail.into(), fault, what))
    }

    fn insert(&mut self, rail: u8, address: &Address) -> Result<Route, NicError> {
        let inserted = self.bank.insert(rail.into(), address.as_bytes());
        inserted.map(Route).map_err(|error| self.blame(rail.into(), error))
    }

    fn remove(&mut self, rail: u8, route: Route) {
        // SAFETY: the protocol removes a route once nothing is in flight on it.
        self.bank.with(rail.into(), |rail| unsafe { rail.remove(route.0) })
    }

    #[inline(always)]
    fn target(&self, buffer: Buffer) -> Target<'_> {
        let region = self.registry.region(buffer);
        Target { address: buffer.address.wrapping_add(region.to_remote), keys: &region.keys }
    }

    #[inline(always)]
    fn send(&mut self, rail: u8, to: Route, frames: &[u8], payload: Buffer, op: Op) -> Post {
        let payload = match payload.len {
            0 => &[][..],
            // SAFETY: it is registered host memory that NCCL has lent us for this send.
            len => unsafe {
                std::slice::from_raw_parts(payload.address as *const u8, len as usize)
            },
        };
        let (head, body) = match &mut self.checksums {
            Some(checksums) => (checksums.seal(frames, payload), &[][..]),
            None => (frames, payload),
        };
        // SAFETY: the route is inserted.
        let result = unsafe { self.bank.own[usize::from(rail)].send(to.0, head, body, op) };
        self.outcome(rail, result)
    }

    #[inline(always)]
    fn write(&mut self, write: &Write, op: Op) -> Post {
        let &Write { rail, to, source, address, key, cookie } = write;
        let descriptor = self.registry.region(source).descriptors[usize::from(rail)];
        let from = Local { descriptor, address: source.address, len: source.len };
        let order = Order { to: to.0, from, at: Remote { address, key }, data: cookie.0, op };
        // SAFETY: the route is inserted, and the registry has checked the buffer against its region.
        let result = unsafe { self.bank.write(rail.into(), order) };
        self.outcome(rail, result)
    }

    fn recall(&mut self, connection: ConnectionId) -> Vec<Op> {
        self.bank.workers.iter_mut().flat_map(|worker| worker.recall(connection)).collect()
    }

    fn flush(&mut self, rail: u8, buffer: Buffer, op: Op) -> Post {
        let (&Loopback { route: itself, .. }, at) = self.loop_to(rail, buffer);
        // SAFETY: a rail's route to itself is never removed.
        let result = unsafe { self.bank.own[usize::from(rail)].touch(itself, at, op) };
        self.outcome(rail, result)
    }

    fn upload(&mut self, rail: u8, bounce: u16, to: Buffer, op: Op) -> Post {
        let (&Loopback { route: itself, bounces }, at) = self.loop_to(rail, to);
        let from = Local {
            descriptor: bounces,
            address: self.bounces[usize::from(bounce)].as_ptr() as u64,
            len: to.len,
        };
        // SAFETY: a rail's route to itself is never removed.
        let result = unsafe {
            self.bank.own[usize::from(rail)]
                .write(weft_fabric::Write { to: itself, from, at, data: None }, op)
        };
        self.outcome(rail, result)
    }

    #[inline(always)]
    fn place(&mut self, bytes: &[u8], to: Buffer) {
        assert!(bytes.len() <= to.len as usize, "a message is longer than its buffer");
        if !bytes.is_empty() {
            // SAFETY: it is registered host memory that NCCL has lent us for this receive.
            unsafe { place(bytes, to.address as *mut u8) }
        }
    }

    fn stash(&mut self, bytes: &[u8], bounce: u16) {
        self.bounces[usize::from(bounce)][..bytes.len()].copy_from_slice(bytes);
    }

    fn unstash(&mut self, bounce: u16, to: Buffer) {
        // SAFETY: as in `place`.
        unsafe {
            place(&self.bounces[usize::from(bounce)][..to.len as usize], to.address as *mut u8)
        }
    }

    #[inline(always)]
    fn poll(&mut self, all: bool, handle: impl FnMut(&mut Self, u8, Event<'_>)) -> bool {
        self.read_news(all, handle)
    }
}
