//! A receive comm. Its buffers are numbered in the order in which they are posted, and a ring holds
//! each from its grant until nothing can touch it any more.

use std::collections::BTreeMap;
use std::time::Instant;

use arrayvec::ArrayVec;
use slab::Slab;
use weft_buffer::Buffer;
use weft_status::{Awaited, Direction};
use zerocopy::little_endian::U64;

use super::budget::Budget;
use super::comm::{Base, Comm, NO_SUCH_REQUEST, RequestId, Sizes, WINDOW};
use super::eager::{Eager, EagerQueue, Stashed};
use crate::failure::Failure;
use crate::limits::{MAX_GROUP, MAX_RAILS, MAX_REQUESTS};
use crate::nic::{Landing, Nic, Target};
use crate::report::ReportSlice;
use crate::ring::Ring;
use crate::transport::{Arrival, Counts, Finished, Kind, State, TransferId, Transport};
use crate::wire::{Cookie, Flow, Grant, Question, Seq, Sums};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    /// Only an eager message can fill it, since the comm was already closing when it was posted.
    Posted,
    /// The sender may write to it. If it `takes_cookies`, the completion queues have room for them.
    Granted { takes_cookies: bool },
    /// An eager message is on its way from a bounce buffer.
    Uploading(TransferId),
    /// Nothing will touch it again.
    #[default]
    Over,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    stage: Stage,
    buffer: Buffer,
    tag: i32,
    arrival: Arrival,
    /// Its receive, and its place among the buffers of that.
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

    /// Whether the CPU can put a message of `len` bytes there.
    fn takes_copy_of(&self, len: usize) -> bool {
        len == 0 || (self.buffer.on_host() && len as u64 <= self.buffer.len())
    }
}

#[derive(Debug)]
struct Request {
    /// The buffers, or the flush, that it waits for. After a failure this no longer falls.
    unfinished: u8,
    /// The size of each buffer, and once that is filled the size of its message.
    sizes: Sizes,
    since: Instant,
    /// A flush that is under way, and the buffer that it reads.
    flush: Option<(TransferId, Buffer)>,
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
    requests: Slab<Request>,
    pub eager: EagerQueue,
    /// Counts the messages that have arrived whole.
    messages: Seq,
    /// Whether the last message was small enough to be eager. The next may well be too.
    wants_credits: bool,
    /// The keys in the last grant that had any.
    keys: ArrayVec<U64, MAX_RAILS>,
    /// The most completions that one message puts on one rail.
    weight: usize,
    /// The room in the completion queues that it keeps for buffers that were fenced off.
    fenced_landings: usize,
    /// `None` unless checksums are on.
    audits: Option<BTreeMap<u32, Audit>>,
}

impl RecvComm {
    pub fn new(base: Base, transport: &Transport, checksums: bool) -> Self {
        let first = base.connection.remote().first_seq();
        Self {
            slots: Ring::new(first),
            requests: Slab::new(),
            eager: EagerQueue::new(first),
            messages: first,
            wants_credits: false,
            keys: ArrayVec::new(),
            weight: transport.peers()[base.connection.peer].lanes.stripes_per_rail(),
            fenced_landings: 0,
            audits: checksums.then(BTreeMap::new),
            base,
        }
    }

    /// Posts a group of buffers, each with the tag of the message that it awaits, if there is room.
    #[inline(always)]
    pub fn receive(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        group: &[(Buffer, i32)],
    ) -> Result<Option<RequestId>, Failure> {
        self.base.check()?;
        if !(1..=MAX_GROUP).contains(&group.len()) {
            return Err(Failure::Misuse("a receive takes 1 to 8 buffers"));
        }
        if self.requests.len() == MAX_REQUESTS || self.slots.len() + group.len() > WINDOW {
            return Ok(None);
        }
        let sizes = group.iter().map(|(buffer, _)| buffer.len() as u32).collect();
        let request =
            Request { unfinished: group.len() as u8, sizes, since: transport.now, flush: None };
        let request = self.requests.insert(request) as u8;
        for (position, &(buffer, tag)) in (0..).zip(group) {
            let (seq, arrival) = (self.slots.end(), Arrival::default());
            self.slots.push(Slot { stage: Stage::Posted, buffer, tag, arrival, request, position });
            if let Some(stashed) = self.eager.take_unmatched(tag) {
                self.unstash(transport, nic, budget, seq, stashed);
            }
            // A buffer that is already filled is granted too, since that settles the sender's debt.
            if self.base.connection.is_open() {
                let ends_group = usize::from(position) + 1 == group.len();
                self.grant(transport, nic, budget, seq, ends_group);
            }
        }
        self.advance(transport, budget);
        Ok(Some(RequestId(request.into())))
    }

