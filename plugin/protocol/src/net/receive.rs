//! A receive comm. Its buffers are numbered in the order in which they are posted, and a ring holds
//! each from its grant until nothing can touch it any more.

use std::collections::BTreeMap;
use std::time::Instant;

use arrayvec::ArrayVec;
use weft_buffer::Buffer;
use weft_status::{Awaited, Direction};
use zerocopy::little_endian::U64;

use super::comm::{Base, Comm, NO_SUCH_REQUEST, Polled, RequestId, Tested, WINDOW};
use super::eager::{EagerQueue, Stashed};
use super::forecast::Forecast;
use crate::failure::{Failure, Result};
use crate::limits::{MAX_GROUP, MAX_RAILS, MAX_REQUESTS};
use crate::nic::{Landing, Nic, Target};
use crate::report::ReportSlice;
use crate::ring::Ring;
use crate::table::Table;
use crate::transport::{
    Arrival, Budget, Connection, Counts, Finished, Io, Kind, State, Streak, TransferId, Transport,
};
use crate::wire::{Control, Cookie, Eager, Flow, Grant, Question, Seq, Sums};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    /// The comm was already closing, so the buffer has no grant. Only an eager message can fill it.
    Posted,
    /// The sender may write to the buffer. With `takes_cookies`, room for completions is reserved.
    Granted { takes_cookies: bool },
    /// An eager message is on its way from a bounce buffer.
    Uploading(TransferId),
    /// Nothing will touch the buffer again.
    #[default]
    Over,
}

const WITH_COOKIES: Stage = Stage::Granted { takes_cookies: true };

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    stage: Stage,
    buffer: Buffer,
    tag: i32,
    arrival: Arrival,
    /// The request that the buffer belongs to, and its index in that request's group.
    request: u8,
    position: u8,
}

impl Slot {
    fn is_granted(&self) -> bool {
        matches!(self.stage, Stage::Granted { .. })
    }

    fn is_awaited(&self) -> bool {
        self.is_granted() || self.stage == Stage::Posted
    }

    fn is_empty(&self) -> bool {
        self.is_awaited() && !self.arrival.has_begun()
    }

