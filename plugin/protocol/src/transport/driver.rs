//! Posting what waits, and turning completions into calls to the client.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use slab::Slab;
use weft_buffer::Buffer;

use super::budget::Budget;
use super::config::{Config, WATCH_INTERVAL};
use super::lanes::each_bit;
use super::load::{Load, Pool};
use super::outbox::Mark;
use super::peer::{Blocked, Peer};
use super::peers::{PeerId, Peers};
use super::transfer::{Finished, Transfer, TransferId};
use crate::nic::{Event, Fault, Landing, Nic, NicError, Op, Purpose};
use crate::report::{ReportSlice, Visit};
use crate::wire::{Answer, Contact, Control, Introduction, Link, PROBE};

/// The most that a frame adds to the message behind it.
const MESSAGE_OVERHEAD_BYTES: usize = 96;
/// How many peers get a turn in one call, so that no call takes long.
const TURNS: usize = 64;
/// One poll in this many reads the rails on which nothing is expected.
const FULL_POLL_INTERVAL: u8 = 8;
/// One call watches so many peers and connections, or stops after so many microseconds.
const WATCH_SLICE: (usize, u32) = (256, 25);
/// A peer that asks without listening gets no more answers once so many packets wait for it.
const MAX_BACKLOG: usize = 1024;

/// A transport and the NIC that it runs on, for the time of one call.
pub struct Io<'a, N> {
    pub transport: &'a mut Transport,
    pub nic: &'a mut N,
}

impl<N: Nic> Io<'_, N> {
    /// Adds a peer, which is forgotten once it is neither held nor has anything in flight.
    pub fn add_peer(&mut self, contact: Contact) -> PeerId {
        self.transport.load.capacity = self.nic.reserve(self.transport.peers.len() + 1);
        self.transport.peers.add(&self.transport.config, contact)
    }

    /// The peer of that identity, which is added unless it is known.
    pub fn peer_at(&mut self, contact: Contact) -> PeerId {
        self.transport.peers.find(contact.endpoint).unwrap_or_else(|| self.add_peer(contact))
    }

    /// Takes note of a peer's rails, and lets the two ends write to each other if they `write`.
    pub fn meet(&mut self, id: PeerId, them: &Introduction, write: bool) -> Result<(), NicError> {
        let peer = &mut self.transport.peers[id];
        peer.introduce(&self.transport.config, them);
        if write { peer.lanes.open(self.nic, &them.rails) } else { Ok(()) }
    }

    /// Meets a peer, and inserts all of its addresses while it is known to live. Later one of them
    /// could belong to another peer, whose writes the provider would then put down to this one.
    pub fn connect(&mut self, id: PeerId, them: &Introduction) -> Result<(), NicError> {
        self.meet(id, them, true)?;
        let peer = &mut self.transport.peers[id];
        each_bit(peer.lanes.for_packets()).try_for_each(|lane| peer.route(self.nic, lane).map(drop))
    }
}

/// What runs on a [`Transport`].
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

/// An ending that the client is told of only once the rails have been read to their ends. A peer that
/// has left in good order fails what is sent to it, while its last words may still wait on another rail.
#[derive(Debug)]
enum Ending {
    Transfer(TransferId),
    Peer(PeerId, NicError),
}

#[derive(Debug)]
pub struct Transport {
    pub config: Config,
    /// As of the last tick.
    pub now: Instant,
    /// How many frames and writes were ignored: malformed, repeated, late, or from a stranger.
    pub dropped: u64,
    pub budget: Budget,
    peers: Peers,
    load: Load,
    transfers: Slab<Transfer>,
    /// The uploads and flushes that have parts to post. Some may have ended since.
    local: VecDeque<TransferId>,
    /// Each with the number of watches that had begun when it was found.
    endings: VecDeque<(u64, Ending)>,
    watches: u64,
    /// A bit for each rail by which packets have come lately.
    active_inboxes: u8,
    polls: u8,
    next_watch: Instant,
    /// The next index of the watch that is under way.
    watching: Option<usize>,
}