    #[inline(always)]
    fn grant(
        &mut self,
        transport: &mut Transport,
        nic: &impl Nic,
        budget: &mut Budget,
        seq: Seq,
        ends_group: bool,
    ) {
        let connection = &self.base.connection;
        let has_cookie =
            self.slots.len() <= Cookie::SPAN && connection.link.index() < Cookie::CONNECTIONS;
        let credits = if self.wants_credits { self.eager.top_up(budget) } else { 0 };
        let Some(Slot { stage, buffer, tag, .. }) = self.slots.get_mut(seq) else { return };
        let (capacity, on_host) = (buffer.len() as u32, buffer.on_host());
        let mut grant =
            Grant { tag: *tag, capacity, credits, on_host, ends_group, ..Grant::default() };
        let mut keys = &[][..];
        if *stage == Stage::Posted {
            if !buffer.is_empty() {
                let Target { address, keys: wanted } = nic.target(*buffer);
                grant.address = address;
                grant.takes_cookies = has_cookie && budget.reserve_landings(self.weight);
                if !self.keys.iter().eq(wanted) {
                    self.keys = wanted.iter().copied().map(U64::new).collect();
                    keys = &self.keys;
                }
            }
            *stage = Stage::Granted { takes_cookies: grant.takes_cookies };
        }
        transport.queue(connection.peer, |out| {
            Flow::Grant { seq, grant, keys }.encode(connection.remote(), out)
        });
    }

    /// Makes what has been received visible to the GPU, by reading `buffer` through each rail that
    /// carried some of it. `Ok(None)` means that there is nothing to wait for.
    pub fn flush(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        buffer: Buffer,
    ) -> Result<Option<RequestId>, Failure> {
        self.base.check()?;
        if self.requests.len() == MAX_REQUESTS {
            return Err(Failure::Misuse("too many unfinished requests to flush"));
        }
        let item = self.requests.vacant_key() as u32;
        Ok(self.base.connection.flush(transport, nic, item, buffer).map(|transfer| {
            let (sizes, flush) = (Sizes::new(), Some((transfer, buffer)));
            let request = Request { unfinished: 1, sizes, since: transport.now, flush };
            RequestId(self.requests.insert(request) as u16)
        }))
    }

    /// The sizes of `request` if it is done, in which case it is forgotten.
    #[inline(always)]
    pub fn test(&mut self, request: RequestId) -> Result<Option<Sizes>, Failure> {
        let index = usize::from(request.0);
        if self.requests.get(index).ok_or(NO_SUCH_REQUEST)?.unfinished > 0 {
            return self.base.check().map(|()| None);
        }
        Ok(Some(self.requests.remove(index).sizes))
    }

    /// A stripe has come by `rail`. Like each handler of what peers send, it returns false if it has
    /// ignored that.
    #[inline(always)]
    pub fn on_landing(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        (rail, landing): (u8, Landing),
    ) -> bool {
        let seq = landing.cookie.seq(self.slots.first());
        let slot = self
            .slots
            .get_mut(seq)
            .filter(|slot| slot.stage == Stage::Granted { takes_cookies: true });
        let Some(Slot { arrival, .. }) = slot else { return false };
        if !self.base.connection.on_landing(transport, (rail, landing), seq, arrival) {
            return false;
        }
        if let Some(audits) = &mut self.audits {
            audits.entry(seq.0).or_default().rails[usize::from(landing.cookie.index())] = rail;
        }
        if arrival.is_whole() {
            self.on_whole(transport, nic, budget, seq);
        }
        true
    }

