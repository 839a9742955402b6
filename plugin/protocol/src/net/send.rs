//! A send comm.

use std::time::Instant;

use slab::Slab;
use weft_buffer::Buffer;
use weft_status::{Awaited, Direction};

use super::comm::{Base, Comm, NO_SUCH_REQUEST, Options, Polled, RequestId, Sizes};
use super::grants::{Grants, Match};
use crate::failure::{Failure, Result};
use crate::limits::MAX_REQUESTS;
use crate::nic::Nic;
use crate::report::ReportSlice;
use crate::transport::{
    Counts, Destination, Finished, Io, Kind, Mark, State, TransferId, Transport,
};
use crate::wire::{Control, Deliver, Eager, Flow, Grant, Introduction, Link, Seq, Sums};

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// Its stripes are under way, from the registration with that number.
    Writing(TransferId, u32),
    /// It is done once this packet is delivered, which holds the message or tells of its writes.
    InPacket(Mark),
    Done,
    Failed,
}

#[derive(Debug)]
struct Request {
    stage: Stage,
    len: u32,
    since: Instant,
}

/// The first send that has been answered "not yet" since one started.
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
    requests: Slab<Request>,
    /// Counts the messages started.
    messages: Seq,
    refused: Option<Refused>,
    /// The largest message that both ends allow in a packet.
    eager_bytes: u16,
}

impl SendComm {
    pub fn new(base: Base, options: Options) -> Self {
        let first = base.connection.link.first_seq();
        let (grants, requests) = (Grants::new(first), Slab::new());
        Self { base, grants, options, requests, messages: first, refused: None, eager_bytes: 0 }
    }

    pub fn on_welcome(&mut self, io: &mut Io<impl Nic>, to: Link, credit: u8, them: &Introduction) {
        self.base.connection.on_connected(to);
        self.grants.add_credits(credit);
        self.eager_bytes = them.eager_bytes.min(io.transport.config.introduction.eager_bytes);
        if let Err(error) = io.connect(self.base.connection.peer, them) {
            self.base.failure.get_or_insert(error.into());
        }
    }

    /// Starts to send `buffer`, if the receiver is ready for it.
    #[inline(always)]
    pub fn send(&mut self, io: &mut Io<impl Nic>, buffer: Buffer, tag: i32) -> Polled<RequestId> {
        if !self.base.connection.is_open() {
            return Err(self.base.failure.clone().unwrap_or(Failure::PeerClosed));
        }
        let len = buffer.len() as u32;
        let has_room = self.requests.len() < MAX_REQUESTS;
        let Some(stage) = (if has_room { self.start(io, buffer, tag)? } else { None }) else {
            self.refused.get_or_insert(Refused { tag, len: len.into(), since: io.transport.now });
            self.base.connection.on_wait(io.transport);
            return Ok(None);
        };
        self.messages.increment();
        self.refused = None;
        self.base.connection.count_sent(io.transport);
        let request = self.requests.insert(Request { stage, len, since: io.transport.now });
        if self.base.failure.is_some() {
            self.wind_down(io.transport);
        }
        Ok(Some(RequestId(request as u16)))
    }

    #[inline(always)]
    fn start(&mut self, io: &mut Io<impl Nic>, buffer: Buffer, tag: i32) -> Polled<Stage> {
        let (peer, to) = (self.base.connection.peer, self.base.connection.remote());
        let len = buffer.len() as u32;
        let fits_packet = buffer.is_empty() || (buffer.on_host() && len <= self.eager_bytes.into());
        let mark = match self.grants.find(tag) {
            Match::Buffer(&Grant { capacity, .. }, _) if len > capacity => {
                self.base.failure = Some(Failure::Oversized { len, capacity });
                self.wind_down(io.transport);
                return self.base.check().map(|()| None);
            }
            Match::Buffer(&Grant { seq, address, on_host, takes_cookies, .. }, &keys) => {
                // A write needs no copy. A packet is better only if it takes waiting frames along.
                let is_small = fits_packet && on_host && len <= self.options.small_bytes;
                if len > 0 && !(is_small && io.transport.has_frames_for(peer, len)) {
                    self.grants.spend_grant(seq);
                    let to = Destination { address, keys, takes_cookies };
                    return Ok(Some(self.write(io, seq, buffer, to)));
                }
                let encode = |out: &mut _| Flow::Deliver(Deliver { seq, len }).encode(to, out);
                let mark = io.transport.send_now(io.nic, peer, encode, buffer);
                mark.inspect(|_| self.grants.spend_grant(seq))
            }
            Match::Credit(seq) if fits_packet => {
                let eager = Flow::Eager(Eager { seq, seen: self.grants.seen(), tag, len });
                let mark = io.transport.send_now(io.nic, peer, |out| eager.encode(to, out), buffer);
                mark.inspect(|_| self.grants.spend_credit(tag))
            }
            Match::Credit(_) | Match::Wait => None,
        };
        Ok(mark.map(Stage::InPacket))
    }