impl Transport {
    /// It cuts the host memory `bounces` into bounce buffers.
    pub fn new(mut config: Config, bounces: Buffer, now: Instant) -> Self {
        config.introduction.truncate();
        Self {
            budget: Budget::new(config.max_landings, bounces),
            config,
            now,
            dropped: 0,
            peers: Peers::default(),
            load: Load::default(),
            transfers: Slab::new(),
            local: VecDeque::new(),
            endings: VecDeque::new(),
            watches: 0,
            active_inboxes: 0,
            polls: 0,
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

    /// For [`super::Connection`], which keeps a peer's counts and holds it.
    pub(super) fn parts(&mut self) -> (&Config, &mut Peers, &mut Load) {
        (&self.config, &mut self.peers, &mut self.load)
    }

    /// Queues the frame that `encode` appends. It leaves with the next call that drives the network,
    /// so that frames travel together.
    #[inline(always)]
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

    /// Posts a packet with the frames that wait for `peer`, the one that `encode` appends, and the
    /// message in `payload`. If that cannot be done now, it leaves nothing behind.
    #[inline(always)]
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
            self.take_turn(nic, id);
        }
        let peer = Some(&mut self.peers[id]).filter(|peer| fits(peer) && peer.loss.is_none())?;
        let (waiting, mark) = (peer.outbox.open_len(), peer.outbox.push(encode));
        match peer.post_packet(id, nic, &mut self.load, payload) {
            Ok(lane) => {
                peer.lanes.get_mut(lane).count_sent(&mut self.load, payload.len());
                return Some(mark);
            }
            Err(Blocked::Failed(error)) => self.lose(id, error),
            Err(Blocked::ByItself | Blocked::ByRail) => peer.outbox.truncate(waiting),
        }
        None
    }

    /// Starts a transfer. Frames and stripes that already wait go first.
    #[inline(always)]
    pub(super) fn start(&mut self, nic: &mut impl Nic, transfer: Transfer) -> TransferId {
        self.transmit(nic);
        let entry = self.transfers.vacant_entry();
        let (id, transfer) = (entry.key() as TransferId, entry.insert(transfer));
        let is_posted = transfer.peer().is_some_and(|peer| {
            let peer = &mut self.peers[peer];
            // A stripe that is refused or fails does so again from the queue, where that is dealt with.
            peer.transfers.is_empty()
                && peer.loss.is_none()
                && transfer.post_stripes(id, nic, peer, &mut self.load).is_ok()
        });
        if !is_posted {
            self.enqueue(id);
            self.transmit(nic);
        }
        id
    }

    fn enqueue(&mut self, id: TransferId) {
        match self.transfers[id as usize].peer() {
            Some(peer) => self.peers.make_ready(peer).transfers.push_back(id),
            None => self.local.push_back(id),
        }
    }

    /// Posts no more of a transfer. It is reported as finished once the NIC has let go of it.
    pub fn cancel(&mut self, id: TransferId) {
        self.stop(id, None);
    }

    #[cold]
    fn stop(&mut self, id: TransferId, error: Option<NicError>) {
        let transfer = &mut self.transfers[id as usize];
        let parts = transfer.stop(error);
        if let Some(peer) = transfer.peer() {
            each_bit(parts)
                .for_each(|index| transfer.unload(index, &self.peers[peer], &mut self.load));
        }
        if parts != 0 && transfer.has_ended() {
            self.endings.push_back((self.watches, Ending::Transfer(id)));
        }
    }

    /// Whether a transfer may yet touch that registration.
    pub fn is_using(&self, region: u32) -> bool {
        self.transfers.iter().any(|(_, it)| it.buffer.is_in(region) && !it.has_ended())
    }

    /// Whether every packet has been delivered, or never will be.
    pub fn is_silent(&self) -> bool {
        self.peers.iter().all(Peer::is_silent)
    }