    /// The sender says by `rail` that it has written `len` bytes to buffer `seq`, with no cookies.
    pub fn on_written(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        (rail, seq, len): (u8, Seq, u32),
    ) -> bool {
        let slot = self
            .slots
            .get_mut(seq)
            .filter(|slot| slot.stage == Stage::Granted { takes_cookies: false });
        let Some(slot) = slot.filter(|slot| slot.is_empty()) else { return false };
        slot.arrival = self.base.connection.on_written(transport, rail, len);
        self.on_whole(transport, nic, budget, seq);
        true
    }

    pub fn on_sums(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        (seq, sums): (Seq, Sums),
    ) -> bool {
        let slot = self.slots.get(seq).filter(|slot| slot.is_granted());
        let Some((slot, audits)) = slot.zip(self.audits.as_mut()) else { return false };
        audits.entry(seq.0).or_default().sums = Some(sums);
        if slot.arrival.is_whole() {
            self.on_whole(transport, nic, budget, seq);
        }
        true
    }

    /// All stripes of buffer `seq` have landed.
    #[inline(always)]
    fn on_whole(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        seq: Seq,
    ) {
        let Some(&Slot { buffer, arrival: Arrival { bytes, .. }, .. }) = self.slots.get(seq) else {
            return;
        };
        let verdict = match (buffer.get(0, bytes.into()), &mut self.audits) {
            (None, _) => Err(Failure::Violation("it wrote more than was granted")),
            (Some(_), None) => Ok(()),
            (Some(message), Some(audits)) => match audits.get(&seq.0) {
                Some(Audit { sums: Some(sums), rails }) => verify(nic, message, sums, rails),
                _ => return,
            },
        };
        if let Err(failure) = verdict {
            self.fail(transport, budget, failure);
        }
        self.on_message(transport, bytes as usize);
        self.finish(budget, seq, bytes);
        self.advance(transport, budget);
    }

    /// The message for granted buffer `seq` has come by `rail` in a packet.
    #[inline(always)]
    pub fn on_deliver(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        (rail, seq, payload): (u8, Seq, &[u8]),
    ) -> bool {
        let Some(slot) = self.slots.get(seq).filter(|slot| slot.is_granted() && slot.is_empty())
        else {
            return false;
        };
        if !slot.takes_copy_of(payload.len()) {
            let failure = Failure::Violation("it delivered a message that its buffer cannot take");
            self.fail(transport, budget, failure);
            return true;
        }
        nic.place(payload, slot.buffer);
        self.base.connection.count_bytes(transport, rail, payload.len());
        self.on_message(transport, payload.len());
        self.finish(budget, seq, payload.len() as u32);
        self.advance(transport, budget);
        true
    }

    #[inline(always)]
    pub fn on_eager(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        (rail, eager, payload): (u8, Eager, &[u8]),
    ) -> bool {
        if self.eager.has_seen(eager.seq) {
            return false;
        }
        if payload.len() > transport.config.introduction.eager_bytes.into()
            || !self.eager.spend_credit()
        {
            self.fail(
                transport,
                budget,
                Failure::Violation("it sent an eager message beyond its credit"),
            );
            return true;
        }
        self.base.connection.count_bytes(transport, rail, payload.len());
        self.on_message(transport, payload.len());
        if self.eager.is_alone_and_next(eager.seq)
            && let Some((seq, slot)) = self.slot_for(eager)
            && slot.takes_copy_of(payload.len())
        {
            nic.place(payload, slot.buffer);
            self.eager.skip();
            budget.return_credits(1);
            self.finish(budget, seq, payload.len() as u32);
        } else {
            self.stash(transport, nic, budget, eager, payload);
        }
        self.advance(transport, budget);
        true
    }

    /// The buffer for the next eager message in order.
    #[inline(always)]
    fn slot_for(&self, Eager { seen, tag, .. }: Eager) -> Option<(Seq, &Slot)> {
        self.slots.iter_from(seen).find(|(_, slot)| slot.tag == tag && slot.is_empty())
    }

