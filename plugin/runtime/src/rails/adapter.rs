//! The protocol's [`Nic`] and [`Host`].
//!
//! The protocol cannot make a [`Buffer`], so each is a part of one that the registry or the rails
//! have given it. The unsafe calls below also rest on two promises of the protocol. It uses a route
//! only between `insert` and `remove`. It uses a buffer only while `is_using` says so, which keeps
//! `deregMr` from returning.

use rustix::time::{ClockId, Timespec, clock_gettime};
use weft_fabric::{Local, Refusal, Remote};
use weft_protocol::wire::Address;
use weft_protocol::{
    Buffer, Capacity, Event, Fault, Host, Nic, NicError, Op, Post, RailChange, Route, Target, Write,
};

use super::completions;
use super::placement::place;
use super::state::{BOUNCE_REGION, Loopback, Rails};

impl Nic for Rails {
    fn insert(&mut self, rail: u8, address: &Address) -> Result<Route, NicError> {
        let inserted = self.set.insert(rail.into(), address.as_bytes());
        inserted.map(Route).map_err(|error| self.blame(rail.into(), error))
    }

    fn remove(&mut self, rail: u8, route: Route) {
        // SAFETY: the protocol removes a route once nothing is in flight on it.
        self.set.with(rail.into(), |rail| unsafe { rail.remove(route.0) })
    }

    fn reserve(&mut self, peers: usize) -> Capacity {
        // Peers' packets are spread over the rails that take any.
        self.set.reserve(peers.div_ceil(self.config.introduction.inboxes.len()))
    }

    #[inline]
    fn target(&self, buffer: Buffer) -> Target<'_> {
        let region = self.registry.region(buffer);
        let address = buffer.address().wrapping_add(region.to_remote);
        Target { address, keys: &region.keys, serial: region.serial }
    }

    #[inline(always)]
    fn send(&mut self, rail: u8, to: Route, frames: &[u8], payload: Buffer, op: Op) -> Post {
        // SAFETY: the payload is the source of a send or a put under way, which nothing may write to.
        let payload = unsafe { host_bytes(payload) };
        let (head, body) = match &mut self.checksums {
            Some(checksums) => (checksums.seal(frames, payload), &[][..]),
            None => (frames, payload),
        };
        // SAFETY: the route is inserted.
        let result = unsafe { self.set.own[usize::from(rail)].send(to.0, head, body, op) };
        outcome(self, rail, result)
    }

    fn send_in_place(&mut self, rail: u8, to: Route, frame: &[u8], source: Buffer, op: Op) -> Post {
        let body = local(self, rail, source);
        // SAFETY: the route is inserted, and the buffer lies in the region of that descriptor.
        let result =
            unsafe { self.set.own[usize::from(rail)].send_in_place(to.0, frame, body, op) };
        outcome(self, rail, result)
    }

    #[inline(always)]
    fn write(&mut self, write: Write, op: Op) -> Post {
        let Write { rail, to, source, address, key, cookie } = write;
        let from = local(self, rail, source);
        let (at, data) = (Remote { address, key }, cookie.map(|cookie| cookie.0));
        let write = weft_fabric::Write { to: to.0, from, at, data };
        if self.held.is_holding {
            self.held.writes.push((rail, write, op));
            return Post::Posted;
        }
        // SAFETY: the route is inserted, and the buffer lies in the region of that descriptor.
        let result = unsafe { self.set.write(rail.into(), write, op) };
        outcome(self, rail, result)
    }

    fn read(&mut self, Write { rail, to, source, address, key, .. }: Write, op: Op) -> Post {
        let (at, from) = (Remote { address, key }, local(self, rail, source));
        let reverse = weft_fabric::Write { to: to.0, from, at, data: None };
        // SAFETY: the route is inserted, and the buffer lies in the region of that descriptor.
        let result = unsafe { self.set.read(rail.into(), reverse, op) };
        outcome(self, rail, result)
    }

    fn upload(&mut self, rail: u8, from: Buffer, to: Buffer, op: Op) -> Post {
        assert!(from.is_in(BOUNCE_REGION) && from.len() <= to.len(), "an upload does not fit");
        let (Loopback { route, bounces }, at) = loop_to(self, rail, to);
        let from = Local { descriptor: bounces, address: from.address(), len: from.len() as u32 };
        let write = weft_fabric::Write { to: route, from, at, data: None };
        // SAFETY: a rail's route to itself is never removed, and the bytes are in the bounce buffers.
        let result = unsafe { self.set.own[usize::from(rail)].write(write, op) };
        outcome(self, rail, result)
    }

    fn flush(&mut self, rail: u8, buffer: Buffer, op: Op) -> Post {
        let (Loopback { route, .. }, at) = loop_to(self, rail, buffer);
        // SAFETY: a rail's route to itself is never removed.
        let result = unsafe { self.set.own[usize::from(rail)].touch(route, at, op) };
        outcome(self, rail, result)
    }

    #[inline(always)]
    fn poll(&mut self, rails: u8, handle: impl FnMut(&mut Self, u8, Event<'_>)) -> bool {
        completions::poll(self, rails, handle)
    }
}

