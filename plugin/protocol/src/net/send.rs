//! A send comm.

use std::time::Instant;

use weft_buffer::Buffer;
use weft_status::{Awaited, Direction};

use super::comm::{Base, Comm, NO_SUCH_REQUEST, Options, Polled, RequestId, Tested};
use super::grants::{Grants, Match};
use crate::failure::{Failure, Result};
use crate::limits::MAX_REQUESTS;
use crate::nic::Nic;
use crate::report::ReportSlice;
use crate::table::Table;
use crate::transport::{
    ALL_RAILS, Counts, Destination, Finished, Io, Kind, Mark, State, TransferId, Transport,
};
use crate::wire::{Control, Deliver, Eager, Flow, Grant, Introduction, Link, Seq, Sums};

#[derive(Clone, Copy, Debug, Default)]
enum Stage {
    /// The NIC is reading the message, from the registration with this number.
    Writing(TransferId, u32),
    /// The send is done once this packet is delivered. It holds the message, or a `Written` frame.
    InPacket(Mark),
    #[default]
    Done,
    Failed,
}

#[derive(Clone, Copy, Debug, Default)]
struct Request {
    stage: Stage,
    len: u32,
    since: Option<Instant>,
}

/// The first send that was answered "not yet" since the last one started.
#[derive(Clone, Copy, Debug)]
struct Refused {
    tag: i32,
    len: u64,
    since: Instant,
}

#[derive(Debug)]
pub struct SendComm {
    pub base: Base,
    pub grants: Grants,
    options: Options,
    requests: Table<Request>,
    /// How many requests have RDMA writes under way.
    writes: u16,
    /// A bit for the rail by which the last grant came.
    pub grant_rail: u8,
    /// Counts the messages started.
    messages: Seq,
    refused: Option<Refused>,
    /// The largest message that both ends allow in a packet.
    eager_bytes: u16,
}

impl SendComm {
    pub fn new(base: Base, options: Options) -> Self {
        let first = base.connection.link.first_seq();
        let (requests, writes, refused, eager_bytes) = Default::default();
        let (grants, grant_rail) = (Grants::new(first), ALL_RAILS);
        Self {
            base,
            grants,
            options,
            requests,
            writes,
            grant_rail,
            messages: first,
            refused,
            eager_bytes,
        }
    }

    pub fn on_welcome(&mut self, io: &mut Io<impl Nic>, to: Link, credit: u8, them: &Introduction) {
        self.base.connection.on_connected(to);
        self.grants.add_credits(credit);
        self.eager_bytes = them.eager_bytes.min(io.transport.config.introduction.eager_bytes);
        if let Err(error) = io.connect(self.base.connection.peer, them) {
            self.base.failure.get_or_insert(error.into());
        }
    }

    /// Whether to poll for a grant before sending `buffer`. That is not worth the delay if the
    /// message can be eager and will probably land in host memory, where the CPU can copy it.
    #[inline]
    pub fn needs_grant(&self, buffer: Buffer) -> bool {
        self.grants.is_empty()
            && !(self.grants.was_on_host && self.grants.has_credit() && self.may_be_eager(buffer))
    }

    #[inline]
    fn may_be_eager(&self, buffer: Buffer) -> bool {
        buffer.len() <= self.eager_bytes.into()
            && (buffer.on_host() || self.options.is_eager_from_gpu)
            && (self.writes == 0 || self.options.is_eager_behind_writes)
    }

    /// Starts to send `buffer`, if the receiver is ready for it.
    #[inline(always)]
    pub fn send(&mut self, io: &mut Io<impl Nic>, buffer: Buffer, tag: i32) -> Polled<RequestId> {
        if !self.base.connection.is_open() {
            return Err(self.base.failure.as_ref().unwrap_or(&Failure::PeerClosed).boxed());
        }
        let (item, len) = (self.requests.vacant(), buffer.len() as u32);
        let stage = match self.grants.find(tag) {
            _ if item as usize >= MAX_REQUESTS => None,
            Match::Buffer(&Grant { capacity, .. }, _) if len > capacity => {
                return Err(self.fail(io.transport, Failure::Oversized { len, capacity }));
            }
            Match::Buffer(grant, _) if self.is_worth_a_packet(io.transport, buffer, grant) => {
                self.deliver(io, grant.seq, buffer)
            }
            Match::Buffer(&Grant { seq, address, takes_cookies, .. }, keys) => {
                let to = Destination { address, keys, takes_cookies };
                // Frames go first, since a grant must not wait behind a large write.
                io.transport.transmit(io.nic);
                let transfer = self.base.connection.write(io, (item, seq), buffer, to);
                self.grants.spend_grant(seq);
                self.writes += 1;
                let request =
                    self.begin(io.transport, Stage::Writing(transfer, buffer.region()), len);
                if self.options.checksums {
                    self.send_sums(io, seq, transfer);
                }
                return Ok(Some(request));
            }
            Match::Credit(seq) if self.may_be_eager(buffer) => {
                self.send_eager(io, seq, buffer, tag)
            }
            Match::Credit(_) | Match::Wait => None,
        };
        if stage.is_none() {
            self.refused.get_or_insert(Refused { tag, len: len.into(), since: io.transport.now });
            self.base.connection.on_wait();
        }
        Ok(stage.map(|stage| self.begin(io.transport, stage, len)))
    }