    /// Keeps an eager message in a bounce buffer, and matches all that are then in order.
    #[inline(never)]
    fn stash(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        eager: Eager,
        payload: &[u8],
    ) {
        let (bounce, len) = (budget.take_bounce(), payload.len() as u32);
        nic.stash(payload, budget.bounce(bounce, len));
        self.eager.stash(Stashed { eager, len, bounce });
        while let Some(stashed) = self.eager.take_next() {
            match self.slot_for(stashed.eager) {
                Some((seq, _)) => self.unstash(transport, nic, budget, seq, stashed),
                None => self.eager.keep_unmatched(stashed),
            }
        }
    }

    /// Moves an eager message into buffer `seq`. A failure is settled by [`Self::advance`].
    #[inline(never)]
    fn unstash(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        budget: &mut Budget,
        seq: Seq,
        stashed: Stashed,
    ) {
        let Some(&Slot { buffer, .. }) = self.slots.get(seq) else { return };
        let Stashed { len, bounce, .. } = stashed;
        match buffer.get(0, len.into()) {
            None => {
                _ = self
                    .base
                    .failure
                    .get_or_insert(Failure::Oversized { len, capacity: buffer.len() as u32 })
            }
            Some(to) if to.is_empty() || self.base.failure.is_some() => {}
            Some(to) if to.on_host() => nic.unstash(budget.bounce(bounce, len), to),
            Some(to) => {
                let (name, from) = ((bounce.into(), seq), budget.bounce(bounce, len));
                let transfer = self.base.connection.upload(transport, nic, name, from, to);
                self.leave_stage(budget, seq, Stage::Uploading(transfer));
                return;
            }
        }
        budget.free_bounce(bounce);
        self.finish(budget, seq, len);
    }

    /// An upload or a flush has ended.
    #[inline(never)]
    pub fn on_finished(
        &mut self,
        transport: &mut Transport,
        budget: &mut Budget,
        finished: Finished,
    ) {
        let Finished { owner, kind, len, error } = finished;
        self.base.failure = self.base.failure.take().or(error.map(Into::into));
        if let Kind::Upload { rails } = kind {
            self.base.connection.mark_unflushed(rails);
            budget.free_bounce(owner.item as u16);
            self.finish(budget, owner.seq, len);
        } else {
            self.base.connection.on_flushed();
            let request = &mut self.requests[owner.item as usize];
            (request.flush, request.unfinished) = (None, self.base.failure.is_some().into());
        }
        self.advance(transport, budget);
    }

    pub fn on_ask(&mut self, transport: &mut Transport, question: Question) -> bool {
        // After a failure our `Close` is the answer.
        let is_sound = self.base.failure.is_none() && question.seq.is_before(self.slots.end());
        if is_sound {
            let slot = self.slots.get(question.seq).filter(|slot| slot.is_granted());
            self.base.connection.on_ask(transport, question, slot.map(|slot| slot.arrival));
        }
        is_sound
    }

    #[inline(always)]
    fn on_message(&mut self, transport: &mut Transport, len: usize) {
        self.messages.increment();
        self.wants_credits = len <= transport.config.introduction.eager_bytes.into();
        self.base.connection.count_received(transport);
    }

    /// Nothing will touch buffer `seq` again. Unless the comm has failed, it holds `len` bytes.
    #[inline(always)]
    fn finish(&mut self, budget: &mut Budget, seq: Seq, len: u32) {
        if let Some(audits) = &mut self.audits {
            audits.remove(&seq.0);
        }
        if let Some((request, position)) = self.leave_stage(budget, seq, Stage::Over)
            && self.base.failure.is_none()
        {
            let request = &mut self.requests[usize::from(request)];
            request.sizes[usize::from(position)] = len;
            request.unfinished -= 1;
        }
    }

    /// The sender will no longer write to buffer `seq`. Gives its request, and its place in that.
    #[inline(always)]
    fn leave_stage(&mut self, budget: &mut Budget, seq: Seq, next: Stage) -> Option<(u8, u8)> {
        let slot = self.slots.get_mut(seq)?;
        if std::mem::replace(&mut slot.stage, next) == (Stage::Granted { takes_cookies: true }) {
            budget.release_landings(self.weight);
        }
        Some((slot.request, slot.position))
    }