impl Host for Rails {
    fn random(&mut self) -> u64 {
        weft_fabric::random()
    }

    fn micros(&self) -> u32 {
        let Timespec { tv_sec, tv_nsec } = clock_gettime(ClockId::Monotonic);
        (tv_sec as u32).wrapping_mul(1_000_000).wrapping_add(tv_nsec as u32 / 1000)
    }

    fn report(&mut self, rail: u8, host: &str, change: RailChange) {
        self.health.report(rail, self.set.name(rail.into()), host, &change);
    }

    fn describe(&self, address: &Address) -> String {
        self.set.own[0].describe(address.as_bytes())
    }

    fn check_keepalive(&mut self, peer: u64, address: &Address) -> Result<(), NicError> {
        let checked = self.keepalive.as_mut().map_or(Ok(()), |it| it.check(peer, address));
        checked.map_err(|cause| self.on_rail(0, Fault::Peer, cause))
    }

    fn end_keepalive(&mut self, peer: u64) {
        self.keepalive.iter_mut().for_each(|keepalive| keepalive.forget(peer));
    }

    fn checksum(&mut self, buffer: Buffer) -> Result<u32, NicError> {
        // SAFETY: NCCL has lent us these bytes for this send.
        let sum = unsafe { self.checksums.get_or_insert_default().sum(buffer) };
        sum.map_err(|why| self.on_rail(0, Fault::Local, format_args!("no checksum: {why}")))
    }

    fn verify(&mut self, rail: u8, buffer: Buffer, sum: u32) -> Result<(), NicError> {
        // SAFETY: NCCL has lent us these bytes for this receive.
        let matches = unsafe { self.checksums.get_or_insert_default().matches(buffer, sum) };
        let (fault, what) = match matches {
            Ok(true) => return Ok(()),
            Ok(false) => {
                (Fault::Peer, format!("a stripe of {} bytes has a bad checksum", buffer.len()))
            }
            Err(why) => (Fault::Local, format!("no checksum: {why}")),
        };
        Err(self.on_rail(rail.into(), fault, what))
    }

    #[inline]
    fn place(&mut self, bytes: &[u8], to: Buffer) {
        if !bytes.is_empty() {
            // SAFETY: `host_room` checks that `to` has that much host memory, which is lent to us.
            // `bytes` is in a packet or a bounce buffer, so the two do not overlap.
            unsafe { place(bytes, host_room(to, bytes.len())) }
        }
    }

    fn stash(&mut self, bytes: &[u8], bounce: Buffer) {
        // SAFETY: `host_room` checks the length, and nothing else uses a bounce buffer or a staging
        // slot while the protocol holds it.
        unsafe { host_room(bounce, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    fn unstash(&mut self, bounce: Buffer, to: Buffer) {
        assert!(bounce.region() != to.region(), "a bounce buffer is copied onto itself");
        // SAFETY: nothing writes to a bounce buffer that holds a message.
        self.place(unsafe { host_bytes(bounce) }, to);
    }
}

/// The bytes of a buffer in host memory. Panics for GPU memory.
///
/// # Safety
/// Nothing writes to the buffer during `'a`.
#[inline]
unsafe fn host_bytes<'a>(buffer: Buffer) -> &'a [u8] {
    match buffer.len() as usize {
        0 => &[],
        // SAFETY: `host_room` checks that it is host memory, and the caller promises that it is not
        // written.
        len => unsafe { std::slice::from_raw_parts(host_room(buffer, len), len) },
    }
}

/// A pointer to the start of `buffer`. Panics unless the buffer has `len` bytes of host memory.
#[inline]
fn host_room(buffer: Buffer, len: usize) -> *mut u8 {
    assert!(buffer.on_host() && len as u64 <= buffer.len(), "the CPU cannot reach those bytes");
    buffer.address() as *mut u8
}

#[inline(always)]
fn local(rails: &Rails, rail: u8, buffer: Buffer) -> Local {
    let descriptor = rails.registry.region(buffer).descriptors[usize::from(rail)];
    Local { descriptor, address: buffer.address(), len: buffer.len() as u32 }
}

/// How `rail` reaches our own GPU memory `buffer`.
fn loop_to(rails: &Rails, rail: u8, buffer: Buffer) -> (Loopback, Remote) {
    let Target { address, keys, .. } = rails.target(buffer);
    (rails.loopback[usize::from(rail)], Remote { address, key: keys[usize::from(rail)] })
}

#[inline(always)]
fn outcome(rails: &Rails, rail: u8, result: Result<(), Refusal>) -> Post {
    match result {
        Ok(()) => Post::Posted,
        Err(Refusal::Busy | Refusal::Full) => Post::Busy,
        Err(Refusal::Failed(error)) => failed(rails, rail, *error),
    }
}

#[cold]
#[inline(never)]
fn failed(rails: &Rails, rail: u8, error: weft_fabric::Error) -> Post {
    Post::Failed(rails.blame(rail.into(), error).into())
}
