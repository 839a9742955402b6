//! Moves packets through the rings between this process and each of its peers, itself included.

use std::collections::VecDeque;

use efa_model::scramble::Plan;

use super::initiator::Stage;
use super::{Buffer, Event, Header, Kind, Nics, Route, Time, Verb};
use crate::config::config;
use crate::error::{Status, fatal, say};
use crate::network::{ProcessId, Ring, network};

/// How much a turn moves over one link in one direction, in bytes.
const TURN_BUDGET: usize = 1 << 20;
/// What a packet costs against that budget, beyond its payload.
const PACKET_COST: usize = 2048;
/// The largest write that the fast mode's initiators place for themselves, in bytes.
const MAILBOX_LIMIT: usize = 4096;

/// Packets that one side has yet to send for one operation.
pub struct Transfer {
    pub header: Header,
    peer: ProcessId,
    plan: Plan,
    /// What a read asked for. Other transfers take their bytes from their operation.
    fetched: Option<Buffer>,
}

impl Transfer {
    pub fn new(peer: ProcessId, header: Header, plan: Plan) -> Self {
        Self { header, peer, plan, fetched: None }
    }

    pub fn reply(peer: ProcessId, header: Header, plan: Plan, source: Buffer) -> Self {
        Self { header: header.with(Kind::Fetched), peer, plan, fetched: Some(source) }
    }

    /// Whether this is a write that its initiator places directly, since the target may never poll.
    pub fn places_itself(&self) -> bool {
        let Header { kind, verb, data, key, address, len, .. } = self.header;
        config().fast
            && (kind, verb, data) == (Kind::Work, Verb::Write, None)
            && !self.header.is_emulated()
            && len <= MAILBOX_LIMIT
            && network().windows(self.peer).covers(key as u32, address, len)
    }

    pub fn answers(&self, peer: ProcessId, op: Option<u64>) -> bool {
        self.fetched.is_some() && self.peer == peer && op.is_none_or(|op| op == self.header.op)
    }
}

#[derive(Default)]
pub struct Link {
    inbox: Option<Ring<Header>>,
    outbox: Option<Ring<Header>>,
    /// Packets with no payload, which faults do not stop.
    signals: VecDeque<Header>,
    /// The transfers take turns, sending one packet each.
    transfers: VecDeque<Transfer>,
}

enum Step {
    /// This many bytes of payload went.
    Sent(usize),
    RingFull(Box<Transfer>),
}

impl Nics {
    pub(super) fn signal(&mut self, peer: ProcessId, header: Header) {
        self.links.entry(peer).or_default().signals.push_back(header);
    }

    pub(super) fn queue(&mut self, transfer: Transfer) {
        if transfer.places_itself() && self.place(&transfer) {
            // The data has been placed, so the packet has only to be counted and acknowledged.
            return self.signal(transfer.peer, transfer.header);
        }
        self.links.entry(transfer.peer).or_default().transfers.push_back(transfer);
    }

    fn place(&mut self, &Transfer { header, peer, .. }: &Transfer) -> bool {
        static WARNING: std::sync::Once = std::sync::Once::new();
        let open = header.has_path(&self.paths, [self.me, peer]);
        let Some(op) = self.ops.get_mut(&header.op).filter(|op| open && !op.buffer.is_closed())
        else {
            return false;
        };
        let bytes = &mut [0; MAILBOX_LIMIT][..header.len];
        // SAFETY: `bytes` is not used until `finish`, on the next line, has made the bus idle.
        unsafe { self.bus.read(&op.buffer, 0, bytes, true) };
        self.bus.finish();
        let placed = network().write_window(peer, header.address, bytes);
        match &placed {
            Ok(()) => (op.stage, op.placed) = (Stage::Sent, Some(Time::now())),
            Err(why) => WARNING.call_once(|| {
                say(format_args!("writes will land only when their target polls: {why}"));
            }),
        }
        placed.is_ok()
    }

    /// Handles the packets that have come.
    pub(super) fn receive(&mut self, now: Time) {
        self.accept_rings();
        let mut next = ProcessId(0);
        while let Some((&peer, _)) = self.links.range(next..).next() {
            self.drain(peer, TURN_BUDGET, now);
            next = ProcessId(peer.0 + 1);
        }
    }

    fn accept_rings(&mut self) {
        for (peer, ring) in network().accept_rings(self.me) {
            let ring = ring.unwrap_or_else(|why| fatal(format_args!("cannot open a ring: {why}")));
            self.links.entry(peer).or_default().inbox = Some(ring);
        }
    }

    /// Handles the packets of one peer that have arrived by `now`.
    fn drain(&mut self, peer: ProcessId, budget: usize, now: Time) {
        let Some(mut inbox) = self.links.get_mut(&peer).and_then(|link| link.inbox.take()) else {
            return;
        };
        let mut spent = 0;
        while let Some(cost) = inbox.pop(|header, payload| {
            if header.arrives > now || spent >= budget {
                self.next_packet = self.next_packet.min(header.arrives);
                return None;
            }
            self.arrive(peer, header, payload);
            Some(PACKET_COST + payload.len())
        }) {
            spent += cost;
        }
        if spent > 0 && inbox.writer_waits() {
            network().bell(peer).ring();
        }
        self.links.entry(peer).or_default().inbox = Some(inbox);
    }

    /// Takes the last packets of a process that has gone, and forgets it.
    pub(super) fn bury(&mut self, peer: ProcessId) {
        self.accept_rings();
        self.drain(peer, usize::MAX, Time::NEVER);
        self.withdraw(peer, None);
        self.links.remove(&peer);
        network().retire(self.me, peer);
    }