    #[inline]
    fn begin(&mut self, transport: &Transport, stage: Stage, len: u32) -> RequestId {
        self.messages.increment();
        self.refused = None;
        let (item, request) = self.requests.claim();
        *request = Request { stage, len, since: Some(transport.now) };
        RequestId(item as u16)
    }

    /// A write needs no copy. A packet is better only if it takes waiting frames along.
    #[inline]
    fn is_worth_a_packet(&self, transport: &Transport, buffer: Buffer, grant: &Grant) -> bool {
        let len = buffer.len() as u32;
        len == 0
            || (len <= self.options.small_bytes.min(self.eager_bytes.into())
                && buffer.on_host()
                && grant.on_host
                && transport.has_frames_for(self.base.connection.peer, len))
    }

    #[inline(never)]
    fn deliver(&mut self, io: &mut Io<impl Nic>, seq: Seq, buffer: Buffer) -> Option<Stage> {
        let frame = Flow::Deliver(Deliver { seq, len: buffer.len() as u32 });
        self.enclose(io, frame, buffer).inspect(|_| self.grants.spend_grant(seq))
    }

    #[inline(never)]
    fn send_eager(
        &mut self,
        io: &mut Io<impl Nic>,
        seq: Seq,
        buffer: Buffer,
        tag: i32,
    ) -> Option<Stage> {
        let frame = Eager { seq, seen: self.grants.seen(), tag, len: buffer.len() as u32 };
        let stage =
            if buffer.on_host() && self.options.copied_bytes.is_none_or(|it| frame.len <= it) {
                self.enclose(io, Flow::Eager(frame), buffer)?
            } else {
                let transfer = self.base.connection.send(io, self.requests.vacant(), frame, buffer);
                Stage::Writing(transfer, buffer.region())
            };
        self.grants.spend_credit(tag);
        Some(stage)
    }

    /// Copies a message into a packet, behind its `frame`, if that can leave now.
    #[inline]
    fn enclose(&self, io: &mut Io<impl Nic>, frame: Flow, buffer: Buffer) -> Option<Stage> {
        let (peer, to) = (self.base.connection.peer, self.base.connection.remote());
        io.transport
            .send_now(io.nic, peer, |out| frame.encode(to, out), buffer)
            .map(Stage::InPacket)
    }

    #[cold]
    fn send_sums(&mut self, io: &mut Io<impl Nic>, seq: Seq, transfer: TransferId) {
        let (buffer, cut) = io.transport.cut(transfer);
        let sum = |index| {
            let (offset, len) = cut.stripe(index);
            Ok((len, io.nic.checksum(buffer.slice(offset.into(), len.into()))?))
        };
        match (0..cut.count).map(sum).collect::<Result<Sums>>() {
            Ok(sums) => _ = self.base.connection.queue(io.transport, &Control::Sums { seq, sums }),
            Err(failure) => _ = self.fail(io.transport, failure),
        }
        io.transport.transmit(io.nic);
    }

    #[cold]
    fn fail(&mut self, transport: &mut Transport, failure: Failure) -> Box<Failure> {
        let failure = self.base.failure.insert(failure).boxed();
        self.wind_down(transport);
        failure
    }

