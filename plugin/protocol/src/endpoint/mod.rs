//! The connections of one communicator on one device, and what they share.

mod audit;
mod close;
mod connection;
mod eager;
mod failover;
mod finish;
mod grant;
mod handshake;
mod loss;
mod receive;
mod report;
mod send;
mod transfer;
mod transmit;
mod unattributed;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use slab::Slab;

use self::audit::Audit;
use self::connection::Connection;
pub use self::handshake::ListenerId;
use self::handshake::{Dial, Listener};
use self::unattributed::Unattributed;
use crate::paths::PROBE;
use crate::peer::{Peer, PeerId};
use crate::receiver::Eager;
use crate::report::Report;
use crate::slots::Slots;
use crate::stripe::Scheduler;
use crate::wire::{Flow, Frame, Link};
use crate::{Buffer, Event, Failure, Introduction, Nic, RequestId, Sizes};

/// What an endpoint is and how it behaves.
#[derive(Clone, Debug)]
pub struct Config {
    /// What it tells its peers.
    pub introduction: Introduction,
    /// Equal on endpoints whose providers understand each other.
    pub fabric: u32,
    /// No stripe is cut smaller than this.
    pub min_stripe_bytes: u32,
    /// Set if threads drive the rails after the first. Those then take the messages of this size or
    /// more, and the first the rest, which is spared the way to another core.
    pub threaded_bytes: Option<u32>,
    /// A message up to this size is cheaper to copy into a packet than a second packet is to send.
    pub small_bytes: u32,
    /// How many bounce buffers the [`Nic`] has.
    pub bounce_buffers: u16,
    /// How many remote writes one rail's completion queue has room for: at least 128.
    pub max_landings: usize,
    /// How long a handshake may go unanswered.
    pub connect_timeout: Duration,
    /// How long a peer may be silent once one of the rails to it has failed.
    pub peer_timeout: Duration,
    /// Whether written messages are checked. It is the same on all endpoints that connect.
    pub checksums: bool,
}

/// A connection of an [`Endpoint`], from `connect` or `accept` until `close`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(usize);

impl ConnectionId {
    pub(crate) const NONE: Self = Self(usize::MAX);
}

/// The state of one communicator on one device.
///
/// Nothing here waits. "Not yet" is `Ok(None)`, and a call that answers so has driven the network.
/// Hellos and grants leave with the next such call, so that they travel together; [`Self::tick`]
/// stands in when the application makes none.
#[derive(Debug)]
pub struct Endpoint {
    config: Config,
    now: Instant,
    connections: Slab<Connection>,
    listeners: Slab<Listener>,
    /// The connects under way, by the endpoint and listener that they ask for.
    dials: BTreeMap<(u64, Link), Dial>,
    peers: Slab<Peer>,
    peer_ids: BTreeMap<u64, PeerId>,
    slots: Slots,
    scheduler: Scheduler,
    uses: Uses,
    /// The bounce buffers that are empty, and how many of those no credit stands for.
    free_bounces: Vec<u16>,
    spare_credits: usize,
    /// The most completions that the exposed slots can put on one rail.
    landings: usize,
    /// The transfers and uploads that have not ended.
    jobs: usize,
    /// The peers with frames waiting, the connections with jobs waiting, and those with grants waiting.
    loaded_peers: VecDeque<PeerId>,
    blocked: VecDeque<ConnectionId>,
    starved: VecDeque<ConnectionId>,
    /// When each closed connection stops waiting for its peer's farewell, soonest first.
    closing: VecDeque<(Instant, Link)>,
    /// By slot.
    audits: BTreeMap<u32, Audit>,
    next_watch: Instant,
    polls: u8,
    /// The totals of the peers that are gone.
    forgotten: Report,
    unattributed: Unattributed,
    broken: Option<Failure>,
    dropped: u64,
}

/// How many transfers touch each region.
#[derive(Debug, Default)]
struct Uses(Vec<u32>);

