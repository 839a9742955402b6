//! What a NIC does with the packets that reach it.

use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::{FI_REMOTE_CQ_DATA, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA};

use super::cq::{Context, Entry, Slot};
use super::endpoint::{Parcel, Receive};
use super::memory::Segment;
use super::{Buffer, Event, Header, Id, Kind, Nics, Route, Transfer, Verb};
use crate::config::{Replay, config};
use crate::error::Status;
use crate::network::{ProcessId, network};

impl Nics {
    pub(super) fn arrive(&mut self, from: ProcessId, header: Header, payload: &[u8]) {
        match header.kind {
            Kind::Ack(status) => self.answered(header, status),
            Kind::Fetched => self.fetched(header, payload),
            Kind::Cancel => self.withdraw(from, Some(&header)),
            Kind::Go => {
                if let Some(&id) = self.by_address.get(&header.initiator) {
                    self.defer(id, Parcel { from, header, payload: Vec::new() });
                }
            }
            Kind::Request | Kind::Work => {
                let Err(status) = self.serve(from, header, payload) else { return };
                if header.last {
                    self.spoiled.remove(&(from, header.op));
                    self.answer(from, &header, status);
                } else {
                    self.spoiled.insert((from, header.op), status);
                }
            }
        }
    }

    /// Acknowledges an operation, if this packet is the one that asks for it.
    pub(super) fn answer(&mut self, to: ProcessId, header: &Header, status: Status) {
        if header.last {
            self.signal(to, header.with(Kind::Ack(status)));
        }
    }

    fn serve(&mut self, from: ProcessId, header: Header, payload: &[u8]) -> Result<(), Status> {
        if let Some(&status) = self.spoiled.get(&(from, header.op)) {
            return Err(status);
        }
        if !header.has_path(&self.paths, [from, self.me]) {
            return Err(Status::Unresponsive);
        }
        let id = *self.by_address.get(&header.target).ok_or(Status::NoSuchQp)?;
        if self.endpoints[&id].setup.direct != (header.route == Route::Direct) {
            return Err(Status::FeatureMismatch);
        }
        let payload = &*self.as_received(&header, payload);
        if header.kind == Kind::Request || header.is_emulated() {
            self.serve_in_software(id, from, header, payload);
            return Ok(());
        }
        if header.verb == Verb::Send {
            self.add_stray(id, from, header, payload);
            return self.match_receive(id, from, header, payload);
        }
        self.check_rma_peer(id, &header)?;
        self.access(id, from, header, payload)
            .inspect_err(|&status| self.report_refusal(id, &header, status))
    }

    /// Gives the target an error entry for a write with data that had a bad key, if a fault asks
    /// for that.
    fn report_refusal(&mut self, id: Id, header: &Header, status: Status) {
        let is_told = status == Status::BadRemoteAddress
            && header.route == Route::Direct
            && header.data.is_some()
            && self.paths.reports_refusals(self.endpoints[&id].setup.nic);
        if !is_told {
            return;
        }
        let endpoint = self.endpoint(id);
        let entry = match endpoint.setup.options.unsolicited {
            true => Some(Entry::new(id, Slot::None, Context::default(), 0, status)),
            false => endpoint.receives.pop_front().map(|receive| receive.into_entry(id, status)),
        };
        entry.into_iter().for_each(|entry| self.report(entry, header));
    }

    fn check_rma_peer(&self, id: Id, header: &Header) -> Result<(), Status> {
        let endpoint = &self.endpoints[&id];
        // The `efa` fabric inserts its own NIC and the peers that it greets.
        let implied = header.route == Route::Device
            && (header.initiator.gid == header.target.gid
                || endpoint.software.greeted.contains(&header.initiator));
        if !implied && !self.has_handle(endpoint.setup.av, header.initiator.gid) {
            return Err(Status::UnknownPeer);
        }
        // On the `efa` fabric a disagreement does no harm, since the provider then emulates the
        // write.
        let disagree = header.unsolicited != endpoint.setup.options.unsolicited;
        if disagree && header.data.is_some() && header.route == Route::Direct {
            return Err(Status::FeatureMismatch);
        }
        Ok(())
    }

    /// Carries out a read, or a piece of a write.
    pub(super) fn access(
        &mut self,
        id: Id,
        from: ProcessId,
        header: Header,
        payload: &[u8],
    ) -> Result<(), Status> {
        let setup = &self.endpoints[&id].setup;
        let region = self.regions.get(&(header.key as u32)).filter(|region| {
            let allowed = match header.verb {
                Verb::Read if header.is_emulated() => region.access & FI_REMOTE_READ != 0,
                Verb::Read => region.readable_by_nic(),
                _ if header.is_emulated() => region.access & FI_REMOTE_WRITE != 0,
                _ => region.writable_by_nic(),
            };
            allowed && region.domain == setup.domain && region.contains(header.address, header.len)
        });
        let region = region.ok_or(Status::BadRemoteAddress)?.clone();
        let buffer = Buffer::from(Segment::remote(region, header.address, header.len));
        let counters = network().counters(setup.nic);
        if header.verb == Verb::Read {
            let flushes = buffer.is_device() && header.len > 0 && !header.bypasses_nic;
            counters.flushes.fetch_add(flushes.into(), Relaxed);
            let (plan, _) = self.scrambler.plan(header.address, header.len, Replay::Never);
            let delay = self.scrambler.delay();
            self.after(delay, Event::Send(Transfer::reply(from, header, plan, buffer)));
            return Ok(());
        }
        let takes_a_receive = setup.direct && !setup.options.unsolicited;
        self.bus.write(&buffer, header.offset, payload);
        if header.completes {
            counters.remote_writes.fetch_add(1, Relaxed);
            counters.remote_write_bytes.fetch_add(header.len as u64, Relaxed);
            self.count_arrival(id);
            match header.data {
                Some(_) if takes_a_receive => return self.match_receive(id, from, header, &[]),
                Some(_) => {
                    let is_stale = header.is_emulated() && config().since(1, 21);
                    let stale = self.endpoints[&id].software.stale_context;
                    let context =
                        Context { pointer: if is_stale { stale } else { 0 }, ..Context::default() };
                    self.report(Entry::new(id, Slot::None, context, 0, Status::Ok), &header);
                }
                None => {}
            }
        }
        self.answer(from, &header, Status::Ok);
        Ok(())
    }