    /// If `request` is done, its size goes to `report` and it is forgotten.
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
        let is_done = self.is_done(transport, found);
        if let Some(failure) = &self.base.failure {
            // A send that was done before a failure stays done, unless it may be the oversized one.
            if !is_done || matches!(failure, Failure::Oversized { .. }) {
                return Err(failure.boxed());
            }
        }
        if is_done {
            report(&[found.len]);
            self.requests.release(request.0.into());
            return Ok(Tested::Done);
        }
        self.base.connection.on_wait();
        Ok(Tested::Awaits(match found.stage {
            Stage::Writing(transfer, _) => transport.awaited_rails(transfer),
            _ => transport.peers()[self.base.connection.peer].lanes.packet_rails(),
        }))
    }

    #[inline]
    fn is_done(&self, transport: &Transport, request: &Request) -> bool {
        match request.stage {
            Stage::Done => true,
            Stage::InPacket(mark) => self.base.connection.is_delivered(transport, mark),
            Stage::Writing(..) | Stage::Failed => false,
        }
    }

    /// The NIC has finished reading a message.
    #[inline(always)]
    pub fn on_written(&mut self, transport: &mut Transport, finished: Finished) {
        let Finished { owner, kind, len, error } = finished;
        let Base { connection, failure, .. } = &mut self.base;
        self.writes -= u16::from(kind != Kind::Send);
        let stage = &mut self.requests[owner.item].stage;
        *stage = match error {
            None if connection.is_open() && kind != Kind::Write(false) => Stage::Done,
            _ if failure.is_some() => Stage::Failed,
            // A receiver that has closed in good order has every message that it granted. It may
            // have gone before its NIC's acknowledgement came, so an error means nothing.
            _ if !connection.is_open() => Stage::Done,

            None => Stage::InPacket(
                connection.queue(transport, &Control::Written { seq: owner.seq, len }),
            ),
            Some(error) => {
                *stage = Stage::Failed;
                return drop(self.fail(transport, error.into()));
            }
        };
    }

    /// Gives up the sends that are under way, and sends our `Close`.
    #[cold]
    #[inline(never)]
    fn wind_down(&mut self, transport: &mut Transport) {
        let Base { connection, failure, .. } = &self.base;
        for Request { stage, .. } in self.requests.values_mut() {
            match *stage {
                Stage::Writing(transfer, _) => transport.cancel(transfer),
                Stage::InPacket(_) if failure.is_none() => *stage = Stage::Done,
                Stage::InPacket(it) if connection.is_delivered(transport, it) => {
                    *stage = Stage::Done
                }
                Stage::InPacket(_) => *stage = Stage::Failed,
                Stage::Done | Stage::Failed => {}
            }
        }
        self.base.close(transport, Some(self.messages));
    }
}

impl Comm for SendComm {
    fn base(&self) -> &Base {
        &self.base
    }

    fn base_mut(&mut self) -> &mut Base {
        &mut self.base
    }

    fn settle(&mut self, transport: &mut Transport) {
        self.base.adopt_peer_failure();
        let Base { connection, failure, released_at, .. } = &mut self.base;
        if let State::Lost(error) = connection.state() {
            failure.get_or_insert_with(|| error.clone().into());
        }
        if failure.is_some() || released_at.is_some() || connection.peer_close().is_some() {
            self.wind_down(transport);
        }
    }

    fn counts(&self, transport: &Transport) -> Counts {
        let sent = (!self.has_unfinished_requests(transport)).then_some(self.messages);
        Counts { arrived: self.grants.seen(), sent }
    }

    /// A write counts as waiting, so that count requests show whether its peer is still running.
    fn is_waiting(&self) -> bool {
        self.refused.is_some() || self.is_using(None)
    }

    fn has_unfinished_requests(&self, transport: &Transport) -> bool {
        self.requests.iter().any(|(_, request)| !self.is_done(transport, request))
    }

    fn is_using(&self, wanted: Option<u32>) -> bool {
        self.requests.iter().any(|(_, request)| {
            matches!(request.stage, Stage::Writing(_, region) if wanted.is_none_or(|it| it == region))
        })
    }

    fn report(&self, transport: &Transport, slice: &mut ReportSlice) {
        let peer = self.base.connection.peer;
        if matches!(self.base.connection.state(), State::Connecting(..)) {
            slice.add_wait(peer, (Direction::Send, Awaited::Connect), 0, self.base.opened_at);
        }
        for (_, it) in self.requests.iter().filter(|(_, it)| !self.is_done(transport, it)) {
            slice.add_wait(
                peer,
                (Direction::Send, Awaited::Nic),
                it.len.into(),
                it.since.unwrap_or(transport.now),
            );
        }
        // A send that was refused because the comm has too many requests does not wait for the peer.
        if let Some(refused) =
            self.refused.filter(|_| (self.requests.vacant() as usize) < MAX_REQUESTS)
        {
            let is_granted = matches!(self.grants.find(refused.tag), Match::Buffer(..));
            let awaits = if is_granted { Awaited::Nic } else { Awaited::Grant };
            slice.add_wait(peer, (Direction::Send, awaits), refused.len, refused.since);
        }
    }
}