impl Uses {
    #[inline(always)]
    fn begin(&mut self, buffer: Buffer) {
        if buffer.len > 0 {
            let region = buffer.region as usize;
            if region >= self.0.len() {
                self.0.resize(region + 1, 0);
            }
            self.0[region] += 1;
        }
    }

    #[inline]
    fn end(&mut self, buffer: Buffer) {
        if buffer.len > 0 {
            self.0[buffer.region as usize] -= 1;
        }
    }
}

impl Endpoint {
    /// An endpoint with no connections.
    pub fn new(nic: &mut impl Nic, config: Config, now: Instant) -> Self {
        Self {
            now,
            connections: Slab::new(),
            listeners: Slab::new(),
            dials: BTreeMap::new(),
            peers: Slab::new(),
            peer_ids: BTreeMap::new(),
            slots: Slots::new(nic.random() as u8),
            scheduler: Scheduler::new(config.min_stripe_bytes, config.threaded_bytes),
            uses: Uses::default(),
            free_bounces: (0..config.bounce_buffers).rev().collect(),
            spare_credits: config.bounce_buffers.into(),
            landings: 0,
            jobs: 0,
            loaded_peers: VecDeque::new(),
            blocked: VecDeque::new(),
            starved: VecDeque::new(),
            closing: VecDeque::new(),
            audits: BTreeMap::new(),
            next_watch: now,
            polls: 0,
            forgotten: Report::new(config.introduction.rails.len()),
            unattributed: Unattributed::default(),
            broken: None,
            dropped: 0,
            config,
        }
    }

    /// Whether `request` is done. Once it is, it is forgotten.
    #[inline(always)]
    pub fn test(
        &mut self,
        nic: &mut impl Nic,
        id: ConnectionId,
        request: RequestId,
    ) -> Result<Option<&Sizes>, Failure> {
        let connection = &mut self.connections[id.0];
        if !connection.is_done(request)? {
            connection.awaited = true;
            if !self.progress(nic) || !self.connections[id.0].is_done(request)? {
                return Ok(None);
            }
        }
        Ok(Some(self.connections[id.0].requests.take(request)))
    }

    /// Does what is due at `now`, and drives every rail. Returns whether any had news.
    pub fn tick(&mut self, nic: &mut impl Nic, now: Instant) -> bool {
        self.now = now;
        let news = self.drive(nic, true);
        self.expire(nic);
        if now >= self.next_watch {
            self.watch(nic);
        }
        news
    }

    /// Whether a transfer may yet touch `region`. If so, only closing the rails can stop it.
    pub fn is_using(&self, region: u32) -> bool {
        self.uses.0.get(region as usize).is_some_and(|&uses| uses > 0)
    }

    /// Whether a rail has failed, so that no connection works.
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// The name of the host at the other end.
    pub fn peer_host(&self, id: ConnectionId) -> &str {
        &self.peers[self.connections[id.0].peer].paths.host
    }

    /// How many frames and writes were ignored: malformed, repeated, late, or from a stranger.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Drives the network for a call that has to wait. Returns whether there was news.
    #[inline(always)]
    fn progress(&mut self, nic: &mut impl Nic) -> bool {
        // With no write or job due, the other rails have news only if rail 0 has failed for someone.
        let all = self.landings | self.jobs != 0 || {
            self.polls = (self.polls + 1) % 8;
            self.polls == 0 && self.config.introduction.fails_over
        };
        self.drive(nic, all)
    }

    /// The same for a call that is in no hurry, which keeps a copy of all that out of it.
    #[inline(never)]
    fn progress_aside(&mut self, nic: &mut impl Nic) {
        self.progress(nic);
    }

    #[inline(always)]
    fn drive(&mut self, nic: &mut impl Nic, all: bool) -> bool {
        self.transmit(nic);
        let news = nic.poll(
            all,
            #[inline(always)]
            |nic, rail, event| self.on_event(nic, rail, event),
        );
        if news {
            self.transmit(nic);
        }
        news
    }

