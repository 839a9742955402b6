//! A *member* is this rank's state for one rank of the group, which may be itself.

use super::inbound::{Inbound, Operation};
use super::local::Local;
use super::memory::Memory;
use super::outbound::{Move, Outbound};
use super::pulls::{self, NAMED};

use crate::failure::{Failure, Result};
use crate::limits::MAX_EAGER_BYTES;
use crate::nic::{Landing, Nic};
use crate::transport::{Arrival, Connection, Counts, Finished, Io, Kind, Transport};
use crate::wire::{Action, Close, Control, Place, Pull, Question, Reason, Seq};

/// The rail by which an operation's bytes came, where they go, and the bytes.
type Data<'a> = (u8, Place, &'a [u8]);

/// What has passed between two ranks. A rank that leaves tells all that are not strangers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Acquaintance {
    Stranger,
    /// We have only asked whether the rank is there. If it is not, it may have left in good order.
    Hailed,
    /// We have heard from the rank or depend on it, so it is a failure if it goes without a `Close`.
    Met,
}

/// The last flush of a peer's writes, with the number of the first operation that it does not cover.
#[derive(Clone, Copy, Debug)]
enum Flush {
    Reading(Seq),
    Done(Seq),
}

#[derive(Debug)]
pub struct Member {
    pub connection: Connection,
    pub acquaintance: Acquaintance,
    /// Whether this member is in the group's queue of members with work.
    pub is_active: bool,
    /// Whether the rank has closed in good order. Signals to it are then dropped.
    pub has_left: bool,
    pub outbound: Outbound,
    pub inbound: Inbound,
    flush: Flush,
    /// The last acknowledgement that we sent to the rank.
    acked: Seq,

    /// The chunks of all-gathers, which are counted together with the operations.
    pub chunks_sent: usize,
    pub chunks_received: usize,
}

impl Member {
    pub fn new(connection: Connection) -> Self {
        let (ours, theirs) = (connection.link.first_seq(), connection.remote().first_seq());
        Self {
            connection,
            acquaintance: Acquaintance::Stranger,
            is_active: false,
            has_left: false,
            outbound: Outbound::new(ours),
            inbound: Inbound::new(theirs),
            flush: Flush::Done(theirs),
            acked: theirs,

            chunks_sent: 0,
            chunks_received: 0,
        }
    }

    /// The transport's peers are numbered as the ranks are.
    fn rank(&self) -> usize {
        self.connection.peer
    }

    /// Whether the rank has sent its `Close`, or cannot be reached.
    pub fn is_absent(&self) -> bool {
        self.connection.peer_close().is_some() || self.connection.has_ended()
    }

    /// Whether the rank is absent, and all that it sent has arrived and taken effect.
    pub fn has_nothing_more(&self) -> bool {
        let all_arrived =
            |close: Close| close.count.is_none_or(|it| !self.counts().arrived.is_before(it));
        self.is_absent()
            && self.connection.peer_close().is_none_or(all_arrived)
            && !self.inbound.has_work()
    }

    /// The counts for loss detection. Ours is left out during a write, which may take any time.
    pub fn counts(&self) -> Counts {
        let sent = (self.outbound.writes == 0).then(|| self.outbound.next().plus(self.chunks_sent));
        Counts { arrived: self.inbound.arrived().plus(self.chunks_received), sent }
    }

    pub fn has_work(&self) -> bool {
        !self.outbound.is_idle() || self.inbound.has_work()
    }

    /// Whether all of our operations have been sent and have left this rank.
    pub fn has_sent_all(&self) -> bool {
        self.outbound.is_idle() && self.outbound.writes == 0
    }

    /// Whether the rank may be waiting for an operation of ours that has not been delivered.
    pub fn is_owed(&self, transport: &Transport) -> bool {
        let Self { outbound, connection, .. } = self;
        let is_delivered =
            outbound.in_flight() == 0 || connection.is_delivered(transport, outbound.last_packet);
        !self.is_absent()
            && (outbound.has_unsent()
                || outbound.is_lending()
                || outbound.writes > 0
                || !is_delivered)
    }

