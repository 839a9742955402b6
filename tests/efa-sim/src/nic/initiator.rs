//! An operation from its doorbell to its completion, on the side that posted it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use efa_model::scramble::Plan;
use libfabric_sys::{FI_MSG, FI_READ, FI_RMA, FI_SEND, FI_TAGGED, FI_WRITE};

use super::cq::{Context, Entry, Slot};
use super::{Buffer, Event, Header, Id, Kind, Nics, Route, Time, Transfer, Verb};
use crate::config::{Replay, config};
use crate::error::Status;
use crate::network::{Health, ProcessId, network};

const WATCH_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Posted,
    /// The operation waits for the target's software to say go.
    Requested,
    Sending,
    /// The operation's last packet is in the ring.
    Sent,
    /// The operation's outcome is on the way to the CQ.
    Answered,
    /// The operation will never be answered.
    Lost,
}

pub struct Op {
    pub endpoint: Id,
    pub header: Header,
    pub buffer: Buffer,
    pub stage: Stage,
    /// When the initiator placed the write itself, which happens only in the fast mode.
    pub placed: Option<Time>,
    context: Context,
    /// What the NIC finds wrong with the work request.
    flaw: Option<Status>,
    peer: Option<ProcessId>,
    /// Since when the operation's path has been seen to be broken.
    blocked_since: Option<Time>,
}

impl Op {
    pub fn new(
        endpoint: Id,
        header: Header,
        context: Context,
        buffer: Result<Buffer, Status>,
    ) -> Self {
        let flaw = buffer.as_ref().err().copied();
        let (buffer, stage) = (buffer.unwrap_or(Buffer::EMPTY), Stage::Posted);
        let (placed, peer, blocked_since) = (None, None, None);
        Self { endpoint, header, buffer, stage, placed, context, flaw, peer, blocked_since }
    }

    /// Whether the target's NIC would acknowledge the operation with no help from the target's
    /// process.
    fn needs_only_the_nic(&self) -> bool {
        let header = &self.header;
        match header.verb {
            Verb::Read => header.len == 0 && !header.is_emulated(),
            _ => !(header.is_emulated() && header.delivery),
        }
    }
}

impl Nics {
    /// The doorbell has rung for an operation.
    pub(super) fn start(&mut self, id: u64) {
        let Some(op) = self.ops.get_mut(&id) else { return };
        let (header, endpoint) = (op.header, &self.endpoints[&op.endpoint]);
        if let Some(status) = op.flaw {
            return self.finish(id, status);
        }
        network().counters(endpoint.setup.nic).count_start(header.verb, header.len);
        if self.next_watch == Time::NEVER {
            self.next_watch = Time::now() + WATCH_INTERVAL;
        }

        let nic = header.target.nic();
        op.peer = nic.and_then(|nic| network().owner(nic, header.target.qpn));
        let Some(peer) = op.peer else {
            op.stage = Stage::Lost;
            if nic.is_some() && header.has_path(&self.paths, [self.me; 2]) {
                self.answered(header, Status::NoSuchQp);
            }
            return;
        };
        let shakes_hands = !(header.verb == Verb::Send
            || header.route == Route::Direct
            || header.target == header.initiator
            || endpoint.setup.options.homogeneous_peers
            || endpoint.software.known.contains(&header.target));
        if shakes_hands || header.route == Route::Long {
            op.stage = Stage::Requested;
            self.dispatch(Transfer::new(peer, header.with(Kind::Request), Plan::whole(0)));
        } else {
            self.launch(id);
        }
    }

    /// Sends the operation itself.
    pub(super) fn launch(&mut self, id: u64) {
        let Some(op @ &mut Op { peer: Some(peer), header, .. }) = self.ops.get_mut(&id) else {
            return;
        };
        op.stage = Stage::Sending;
        let by_nic = header.verb == Verb::Write && !header.is_emulated();
        let replay = match config().replay {
            _ if !by_nic => Replay::Never,
            // A write that waits for a receive is acknowledged when it gets one.
            Replay::Late if !header.unsolicited => Replay::Early,
            replay => replay,
        };
        let (plan, replays) = match header.verb {
            Verb::Read => (Plan::whole(0), false),
            _ if by_nic || header.route == Route::Long => {
                self.scrambler.plan(header.address, header.len, replay)
            }
            _ => (Plan::whole(header.len), false),
        };
        if replays {
            network()
                .counters(self.endpoints[&op.endpoint].setup.nic)
                .replays
                .fetch_add(1, Relaxed);
        }
        self.dispatch(Transfer::new(peer, header, plan));
    }

    /// Lets a transfer begin after the delays of the wire, the faults and the scrambler.
    fn dispatch(&mut self, transfer: Transfer) {
        let header = &transfer.header;
        let slowness = if header.kind == Kind::Work {
            header.slowness(&mut self.paths)
        } else {
            Duration::ZERO
        };
        let mut delay = slowness + self.scrambler.delay();
        if transfer.places_itself() {
            delay += config().wire_delay;
        }
        let endpoint = self.endpoint(self.ops[&header.op].endpoint);
        if header.verb == Verb::Send && endpoint.setup.orders_sends {
            endpoint.last_send = endpoint.last_send.max(Time::now() + delay);
            let due = endpoint.last_send;
            return self.at(due, Event::Send(transfer));
        }
        self.after(delay, Event::Send(transfer));
    }