    #[inline(always)]
    fn on_event(&mut self, nic: &mut impl Nic, rail: u8, event: Event<'_>) {
        match event {
            Event::Finished(op, Ok(())) => self.on_succeeded(nic, op),
            Event::Finished(op, Err(error)) => self.on_failed(nic, op, error),
            Event::Undelivered(op, error, bytes) => self.on_undelivered(nic, op, error, bytes),
            Event::Landed { from, cookie, len } => {
                if self.on_landed(nic, rail, from, cookie, len).is_none() {
                    self.dropped += 1;
                }
            }
            Event::Packet(bytes) => self.on_packet(nic, rail, &bytes),
            Event::Unattributed(error) => self.on_unattributed(error),
            Event::Broken(error) => self.fail_all(nic, error.into()),
        }
    }

    #[inline(always)]
    fn on_packet(&mut self, nic: &mut impl Nic, rail: u8, mut bytes: &[u8]) {
        while let Some((flow, rest)) = Flow::decode(bytes) {
            if self.on_flow(nic, rail, flow).is_none() {
                self.dropped += 1;
            }
            bytes = rest;
        }
        if !bytes.is_empty() {
            self.on_frames(nic, rail, bytes);
        }
    }

    #[cold]
    #[inline(never)]
    fn on_frames(&mut self, nic: &mut impl Nic, rail: u8, mut bytes: &[u8]) {
        while !bytes.is_empty() && bytes != PROBE {
            let Some(frame) = Frame::decode(&mut bytes) else {
                self.dropped += 1;
                break;
            };
            self.dropped += u64::from(self.on_frame(nic, rail, frame).is_none());
        }
    }

    /// Like each handler of what peers send, gives `None` if it was ignored.
    #[inline(always)]
    fn on_flow(&mut self, nic: &mut impl Nic, rail: u8, flow: Flow<'_>) -> Option<()> {
        match flow {
            Flow::Grant { to, seq, credits, grant, keys } => {
                let id = self.hear(to)?;
                self.connections[id.0]
                    .role
                    .sender()?
                    .on_grant(seq, grant, keys, credits)
                    .then_some(())
            }
            Flow::Eager { to, seq, seen, tag, payload } => {
                let id = self.hear(to)?;
                self.on_eager(nic, id, rail, Eager { seq, seen, tag }, payload)
            }
            Flow::Deliver { to, seq, payload } => {
                let id = self.hear(to)?;
                self.on_deliver(nic, id, rail, seq, payload)
            }
        }
    }

    fn on_frame(&mut self, nic: &mut impl Nic, rail: u8, frame: Frame<'_>) -> Option<()> {
        let id = frame.addressee().and_then(|link| self.hear(link));
        match frame {
            Frame::Hello { endpoint, listener, from, sender } => {
                self.on_hello(nic, endpoint, listener, from, &sender)
            }
            Frame::Welcome { from, credits, receiver, .. } => {
                self.on_welcome(nic, id?, from, credits, &receiver)
            }
            Frame::Refuse { .. } => self.on_refuse(nic, id?),
            Frame::Flow(flow) => self.on_flow(nic, rail, flow),
            Frame::Sums { seq, sums, .. } => self.on_sums(nic, id?, seq, sums),
            Frame::Ask { doubt, .. } => self.on_ask(id?, doubt),
            Frame::Answer { doubt, missing, .. } => self.on_answer(nic, id?, doubt, missing),
            Frame::Poke { endpoint, from, asker, .. } => self.on_poke(id, endpoint, from, &asker),
            Frame::Tally { count, .. } => {
                id.map(|id| self.connections[id.0].ledger.on_tally(count))
            }
            Frame::Close { messages, farewell, .. } => self.on_close(nic, id?, messages, farewell),
        }
    }

    /// The connection that a frame is for, whose peer has thus given a sign of life.
    #[inline(always)]
    fn hear(&mut self, link: Link) -> Option<ConnectionId> {
        let id = self.resolve(link)?;
        self.peers[self.connections[id.0].peer].paths.heard = true;
        Some(id)
    }

    #[inline(always)]
    fn resolve(&self, link: Link) -> Option<ConnectionId> {
        let index = link.index();
        (self.connections.get(index)?.link == link).then_some(ConnectionId(index))
    }
}
