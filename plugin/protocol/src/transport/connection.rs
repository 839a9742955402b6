//! One end of an ordered exchange with a peer. A comm has one, and a GIN rank has one for each rank.

use weft_buffer::Buffer;

use super::arrival::{Arrival, AttemptLog};
use super::config::watches_in;
use super::driver::{Io, Transport};
use super::lanes::each_bit;
use super::loss::LossDetector;
use super::outbox::Mark;
use super::peers::PeerId;
use super::stripe::Cut;
use super::transfer::{Destination, Job, Kind, Owner, Stripes, TransferId, Work};
use crate::failure::{Failure, Result};
use crate::nic::{Fault, Landing, Nic, NicError};
use crate::wire::{Answer, Close, Control, Eager, Link, Question, Reason, Seq};

/// On a network that is not lossy, the fewest watches between two count requests.
const LEAST_INTERVAL: u32 = 10;
/// The `Close` of an end that has lost its peer.
const ABORTED: Close = Close { count: None, reason: Reason::Aborted };

/// The `item` and the `seq` of a transfer's [`Owner`].
type Name = (u32, Seq);

/// How far a connection is from its end. Each end sends one `Close`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// The peer's link is not known yet. Holds the peer's `Close`, if that has overtaken the welcome.
    Connecting(Option<Close>),
    Open,
    CloseSent(Close),
    CloseReceived(Close),
    /// Holds our `Close`, and then the peer's.
    Closed(Close, Close),
    /// The peer could not be reached, before both ends had closed.
    Lost(NicError),
}

/// A client's counts of the messages, grants or operations on a connection. Both ends count alike.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    /// How many of the peer's have arrived.
    pub arrived: Seq,
    /// How many of ours have left this end, or `None` while some are still being sent.
    pub sent: Option<Seq>,
}

#[derive(Debug)]
pub struct Connection {
    /// This end's link, and the other end's.
    pub link: Link,
    remote: Link,
    pub peer: PeerId,
    state: State,
    /// The lane whose turn it is.
    turn: u8,
    sent_attempts: AttemptLog,
    received_attempts: AttemptLog,
    /// Masks of rails: those whose writes the GPU may not see yet, and those that are being flushed.
    unflushed: u8,
    flushing: u8,
    flushes: u16,
    loss: LossDetector,
    /// Whether all that the peer counts as sent must arrive, even if the peer is then stopped.
    pub trusts_counts: bool,
    /// Whether a call has had to wait since the last watch, and whether a frame has come.
    is_awaited: bool,
    is_heard: bool,
}

impl Connection {
    /// The connection keeps `peer` from being forgotten until [`Self::release`].
    pub fn new(transport: &mut Transport, peer: PeerId, link: Link, remote: Option<Link>) -> Self {
        transport.parts().1.hold(peer);
        Self {
            link,
            remote: remote.unwrap_or_default(),
            peer,
            state: if remote.is_some() { State::Open } else { State::Connecting(None) },
            turn: link.first_seq().0 as u8,
            sent_attempts: AttemptLog::default(),
            received_attempts: AttemptLog::default(),
            unflushed: 0,
            flushing: 0,
            flushes: 0,
            loss: LossDetector::default(),
            trusts_counts: transport.config.is_lossy(),
            is_awaited: false,
            is_heard: false,
        }
    }

    pub fn release(&self, transport: &mut Transport) {
        transport.parts().1.release(self.peer);
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub fn remote(&self) -> Link {
        self.remote
    }

    /// The peer's `Close`, once that has taken effect.
    pub fn peer_close(&self) -> Option<Close> {
        match self.state {
            State::CloseReceived(theirs) | State::Closed(_, theirs) => Some(theirs),
            _ => None,
        }
    }

    /// Whether no frame is owed or awaited any more.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Closed(..) | State::Lost(_))
    }

    /// Whether a completion of a peer's write that has timed out may still come.
    pub fn may_get_late_completions(&self) -> bool {
        !self.received_attempts.is_empty()
    }

    /// The welcome has come, and gives the other end's link.
    pub fn on_connected(&mut self, remote: Link) {
        if let State::Connecting(theirs) = self.state {
            (self.remote, self.loss) = (remote, LossDetector::default());
            self.state = theirs.map_or(State::Open, State::CloseReceived);
        }
    }

    /// Sends this end's `Close`, unless it has been sent or cannot be.
    pub fn close(&mut self, transport: &mut Transport, ours: Close) {
        self.state = match self.state {
            State::Open => State::CloseSent(ours),
            State::CloseReceived(theirs) => State::Closed(ours, theirs),
            _ => return,
        };
        self.queue(transport, &Control::Close(ours));
    }

