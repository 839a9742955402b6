//! The `efa` fabric's own protocol, which moves only when the application polls.
//!
//! The real protocol's hazards are kept: the first RMA to a peer and every long transfer wait for
//! both sides to poll, an emulated write completes before it lands, and only the target hears of a
//! bad key.

use std::sync::atomic::Ordering::Relaxed;

use super::endpoint::Parcel;
use super::initiator::Stage;
use super::{Header, Id, Kind, Nics, Verb};
use crate::error::{Rule, Status};
use crate::network::ProcessId;

impl Nics {
    /// Takes a request, or a packet of an emulated operation.
    pub(super) fn serve_in_software(
        &mut self,
        id: Id,
        from: ProcessId,
        mut header: Header,
        payload: &[u8],
    ) {
        if header.kind == Kind::Work && !header.last {
            return self.place_piece(id, from, header, payload);
        }
        // The NIC acknowledges a packet for which the provider has a buffer of its own.
        let endpoint = &self.endpoints[&id];
        let has_buffer = endpoint.software.backlog.len() < endpoint.setup.rx_depth;
        if header.kind == Kind::Work && header.verb != Verb::Read && !header.delivery && has_buffer
        {
            self.answer(from, &header, Status::Ok);
            header.last = false;
        }
        self.defer(id, Parcel { from, header, payload: payload.to_vec() });
    }

    /// Keeps a packet until one of its endpoint's CQs is polled.
    pub(super) fn defer(&mut self, id: Id, parcel: Parcel) {
        let endpoint = self.endpoint(id);
        endpoint.software.backlog.push_back(parcel);
        for cq in [endpoint.setup.tx_cq, endpoint.setup.rx_cq] {
            self.cq(cq).note_backlog(id);
        }
    }

    pub(super) fn run_software(&mut self, id: Id) {
        while let Some(parcel) =
            self.endpoints.get_mut(&id).and_then(|it| it.software.backlog.pop_front())
        {
            self.handle(id, parcel);
        }
    }

    fn handle(&mut self, id: Id, Parcel { from, mut header, payload }: Parcel) {
        if header.kind == Kind::Go {
            self.endpoint(id).software.known.insert(header.target);
            self.greet(
                id,
                from,
                Header { initiator: header.target, target: header.initiator, ..header },
            );
            if self.ops.get(&header.op).is_some_and(|op| op.stage == Stage::Requested) {
                self.launch(header.op);
            }
            return;
        }
        self.greet(id, from, header);
        let landing = self.endpoint(id).software.landing.remove(&(from, header.op));
        if header.kind == Kind::Work && header.verb != Verb::Read && !header.delivery {
            self.answer(from, &header, Status::Ok);
            header.last = false;
        }
        match (header.kind, header.verb, landing) {
            (_, Verb::Send, Some(receive)) => self.deliver(id, receive, from, header, &payload),
            (_, Verb::Send, None) => _ = self.match_receive(id, from, header, &payload),
            (Kind::Request, ..) => self.signal(from, header.with(Kind::Go)),
            _ => {
                if self.access(id, from, header, &payload).is_err() {
                    self.report_bad_access(id, &header);
                }
            }
        }
    }

    /// Sends the handshake to the initiator of `header`, the first time that it is heard from.
    fn greet(&mut self, id: Id, to: ProcessId, header: Header) {
        if self.endpoint(id).software.greeted.insert(header.initiator) {
            self.signal(to, Header { op: 0, ..header.with(Kind::Go) });
        }
    }

    /// Places a piece of a long transfer. A refusal is ignored here, since the last piece will be
    /// refused too.
    fn place_piece(&mut self, id: Id, from: ProcessId, header: Header, payload: &[u8]) {
        if header.verb == Verb::Write {
            _ = self.access(id, from, header, payload);
        } else if let Some(receive) = self.endpoints[&id].software.landing.get(&(from, header.op))
            && !receive.buffer.is_closed()
        {
            self.bus.write(&receive.buffer, header.offset, payload);
        }
    }

    fn report_bad_access(&self, id: Id, header: &Header) {
        let what = format!("an emulated {:?} has a bad key, range or access", header.verb);
        let Some(eq) = &self.endpoints[&id].setup.eq else {
            Rule(9).abort(format_args!("{what}, and no EQ is bound"));
        };
        // The provider first follows a pointer that it has not set (`efa_rdm_rma_verified_copy_iov`).
        Rule(9).flag(format_args!("{what}, which can crash its target"));
        eq.fetch_add(1, Relaxed);
    }
}