    #[inline(always)]
    fn write(&mut self, io: &mut Io<impl Nic>, seq: Seq, buffer: Buffer, to: Destination) -> Stage {
        let (name, connection) =
            ((self.requests.vacant_key() as u32, seq), &mut self.base.connection);
        let (transfer, stripes) = connection.write(io, name, buffer, to);
        if self.options.checksums {
            let sum = |(offset, len): (u32, u32)| {
                Ok((len, io.nic.checksum(buffer.slice(offset.into(), len.into()))?))
            };
            match stripes.map(sum).collect::<Result<Sums>>() {
                Ok(sums) => _ = connection.queue(io.transport, &Control::Sums { seq, sums }),
                Err(failure) => self.base.failure = Some(failure),
            }
            io.transport.transmit(io.nic);
        }
        Stage::Writing(transfer, buffer.region())
    }

    /// The size of `request` if it is done, in which case it is forgotten.
    #[inline(always)]
    pub fn test(&mut self, transport: &Transport, request: RequestId) -> Polled<Sizes> {
        let index = usize::from(request.0);
        let is_done = self.is_done(transport, self.requests.get(index).ok_or(NO_SUCH_REQUEST)?);
        match &self.base.failure {
            // What was done before a failure stays done, unless it may be the send that did not fit.
            Some(failure) if !is_done || matches!(failure, Failure::Oversized { .. }) => {
                Err(failure.clone())
            }
            _ => Ok(is_done.then(|| [self.requests.remove(index).len].into_iter().collect())),
        }
    }

    fn is_done(&self, transport: &Transport, request: &Request) -> bool {
        match request.stage {
            Stage::Done => true,
            Stage::InPacket(mark) => self.base.connection.is_delivered(transport, mark),
            Stage::Writing(..) | Stage::Failed => false,
        }
    }

    /// The writes of a message have ended.
    #[inline(always)]
    pub fn on_written(&mut self, transport: &mut Transport, finished: Finished) {
        let Finished { owner, kind, len, error } = finished;
        let Base { connection, failure, .. } = &mut self.base;
        let stage = &mut self.requests[owner.item as usize].stage;
        *stage = match error {
            _ if failure.is_some() => Stage::Failed,
            // A receiver that has closed in good order has all that it granted. It may have gone
            // before its NIC's acknowledgement came.
            _ if !connection.is_open() => Stage::Done,
            None if kind == Kind::Write(true) => Stage::Done,
            None => Stage::InPacket(
                connection.queue(transport, &Control::Written { seq: owner.seq, len }),
            ),
            Some(error) => {
                (*stage, *failure) = (Stage::Failed, Some(error.into()));
                return self.wind_down(transport);
            }
        };
    }

    /// Nothing more is started, so what is under way is given up and the receiver is told.
    #[cold]
    #[inline(never)]
    fn wind_down(&mut self, transport: &mut Transport) {
        let Base { connection, failure, .. } = &self.base;
        for (_, Request { stage, .. }) in &mut self.requests {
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

    /// A write needs a connection, and the answers to our requests show whether one can be expected.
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
            slice.add_wait(peer, (Direction::Send, Awaited::Nic), it.len.into(), it.since);
        }
        // A send that only the application's own requests keep from starting waits for nobody.
        if let Some(refused) = self.refused.filter(|_| self.requests.len() < MAX_REQUESTS) {
            let is_granted = matches!(self.grants.find(refused.tag), Match::Buffer(..));
            let awaits = if is_granted { Awaited::Nic } else { Awaited::Grant };
            slice.add_wait(peer, (Direction::Send, awaits), refused.len, refused.since);
        }
    }
}
