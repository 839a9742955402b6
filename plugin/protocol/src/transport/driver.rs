//! Posting what waits, and turning completions into calls to the client.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use weft_buffer::Buffer;

use super::budget::Budget;
use super::config::{Config, WATCH_INTERVAL};
use super::lanes::each_bit;
use super::load::{Load, Pool};
use super::outbox::Mark;
use super::peer::{Blocked, Peer, Posted};
use super::peers::{PeerId, Peers};
use super::stripe::{Cut, Ways};
use super::transfer::{Finished, Job, Keys, Parts, Transfer, TransferId, Work};
use crate::nic::{Event, Fault, Landing, Nic, NicError, Op, Purpose};
use crate::report::{ReportSlice, Visit};
use crate::table::Table;
use crate::wire::{Answer, Contact, Control, Cookie, Introduction, Link, PROBE, Question};

/// The most that a frame adds to the message behind it.
const MESSAGE_OVERHEAD_BYTES: usize = 96;
/// How many peers get a turn in one call, so that no call takes long.
const TURNS: usize = 64;
/// Of the calls that wait in vain, one in this many polls every rail.
const SWEEP_INTERVAL: u8 = 8;
/// The mask of all rails.
pub const ALL_RAILS: u8 = u8::MAX;
/// The most peers and connections that one call watches, and the most microseconds that it takes.
const WATCH_SLICE: (usize, u32) = (256, 25);
/// Once this many watches have begun, 2 s have passed, so no late completion is still to come.
const LATE_WATCHES: u64 = 3;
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
    /// See [`Event::Unattributed`].
    fn on_unattributed(&mut self, transport: &mut Transport, error: NicError);
    fn on_broken(&mut self, transport: &mut Transport, error: NicError);

    /// Each second, [`Self::watch`] is called for every index below this.
    fn watch_len(&self) -> usize;
    fn watch(&mut self, io: &mut Io<impl Nic>, index: usize);
}