    /// Takes the peer's `Close`. Returns false if it is a repeat, or the connection is lost.
    pub fn on_close(&mut self, theirs: Close) -> bool {
        self.state = match self.state {
            State::Connecting(None) => State::Connecting(Some(theirs)),
            State::Open => State::CloseReceived(theirs),
            State::CloseSent(ours) => State::Closed(ours, theirs),
            _ => return false,
        };
        true
    }

    /// The transport has lost the peer. If the peer may be alive, it gets a `Close` to end its wait.
    pub fn on_peer_lost(&mut self, io: &mut Io<impl Nic>, error: NicError) {
        let is_owed = matches!(self.state, State::Open | State::CloseReceived(..));
        // On tcp a broken connection says nothing of the peer. Only its keepalive does.
        if is_owed && (error.fault == Fault::Local || self.has_keepalive(io.transport)) {
            self.tell(io, ABORTED);
        }
        self.on_unreachable(error);
    }

    /// Called each second after a failure, for an end whose peer may never ask for a count. On tcp its
    /// `Close` can be lost in silence, so that is repeated, after twice as long each time.
    pub fn repeat_close(&mut self, io: &mut Io<impl Nic>) {
        let ours = match self.state {
            State::CloseSent(ours) => ours,
            State::Lost(_) => ABORTED,
            _ => return,
        };
        if self.has_keepalive(io.transport) && self.loss.should_ask(Some(Seq::default()), 1) {
            self.tell(io, ours);
        }
    }

    fn has_keepalive(&self, transport: &Transport) -> bool {
        transport.peers()[self.peer].keepalive.is_some()
    }

    /// Sends a `Close`. If the peer has been lost, it is added again for this purpose.
    fn tell(&self, io: &mut Io<impl Nic>, ours: Close) {
        let peer = &io.transport.peers()[self.peer];
        let (contact, keepalive) = (peer.contact(), peer.keepalive.clone());
        let anew = io.peer_at(contact);
        io.transport.parts().1[anew].keepalive = keepalive;
        io.transport.reply(anew, self.remote, &Control::Close(ours));
    }

    /// Nothing more can pass between the two ends.
    pub fn on_unreachable(&mut self, error: NicError) {
        if !self.has_ended() {
            self.state = State::Lost(error);
        }
    }

    pub fn queue(&self, transport: &mut Transport, frame: &Control<'_>) -> Mark {
        transport.queue(self.peer, |out| frame.encode(self.remote, out))
    }

    /// Whether the frame that got this `mark` has been delivered.
    pub fn is_delivered(&self, transport: &Transport, mark: Mark) -> bool {
        transport.peers()[self.peer].outbox.is_delivered(mark)
    }

    /// Notes that a call has had to wait, so that the next watch checks on the peer if it is silent.
    pub fn on_wait(&mut self) {
        self.is_awaited = true;
    }

    /// Returns whether `to` is this end's link. If so, the frame is noted as a sign of life.
    #[inline]
    pub fn hear(&mut self, to: Link) -> bool {
        if to == self.link {
            self.is_heard = true;
        }
        to == self.link
    }

    /// Whether a frame has come since the last watch.
    pub fn is_heard(&self) -> bool {
        self.is_heard
    }

    /// Moves `is_awaited` and `is_heard` to the peer. A watch does this before it checks the peers.
    pub fn update_liveness(&mut self, transport: &mut Transport) {
        let liveness = &mut transport.parts().1[self.peer].liveness;
        liveness.is_awaited |= std::mem::take(&mut self.is_awaited);
        liveness.is_heard |= std::mem::take(&mut self.is_heard);
    }

    /// Counts an operation that has no data. The transport itself counts writes and packets with data.
    pub fn count_sent(&self, transport: &mut Transport) {
        let (_, peers, load) = transport.parts();
        peers[self.peer].messages.0 += 1;
        load.messages.0 += 1;
    }

    /// Counts a pull of `len` bytes, on lane 0, since we are not told which rails the peer uses.
    pub fn count_lent(&self, transport: &mut Transport, len: u32) {
        self.count_sent(transport);
        let (_, peers, load) = transport.parts();
        peers[self.peer].lanes.get_mut(0).count_sent(load, len.into());
    }

    /// Counts a message or an operation that has come in a packet.
    pub fn count_received(&self, transport: &mut Transport) {
        let (_, peers, load) = transport.parts();
        peers[self.peer].messages.1 += 1;
        load.messages.1 += 1;
    }

    /// Counts `len` bytes that came in a packet, or that a packet told of, on the lane of `rail`.
    pub fn count_bytes(&self, transport: &mut Transport, rail: u8, len: usize) {
        let (_, peers, load) = transport.parts();
        let lanes = &mut peers[self.peer].lanes;
        match lanes.arrival_lane(rail, None) {
            Some(lane) => lane.count_received(load, len as u64),
            None => lanes.get_mut(0).count_received(load, len as u64),
        }
    }