    /// Follows every change to its buffers.
    #[inline(always)]
    fn advance(&mut self, transport: &mut Transport, budget: &mut Budget) {
        if !self.base.connection.is_open() || self.base.failure.is_some() {
            self.settle(transport, budget);
        }
        self.slots.retire(|_, slot| slot.stage == Stage::Over);
    }

    /// The comm has failed, and the keys of its buffers no longer work. Completions of earlier writes
    /// may still be on their way, so their room is kept.
    pub fn on_fenced(&mut self) {
        for seq in self.slots.numbers() {
            if let Some(slot) = self.slots.get_mut(seq).filter(|slot| slot.is_awaited()) {
                let had_room = slot.stage == Stage::Granted { takes_cookies: true };
                self.fenced_landings += usize::from(had_room) * self.weight;
                slot.stage = Stage::Over;
            }
        }
    }

    /// Whether a completion that names this comm may still come, though it awaits none.
    pub fn may_get_late_completions(&self) -> bool {
        self.fenced_landings > 0 || self.base.connection.may_get_late_completions()
    }

    /// The number after its last granted buffer, if it waits for any.
    pub fn granted_end(&self) -> Option<Seq> {
        self.is_waiting().then(|| self.slots.end())
    }

    /// Whether it is open, and still waits for a buffer with a number before `end`.
    pub fn awaits_buffer_before(&self, end: Seq) -> bool {
        self.base.connection.is_open() && self.slots.first().is_before(end)
    }

    /// Gives back all that it holds of the `budget`.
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
    fn settle(&mut self, transport: &mut Transport, budget: &mut Budget) {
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
                    Some(Stage::Posted) => self.finish(budget, seq, 0),
                    Some(Stage::Granted { .. }) if all_arrived => self.finish(budget, seq, 0),
                    Some(Stage::Uploading(transfer)) => transport.cancel(transfer),
                    _ => {}
                }
            }
            self.requests
                .iter()
                .filter_map(|(_, it)| it.flush)
                .for_each(|(it, _)| transport.cancel(it));
        }
        if self.base.failure.is_some() || self.base.released_at.is_some() || all_arrived {
            self.base.close(transport, None);
        }
    }

    fn counts(&self, _: &Transport) -> Counts {
        // Buffers that are posted while it closes get no grants.
        Counts {
            arrived: self.messages,
            sent: self.base.connection.is_open().then(|| self.slots.end()),
        }
    }

    fn is_waiting(&self) -> bool {
        self.slots.iter().any(|(_, slot)| slot.is_granted())
    }

    fn has_unfinished_requests(&self, _: &Transport) -> bool {
        self.requests.iter().any(|(_, request)| request.unfinished > 0)
    }

    fn is_using(&self, region: Option<u32>) -> bool {
        let held = self
            .slots
            .iter()
            .filter(|(_, slot)| slot.stage != Stage::Over)
            .map(|(_, it)| it.buffer);
        let read = self.requests.iter().filter_map(|(_, request)| Some(request.flush?.1));
        held.chain(read)
            .any(|buffer| region.map_or(!buffer.is_empty(), |region| buffer.is_in(region)))
    }

    fn report(&self, _: &Transport, slice: &mut ReportSlice) {
        let mut awaits = [Awaited::Flush; MAX_REQUESTS];
        for (_, slot) in self.slots.iter().filter(|(_, slot)| slot.stage != Stage::Over) {
            let awaits = &mut awaits[usize::from(slot.request)];
            *awaits = if slot.is_awaited() || *awaits == Awaited::Data {
                Awaited::Data
            } else {
                Awaited::Nic
            };
        }
        for (index, request) in self.requests.iter().filter(|(_, it)| it.unfinished > 0) {
            let (what, bytes) = (
                (Direction::Receive, awaits[index]),
                request.sizes.iter().copied().map(u64::from).sum(),
            );
            slice.add_wait(self.base.connection.peer, what, bytes, request.since);
        }
    }
}

/// Checks the stripes of a `message`, which came by these `rails`, against the sender's `sums`.
#[cold]
fn verify(nic: &mut impl Nic, message: Buffer, sums: &Sums, rails: &[u8]) -> Result<(), Failure> {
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
