//! The state of a transport: its peers and its transfers, and the endings that it has yet to report.

mod completions;
mod polling;
mod posting;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use weft_buffer::Buffer;

use super::budget::Budget;
use super::config::Config;
use super::lanes::each_bit;
use super::load::Load;
use super::outbox::Mark;
use super::peer::Peer;
use super::peers::{PeerId, Peers};
use super::stripe::Cut;
use super::transfer::{Finished, Job, Transfer, TransferId, Work};
use crate::nic::{Landing, Nic, NicError};
use crate::report::{ReportSlice, Visit};
use crate::table::Table;
use crate::wire::{Contact, Control, Introduction, Link, Question};

/// How many peers get a turn, or endings are reported, in one call, so that no call takes long.
const TURNS: usize = 64;
/// The mask of all rails.
pub const ALL_RAILS: u8 = u8::MAX;
/// A peer that asks without listening gets no more answers once this many packets wait for it.
const MAX_BACKLOG: usize = 1024;

/// A transport and the NIC that it runs on, for the time of one call.
pub struct Io<'a, N> {
    pub transport: &'a mut Transport,
    pub nic: &'a mut N,
}

impl<N: Nic> Io<'_, N> {
    /// Adds a peer. It is forgotten once nothing holds it and it has nothing in flight.
    pub fn add_peer(&mut self, contact: Contact) -> PeerId {
        self.transport.load.set_capacity(self.nic.reserve(self.transport.peers.len() + 1));
        self.transport.peers.add(&self.transport.config, contact)
    }

    /// Finds the peer with the identity in `contact`, or adds it.
    pub fn peer_at(&mut self, contact: Contact) -> PeerId {
        self.transport.peers.find(contact.endpoint).unwrap_or_else(|| self.add_peer(contact))
    }

    /// Records a peer's introduction. With `write`, also inserts the addresses that RDMA needs.
    pub fn meet(&mut self, id: PeerId, them: &Introduction, write: bool) -> Result<(), NicError> {
        let peer = &mut self.transport.peers[id];
        peer.introduce(&self.transport.config, them);
        if write { peer.lanes.open(self.nic, &them.rails) } else { Ok(()) }
    }

    /// Like [`Self::meet`], but inserts all of the peer's addresses now, while it is known to be alive.
    /// Later an address may be another peer's, whose writes the provider would attribute to this one.
    pub fn connect(&mut self, id: PeerId, them: &Introduction) -> Result<(), NicError> {
        self.meet(id, them, true)?;
        let peer = &mut self.transport.peers[id];
        each_bit(peer.lanes.for_packets()).try_for_each(|lane| peer.route(self.nic, lane).map(drop))
    }
}

/// The callbacks of the protocol that runs on a [`Transport`].
pub trait Client {
    /// A packet has come by `rail`.
    fn on_packet(&mut self, io: &mut Io<impl Nic>, rail: u8, bytes: &[u8]);
    fn on_landing(&mut self, io: &mut Io<impl Nic>, landing: Landing);
    fn on_finished(&mut self, io: &mut Io<impl Nic>, finished: Finished);
    /// Nothing can reach `peer` any more.
    fn on_peer_lost(&mut self, io: &mut Io<impl Nic>, peer: PeerId, error: NicError);
    /// See [`crate::nic::Event::Unattributed`].
    fn on_unattributed(&mut self, transport: &mut Transport, error: NicError);
    fn on_broken(&mut self, transport: &mut Transport, error: NicError);

    /// Each second, [`Self::watch`] is called for every index below this.
    fn watch_len(&self) -> usize;
    fn watch(&mut self, io: &mut Io<impl Nic>, index: usize);
}

/// An ending that the client is told of only once every rail has been drained. Operations to a peer
/// that has left in good order fail, while its `Close` may still wait on another rail.
#[derive(Debug)]
enum Ending {
    Transfer(TransferId),
    Peer(PeerId, NicError),
}

#[derive(Debug)]
pub struct Transport {
    pub config: Config,
    /// The time of the last tick, `connect` or `accept`.
    pub now: Instant,
    /// How many frames and writes were ignored: malformed, repeated, late, or from a stranger.
    pub dropped: u64,
    pub budget: Budget,
    peers: Peers,
    load: Load,
    transfers: Table<Transfer>,
    /// The errors of the failed transfers that have not been reported yet.
    errors: BTreeMap<TransferId, NicError>,
    /// The uploads and flushes that have parts to post. Some may have ended since.
    local: VecDeque<TransferId>,
    /// Each ending, with the value of `watches` when it was found.
    endings: VecDeque<(u64, Ending)>,
    watches: u64,
    /// Questions that are held back, each with the value of `watches` at which it is sent.
    held_questions: VecDeque<(u64, Link, Question)>,
    /// The mask of rails whose provider works only while polled. Every call that waits polls them.
    pub driven_rails: u8,
    /// Counts the calls that have waited in vain.
    idle_calls: u8,
    next_watch: Instant,
    /// The next index of the watch that is under way.
    watching: Option<usize>,
}