    /// Starts to write `source`, which has 1 byte to 1 GiB. Its end is reported with `name`.
    #[inline(always)]
    pub fn write(
        &mut self,
        io: &mut Io<impl Nic>,
        name: Name,
        source: Buffer,
        Destination { address, keys, takes_cookies }: Destination<'_>,
    ) -> TransferId {
        let (cut, attempts) = (Cut::whole(source.len() as u32), self.sent_attempts.get(name.1));
        let work = Work::Striped(Stripes { to: self.remote, address, cut, attempts });
        let job = self.job(name, source, Kind::Write(takes_cookies), work);
        io.transport.start_stripes(io.nic, job, keys, &mut self.turn)
    }

    /// Starts to fill `buffer`, which has 1 byte to 1 GiB, by reading the peer's memory.
    pub fn read(
        &mut self,
        io: &mut Io<impl Nic>,
        name: Name,
        buffer: Buffer,
        from: Destination<'_>,
    ) {
        let (address, cut) = (from.address, Cut::whole(buffer.len() as u32));
        let work = Work::Striped(Stripes { address, cut, ..Stripes::default() });
        let job = self.job(name, buffer, Kind::Read, work);
        io.transport.start_stripes(io.nic, job, from.keys, &mut self.turn);
    }

    /// Starts to send `frame` followed by the eager message `source`, which the NIC reads in place.
    pub fn send(
        &self,
        io: &mut Io<impl Nic>,
        item: u32,
        frame: Eager,
        source: Buffer,
    ) -> TransferId {
        let job =
            self.job((item, frame.seq), source, Kind::Send, Work::Send { to: self.remote, frame });
        let lane = io.transport.peers()[self.peer].lanes.for_send();
        io.transport.start(io.nic, job, ([lane; _], 1))
    }

    /// Starts to move an eager message `from` a bounce buffer into the GPU memory `to`.
    pub fn upload(&self, io: &mut Io<impl Nic>, id: Name, from: Buffer, to: Buffer) -> TransferId {
        let lanes = &io.transport.peers()[self.peer].lanes;
        let rail = lanes.for_packet().map_or(0, |lane| lanes.get(lane).local);
        let job = self.job(id, to, Kind::Upload(1 << rail), Work::Upload { from, failures: 0 });
        io.transport.start(io.nic, job, ([rail; _], 1))
    }

    /// Notes that the rails in this mask have written to our memory, so that the next flush reads them.
    pub fn mark_unflushed(&mut self, rails: u8) {
        self.unflushed |= rails;
    }

    /// Makes all that has been written here visible to the GPU, by reading a `byte` through each rail
    /// that carried some of it. `None` means that there is nothing to wait for.
    pub fn flush(&mut self, io: &mut Io<impl Nic>, item: u32, byte: Buffer) -> Option<TransferId> {
        // An earlier flush that has not ended proves nothing yet, so its rails are read again.
        self.flushing |= std::mem::take(&mut self.unflushed);
        (self.flushing != 0).then(|| {
            self.flushes += 1;
            let (job, mut ways) =
                (self.job((item, Seq::default()), byte, Kind::Flush, Work::Flush), [0; _]);
            ways.iter_mut().zip(each_bit(self.flushing)).for_each(|(way, rail)| *way = rail);
            io.transport.start(io.nic, job, (ways, self.flushing.count_ones() as u8))
        })
    }

    pub fn on_flushed(&mut self) {
        self.flushes -= 1;
        if self.flushes == 0 {
            self.flushing = 0;
        }
    }

    #[inline]
    fn job(&self, (item, seq): Name, buffer: Buffer, kind: Kind, work: Work) -> Job {
        let peer = (!matches!(kind, Kind::Upload(_) | Kind::Flush)).then_some(self.peer as u32);
        Job {
            owner: Owner { connection: self.link.index() as u32, item, seq },
            buffer,
            peer,
            kind,
            work,
        }
    }

    /// Adds a stripe to the `arrival` of buffer or operation `seq`. Returns false if the stripe is
    /// from a stranger, is a repeat, or is an attempt that no longer counts.
    #[inline(always)]
    pub fn on_landing(
        &mut self,
        transport: &mut Transport,
        landing @ Landing { rail, from, cookie, len }: Landing,
        seq: Seq,
        arrival: &mut Arrival,
    ) -> bool {
        let (_, peers, load) = transport.parts();
        let peer = &mut peers[self.peer];
        let Some(lane) = peer.lanes.arrival_lane(rail, from) else { return false };
        if cookie.is_plain() && self.received_attempts.is_empty() && !arrival.has_begun() {
            *arrival = Arrival::by(rail, len);
        } else if !self.add_stripe(landing, seq, arrival) {
            return false;
        }
        lane.count_received(load, len.into());
        if arrival.is_whole() {
            peer.messages.1 += 1;
            load.messages.1 += 1;
        }
        (self.is_heard, self.unflushed) = (true, self.unflushed | 1 << rail);
        true
    }