    /// Tells the rank which of its operations have taken effect.
    pub fn acknowledge(&mut self, transport: &mut Transport) {
        self.acked = self.inbound.first();
        transport.reply(self.rank(), self.connection.remote(), &Control::Ack(self.acked));
    }

    /// Sends our `Close`, unless it has been sent or the rank has left.
    pub fn close(&mut self, transport: &mut Transport, reason: Reason) {
        if self.connection.is_open() {
            self.acknowledge(transport);
            self.connection.close(transport, Close { count: self.counts().sent, reason });
        }
    }

    /// Carries out the actions that are due, and starts the operations that can start.
    pub fn serve(
        &mut self,
        io: &mut Io<impl Nic>,
        memory: &mut impl Memory,
        local: &mut Local,
    ) -> Result {
        while let Some((seq, action, before)) = self.inbound.next_action()
            && (action == Action::None || self.is_flushed(io, local, seq))
            && let Some(ticket) = self.act(io.transport, memory, local, action, before)?
        {
            self.inbound.on_applied(ticket);
        }
        self.inbound.retire(local.completed);
        self.outbound.collect_loans(local);
        if self.has_left {
            self.outbound.drop_signals(local);
        }

        if (self.outbound.has_unsent() && self.is_absent())
            || (!self.outbound.is_idle() && self.has_nothing_more())
        {
            return Err(Failure::PeerClosed);
        }
        let ack = self.inbound.first();
        if self.outbound.issue(io, &mut self.connection, memory, local, ack)? {
            self.acked = ack;
        }
        // A rank that is leaving waits for every acknowledgement.
        let due = if self.is_absent() { 1 } else { (local.mode.depth / 4).max(1) };
        if ack.since(self.acked).is_some_and(|untold| untold >= due) {
            self.acknowledge(io.transport);
        }
        Ok(())
    }

    /// Returns whether the GPU sees the rank's writes up to operation `seq`. If not, starts a flush.
    fn is_flushed(&mut self, io: &mut Io<impl Nic>, local: &Local, seq: Seq) -> bool {
        // Sequence numbers wrap, so a flush covers only the `depth` operations before its end.
        let covers =
            |until: Seq| until.since(seq).is_some_and(|it| (1..=local.mode.depth).contains(&it));
        match self.flush {
            _ if !local.options.flushes => true,
            Flush::Reading(..) => false,
            Flush::Done(until) if covers(until) => true,
            Flush::Done(..) => {
                let (until, target) = (self.inbound.arrived(), local.windows.flush_target());
                let read = target.and_then(|target| self.connection.flush(io, 0, target));
                self.flush =
                    if read.is_some() { Flush::Reading(until) } else { Flush::Done(until) };
                read.is_none()
            }
        }
    }

    /// Does `action` after the GPU's work up to ticket `before`. Returns the ticket with which it
    /// takes effect, or `None` if it must wait.
    fn act(
        &mut self,
        transport: &mut Transport,
        memory: &mut impl Memory,
        local: &mut Local,
        action: Action,
        before: u64,
    ) -> Result<Option<u64>> {
        let (rank, is_ready) = (self.rank(), before <= local.completed);
        match action {
            Action::None => {}
            Action::Signal { at, value } => match local.windows.own(at, 8, NAMED)? {
                None => transport.dropped += 1,
                Some(word) if !word.address().is_multiple_of(8) => {
                    return Err(Failure::Violation("it signalled an unaligned word"));
                }
                Some(word) if !word.on_host() => {
                    return Ok(Some(memory.add_on_gpu(rank, word, value)));
                }
                Some(word) if is_ready => memory.add_on_host(word, value),
                Some(_) => return Ok(None),
            },
            Action::Get { .. } | Action::Got { .. } if !is_ready => return Ok(None),
            Action::Get { request, from, to, len } => {
                if local.windows.is_incomplete(from.window)
                    || local.windows.is_incomplete(to.window)
                {
                    return Ok(None);
                }
                let reply = Move { from, to, len, action: Action::Got { request } };
                self.outbound.put(local, rank, reply, transport.now)?;
            }
            Action::Got { request } => self.outbound.on_got(local, rank, request as usize)?,
        }
        Ok(Some(before))
    }

