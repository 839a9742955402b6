//! A remote endpoint: how to reach it, and the packets that wait for it.

use std::collections::VecDeque;

use weft_buffer::Buffer;
use weft_status::{Party, Traffic};

use super::config::Config;
use super::lanes::{Lanes, each_bit};
use super::liveness::Liveness;
use super::load::{Load, Pool};
use super::outbox::Outbox;
use crate::nic::{Host, Nic, NicError, Op, Post, Purpose, Route};
use crate::wire::{Address, Contact, Introduction, PROBE};

/// Why something was not posted.
#[derive(Debug)]
pub enum Blocked {
    /// The peer has used up its share, or has no working lane. One of its own completions unblocks it.
    ByItself,
    /// The rail has no room, so the post is tried again at the next poll.
    ByRail,
    Failed(Box<NicError>),
}

pub type Posted<T = ()> = Result<T, Blocked>;

/// Converts the outcome of a post, and sets `was_refused` if the provider was busy.
#[inline]
pub fn check(post: Post, was_refused: &mut bool) -> Posted {
    match post {
        Post::Posted => Ok(()),
        Post::Busy => {
            *was_refused = true;
            Err(Blocked::ByRail)
        }
        Post::Failed(error) => Err(Blocked::Failed(error)),
    }
}

#[derive(Debug, Default)]
pub struct Peer {
    pub endpoint: u64,
    /// Empty until the peer has introduced itself.
    pub host: String,
    pub lanes: Lanes,
    pub outbox: Outbox,
    pub liveness: Liveness,
    /// The transfers that have stripes to post, oldest first. Some may have ended since.
    pub transfers: VecDeque<u32>,
    /// Why the peer was lost, if it was. A new connection to its endpoint then gets a new `Peer`.
    pub loss: Option<NicError>,
    /// How many messages and operations we have sent to the peer, and received from it.
    pub messages: (u64, u64),
    /// The address of its keepalive listener, until the keepalive fails.
    pub keepalive: Option<Address>,
    /// Counts the connections to the peer, plus one while its loss has yet to be reported.
    pub holders: usize,
    /// Whether it is in the queue for a turn.
    pub is_ready: bool,
    /// Whether its next completion must give it a turn: to post what it could not, or to be forgotten.
    pub is_parked: bool,
    process: u32,
    rank: Option<u32>,
    /// Where each of its rails takes packets, as far as that is known.
    inboxes: Vec<Address>,
}

impl Peer {
    pub fn new(config: &Config, Contact { endpoint, first, second }: Contact) -> Self {
        let inboxes: Vec<_> = [first].into_iter().chain(second).collect();
        let rails = (config.introduction.rails.len(), inboxes.len());
        // Whatever number of rails the peer turns out to have, its first lanes are these.
        let count = if config.fails_over { rails.0.max(rails.1).min(2) } else { 1 };
        let mut peer = Self { endpoint, inboxes, ..Self::default() };
        peer.lanes.extend(count, rails, config.fails_over);
        peer.liveness.is_heard = true;
        peer
    }

    pub fn contact(&self) -> Contact {
        Contact::new(self.endpoint, &self.inboxes)
    }

    /// Records the peer's introduction, and adds lanes for the rest of its rails.
    pub fn introduce(&mut self, config: &Config, them: &Introduction) {
        (self.host, self.process, self.rank) = (them.host.clone(), them.process, them.rank);
        (self.inboxes, self.keepalive) = (them.inboxes.clone(), them.keepalive.clone());
        let rails = (config.introduction.rails.len(), them.rails.len());
        let fails_over = config.fails_over && them.inboxes.len() == rails.1;
        self.lanes.extend(rails.0.max(rails.1), rails, fails_over);
        // Identities are random, so the packets to and from many peers are spread over all rails.
        self.lanes.set_home(config.introduction.endpoint.wrapping_add(self.endpoint));
    }

    /// Whether anything waits to be posted.
    pub fn has_work(&self) -> bool {
        !self.outbox.is_empty() || !self.transfers.is_empty() || self.lanes.to_probe() != 0
    }

    /// Whether a new transfer may be posted at once, without queueing.
    pub fn takes_transfer(&self) -> bool {
        self.transfers.is_empty() && self.loss.is_none()
    }

    /// Whether the NIC has taken every packet for it, or never will.
    pub fn has_posted_all(&self) -> bool {
        self.loss.is_some() || self.outbox.is_empty()
    }

    /// Whether every packet for it has been delivered, or never will be.
    pub fn is_silent(&self) -> bool {
        self.loss.is_some() || (self.outbox.is_empty() && self.lanes.is_silent())
    }