/// Whether a part that has failed can be posted again at once. An error means that it never can.
type Retry = Result<bool, NicError>;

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

    /// Whether frames wait for `peer` that a message of `len` bytes would take along.
    pub fn has_frames_for(&self, peer: PeerId, len: u32) -> bool {
        let outbox = &self.peers[peer].outbox;
        !outbox.is_empty() && outbox.has_room(MESSAGE_OVERHEAD_BYTES + len as usize)
    }

    /// Posts a packet with the frames that wait for peer `id`, the frame that `encode` appends, and
    /// the message in `payload`. If that cannot be done now, it returns `None` and queues nothing.
    #[inline]
    pub fn send_now(
        &mut self,
        nic: &mut impl Nic,
        id: PeerId,
        encode: impl FnOnce(&mut Vec<u8>),
        payload: Buffer,
    ) -> Option<Mark> {
        let len = MESSAGE_OVERHEAD_BYTES + payload.len() as usize;
        let fits = |peer: &Peer| peer.outbox.has_room(len);
        if !fits(&self.peers[id]) {
            self.take_extra_turn(nic, id);
        }
        let peer = Some(&mut self.peers[id]).filter(|peer| fits(peer) && peer.loss.is_none())?;
        let (waiting, mark) = (peer.outbox.open_len(), peer.outbox.push(encode));
        match peer.post_packet(id, nic, &mut self.load, payload) {
            Ok(lane) => {
                peer.lanes.get_mut(lane).count_sent(&mut self.load, payload.len());
                peer.messages.0 += 1;
                self.load.messages.0 += 1;
                return Some(mark);
            }
            Err(Blocked::Failed(error)) => self.lose(id, *error),
            Err(Blocked::ByItself | Blocked::ByRail) => peer.outbox.truncate(waiting),
        }
        None
    }

    /// Starts a write or a read, with its first stripe on the lane whose `turn` it is. Stripes that
    /// already wait for the peer go first.
    #[inline(always)]
    pub(super) fn start_stripes(
        &mut self,
        nic: &mut impl Nic,
        job: Job,
        keys: &Keys,
        turn: &mut u8,
    ) -> TransferId {
        let (id, transfer) = self.transfers.claim();
        transfer.job = job;
        transfer.keys = *keys;
        let (len, striping) = (job.buffer.len() as u32, &self.config.striping);
        if !striping.is_whole(len) {
            self.start_several(nic, id, turn);
            return id;
        }
        // Most messages have one stripe, which is posted here without the general loop.
        let peer = &mut self.peers[job.peer.unwrap_or(0) as PeerId];
        let lane = striping.choose(len, &mut peer.lanes, &self.load, turn);
        (transfer.ways[0], transfer.parts) = (lane, Parts::new(1));
        peer.messages.0 += job.messages();
        self.load.messages.0 += job.messages();
        let op = Op { lane, id, ..Op::default() };
        if peer.takes_transfer()
            && !peer.lanes.any_down()
            && let Ok(rail) = job.post((op, true), keys, nic, peer, &mut self.load)
        {
            transfer.parts.on_posted(0, rail);
            return id;
        }
        self.post_from_queue(nic, id);
        id
    }

    #[inline(never)]
    fn start_several(&mut self, nic: &mut impl Nic, id: TransferId, turn: &mut u8) {
        let Transfer { job, ways, parts, .. } = &mut self.transfers[id];
        let (Some(to), Work::Striped(stripes)) = (job.peer, &mut job.work) else { return };
        let (len, peer) = (job.buffer.len() as u32, &mut self.peers[to as PeerId]);
        (stripes.cut, *ways) = self.config.striping.cut(len, &mut peer.lanes, &self.load, turn);
        *parts = Parts::new(stripes.cut.count);
        self.post_now(nic, id, to as PeerId);
    }

    /// Starts a `job` that is not striped. `ways` has the lane or rail of each part, and their number.
    pub(super) fn start(&mut self, nic: &mut impl Nic, job: Job, ways: (Ways, u8)) -> TransferId {
        let (id, transfer) = self.transfers.claim();
        (transfer.job, transfer.ways, transfer.parts) = (job, ways.0, Parts::new(ways.1));
        match job.peer {
            Some(to) => {
                self.transmit(nic);
                self.post_now(nic, id, to as PeerId)
            }
            None => {
                self.enqueue(id);
                self.post_local(nic)
            }
        }
        id
    }

    #[inline(always)]
    fn post_now(&mut self, nic: &mut impl Nic, id: TransferId, to: PeerId) {
        let (transfer, peer) = (&mut self.transfers[id], &mut self.peers[to]);
        peer.messages.0 += transfer.job.messages();
        self.load.messages.0 += transfer.job.messages();
        if !peer.takes_transfer() || transfer.post_to(id, nic, peer, &mut self.load).is_err() {
            self.post_from_queue(nic, id);
        }
    }

    /// Queues a transfer that was not posted at once. The queue's code handles refusals and errors.
    #[inline(never)]
    fn post_from_queue(&mut self, nic: &mut impl Nic, id: TransferId) {
        self.enqueue(id);
        self.transmit(nic);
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

    /// Gives the peers that have something to post a turn each.
    #[inline]
    pub fn transmit(&mut self, nic: &mut impl Nic) {
        if self.peers.ready_len() > 0 {
            self.take_turns(nic);
        }
        if !self.local.is_empty() {
            self.post_local(nic);
        }
    }

    #[inline(never)]
    fn take_turns(&mut self, nic: &mut impl Nic) {
        for _ in 0..self.peers.ready_len().min(TURNS) {
            let Some(id) = self.peers.next_ready() else { break };
            self.take_turn(nic, id, false);
        }
    }

    #[inline(never)]
    fn take_extra_turn(&mut self, nic: &mut impl Nic, id: PeerId) {
        self.take_turn(nic, id, self.peers[id].is_ready);
    }

    /// Gives one peer a turn. Packets go first, since a grant must not wait behind a large write.
    #[inline(always)]
    fn take_turn(&mut self, nic: &mut impl Nic, id: PeerId, stays_ready: bool) {
        let peer = &mut self.peers[id];
        (peer.is_ready, peer.is_parked) = (stays_ready, false);
        let posted = match peer.loss {
            None => peer.post_packets(id, nic, &mut self.load),
            Some(_) => Err(Blocked::ByItself),
        };
        if posted.is_err() || !peer.transfers.is_empty() || peer.holders == 0 {
            self.continue_turn(nic, id, posted);
        }
    }

    /// Does the rest of a turn. `posted` is the outcome of posting the peer's packets.
    #[inline(never)]
    fn continue_turn(&mut self, nic: &mut impl Nic, id: PeerId, posted: Posted) {
        match posted {
            Ok(()) | Err(Blocked::ByItself) => {}
            Err(Blocked::ByRail) => _ = self.peers.make_ready(id),
            Err(Blocked::Failed(error)) => self.lose(id, *error),
        }
        match self.peers[id].loss {
            None => self.post_transfers(nic, id),
            Some(_) => self.drop_work(id),
        }
        self.peers.end_turn(nic, id);
    }

    fn post_transfers(&mut self, nic: &mut impl Nic, to: PeerId) {
        while let Some(&id) = self.peers[to].transfers.front() {
            let transfer = self.transfers.get_mut(id).filter(|it| it.job.is_for(to));
            match transfer.map(|it| it.post_to(id, nic, &mut self.peers[to], &mut self.load)) {
                None | Some(Ok(())) => {}
                Some(Err(Blocked::ByItself)) => return,
                Some(Err(Blocked::ByRail)) => {
                    self.peers.make_ready(to);
                    return;
                }
                Some(Err(Blocked::Failed(error))) => self.stop(id, Some(*error)),
            }
            self.peers[to].transfers.pop_front();
        }
    }

    #[inline(never)]
    fn post_local(&mut self, nic: &mut impl Nic) {
        while let Some(&id) = self.local.front() {
            let transfer = self.transfers.get_mut(id);
            match transfer.map(|it| it.post_local(id, nic, &mut self.load)) {
                None | Some(Ok(())) => {}
                Some(Err(Blocked::ByItself | Blocked::ByRail)) => return,
                Some(Err(Blocked::Failed(error))) => self.stop(id, Some(*error)),
            }
            self.local.pop_front();
        }
    }

    /// Posts what waits, and polls the rails in the mask `rails`. Returns whether anything happened.
    #[inline(always)]
    pub fn poll(&mut self, nic: &mut impl Nic, client: &mut impl Client, rails: u8) -> bool {
        self.transmit(nic);
        let has_events = nic.poll(
            rails,
            #[inline(always)]
            |nic, rail, event| self.on_event(nic, client, rail, event),
        );
        if has_events {
            self.transmit(nic);
        }
        has_events
    }

    /// Like [`Self::poll`], but not inlined, to keep the caller small.
    #[inline(never)]
    pub fn poll_more(&mut self, nic: &mut impl Nic, client: &mut impl Client, rails: u8) -> bool {
        self.poll(nic, client, rails)
    }

    /// Notes that a call has polled the rails that it expected, and must still wait. Now and then
    /// this polls all rails, since a peer may use any.
    #[inline]
    pub fn on_idle(&mut self, nic: &mut impl Nic, client: &mut impl Client) {
        self.idle_calls = self.idle_calls.wrapping_add(1);
        if self.idle_calls.is_multiple_of(SWEEP_INTERVAL)
            && (self.config.is_offloaded || !self.endings.is_empty())
        {
            self.poll_all(nic, client);
        }
    }

    /// Like [`Self::poll`] for every rail, after which it reports the [`Ending`]s that are due.
    #[inline(never)]
    pub fn poll_all(&mut self, nic: &mut impl Nic, client: &mut impl Client) -> bool {
        self.transmit(nic);
        let is_ending = !self.endings.is_empty();
        let has_events = self.poll_more(nic, client, ALL_RAILS);
        has_events | (is_ending && self.report_ended(nic, client, !has_events))
    }

    /// Polls every rail, and does a slice of what is due at `now`. Returns whether anything happened.
    #[inline(never)]
    pub fn tick(&mut self, nic: &mut impl Nic, client: &mut impl Client, now: Instant) -> bool {
        self.now = now;
        let has_events = self.poll_all(nic, client);
        if self.watching.is_none() && now >= self.next_watch {
            (self.next_watch, self.watching) = (now + WATCH_INTERVAL, Some(0));
            self.watches += 1;
            self.put_held_questions();
        }
        if let Some(first) = self.watching {
            self.watch(nic, client, first);
        }
        has_events
    }

    /// Whether [`Self::tick`] has more of this second's watch to do.
    pub fn is_watching(&self) -> bool {
        self.watching.is_some()
    }

    /// Watches the client's connections from `index` on, and then the peers.
    #[cold]
    fn watch(&mut self, nic: &mut impl Nic, client: &mut impl Client, mut index: usize) {
        // Peers have the upper half of the indices, so that none moves when a connection is added.
        const PEERS: usize = usize::MAX / 2;
        let start = nic.micros();
        for _ in 0..WATCH_SLICE.0 {
            match index.checked_sub(PEERS) {
                None if index < client.watch_len() => client.watch(&mut self.with(nic), index),
                None => index = PEERS - 1,
                Some(id) if id < self.peers.id_limit() => self.watch_peer(nic, id),
                Some(_) => return self.watching = None,
            }
            index += 1;
            if nic.micros().wrapping_sub(start) >= WATCH_SLICE.1 {
                break;
            }
        }
        self.watching = Some(index);
    }

    fn watch_peer(&mut self, nic: &mut impl Nic, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| peer.loss.is_none()) {
            match self.peers[id].watch(nic, &self.config) {
                Ok(()) if self.peers[id].has_work() => self.take_extra_turn(nic, id),
                Ok(()) => {}
                Err(error) => self.lose(id, error),
            }
        }
    }

    /// Reports the endings that are due: any if the rails are `quiet`, and otherwise those that have
    /// waited for a whole watch. The clock would not do, since this process may have been stopped.
    #[cold]
    #[inline(never)]
    fn report_ended(&mut self, nic: &mut impl Nic, client: &mut impl Client, quiet: bool) -> bool {
        let is_due = |&&(at, _): &&(u64, _)| quiet || self.watches > at + 1;
        let count = self.endings.iter().take(TURNS).take_while(is_due).count();
        for _ in 0..count {
            match self.endings.pop_front().map(|(_, ending)| ending) {
                Some(Ending::Transfer(id)) => {
                    let error = self.errors.remove(&id);
                    self.report_transfer(nic, client, id, error)
                }
                Some(Ending::Peer(id, error)) => {
                    client.on_peer_lost(&mut self.with(nic), id, error);
                    self.peers.release(id);
                }
                None => {}
            }
        }
        self.transmit(nic);
        count > 0
    }

    #[inline(always)]
    fn report_transfer(
        &mut self,
        nic: &mut impl Nic,
        client: &mut impl Client,
        id: TransferId,
        error: Option<NicError>,
    ) {
        let Job { owner, kind, buffer, .. } = self.transfers[id].job;
        self.transfers.release(id);
        client.on_finished(
            &mut self.with(nic),
            Finished { owner, kind, len: buffer.len() as u32, error },
        );
    }

    #[inline(always)]
    fn on_event(&mut self, nic: &mut impl Nic, client: &mut impl Client, rail: u8, event: Event) {
        match event {
            Event::Finished(op) => match op.purpose {
                Purpose::Transfer => self.on_part_done(nic, client, rail, op),
                Purpose::Packet => self.on_packet_done(op),
                Purpose::Probe => self.on_probe_done(nic, op),
            },
            Event::Packet(bytes) if *bytes == *PROBE => {}
            Event::Packet(bytes) => client.on_packet(&mut self.with(nic), rail, &bytes),
            Event::Landed(landing) => client.on_landing(&mut self.with(nic), landing),
            Event::Failed(op, error) => self.on_part_failed(rail, op, Some(error)),
            Event::Returned(op) => self.on_part_failed(rail, op, None),
            Event::Undelivered(op, error, bytes) => self.on_undelivered(op, error, bytes),
            Event::Unattributed(error) => client.on_unattributed(self, error),
            Event::Broken(error) => client.on_broken(self, error),
        }
    }

    #[inline(always)]
    fn on_packet_done(&mut self, Op { id, lane, stamp, .. }: Op) {
        let peer = &mut self.peers[id as PeerId];
        peer.lanes.end_packet(lane, &mut self.load);
        peer.outbox.on_delivered(stamp);
        peer.liveness.packets.has_moved = true;
        if peer.is_parked {
            self.peers.make_ready(id as PeerId);
        }
    }

    #[cold]
    fn on_probe_done(&mut self, nic: &mut impl Nic, Op { id, lane, .. }: Op) {
        let peer = self.peers.make_ready(id as PeerId);
        peer.lanes.end_probe(lane, &mut self.load);
        peer.on_probe_answered(nic, lane);
    }

    #[cold]
    #[inline(never)]
    fn on_undelivered(&mut self, op: Op, error: NicError, bytes: Vec<u8>) {
        let (id, lane) = (op.id as PeerId, op.lane);
        let peer = self.peers.make_ready(id);
        match op.purpose {
            Purpose::Probe => peer.lanes.end_probe(lane, &mut self.load),
            _ => peer.lanes.end_packet(lane, &mut self.load),
        }
        let outcome = peer.lanes.fail(lane, error, &mut self.load);
        // The packet may have arrived all the same, but every frame is harmless twice.
        if outcome.is_ok() && op.purpose == Purpose::Packet {
            peer.lanes.get_mut(lane).count(&mut self.load, |it| it.retries += 1);
            peer.outbox.requeue(op.stamp, bytes);
        }
        if let Err(error) = outcome.and_then(|()| peer.lanes.check_last_round()) {
            self.lose(id, error);
        }
    }

    #[inline(always)]
    fn on_part_done(&mut self, nic: &mut impl Nic, client: &mut impl Client, rail: u8, op: Op) {
        let Transfer { job, parts, .. } = &mut self.transfers[op.id];
        parts.on_completion(op.part, rail);
        self.load.end(Pool::Transfers, rail, op.len);
        if let Some(id) = job.peer.map(|id| id as PeerId) {
            let peer = &mut self.peers[id];
            peer.lanes.get_mut(op.lane).writes -= 1;
            peer.liveness.writes.has_moved = true;
            if op.stamp != 0 {
                peer.lanes.on_timed(nic, op.lane, op.len, op.stamp, &peer.host);
            }
            if peer.is_parked {
                self.peers.make_ready(id);
            }
        }
        match (parts.has_ended(), parts.is_stopped()) {
            (true, false) => self.report_transfer(nic, client, op.id, None),
            (true, true) => self.endings.push_back((self.watches, Ending::Transfer(op.id))),
            (false, _) => {}
        }
    }

    /// A part has failed. With no `error`, the provider has only handed it back to be posted again.
    #[cold]
    #[inline(never)]
    fn on_part_failed(&mut self, rail: u8, op: Op, error: Option<NicError>) {
        let Op { id, part, len, .. } = op;
        let transfer = &mut self.transfers[id];
        transfer.parts.on_completion(part, rail);
        self.load.end(Pool::Transfers, rail, len);
        let outcome = match (transfer.job.peer, error) {
            (Some(peer), error) => self.on_stripe_failed(peer as PeerId, op, error),
            // An upload involves no peer, so it is retried on the next rail. A flush is not: only a
            // read through the same rail proves that the writes of that rail have reached the GPU.
            (None, Some(error)) => {
                let rails = self.config.introduction.rails.len();
                let may_retry = self.config.fails_over && error.fault == Fault::Path;
                if may_retry && transfer.retry_upload(rails) { Ok(true) } else { Err(error) }
            }
            (None, None) => Ok(true),
        };
        let parts = &mut self.transfers[id].parts;
        if !matches!(outcome, Ok(false)) {
            parts.retry(part);
        }
        match outcome {
            Ok(_) if parts.is_stopped() => self.stop(id, None),
            Ok(true) => self.enqueue(id),
            Ok(false) => {}
            Err(error) => self.stop(id, Some(error)),
        }
    }

    fn on_stripe_failed(&mut self, to: PeerId, op: Op, error: Option<NicError>) -> Retry {
        let Op { id, lane, part, .. } = op;
        let (transfer, peer) = (&mut self.transfers[id], self.peers.make_ready(to));
        peer.lanes.get_mut(lane).writes -= 1;
        let Some(error) = error else {
            peer.liveness.writes.was_refused = true;
            return Ok(true);
        };
        peer.lanes.fail(lane, error, &mut self.load)?;
        peer.loss.clone().map_or_else(|| peer.lanes.check_last_round(), Err)?;
        let asked = if transfer.parts.is_stopped() { None } else { transfer.on_timeout(id, part) };
        let may_retry = asked.is_none();
        match asked {
            // The answer wraps the attempt number, so it must wait until no late completion can come.
            Some((link, question)) if question.cookie.attempt() == Cookie::LAST_ATTEMPT => {
                self.held_questions.push_back((self.watches + LATE_WATCHES, link, question))
            }
            Some((link, question)) => {
                _ = peer.outbox.push(|out| Control::Ask(question).encode(link, out))
            }
            None => {}
        }
        peer.lanes.get_mut(lane).count(&mut self.load, |it| it.retries += u64::from(may_retry));
        Ok(may_retry)
    }

    #[cold]
    fn put_held_questions(&mut self) {
        while let Some(&(_, to, question)) =
            self.held_questions.front().filter(|it| it.0 <= self.watches)
        {
            self.held_questions.pop_front();
            let asker = self.transfers.get(question.transfer).filter(|it| it.awaits(to, question));
            if let Some(peer) = asker.and_then(|it| it.job.peer) {
                self.queue(peer as PeerId, |out| Control::Ask(question).encode(to, out));
            }
        }
    }

    /// Takes the answer to a question that was put `to` a connection of `peer`. Returns whether it
    /// was awaited.
    pub(super) fn on_answer(&mut self, peer: PeerId, to: Link, answer: Answer) -> bool {
        let (id, index) = (answer.question.transfer, answer.question.cookie.index());
        let Some(transfer) = self.transfers.get_mut(id) else { return false };
        if !transfer.job.is_for(peer) || !transfer.on_answer(to, answer) {
            return false;
        }
        if answer.missing {
            let lane = self.peers[peer].lanes.get_mut(transfer.ways[usize::from(index)]);
            lane.count(&mut self.load, |it| it.retries += 1);
            transfer.parts.retry(index);
            self.enqueue(id);
        } else if transfer.parts.has_ended() {
            self.endings.push_back((self.watches, Ending::Transfer(id)));
        }
        true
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