    /// Gives the peers that have something to post a turn each.
    #[inline(always)]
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
            self.take_turn(nic, id);
            self.peers.forget_if_unused(nic, id);
        }
    }

    /// Packets go first, since a grant must not wait behind a large write.
    #[inline(always)]
    fn take_turn(&mut self, nic: &mut impl Nic, id: PeerId) {
        let peer = &mut self.peers[id];
        if let Some(error) = peer.loss.clone() {
            return self.drop_work(id, &error);
        }
        match peer.post_packets(id, nic, &mut self.load) {
            Ok(()) | Err(Blocked::ByItself) => {}
            Err(Blocked::ByRail) => _ = self.peers.make_ready(id),
            Err(Blocked::Failed(error)) => return self.lose(id, error),
        }
        if !self.peers[id].transfers.is_empty() {
            self.post_transfers(nic, id);
        }
    }

    #[inline(never)]
    fn post_transfers(&mut self, nic: &mut impl Nic, to: PeerId) {
        while let Some(&id) = self.peers[to].transfers.front() {
            let transfer = self.transfers.get_mut(id as usize).filter(|it| it.peer() == Some(to));
            match transfer.map(|it| it.post_stripes(id, nic, &mut self.peers[to], &mut self.load)) {
                None | Some(Ok(())) => {}
                Some(Err(Blocked::ByItself)) => return,
                Some(Err(Blocked::ByRail)) => {
                    self.peers.make_ready(to);
                    return;
                }
                Some(Err(Blocked::Failed(error))) => self.stop(id, Some(error)),
            }
            self.peers[to].transfers.pop_front();
        }
    }

    #[inline(never)]
    fn post_local(&mut self, nic: &mut impl Nic) {
        while let Some(&id) = self.local.front() {
            let transfer = self.transfers.get_mut(id as usize);
            match transfer.map(|it| it.post_local(id, nic, &mut self.load)) {
                None | Some(Ok(())) => {}
                Some(Err(Blocked::ByItself | Blocked::ByRail)) => return,
                Some(Err(Blocked::Failed(error))) => self.stop(id, Some(error)),
            }
            self.local.pop_front();
        }
    }

    /// Posts what waits, and reads `all` rails or only those on which something is expected. Returns
    /// whether anything happened.
    #[inline(always)]
    pub fn poll(&mut self, nic: &mut impl Nic, client: &mut impl Client, all: bool) -> bool {
        self.transmit(nic);
        self.polls = self.polls.wrapping_add(1);
        let is_ending = !self.endings.is_empty();
        let all = all || is_ending || self.polls.is_multiple_of(FULL_POLL_INTERVAL);
        let rails = if all { u8::MAX } else { self.active_inboxes | self.load.busy };
        let has_events = nic.poll(
            rails,
            #[inline(always)]
            |nic, rail, event| self.on_event(nic, client, rail, event),
        );
        has_events | (is_ending && self.report_ended(nic, client, !has_events))
    }

    /// Polls every rail, and does a slice of what is due at `now`. Returns whether anything happened.
    #[inline(never)]
    pub fn tick(&mut self, nic: &mut impl Nic, client: &mut impl Client, now: Instant) -> bool {
        self.now = now;
        let has_events = self.poll(nic, client, true);
        if self.watching.is_none() && now >= self.next_watch {
            (self.next_watch, self.watching) = (now + WATCH_INTERVAL, Some(0));
            self.active_inboxes = u8::from(!self.config.fails_over);
            self.watches += 1;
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
                Ok(()) if self.peers[id].has_work() => self.take_turn(nic, id),
                Ok(()) => {}
                Err(error) => self.lose(id, error),
            }
        }
    }

    /// Reports all endings if the rails are `quiet`, and else those that have waited from one watch to the
    /// next. The clock would not do, since this process may have been stopped.
    #[cold]
    #[inline(never)]
    fn report_ended(&mut self, nic: &mut impl Nic, client: &mut impl Client, quiet: bool) -> bool {
        let is_due = |&&(at, _): &&(u64, _)| quiet || self.watches > at + 1;
        let count = self.endings.iter().take(TURNS).take_while(is_due).count();
        for _ in 0..count {
            match self.endings.pop_front().map(|(_, ending)| ending) {
                Some(Ending::Transfer(id)) => self.report_transfer(nic, client, id),
                Some(Ending::Peer(id, error)) => {
                    client.on_peer_lost(&mut self.with(nic), id, error);
                    self.peers.release(id);
                }
                None => {}
            }
        }
        count > 0
    }

    #[inline(always)]
    fn report_transfer(&mut self, nic: &mut impl Nic, client: &mut impl Client, id: TransferId) {
        let finished = self.transfers.remove(id as usize).finish();
        client.on_finished(&mut self.with(nic), finished);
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
            Event::Packet(bytes) => {
                self.active_inboxes |= 1 << rail;
                client.on_packet(&mut self.with(nic), rail, &bytes);
            }
            Event::Landed(landing) => client.on_landing(&mut self.with(nic), landing),
            Event::Failed(op, error) => self.on_part_failed(rail, op, Some(error)),
            Event::Returned(op) => self.on_part_failed(rail, op, None),
            Event::Undelivered(op, error, bytes) => self.on_undelivered(op, error, bytes),
            Event::Unattributed(error) => client.on_unattributed(self, error),
            Event::Broken(error) => client.on_broken(self, error),
        }
    }

    #[inline(always)]
    fn on_packet_done(&mut self, Op { id, index, stamp, .. }: Op) {
        let peer = &mut self.peers[id as PeerId];
        peer.lanes.end_packet(index, &mut self.load);
        peer.outbox.on_delivered(stamp);
        peer.liveness.packets.has_moved = true;
        peer.liveness.is_heard |= !self.config.is_lossy();
        self.peers.on_completion(id as PeerId);
    }

    #[cold]
    fn on_probe_done(&mut self, nic: &mut impl Nic, Op { id, index, .. }: Op) {
        let peer = &mut self.peers[id as PeerId];
        peer.lanes.end_probe(index, &mut self.load);
        peer.on_probe_answered(nic, index);
        self.peers.on_completion(id as PeerId);
    }

    #[cold]
    #[inline(never)]
    fn on_undelivered(&mut self, op: Op, error: NicError, bytes: Vec<u8>) {
        let (id, lane) = (op.id as PeerId, op.index);
        let peer = self.peers.make_ready(id);
        match op.purpose {
            Purpose::Probe => peer.lanes.end_probe(lane, &mut self.load),
            _ => peer.lanes.end_packet(lane, &mut self.load),
        }
        let outcome = peer.lanes.fail(lane, error, &mut self.load);
        // It may have arrived all the same, but every frame is harmless twice.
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
        let (transfer, index) = (&mut self.transfers[op.id as usize], op.index);
        transfer.on_completion(index);
        self.load.end(Pool::Transfers, rail);
        if let Some(id) = transfer.peer() {
            let (lane, len) = (transfer.way(index), transfer.stripe_len(index));
            let peer = &mut self.peers[id];
            self.load.rail_mut(rail).bytes -= u64::from(len);
            peer.lanes.get_mut(lane).writes -= 1;
            peer.liveness.writes.has_moved = true;
            peer.liveness.is_heard |= !self.config.is_lossy();
            if op.stamp != 0 {
                peer.lanes.on_timed(nic, lane, len, op.stamp, &peer.host);
            }
            self.peers.on_completion(id);
        }
        match (transfer.has_ended(), transfer.is_stopped()) {
            (true, false) => self.report_transfer(nic, client, op.id),
            (true, true) => self.endings.push_back((self.watches, Ending::Transfer(op.id))),
            (false, _) => {}
        }
    }

    /// A part has failed with this `error`, or with none has been handed back.
    #[cold]
    #[inline(never)]
    fn on_part_failed(&mut self, rail: u8, op: Op, error: Option<NicError>) {
        let Op { id, index, .. } = op;
        let transfer = &mut self.transfers[id as usize];
        transfer.on_completion(index);
        self.load.end(Pool::Transfers, rail);
        let outcome = match (transfer.peer(), error) {
            (Some(peer), error) => self.on_stripe_failed(peer, op, error),
            // Nobody else is involved in an upload, so it is simply done again. But only a read through
            // that very rail proves that its writes have reached the GPU, so a flush has failed.
            (None, Some(error)) => {
                let rails = self.config.introduction.rails.len();
                let may_retry = self.config.fails_over && error.fault == Fault::Path;
                if may_retry && transfer.retry_upload(rails) { Ok(true) } else { Err(error) }
            }
            (None, None) => Ok(true),
        };
        let transfer = &mut self.transfers[id as usize];
        if !matches!(outcome, Ok(false)) {
            transfer.retry(index);
        }
        match outcome {
            Ok(_) if transfer.is_stopped() => self.stop(id, None),
            Ok(true) => self.enqueue(id),
            Ok(false) => {}
            Err(error) => self.stop(id, Some(error)),
        }
    }

    fn on_stripe_failed(&mut self, to: PeerId, op: Op, error: Option<NicError>) -> Retry {
        let Op { id, index, .. } = op;
        let (transfer, peer) = (&mut self.transfers[id as usize], self.peers.make_ready(to));
        let lane = transfer.way(index);
        peer.lanes.get_mut(lane).writes -= 1;
        let Some(error) = error else {
            peer.liveness.writes.was_refused = true;
            return Ok(true);
        };
        peer.lanes.fail(lane, error, &mut self.load)?;
        peer.loss.clone().map_or_else(|| peer.lanes.check_last_round(), Err)?;
        let may_retry = transfer.is_stopped() || transfer.on_timeout(id, index, peer);
        peer.lanes.get_mut(lane).count(&mut self.load, |it| it.retries += u64::from(may_retry));
        Ok(may_retry)
    }

    /// Takes the answer to a question that was put `to` a connection of `peer`. Returns whether it
    /// was awaited.
    pub(super) fn on_answer(&mut self, peer: PeerId, to: Link, answer: Answer) -> bool {
        let (id, index) = (answer.question.transfer, answer.question.cookie.index());
        let Some(transfer) = self.transfers.get_mut(id as usize) else { return false };
        if transfer.peer() != Some(peer) || !transfer.on_answer(to, answer) {
            return false;
        }
        if answer.missing {
            let lane = self.peers[peer].lanes.get_mut(transfer.way(index));
            lane.count(&mut self.load, |it| it.retries += 1);
            transfer.retry(index);
            self.enqueue(id);
        } else {
            transfer.unload(index, &self.peers[peer], &mut self.load);
            if transfer.has_ended() {
                self.endings.push_back((self.watches, Ending::Transfer(id)));
            }
        }
        true
    }

    /// The peer is lost, or a packet for it is, which may have held frames of any of its connections.
    #[cold]
    fn lose(&mut self, id: PeerId, error: NicError) {
        if self.peers[id].loss.is_none() {
            self.peers[id].loss = Some(error.clone());
            self.peers.unlist(id);
            self.peers.hold(id);
            self.endings.push_back((self.watches, Ending::Peer(id, error.clone())));
            let theirs = self.transfers.iter().filter(|(_, it)| it.peer() == Some(id));
            let theirs = theirs.map(|(transfer, _)| transfer as TransferId).collect();
            self.peers[id].transfers = theirs;
            self.drop_work(id, &error);
        }
    }

    #[cold]
    fn drop_work(&mut self, peer: PeerId, error: &NicError) {
        self.peers[peer].outbox.clear();
        for id in std::mem::take(&mut self.peers[peer].transfers) {
            // One that the NIC has whole may yet succeed.
            let transfer = self.transfers.get(id as usize);
            if transfer.is_some_and(|it| it.peer() == Some(peer) && it.is_held()) {
                self.stop(id, Some(error.clone()));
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