    /// Posts the probes and the packets that wait. `id` is this peer's number.
    #[inline(always)]
    pub fn post_packets(&mut self, id: usize, nic: &mut impl Nic, load: &mut Load) -> Posted {
        let probes =
            if self.lanes.to_probe() == 0 { Ok(()) } else { self.post_probes(id, nic, load) };
        while !self.outbox.is_empty() {
            match self.post_packet(id, nic, load, Buffer::EMPTY) {
                Err(Blocked::ByItself) => return probes.and(Err(Blocked::ByItself)),
                posted => _ = posted?,
            }
        }
        probes
    }

    /// Posts the front packet of the outbox with `payload` behind it, and gives its lane.
    #[inline(always)]
    pub fn post_packet(
        &mut self,
        id: usize,
        nic: &mut impl Nic,
        load: &mut Load,
        payload: Buffer,
    ) -> Posted<u8> {
        let index = self.lanes.for_packet().ok_or(Blocked::ByItself)?;
        let lane = self.lanes.get(index);
        let rail = lane.local;
        if !load.admits(Pool::Packets, rail, lane.packets) {
            return Err(if lane.packets > 0 { Blocked::ByItself } else { Blocked::ByRail });
        }
        let route = match lane.packet_route {
            Some(route) => route,
            None => self.route(nic, index).map_err(|error| Blocked::Failed(error.into()))?,
        };
        let (stamp, frames) = self.outbox.front().ok_or(Blocked::ByItself)?;
        let op =
            Op { purpose: Purpose::Packet, lane: index, id: id as u32, stamp, ..Op::default() };
        let post = nic.send(rail, route, frames, payload, op);
        check(post, &mut self.liveness.packets.was_refused)?;
        self.outbox.pop();
        self.lanes.begin_packet(index, load);
        Ok(index)
    }

    /// Posts the probes that are due. A full rail, as a dead one soon is, holds up no other lane.
    #[cold]
    fn post_probes(&mut self, id: usize, nic: &mut impl Nic, load: &mut Load) -> Posted {
        let mut outcome = Ok(());
        for index in each_bit(self.lanes.due_probes(load)) {
            let route = self.route(nic, index).map_err(|error| Blocked::Failed(error.into()))?;
            let op = Op { purpose: Purpose::Probe, lane: index, id: id as u32, ..Op::default() };
            let post = nic.send(self.lanes.get(index).local, route, PROBE, Buffer::EMPTY, op);
            match check(post, &mut self.liveness.packets.was_refused) {
                Ok(()) => self.lanes.begin_probe(index, load),
                Err(Blocked::ByRail) => outcome = Err(Blocked::ByRail),
                failure => return failure,
            }
        }
        outcome
    }

    /// The route for the packets of `lane`, which is inserted on first use.
    #[cold]
    pub fn route(&mut self, nic: &mut impl Nic, lane: u8) -> Result<Route, NicError> {
        let lane = self.lanes.get_mut(lane);
        let inbox = &self.inboxes[usize::from(lane.remote) % self.inboxes.len()];
        let route = lane.packet_route.map_or_else(|| nic.insert(lane.local, inbox), Ok)?;
        Ok(*lane.packet_route.insert(route))
    }

    pub fn on_probe_answered(&mut self, nic: &mut impl Host, lane: u8) {
        let address = self.host.is_empty().then(|| nic.describe(&self.inboxes[0]));
        self.lanes.on_probe_answered(nic, lane, address.as_ref().unwrap_or(&self.host));
        self.liveness.is_heard = true;
    }

    /// Called each second. Probes the lanes that are down, and asks for a sign of life if that is
    /// due. An error means that the peer is lost.
    pub fn watch(&mut self, nic: &mut impl Host, config: &Config) -> Result<(), NicError> {
        self.liveness.is_awaited |= self.has_work();
        self.lanes.watch();
        if !self.liveness.watch(config, self.lanes.any_down())? {
            return Ok(());
        }
        if let Some(address) = &self.keepalive {
            let outcome = nic.check_keepalive(self.endpoint, address);
            return outcome.inspect_err(|_| self.keepalive = None);
        }
        // A packet in flight is as good as a probe.
        let needs_probe = self.lanes.is_silent() && !config.is_lossy();
        if let Some(lane) = self.lanes.for_packet().filter(|_| needs_probe) {
            self.lanes.probe(1 << lane);
        }
        Ok(())
    }

    pub fn report(&self, nic: &impl Host) -> weft_status::Peer {
        let (lanes, mut traffic) = (self.lanes.report(), Traffic::default());
        lanes.iter().for_each(|lane| traffic += lane.traffic);
        (traffic.sent_messages, traffic.received_messages) = self.messages;
        let Party { host, pid, rank } = self.party(nic);
        weft_status::Peer { host, pid, rank, gin_rank: None, traffic, lanes }
    }

    pub fn party(&self, nic: &impl Host) -> Party {
        let host =
            if self.host.is_empty() { nic.describe(&self.inboxes[0]) } else { self.host.clone() };
        Party { host, pid: Some(self.process).filter(|&pid| pid != 0), rank: self.rank }
    }
}