    /// Gives a packet the oldest receive that fits, or keeps it until one is posted.
    pub(super) fn match_receive(
        &mut self,
        id: Id,
        from: ProcessId,
        header: Header,
        payload: &[u8],
    ) -> Result<(), Status> {
        let endpoint = self.endpoint(id);
        let index = endpoint.receives.iter().position(|receive| receive.accepts(&header));
        match index.and_then(|index| endpoint.receives.remove(index)) {
            Some(receive) => self.deliver(id, receive, from, header, payload),
            None if header.impatient => return Err(Status::ReceiverNotReady),
            None => {
                endpoint.unmatched.push_back(Parcel { from, header, payload: payload.to_vec() })
            }
        }
        Ok(())
    }

    /// The doorbell has rung for an endpoint's newest receives.
    pub(super) fn offer_receives(&mut self, id: Id) {
        let mut held = std::mem::take(&mut self.endpoint(id).held_receives);
        for receive in held.drain(..) {
            let endpoint = self.endpoints.get_mut(&id).expect("an enabled endpoint");
            let waiting = endpoint.unmatched.len();
            // Senders that were turned away retry in no particular order.
            let index = match endpoint.setup.direct && waiting > 1 && !config().fast {
                true => Some(self.scrambler.bits() as usize % waiting),
                false => {
                    endpoint.unmatched.iter().position(|parcel| receive.accepts(&parcel.header))
                }
            };
            match index.and_then(|index| endpoint.unmatched.remove(index)) {
                Some(parcel) => {
                    self.deliver(id, receive, parcel.from, parcel.header, &parcel.payload)
                }
                None => endpoint.receives.push_back(receive),
            }
        }
        self.endpoint(id).held_receives = held;
    }

    /// Uses up a receive on a send, or on the data of a write.
    pub(super) fn deliver(
        &mut self,
        id: Id,
        receive: Receive,
        from: ProcessId,
        header: Header,
        payload: &[u8],
    ) {
        if header.kind == Kind::Request {
            self.endpoint(id).software.landing.insert((from, header.op), receive);
            return self.signal(from, header.with(Kind::Go));
        }
        let too_long = header.verb == Verb::Send && header.len > receive.buffer.len();
        let (here, there) = match header.route {
            _ if receive.buffer.is_closed() => (Status::BadLocalKey, Status::Ok),
            Route::Direct if too_long => (Status::BadLocalLength, Status::BadRemoteLength),
            _ if too_long => (Status::Truncated, Status::Ok),
            _ => (Status::Ok, Status::Ok),
        };
        if matches!(here, Status::Ok | Status::Truncated) {
            self.bus.write(&receive.buffer, header.offset, payload);
        }
        if header.verb == Verb::Send {
            let counters = network().counters(self.endpoints[&id].setup.nic);
            counters.receives.fetch_add(1, Relaxed);
            counters.receive_bytes.fetch_add(header.len as u64, Relaxed);
        }
        self.report(receive.into_entry(id, here), &header);
        self.answer(from, &header, there);
    }

    /// Tells the target's CQ of a send or a write.
    fn report(&mut self, mut entry: Entry, header: &Header) {
        if header.verb == Verb::Write {
            entry.flags = FI_RMA | FI_REMOTE_WRITE;
        }
        if let Some(data) = header.data {
            entry.flags |= FI_REMOTE_CQ_DATA;
            entry.data = data;
        }
        let (len, tag, source) = (header.len, header.tag.unwrap_or(0), Some(header.initiator));
        self.complete(Entry { len, tag, source, ..entry });
    }

    /// Forgets one operation of a process, or all of them. Packets that have been acknowledged
    /// stay.
    pub(super) fn withdraw(&mut self, from: ProcessId, header: Option<&Header>) {
        let op = header.map(|header| header.op);
        let named = |process, number| process == from && op.is_none_or(|op| op == number);
        let stays = |parcel: &Parcel| {
            let header = &parcel.header;
            !(header.last && header.kind != Kind::Go && named(parcel.from, header.op))
        };
        let endpoints = match header {
            Some(header) => self.by_address.get(&header.target).map_or(0..0, |&id| id..id + 1),
            None => 0..Id::MAX,
        };
        for (_, endpoint) in self.endpoints.range_mut(endpoints) {
            endpoint.unmatched.retain(stays);
            endpoint.software.backlog.retain(stays);
        }
        self.spoiled.retain(|&(process, number), _| !named(process, number));
        if header.is_none_or(|header| header.verb == Verb::Read) {
            self.drop_replies(from, op);
        }
    }
}