    /// Operation `seq` has come in a packet, perhaps with `data`. Returns false if it was ignored.
    pub fn on_operation(
        &mut self,
        io: &mut Io<impl Nic>,
        memory: &mut impl Memory,
        local: &Local,
        (seq, action): (Seq, Action),
        data: Option<Data>,
    ) -> Result<bool> {
        let Some(operation) = self.inbound.expect(seq) else { return Ok(false) };
        *operation = Operation { arrival: Arrival::whole(0), action, ..Operation::default() };
        self.connection.count_received(io.transport);
        let Some((rail, place, bytes)) = data else { return Ok(true) };
        self.connection.count_bytes(io.transport, rail, bytes.len());
        match local.windows.own(place, bytes.len() as u64, NAMED)? {
            None => return Ok(false),
            Some(to) if to.on_host() => io.nic.place(bytes, to),
            Some(_) if local.mode.is_direct || bytes.len() > MAX_EAGER_BYTES => {
                return Err(Failure::Violation("it sent data that cannot be staged"));
            }
            Some(to) => {
                let slot = memory.slots(local.mode.slot(self.connection.peer, seq), to.len());
                io.nic.stash(bytes, slot);
                operation.ticket = memory.upload(slot, to);
            }
        }
        Ok(true)
    }

    /// A `Pull` frame has come, whose data we are to read.
    pub fn on_pull(
        &mut self,
        io: &mut Io<impl Nic>,
        memory: &mut impl Memory,
        local: &Local,
        operation: (Seq, Action),
        pull: Pull,
    ) -> Result<bool> {
        pulls::start(io, memory, (local, &mut self.connection, &mut self.inbound), operation, pull)
    }

    pub fn on_landing(&mut self, transport: &mut Transport, landing: Landing) -> bool {
        let seq = landing.cookie.seq(self.inbound.first());
        let Some(Operation { arrival, .. }) = self.inbound.expect(seq) else { return false };
        self.connection.on_landing(transport, landing, seq, arrival)
    }

    /// A `Written` frame has come by `rail`: the `len` bytes of operation `seq` are in place.
    pub fn on_written(&mut self, transport: &mut Transport, rail: u8, seq: Seq, len: u32) -> bool {
        let Some(operation) = self.inbound.expect(seq) else { return false };
        operation.arrival = self.connection.on_written(transport, rail, len);
        true
    }

    pub fn on_ask(&mut self, transport: &mut Transport, question: Question) -> bool {
        let is_sound = question.seq.is_before(self.inbound.first().plus(self.inbound.depth));
        if is_sound {
            let arrival = self.inbound.expect(question.seq).map(|it| it.arrival);
            self.connection.on_ask(transport, question, arrival);
        }
        is_sound
    }

    /// A write to the rank, a read from it, or a flush of its writes has ended.
    pub fn on_finished(
        &mut self,
        transport: &mut Transport,
        memory: &mut impl Memory,
        local: &mut Local,
        finished: Finished,
    ) -> Result {
        let Finished { owner, kind, len, error } = finished;
        if kind == Kind::Read {
            error.map_or(Ok(()), Err)?;
            if local.mode.pulls {
                let parts = (&*local, &mut self.connection, &mut self.inbound);
                return pulls::finish(transport, memory, parts, owner.seq);
            }
            self.outbound.reads -= 1;
            local.requests.end_part(owner.item as usize);
            return Ok(());
        }
        let Kind::Write(with_cookies) = kind else {
            self.connection.on_flushed();
            let (Flush::Reading(until) | Flush::Done(until)) = self.flush;
            self.flush = Flush::Done(until);
            return error.map_or(Ok(()), |error| Err(error.into()));
        };
        self.outbound.writes -= 1;
        // A rank that has acknowledged the operation may have gone before its NIC said so.
        if let Some(error) = error.filter(|_| !self.outbound.is_acked(owner.seq)) {
            return Err(error.into());
        }
        let request = owner.item as usize;
        if !with_cookies {
            let mark = self.connection.queue(transport, &Control::Written { seq: owner.seq, len });
            (local.requests.0[request].last_packet, self.outbound.last_packet) = (mark, mark);
        }
        local.requests.end_part(request);
        Ok(())
    }
}