impl Transport {
    /// `bounces` is the host memory that is cut into bounce buffers.
    pub fn new(mut config: Config, bounces: Buffer, now: Instant) -> Self {
        config.introduction.truncate();
        Self {
            budget: Budget::new(config.max_landings, bounces),
            driven_rails: if config.is_offloaded { 0 } else { ALL_RAILS },
            config,
            now,
            dropped: 0,
            peers: Peers::default(),
            load: Load::default(),
            transfers: Table::default(),
            errors: BTreeMap::new(),
            local: VecDeque::new(),
            endings: VecDeque::new(),
            watches: 0,
            held_questions: VecDeque::new(),
            idle_calls: 0,
            next_watch: now,
            watching: None,
        }
    }

    pub fn with<'a, N>(&'a mut self, nic: &'a mut N) -> Io<'a, N> {
        Io { transport: self, nic }
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// Lets a [`super::Connection`] update its peer and the counters.
    pub(super) fn parts(&mut self) -> (&Config, &mut Peers, &mut Load) {
        (&self.config, &mut self.peers, &mut self.load)
    }

    /// Queues the frame that `encode` appends. It leaves with the next call that drives the network,
    /// so that frames travel together.
    #[inline]
    pub fn queue(&mut self, peer: PeerId, encode: impl FnOnce(&mut Vec<u8>)) -> Mark {
        self.peers.make_ready(peer).outbox.push(encode)
    }

    /// Queues an answer, unless `peer` has long stopped listening.
    pub fn reply(&mut self, peer: PeerId, to: Link, answer: &Control<'_>) {
        if self.peers[peer].outbox.backlog() < MAX_BACKLOG {
            self.queue(peer, |out| answer.encode(to, out));
        }
    }

    /// The source of a write, and how it is cut into stripes.
    pub fn cut(&self, id: TransferId) -> (Buffer, Cut) {
        let Job { buffer, work, .. } = self.transfers[id].job;
        (buffer, if let Work::Striped(stripes) = work { stripes.cut } else { Cut::default() })
    }

    fn enqueue(&mut self, id: TransferId) {
        match self.transfers[id].job.peer {
            Some(peer) => self.peers.make_ready(peer as PeerId).transfers.push_back(id),
            None => self.local.push_back(id),
        }
    }

    /// The mask of rails to poll for the end of a transfer.
    #[inline]
    pub fn awaited_rails(&self, id: TransferId) -> u8 {
        self.transfers[id].parts.awaited_rails()
    }

    /// Whether some part of a transfer is with the NIC, and does not merely wait for room.
    pub fn is_posted(&self, id: TransferId) -> bool {
        self.transfers[id].parts.is_posted()
    }

    /// Posts no more of a transfer. It is reported as finished once the NIC has let go of it.
    pub fn cancel(&mut self, id: TransferId) {
        self.stop(id, None);
    }

    #[cold]
    fn stop(&mut self, id: TransferId, error: Option<NicError>) {
        let parts = &mut self.transfers[id].parts;
        self.errors.extend(error.filter(|_| !parts.is_stopped()).map(|error| (id, error)));
        if parts.stop() {
            self.endings.push_back((self.watches, Ending::Transfer(id)));
        }
    }

    /// Whether a transfer may still touch the registration `region`.
    pub fn is_using(&self, region: u32) -> bool {
        self.transfers.iter().any(|(_, it)| it.job.buffer.is_in(region) && !it.parts.has_ended())
    }

    /// Whether every packet has been delivered, or never will be.
    pub fn is_silent(&self) -> bool {
        self.peers.iter().all(Peer::is_silent)
    }

    /// Gives a peer up. One lost packet is enough, since it may have held frames of any connection.
    #[cold]
    fn lose(&mut self, id: PeerId, error: NicError) {
        if self.peers[id].loss.is_none() {
            self.peers[id].loss = Some(error.clone());
            self.peers.unlist(id);
            self.peers.hold(id);
            self.endings.push_back((self.watches, Ending::Peer(id, error)));
            let theirs = self.transfers.iter().filter(|(_, it)| it.job.is_for(id));
            self.peers[id].transfers = theirs.map(|(transfer, _)| transfer).collect();
            self.drop_work(id);
        }
    }

    #[cold]
    fn drop_work(&mut self, peer: PeerId) {
        self.peers[peer].outbox.clear();
        for id in std::mem::take(&mut self.peers[peer].transfers) {
            // A transfer whose remaining parts are all with the NIC may yet succeed.
            if self.transfers.get(id).is_some_and(|it| it.job.is_for(peer) && it.parts.is_held()) {
                self.stop(id, self.peers[peer].loss.clone());
            }
        }
    }

    /// Reads a slice of a report, by calling `visit` for a few of these `indices`.
    pub fn report(&self, now: Instant, indices: Range<usize>, visit: Visit) -> ReportSlice {
        let mut slice = ReportSlice::read(now, indices, visit);
        let rails = 0..self.config.introduction.rails.len() as u8;
        slice.rails = rails.map(|rail| self.load.rail(rail).traffic).collect();
        slice.rails.iter().for_each(|&rail| slice.traffic += rail);
        (slice.traffic.sent_messages, slice.traffic.received_messages) = self.load.messages;
        slice
    }
}