    /// Drops the replies to one read of a peer's, or to all of them.
    pub(super) fn drop_replies(&mut self, peer: ProcessId, op: Option<u64>) {
        let stays = |event: &Event| !matches!(event, Event::Send(it) if it.answers(peer, op));
        self.parked.retain(stays);
        self.timers.retain(|_, event| stays(event));
        if let Some(link) = self.links.get_mut(&peer) {
            link.transfers.retain(|transfer| !transfer.answers(peer, op));
        }
    }

    /// Sends what is ready, as far as the rings have room.
    pub fn transmit(&mut self) {
        let mut next = ProcessId(0);
        let busy = |link: &Link| !link.signals.is_empty() || !link.transfers.is_empty();
        while let Some((&peer, link)) = self.links.range_mut(next..).find(|(_, link)| busy(link)) {
            let made = link.outbox.take().map_or_else(|| network().offer_ring(self.me, peer), Ok);
            let mut outbox =
                made.unwrap_or_else(|why| fatal(format_args!("cannot make a ring: {why}")));
            if self.fill(peer, &mut outbox) {
                self.bus.finish();
                outbox.publish();
                network().bell(peer).ring();
            }
            self.links.entry(peer).or_default().outbox = Some(outbox);
            next = ProcessId(peer.0 + 1);
        }
        self.bus.finish();
    }

    /// Sends packets to `peer` until the ring is full or the turn's budget is spent. Returns
    /// whether any packet went.
    fn fill(&mut self, peer: ProcessId, outbox: &mut Ring<Header>) -> bool {
        let mut spent = 0;
        let mut waiting = Vec::new();
        loop {
            let link = self.links.entry(peer).or_default();
            while link
                .signals
                .front()
                .is_some_and(|&header| outbox.push(on_wire(header), 0, |_| ()))
            {
                link.signals.pop_front();
                spent += 1;
            }
            if spent >= TURN_BUDGET {
                self.next_packet = Time(0);
                break;
            }
            // Once the ring is short of room, only a small read or write may pass those that wait.
            let next = match waiting.is_empty() {
                true => link.transfers.pop_front(),
                false => link
                    .transfers
                    .iter()
                    .position(is_probe)
                    .and_then(|at| link.transfers.remove(at)),
            };
            match next.map(|transfer| self.step(transfer, outbox)) {
                Some(Step::Sent(len)) => {
                    spent += PACKET_COST + len;
                    if len > 0 && self.bus.is_idle() {
                        outbox.publish();
                    }
                }
                Some(Step::RingFull(transfer)) => waiting.push(*transfer),
                None => break,
            }
            if waiting.len() > 1 {
                break;
            }
        }
        let link = self.links.entry(peer).or_default();
        waiting.into_iter().rev().for_each(|transfer| link.transfers.push_front(transfer));
        spent > 0
    }

    /// Sends a transfer's next packet. Its bytes are read only now.
    fn step(&mut self, mut transfer: Transfer, outbox: &mut Ring<Header>) -> Step {
        let (header, peer) = (transfer.header, transfer.peer);
        let source = match (&transfer.fetched, self.ops.get(&header.op)) {
            (Some(source), _) if source.is_closed() => Err(Status::BadRemoteAddress),
            (Some(_), _) if !self.by_address.contains_key(&header.target) => Err(Status::NoSuchQp),
            (Some(source), _) => Ok(source),
            (None, Some(op)) if op.buffer.is_closed() => Err(Status::BadLocalKey),
            (None, Some(op)) => Ok(&op.buffer),
            (None, None) => return Step::Sent(0),
        };
        let source = match source {
            Ok(source) => source,
            Err(status) if transfer.fetched.is_some() => {
                self.answer(peer, &header, status);
                return Step::Sent(0);
            }
            Err(status) => {
                self.give_up(header.op, status);
                return Step::Sent(0);
            }
        };
        if !header.has_path(&self.paths, [self.me, peer]) {
            if transfer.fetched.is_some() {
                self.answer(peer, &header, Status::Unresponsive);
            } else {
                self.parked.push(Event::Send(transfer));
            }
            return Step::Sent(0);
        }
        let piece = transfer.plan.peek();
        let packet =
            Header { offset: piece.offset, completes: piece.completes, last: piece.last, ..header };
        // SAFETY: the ring outlives the read, and publishes nothing until the bus is idle.
        let read = |out: &mut [u8]| unsafe {
            self.bus.read(source, piece.offset, out, !header.bypasses_nic)
        };
        if !outbox.push(on_wire(packet), piece.len, read) {
            return Step::RingFull(transfer.into());
        }
        if !piece.last {
            transfer.plan.advance();
            self.after(piece.pause, Event::Send(transfer));
        } else if let (Kind::Work, Some(op)) = (header.kind, self.ops.get_mut(&header.op)) {
            op.stage = Stage::Sent;
        }
        Step::Sent(piece.len)
    }
}

/// Whether a transfer is so small that it may be a test of liveness, and is free to overtake.
fn is_probe(transfer: &Transfer) -> bool {
    let header = &transfer.header;
    header.len <= 1024 && (header.route == Route::Direct || header.verb != Verb::Send)
}

fn on_wire(header: Header) -> Header {
    let delay = config().wire_delay;
    Header { arrives: if delay.is_zero() { Time(0) } else { Time::now() + delay }, ..header }
}