    /// Records that the target has answered. The answer arrives after a delay, so that either side
    /// may complete first.
    pub(super) fn answered(&mut self, header: Header, status: Status) {
        let Some(op) = self.ops.get_mut(&header.op) else { return };
        if status == Status::Unresponsive {
            op.stage = Stage::Lost;
            return;
        }
        op.stage = Stage::Answered;
        let delay = self.scrambler.delay();
        self.after(delay, Event::Answer(header, status));
    }

    pub(super) fn hear(&mut self, header: Header, status: Status) {
        let Some(op) = self.ops.get(&header.op) else { return };
        if !header.has_path(&self.paths, [self.me, op.peer.unwrap_or(self.me)]) {
            return self.parked.push(Event::Answer(header, status));
        }
        self.responsive.insert(header.target.gid);
        self.finish(header.op, status);
    }

    /// Places a piece of what a read asked for.
    pub(super) fn fetched(&mut self, header: Header, payload: &[u8]) {
        let Some(op) = self.ops.get(&header.op) else { return };
        if op.buffer.is_closed() {
            return self.give_up(header.op, Status::BadLocalKey);
        }
        self.bus.write(&op.buffer, header.offset, payload);
        if header.last {
            self.answered(header, Status::Ok);
        }
    }

    /// Fails an operation at its initiator, and withdraws any of its packets that wait at the
    /// target.
    pub(super) fn give_up(&mut self, id: u64, status: Status) {
        if let Some(&Op { peer: Some(peer), header, .. }) = self.ops.get(&id)
            && self.links.contains_key(&peer)
        {
            self.signal(peer, header.with(Kind::Cancel));
        }
        self.finish(id, status);
    }

    fn finish(&mut self, id: u64, status: Status) {
        let Some(op) = self.ops.remove(&id) else { return };
        let flags = match op.header.verb {
            Verb::Send if op.header.tag.is_some() => FI_SEND | FI_TAGGED,
            Verb::Send => FI_SEND | FI_MSG,
            Verb::Write => FI_RMA | FI_WRITE,
            Verb::Read => FI_RMA | FI_READ,
        };
        let entry = Entry::new(op.endpoint, Slot::Transmit, op.context, flags, status);
        let entry = Entry { buffer: op.buffer, ..entry };
        // The operations of an endpoint that is closing report nothing.
        if status != Status::Flushed {
            self.count_end(op.endpoint, &op.header, status);
            if !self.end_entry(op.endpoint) {
                self.complete(entry);
            }
        }
    }

    fn count_end(&mut self, id: Id, header: &Header, status: Status) {
        let setup = &self.endpoints[&id].setup;
        let counter = match header.verb {
            Verb::Write => setup.counted.writes,
            Verb::Read => setup.counted.reads,
            Verb::Send => None,
        };
        let Some(counter) = counter else { return };
        network().counters(setup.nic).counted_bytes.fetch_add(header.len as u64, Relaxed);
        match status {
            Status::Ok => self.add_to_counter(counter, 1),
            _ => self.counter(counter).errors += 1,
        }
    }

    /// Does for waiting operations what a NIC's retransmission timer does.
    pub(super) fn watch(&mut self, now: Time) {
        let mut peers: BTreeMap<_, _> =
            self.links.keys().map(|&id| (id, Health::Running)).collect();
        peers.extend(self.ops.values().filter_map(|op| Some((op.peer?, Health::Running))));
        let others = peers.iter_mut().filter(|(id, _)| **id != self.me);
        others.for_each(|(&id, health)| *health = network().health(id));
        // What a process sent before it ended still counts.
        peers
            .iter()
            .filter(|(_, health)| **health == Health::Gone)
            .for_each(|(&id, _)| self.bury(id));

        let (mut expired, mut acknowledged) = (Vec::new(), Vec::new());
        for (&id, op) in self.ops.iter_mut().filter(|(_, op)| op.stage != Stage::Posted) {
            let health = op.peer.map_or(Health::Running, |peer| peers[&peer]);
            let open = op.header.has_path(&self.paths, [self.me, op.peer.unwrap_or(self.me)]);
            let orphaned = health == Health::Gone && op.stage != Stage::Answered;
            if open && !orphaned && op.stage != Stage::Lost {
                op.blocked_since = None;
                // If the initiator placed a write itself, the target may never poll again.
                let patience = WATCH_INTERVAL + 2 * config().wire_delay;
                let is_ignored = op.placed.is_some_and(|placed| now.since(placed) >= patience);
                let is_absent = health == Health::Stopped || is_ignored;
                if is_absent && op.stage == Stage::Sent && op.needs_only_the_nic() {
                    acknowledged.push(op.header);
                }
            } else if now.since(*op.blocked_since.get_or_insert(now)) >= config().timeout {
                expired.push((id, op.header.target.gid, orphaned && open));
            }
        }
        acknowledged.into_iter().for_each(|header| self.answered(header, Status::Ok));
        for (id, gid, orphaned) in expired {
            let status = match self.responsive.contains(&gid) {
                _ if orphaned && self.scrambler.one_in(2) => Status::NoSuchQp,
                true => Status::Unresponsive,
                false => Status::Unreachable,
            };
            self.give_up(id, status);
        }
        self.parked.retain(|event| match event {
            Event::Send(transfer) if transfer.header.kind == Kind::Fetched => true,
            Event::Send(Transfer { header, .. }) | Event::Answer(header, _) => {
                self.ops.contains_key(&header.op)
            }
            Event::Complete(..) => true,
        });
        self.next_watch = if self.ops.is_empty() { Time::NEVER } else { now + WATCH_INTERVAL };
    }
}