    /// Whether the CPU can copy a message of `len` bytes into this buffer.
    fn takes_copy_of(&self, len: usize) -> bool {
        len == 0 || (self.buffer.on_host() && len as u64 <= self.buffer.len())
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Request {
    /// How many buffers are unfilled, or 1 for a running flush. It stops falling once the comm fails.
    unfinished: u8,
    /// The number of buffers, and the size of each. A filled buffer has the size of its message.
    count: u8,
    sizes: [u32; MAX_GROUP],
    since: Option<Instant>,
    /// A flush that is under way, and the buffer that it reads.
    flush: Option<(TransferId, Buffer)>,
}

impl Request {
    fn sizes(&self) -> &[u32] {
        &self.sizes[..self.count.into()]
    }
}

/// With checksums on, what is known of a written message that has not been checked.
#[derive(Debug, Default)]
struct Audit {
    sums: Option<Sums>,
    /// The rail by which each stripe came.
    rails: [u8; MAX_RAILS],
}

#[derive(Debug)]
pub struct RecvComm {
    pub base: Base,
    slots: Ring<Slot>,
    requests: Table<Request>,
    pub eager: EagerQueue,
    /// Counts the messages that have arrived whole.
    messages: Seq,
    /// Whether the last message was small enough to be eager. The next may well be too.
    wants_credits: bool,
    /// The [`Target::serial`] of the keys in the last grant that had any.
    keys: u64,
    /// How many buffers in the ring can be named by cookies.
    cookie_span: usize,
    forecast: Forecast,
    /// The room that each buffer reserves in the completion queues.
    weight: usize,
    /// The room in the completion queues that stays reserved for buffers that were fenced off.
    fenced_landings: usize,
    /// For how long the oldest upload has been with the NIC.
    upload: Streak,
    /// `None` unless checksums are on.
    audits: Option<BTreeMap<u32, Audit>>,
}

impl RecvComm {
    pub fn new(mut base: Base, transport: &Transport, checksums: bool) -> Self {
        // A sender gives its count only when all of its sends have completed.
        base.connection.trusts_counts = true;
        let first = base.connection.remote().first_seq();
        let lanes = &transport.peers()[base.connection.peer].lanes;
        Self {
            slots: Ring::new(first),
            requests: Table::default(),
            eager: EagerQueue::new(first),
            messages: first,
            wants_credits: false,
            keys: 0,
            cookie_span: if base.connection.link.index() < Cookie::CONNECTIONS {
                Cookie::SPAN
            } else {
                0
            },
            forecast: Forecast::new(lanes.local_rails(), first),
            weight: lanes.stripes_per_rail(),
            fenced_landings: 0,
            upload: Streak::default(),
            audits: checksums.then(BTreeMap::new),
            base,
        }
    }

    /// Posts a group of buffers, each with the tag of the message that it awaits, if there is room.
    #[inline(always)]
    pub fn receive(&mut self, io: &mut Io<impl Nic>, group: &[(Buffer, i32)]) -> Polled<RequestId> {
        let is_open = self.base.connection.is_open();
        if !is_open {
            self.base.check()?;
        }
        if !(1..=MAX_GROUP).contains(&group.len()) {
            return Err(Failure::Misuse("a receive takes 1 to 8 buffers").boxed());
        }
        if self.requests.vacant() as usize >= MAX_REQUESTS
            || self.slots.len() + group.len() > WINDOW
        {
            return Ok(None);
        }
        let (item, entry) = self.requests.claim();
        let (request, count) = (item as u8, group.len() as u8);
        (entry.unfinished, entry.count, entry.since) = (count, count, Some(io.transport.now));
        entry
            .sizes
            .iter_mut()
            .zip(group)
            .for_each(|(size, (buffer, _))| *size = buffer.len() as u32);
        let mut is_changed = !is_open;
        for (position, &(buffer, tag)) in (0..).zip(group) {
            let (seq, stashed) = (self.slots.end(), self.eager.take_unmatched(tag));
            let (capacity, on_host, ends_group) =
                (buffer.len() as u32, buffer.on_host(), position + 1 == count);
            let grant = Grant { seq, tag, capacity, on_host, ends_group, ..Grant::default() };
            // A buffer that is already filled is granted too, since that settles the sender's debt.
            let unfilled = if stashed.is_none() { buffer } else { Buffer::EMPTY };
            let stage = if is_open { self.grant(io, grant, unfilled) } else { Stage::Posted };
            *self.slots.push() =
                Slot { stage, buffer, tag, arrival: Arrival::default(), request, position };
            if let Some(stashed) = stashed {
                self.unstash(io, seq, stashed);
                is_changed = true;
            }
        }
        if is_changed {
            self.advance(io.transport);
        }
        Ok(Some(RequestId(request.into())))
    }

    /// Fills in and queues the next buffer's `grant`. The sender may write to `room`.
    #[inline]
    fn grant(&mut self, io: &mut Io<impl Nic>, mut grant: Grant, room: Buffer) -> Stage {
        let (peer, to) = (self.base.connection.peer, self.base.connection.remote());
        if self.wants_credits {
            grant.credits = self.eager.top_up(&mut io.transport.budget);
        }
        let mut new_keys = &[][..];
        if !room.is_empty() {
            let Target { address, keys, serial } = io.nic.target(room);
            grant.address = address;
            grant.takes_cookies = self.slots.len() < self.cookie_span
                && io.transport.budget.reserve_landings(self.weight);
            if std::mem::replace(&mut self.keys, serial) != serial {
                new_keys = keys;
            }
        }
        if !grant.takes_cookies {
            self.forecast.expect_packet(self.messages);
        }
        match new_keys {
            [] => _ = io.transport.queue(peer, |out| Flow::Grant(grant, &[]).encode(to, out)),
            _ => queue_with_keys(io.transport, &self.base.connection, grant, new_keys),
        }
        Stage::Granted { takes_cookies: grant.takes_cookies }
    }

    /// See [`Endpoint::flush`](super::Endpoint::flush).
    pub fn flush(&mut self, io: &mut Io<impl Nic>, buffer: Buffer) -> Polled<RequestId> {
        self.base.check()?;
        let item = self.requests.vacant();
        if item as usize >= MAX_REQUESTS {
            return Err(Failure::Misuse("too many unfinished requests to flush").boxed());
        }
        Ok(self.base.connection.flush(io, item, buffer).map(|transfer| {
            let (since, flush) = (Some(io.transport.now), Some((transfer, buffer)));
            *self.requests.claim().1 =
                Request { unfinished: 1, since, flush, ..Request::default() };
            RequestId(item as u16)
        }))
    }

    /// If `request` is done, its sizes go to `report` and it is forgotten.
    #[inline(always)]
    pub fn test(
        &mut self,
        transport: &Transport,
        request: RequestId,
        report: &mut impl FnMut(&[u32]),
    ) -> Result<Tested, Box<Failure>> {
        let Some(found) = self.requests.get(request.0.into()) else {
            return Err(NO_SUCH_REQUEST.boxed());
        };
        if found.unfinished == 0 {
            report(found.sizes());
            self.requests.release(request.0.into());
            return Ok(Tested::Done);
        }
        self.base.check()?;
        self.base.connection.on_wait();
        let flush = found.flush.map(|(transfer, _)| transport.awaited_rails(transfer));
        Ok(Tested::Awaits(flush.unwrap_or(self.forecast.rails())))
    }

    /// Returns false if the stripe was ignored.
    #[inline(always)]
    pub fn on_landing(&mut self, io: &mut Io<impl Nic>, landing: Landing) -> bool {
        let seq = landing.cookie.seq(self.slots.first());
        let Some(slot) = self.slots.get_mut(seq).filter(|it| it.stage == WITH_COOKIES) else {
            return false;
        };
        if !self.base.connection.on_landing(io.transport, landing, seq, &mut slot.arrival) {
            return false;
        }
        let Slot { arrival, buffer, request, position, .. } = *slot;
        let is_sound = self.base.connection.is_open() && u64::from(arrival.bytes) <= buffer.len();
        if !is_sound || self.audits.is_some() {
            self.check_landing(io, seq, landing.cookie, landing.rail);
            return true;
        }
        if arrival.is_whole() {
            slot.stage = Stage::Over;
            io.transport.budget.release_landings(self.weight);
            self.on_message(io.transport, arrival.bytes as usize);
            self.fill((request, position), arrival.bytes);
            self.retire(io.transport);
        } else if seq == self.slots.first() {
            self.forecast.update(Some(!arrival.rails), self.messages);
        }
        true
    }

    #[cold]
    fn check_landing(&mut self, io: &mut Io<impl Nic>, seq: Seq, cookie: Cookie, rail: u8) {
        if let Some(audits) = &mut self.audits {
            audits.entry(seq.0).or_default().rails[usize::from(cookie.index())] = rail;
        }
        if self.slots.get(seq).is_some_and(|slot| slot.arrival.is_whole()) {
            self.on_whole(io, seq);
        }
        self.retire(io.transport);
    }

    /// A frame about the writes to one buffer has come by `rail`.
    pub fn on_frame(&mut self, io: &mut Io<impl Nic>, rail: u8, frame: Control) -> bool {
        let (Control::Written { seq, .. }
        | Control::Sums { seq, .. }
        | Control::Ask(Question { seq, .. })) = frame
        else {
            return false;
        };
        let is_sound = self.base.failure.is_none() && seq.is_before(self.slots.end());
        let slot = self.slots.get_mut(seq).filter(|slot| slot.is_granted());
        match (frame, slot, &mut self.audits) {
            (Control::Written { len, .. }, Some(slot), _)
                if slot.stage != WITH_COOKIES && slot.is_empty() =>
            {
                slot.arrival = self.base.connection.on_written(io.transport, rail, len);
                self.on_whole(io, seq);
            }
            (Control::Sums { sums, .. }, Some(slot), Some(audits)) => {
                audits.entry(seq.0).or_default().sums = Some(sums);
                if slot.arrival.is_whole() {
                    self.on_whole(io, seq);
                }
            }
            // After a failure our `Close` is the answer.
            (Control::Ask(question), slot, _) if is_sound => {
                self.base.connection.on_ask(io.transport, question, slot.map(|slot| slot.arrival))
            }
            _ => return false,
        }
        true
    }

    /// All stripes of buffer `seq` have landed, and have yet to be checked.
    fn on_whole(&mut self, io: &mut Io<impl Nic>, seq: Seq) {
        let Some(&Slot { buffer, arrival: Arrival { bytes, .. }, .. }) = self.slots.get(seq) else {
            return;
        };
        let verdict = match (buffer.get(0, bytes.into()), &mut self.audits) {
            (None, _) => Err(Failure::Violation("it wrote more than was granted")),
            (Some(_), None) => Ok(()),
            (Some(message), Some(audits)) => match audits.get(&seq.0) {
                Some(Audit { sums: Some(sums), rails }) => verify(io.nic, message, sums, rails),
                _ => return,
            },
        };
        if let Err(failure) = verdict {
            self.base.failure.get_or_insert(failure);
        }
        self.on_message(io.transport, bytes as usize);
        self.finish(io.transport, seq, bytes);
        self.advance(io.transport);
    }

    /// The message for granted buffer `seq` has come by `rail` in a packet.
    #[inline]
    pub fn on_deliver(&mut self, io: &mut Io<impl Nic>, rail: u8, seq: Seq, bytes: &[u8]) -> bool {
        let slot = self.slots.get(seq).filter(|slot| slot.is_granted() && slot.is_empty());
        let Some(slot) = slot else { return false };
        if !slot.takes_copy_of(bytes.len()) {
            return self
                .violate(io.transport, "it delivered a message that its buffer cannot take");
        }
        io.nic.place(bytes, slot.buffer);
        self.on_packet(io.transport, rail, bytes.len());
        self.finish(io.transport, seq, bytes.len() as u32);
        self.advance(io.transport);
        true
    }

    #[inline]
    pub fn on_eager(&mut self, io: &mut Io<impl Nic>, rail: u8, eager: Eager, data: &[u8]) -> bool {
        if self.eager.has_seen(eager.seq) {
            return false;
        }
        let is_small = data.len() <= io.transport.config.introduction.eager_bytes.into();
        if !is_small || !self.eager.spend_credit() {
            return self.violate(io.transport, "it sent an eager message without credit");
        }
        self.on_packet(io.transport, rail, data.len());
        if self.eager.is_alone_and_next(eager.seq)
            && let Some((seq, slot)) = self.slot_for(eager)
            && slot.takes_copy_of(data.len())
        {
            io.nic.place(data, slot.buffer);
            self.eager.skip();
            io.transport.budget.return_credits(1);
            self.finish(io.transport, seq, data.len() as u32);
        } else {
            self.stash(io, eager, data);
        }
        self.advance(io.transport);
        true
    }

    /// Fails the comm for a frame that breaks the protocol. Returns true, as the frame was not ignored.
    #[cold]
    fn violate(&mut self, transport: &mut Transport, what: &'static str) -> bool {
        self.base.failure.get_or_insert(Failure::Violation(what));
        self.settle(transport);
        true
    }

    /// The buffer for the next eager message in order.
    #[inline]
    fn slot_for(&self, Eager { seen, tag, .. }: Eager) -> Option<(Seq, &Slot)> {
        self.slots.iter_from(seen).find(|(_, slot)| slot.tag == tag && slot.is_empty())
    }

    /// Keeps an eager message in a bounce buffer, and matches all that are then in order.
    #[inline(never)]
    fn stash(&mut self, io: &mut Io<impl Nic>, eager: Eager, payload: &[u8]) {
        let bounce = io.transport.budget.take_bounce();
        io.nic.stash(payload, io.transport.budget.bounce(bounce, eager.len));
        self.eager.stash(Stashed { eager, bounce });
        while let Some(stashed) = self.eager.take_next() {
            match self.slot_for(stashed.eager) {
                Some((seq, _)) => self.unstash(io, seq, stashed),
                None => self.eager.keep_unmatched(stashed),
            }
        }
    }

    /// Moves an eager message into buffer `seq`. The caller must then call [`Self::advance`].
    #[inline(never)]
    fn unstash(&mut self, io: &mut Io<impl Nic>, seq: Seq, stashed: Stashed) {
        let Some(&Slot { buffer, .. }) = self.slots.get(seq) else { return };
        let (len, bounce, capacity) = (stashed.eager.len, stashed.bounce, buffer.len() as u32);
        let from = io.transport.budget.bounce(bounce, len);
        match buffer.get(0, len.into()) {
            None => _ = self.base.failure.get_or_insert(Failure::Oversized { len, capacity }),
            Some(to) if to.is_empty() || self.base.failure.is_some() => {}
            Some(to) if to.on_host() => io.nic.unstash(from, to),
            Some(to) => {
                let transfer = self.base.connection.upload(io, (bounce.into(), seq), from, to);
                self.set_stage(io.transport, seq, Stage::Uploading(transfer));
                return;
            }
        }
        io.transport.budget.free_bounce(bounce);
        self.finish(io.transport, seq, len);
    }

    /// An upload or a flush has ended.
    #[inline(never)]
    pub fn on_finished(&mut self, transport: &mut Transport, finished: Finished) {
        let Finished { owner, kind, len, error } = finished;
        self.base.failure = self.base.failure.take().or(error.map(Into::into));
        if let Kind::Upload(rails) = kind {
            self.base.connection.mark_unflushed(rails);
            transport.budget.free_bounce(owner.item as u16);
            self.finish(transport, owner.seq, len);
        } else {
            self.base.connection.on_flushed();
            let request = &mut self.requests[owner.item];
            (request.flush, request.unfinished) = (None, self.base.failure.is_some().into());
        }
        self.advance(transport);
    }

    #[inline]
    fn on_message(&mut self, transport: &mut Transport, len: usize) {
        self.messages.increment();
        self.wants_credits = len <= transport.config.introduction.eager_bytes.into();
    }

    /// A message of `len` bytes has come by `rail` in a packet.
    #[inline]
    fn on_packet(&mut self, transport: &mut Transport, rail: u8, len: usize) {
        self.base.connection.count_bytes(transport, rail, len);
        self.base.connection.count_received(transport);
        self.forecast.on_packet(rail, self.messages);
        self.on_message(transport, len);
    }

    /// Nothing will touch buffer `seq` again. Unless the comm has failed, it holds `len` bytes.
    #[inline]
    fn finish(&mut self, transport: &mut Transport, seq: Seq, len: u32) {
        if let Some(audits) = &mut self.audits {
            audits.remove(&seq.0);
        }
        if let Some(place) = self.set_stage(transport, seq, Stage::Over)
            && self.base.failure.is_none()
        {
            self.fill(place, len);
        }
    }

    /// The buffer at that `position` of a `request` holds `len` bytes.
    #[inline]
    fn fill(&mut self, (request, position): (u8, u8), len: u32) {
        let request = &mut self.requests[request.into()];
        request.sizes[usize::from(position) % MAX_GROUP] = len;
        request.unfinished -= 1;
    }

    /// Moves buffer `seq` to a stage that takes no writes. Returns its request and position.
    #[inline]
    fn set_stage(&mut self, transport: &mut Transport, seq: Seq, next: Stage) -> Option<(u8, u8)> {
        let slot = self.slots.get_mut(seq)?;
        if std::mem::replace(&mut slot.stage, next) == WITH_COOKIES {
            transport.budget.release_landings(self.weight);
        }
        Some((slot.request, slot.position))
    }

    /// Called after the buffers change. Settles a comm that is ending, and retires finished buffers.
    #[inline(never)]
    fn advance(&mut self, transport: &mut Transport) {
        if !self.base.connection.is_open() || self.base.failure.is_some() {
            self.settle(transport);
        }
        self.retire(transport);
    }

    #[inline(always)]
    fn retire(&mut self, transport: &Transport) {
        let oldest = self.slots.retire(|_, slot| {
            let is_over = slot.stage == Stage::Over;
            if is_over {
                self.forecast.on_retired(slot.arrival);
            }
            is_over
        });
        let missing = oldest.and_then(|slot| match slot.stage {
            Stage::Uploading(transfer) => Some(transport.awaited_rails(transfer)),
            _ => slot.arrival.has_begun().then_some(!slot.arrival.rails),
        });
        self.forecast.update(missing, self.messages);
    }

    /// The comm has failed, and the keys of its buffers no longer work. Completions of earlier writes
    /// may still be on their way, so their room is kept.
    pub fn on_fenced(&mut self) {
        for seq in self.slots.numbers() {
            if let Some(slot) = self.slots.get_mut(seq).filter(|slot| slot.is_awaited()) {
                self.fenced_landings += usize::from(slot.stage == WITH_COOKIES) * self.weight;
                slot.stage = Stage::Over;
            }
        }
    }

    /// Whether a completion of a write that was given up may still come for this comm.
    pub fn may_get_late_completions(&self) -> bool {
        self.fenced_landings > 0 || self.base.connection.may_get_late_completions()
    }

    /// The number after the last granted buffer, if any granted buffer is unfilled.
    pub fn granted_end(&self) -> Option<Seq> {
        self.is_waiting().then(|| self.slots.end())
    }

    /// Whether it is open, and still waits for a buffer with a number before `end`.
    pub fn awaits_buffer_before(&self, end: Seq) -> bool {
        self.base.connection.is_open() && self.slots.first().is_before(end)
    }

    /// Returns the comm's completion room, credits and bounce buffers to the `budget`.
    pub fn release(self, budget: &mut Budget) {
        budget.release_landings(self.fenced_landings);
        self.eager.release(budget);
    }
}

impl Comm for RecvComm {
    fn base(&self) -> &Base {
        &self.base
    }

    fn base_mut(&mut self) -> &mut Base {
        &mut self.base
    }

    /// A sender whose sends are done is free to leave, with or without a `Close`. What it has sent can
    /// still be received, and only a buffer that nothing will fill is a failure.
    #[cold]
    #[inline(never)]
    fn settle(&mut self, transport: &mut Transport) {
        self.base.adopt_peer_failure();
        let Base { connection, failure, .. } = &mut self.base;
        let all_arrived = connection.peer_close().is_some_and(|it| it.count == Some(self.messages));
        if self.slots.iter().any(|(_, slot)| slot.is_awaited()) {
            match connection.state() {
                State::Lost(error) => _ = failure.get_or_insert_with(|| error.clone().into()),
                _ if all_arrived => _ = failure.get_or_insert(Failure::PeerClosed),
                _ => {}
            }
        }
        if failure.is_some() {
            // A granted buffer stays in use until the sender's count shows that no write can land.
            for seq in self.slots.numbers() {
                match self.slots.get(seq).map(|slot| slot.stage) {
                    Some(Stage::Posted) => self.finish(transport, seq, 0),
                    Some(Stage::Granted { .. }) if all_arrived => self.finish(transport, seq, 0),
                    Some(Stage::Uploading(transfer)) => transport.cancel(transfer),
                    _ => {}
                }
            }
            let flushes = self.requests.iter().filter_map(|(_, request)| request.flush);
            flushes.for_each(|(transfer, _)| transport.cancel(transfer));
        }
        if self.base.failure.is_some() || self.base.released_at.is_some() || all_arrived {
            self.base.close(transport, None);
        }
    }

    /// The `efa` fabric never ends an upload whose copy into GPU memory has failed. Where rails fail
    /// over, the NIC reports each failure, and the retries may take longer than this deadline.
    fn watch(&mut self, transport: &Transport) -> Result {
        if transport.config.fails_over {
            return Ok(());
        }
        let is_posted =
            |slot: &Slot| matches!(slot.stage, Stage::Uploading(it) if transport.is_posted(it));
        let oldest = self.slots.iter().find(|(_, slot)| is_posted(slot)).map(|(seq, _)| seq);
        let is_dropped = self.upload.watch(oldest) >= transport.config.patience();
        if is_dropped { Err(Failure::Dropped) } else { Ok(()) }
    }

    fn counts(&self, _: &Transport) -> Counts {
        // Buffers that are posted while it closes get no grants.
        let sent = self.base.connection.is_open().then(|| self.slots.end());
        Counts { arrived: self.messages, sent }
    }

    fn is_waiting(&self) -> bool {
        self.slots.iter().any(|(_, slot)| slot.is_granted())
    }

    fn has_unfinished_requests(&self, _: &Transport) -> bool {
        self.requests.iter().any(|(_, request)| request.unfinished > 0)
    }

    fn is_using(&self, region: Option<u32>) -> bool {
        let held = self.slots.iter().filter(|(_, slot)| slot.stage != Stage::Over);
        let read = self.requests.iter().filter_map(|(_, request)| Some(request.flush?.1));
        let mut buffers = held.map(|(_, slot)| slot.buffer).chain(read);
        buffers.any(|buffer| region.map_or(!buffer.is_empty(), |region| buffer.is_in(region)))
    }

    fn report(&self, transport: &Transport, slice: &mut ReportSlice) {
        let mut awaits = [Awaited::Flush; MAX_REQUESTS];
        for (_, slot) in self.slots.iter().filter(|(_, slot)| slot.stage != Stage::Over) {
            let awaits = &mut awaits[usize::from(slot.request)];
            let lacks_data = slot.is_awaited() || *awaits == Awaited::Data;
            *awaits = if lacks_data { Awaited::Data } else { Awaited::Nic };
        }
        let peer = self.base.connection.peer;
        for (index, request) in self.requests.iter().filter(|(_, it)| it.unfinished > 0) {
            let bytes = request.sizes().iter().copied().map(u64::from).sum();
            let since = request.since.unwrap_or(transport.now);
            slice.add_wait(peer, (Direction::Receive, awaits[index as usize]), bytes, since);
        }
    }
}

#[inline(never)]
fn queue_with_keys(transport: &mut Transport, to: &Connection, grant: Grant, keys: &[u64]) {
    let keys: ArrayVec<U64, MAX_RAILS> = keys.iter().copied().map(U64::new).collect();
    transport.queue(to.peer, |out| Flow::Grant(grant, &keys).encode(to.remote(), out));
}

/// Checks the stripes of a `message`, which came by these `rails`, against the sender's `sums`.
#[cold]
fn verify(nic: &mut impl Nic, message: Buffer, sums: &Sums, rails: &[u8]) -> Result {
    if sums.iter().map(|&(len, _)| u64::from(len)).sum::<u64>() != message.len() {
        return Err(Failure::Violation("its checksums are for a message of another length"));
    }
    let mut offset = 0;
    for (&(len, sum), &rail) in sums.iter().zip(rails) {
        nic.verify(rail, message.slice(offset, len.into()), sum)?;
        offset += u64::from(len);
    }
    Ok(())
}