    #[inline]
    fn add_stripe(&self, landing: Landing, seq: Seq, arrival: &mut Arrival) -> bool {
        let counts =
            self.received_attempts.get(seq).of(landing.cookie.index()) == landing.cookie.attempt();
        counts && arrival.add(landing)
    }

    /// A `Written` frame has come by `rail`. Its `len` bytes may have come by any rail.
    pub fn on_written(&mut self, transport: &mut Transport, rail: u8, len: u32) -> Arrival {
        self.count_bytes(transport, rail, len as usize);
        self.count_received(transport);
        self.unflushed |= transport.peers()[self.peer].lanes.local_rails();
        Arrival::whole(len)
    }

    /// Answers whether a stripe `of` an arrival has landed. `None` means that all of its stripes have.
    pub fn on_ask(&mut self, transport: &mut Transport, question: Question, of: Option<Arrival>) {
        let missing = of.is_some_and(|arrival| arrival.lacks(question.cookie));
        if missing {
            self.received_attempts.disown(question.seq, question.cookie);
            // The stripe may have landed unseen, by any rail, and must not reach the GPU after a flush.
            self.unflushed |= transport.peers()[self.peer].lanes.local_rails();
        }
        transport.reply(self.peer, self.remote, &Control::Answer(Answer { question, missing }));
    }

    /// Returns whether the answer was awaited.
    pub fn on_answer(&mut self, transport: &mut Transport, answer: Answer) -> bool {
        let is_awaited = transport.on_answer(self.peer, self.remote, answer);
        if is_awaited && answer.missing {
            self.sent_attempts.disown(answer.question.seq, answer.question.cookie);
        }
        is_awaited
    }

    /// Called each second. Asks the peer for its count if `awaited` has not changed for a while,
    /// and fails if something that the peer has sent will never come.
    ///
    /// On a network that is not lossy it still asks now and then, since the peer may have given
    /// this connection up during an outage and kept its endpoint for others.
    pub fn watch(
        &mut self,
        transport: &mut Transport,
        counts: Counts,
        awaited: Option<Seq>,
    ) -> Result {
        let is_lossy = transport.config.is_lossy();
        let watches = watches_in(transport.config.peer_timeout);
        if let Some(theirs) = self.peer_close() {
            self.on_count(theirs.count);
        }
        if self.loss.shortfall(counts.arrived) >= transport.config.patience() {
            return Err(match (is_lossy, self.loss.has_missed_frame) {
                (true, _) => Failure::Lost,
                (false, true) => Failure::PeerAborted,
                (false, false) => Failure::Dropped,
            });
        }
        let interval = if is_lossy { 1 } else { (watches / 2).max(LEAST_INTERVAL) };
        if self.loss.should_ask(awaited.filter(|_| self.is_open()), interval) {
            self.request_count(transport, counts);
        }
        Ok(())
    }

    pub fn request_count(&self, transport: &mut Transport, counts: Counts) {
        let (endpoint, from) = (transport.peers()[self.peer].endpoint, self.link);
        let asker = transport.config.introduction.contact().into();
        self.queue(transport, &Control::CountRequest { endpoint, from, asker, count: counts.sent });
    }

    /// Takes the count of what the peer has `sent`.
    pub fn on_count(&mut self, sent: Option<Seq>) {
        self.loss.on_answer(sent.filter(|_| self.trusts_counts));
    }

    /// The peer's welcome or `Close` has not come. That counts as one missing arrival.
    pub fn on_missed_frame(&mut self, counts: Counts) {
        self.loss.on_answer(Some(counts.arrived.plus(1)));
        self.loss.has_missed_frame = true;
    }

    /// The answer to a request for this end's count. It repeats a `Close`, which may have been lost.
    ///
    /// An end whose welcome was lost has had no way to send its `Close`, so it gives its `failure` here.
    pub fn answer_count(&mut self, counts: Counts, failure: &Option<Failure>) -> Control<'static> {
        match (&self.state, failure.as_ref().map(Failure::reason)) {
            (State::Connecting(..), Some(reason)) => {
                Control::Close(Close { count: Some(self.link.first_seq()), reason })
            }
            (State::Connecting(..), None) => {
                self.on_missed_frame(counts);
                Control::Count(None)
            }
            (State::Open | State::CloseReceived(..), _) => Control::Count(counts.sent),
            (State::CloseSent(ours) | State::Closed(ours, _), _) => Control::Close(*ours),
            (State::Lost(_), _) => Control::Close(ABORTED),
        }
    }
}
