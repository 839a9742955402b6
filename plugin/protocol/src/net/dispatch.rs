//! Passing what the transport reports to the comm or the listener that it concerns.

use super::comm::{CommId, Options, RecvId, SendId};
use super::comms::Comms;
use super::eager::Eager;
use super::handshake::{Handshakes, Hello};
use super::unattributed::Unattributed;
use crate::failure::Failure;
use crate::nic::{Fault, Landing, Nic, NicError};
use crate::transport::{Client, Finished, PeerId, State, Transport};
use crate::wire::{Control, Flow, Introduction, Link, Reason};

/// The transport's client for sends and receives.
#[derive(Debug)]
pub struct Dispatch {
    pub options: Options,
    pub comms: Comms,
    pub handshakes: Handshakes,
    /// Why nothing works any more, if so.
    pub broken: Option<Failure>,
    unattributed: Unattributed,
}

impl Dispatch {
    pub fn new(options: Options, comms: Comms) -> Self {
        let (handshakes, broken, unattributed) = Default::default();
        Self { options, comms, handshakes, broken, unattributed }
    }

    pub fn fail_all(&mut self, transport: &mut Transport, failure: Failure) {
        for id in self.comms.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.comms.fail(transport, id, failure.clone());
        }
        self.broken.get_or_insert(failure);
    }

    /// Like each handler of what peers send, returns false if it has ignored the frame.
    #[inline(always)]
    fn on_flow(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        rail: u8,
        (to, flow, payload): (Link, Flow<'_>, &[u8]),
    ) -> bool {
        let Comms { sends, receives, budget, .. } = &mut self.comms;
        match (CommId::at_link_index(to.index()), flow) {
            (CommId::Send(SendId(index)), Flow::Grant { seq, grant, keys }) => {
                let Some(comm) = sends.get_mut(index).filter(|it| it.base.connection.link == to)
                else {
                    return false;
                };
                comm.base.connection.on_frame(transport);
                comm.grants.on_grant(seq, grant, keys)
            }
            (CommId::Recv(RecvId(index)), flow) => {
                let Some(comm) = receives.get_mut(index).filter(|it| it.base.connection.link == to)
                else {
                    return false;
                };
                comm.base.connection.on_frame(transport);
                match flow {
                    Flow::Eager { seq, seen, tag, .. } => comm.on_eager(
                        transport,
                        nic,
                        budget,
                        (rail, Eager { seq, seen, tag }, payload),
                    ),
                    Flow::Deliver { seq, .. } => {
                        comm.on_deliver(transport, nic, budget, (rail, seq, payload))
                    }
                    Flow::Grant { .. } => false,
                }
            }
            (CommId::Send(_), _) => false,
        }
    }

    /// Handles the control frame at the start of `bytes`, and gives what follows it.
    #[cold]
    #[inline(never)]
    fn on_control_frame<'a>(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        rail: u8,
        bytes: &'a [u8],
    ) -> &'a [u8] {
        let (is_heeded, rest) = match Control::decode(bytes) {
            Some((to, control, rest)) => (self.on_control(transport, nic, rail, to, control), rest),
            None => (false, &[][..]),
        };
        transport.dropped += u64::from(!is_heeded);
        rest
    }

    fn on_control(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        rail: u8,
        to: Link,
        control: Control<'_>,
    ) -> bool {
        // Only someone who was given one of our handles knows our identity, and gets an answer.
        let us = transport.config.introduction.endpoint;
        match (control, self.comms.resolve(to)) {
            (Control::Hello { endpoint, from, lane, sender }, _) if endpoint == us => {
                let hello = Hello { listener: to, from, lane, sender: &sender };
                let (comms, checksums) = (&mut self.comms, self.options.checksums);
                self.broken.is_none()
                    && self.handshakes.on_hello(transport, nic, comms, checksums, &hello)
            }
            (Control::CountRequest { endpoint, from, asker, .. }, id) if endpoint == us => {
                let answer = id.map_or(Control::Refuse, |id| {
                    self.comms.update(transport, id, |comm, transport| {
                        let (counts, base) = (comm.counts(transport), comm.base_mut());
                        base.connection.on_frame(transport);
                        base.connection.answer_count_request(counts, base.failure.as_ref())
                    })
                });
                let peer = transport.peer_at(nic, *asker);
                transport.reply(peer, from, &answer);
                true
            }
            (control, Some(id)) => {
                let is_heeded = self.on_comm_control(transport, nic, rail, id, control);
                self.comms.update(transport, id, |comm, transport| {
                    comm.base().connection.on_frame(transport)
                });
                is_heeded
            }
            (_, None) => false,
        }
    }

    fn on_comm_control(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        rail: u8,
        id: CommId,
        control: Control<'_>,
    ) -> bool {
        let Some(counts) = self.comms.get(id).map(|comm| comm.counts(transport)) else {
            return false;
        };
        let Comms { sends, receives, budget, .. } = &mut self.comms;
        let base = match id {
            CommId::Send(SendId(index)) => &mut sends[index].base,
            CommId::Recv(RecvId(index)) => &mut receives[index].base,
        };
        let is_connecting = matches!(base.connection.state(), State::Connecting { .. });
        match (control, id) {
            (Control::Welcome { from, lane, credits, receiver }, CommId::Send(id))
                if is_connecting =>
            {
                self.on_welcome(transport, nic, id, (from, lane, credits), &receiver)
            }
            (Control::Disagree { settings }, _) if is_connecting => base
                .refuse(Failure::disagreement(&transport.config.introduction.settings, settings)),
            (Control::Refuse, _) if is_connecting => base.refuse(Failure::Refused),
            // The peer has forgotten this connection, and so has sent its `Close`.
            (Control::Refuse, _) => base.connection.on_missed_frame(counts),
            (Control::Count(count), _) => base.connection.on_count(transport, count),
            (Control::Close(close), _) => {
                if close.reason != Reason::Done {
                    self.unattributed.on_peer_failed(transport.now);
                }
                return base.connection.on_close(close);
            }
            (Control::Answer { question, missing }, _) => {
                return base.connection.on_answer(transport, question, missing);
            }
            (Control::Ask(question), CommId::Recv(id)) => {
                return receives[id.0].on_ask(transport, question);
            }
            (Control::Written { seq, len }, CommId::Recv(id)) => {
                return receives[id.0].on_written(transport, nic, budget, (rail, seq, len));
            }
            (Control::Sums { seq, sums }, CommId::Recv(id)) => {
                return receives[id.0].on_sums(transport, nic, budget, (seq, sums));
            }
            _ => return false,
        }
        true
    }

    fn on_welcome(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        id: SendId,
        (from, lane, credits): (Link, u8, u8),
        them: &Introduction,
    ) {
        let comm = &mut self.comms.sends[id.0];
        let peer = comm.base.connection.peer;
        comm.on_welcome(
            from,
            credits,
            them.eager_bytes.min(transport.config.introduction.eager_bytes),
        );
        transport.introduce(peer, them, lane.into());
        if let Err(error) = transport.open_for_writes(nic, peer, them) {
            comm.base.failure.get_or_insert(error.into());
        }
    }

    fn watch_unattributed(&mut self, transport: &mut Transport) {
        match self.unattributed.take_due(transport.now, transport.config.peer_timeout) {
            None => {}
            Some((error, None)) => self.fail_all(transport, error.into()),
            Some((error, Some(suspects))) => {
                for (link, end) in suspects {
                    if let Some(id @ CommId::Recv(RecvId(index))) = self.comms.resolve(link)
                        && self.comms.receives[index].awaits_buffer_before(end)
                    {
                        self.comms.fail(transport, id, error.clone().into());
                    }
                }
            }
        }
    }
}

impl<N: Nic> Client<N> for Dispatch {
    #[inline(always)]
    fn on_packet(&mut self, transport: &mut Transport, nic: &mut N, rail: u8, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            bytes = match Flow::decode(bytes) {
                Some(frame @ (_, flow, rest)) => {
                    if !self.on_flow(transport, nic, rail, frame) {
                        transport.dropped += 1;
                    }
                    if matches!(flow, Flow::Grant { .. }) { rest } else { &[] }
                }
                None => self.on_control_frame(transport, nic, rail, bytes),
            };
        }
    }

    #[inline(always)]
    fn on_landing(&mut self, transport: &mut Transport, nic: &mut N, rail: u8, landing: Landing) {
        let Comms { receives, budget, .. } = &mut self.comms;
        let comm = receives.get_mut(landing.cookie.connection());
        if !comm.is_some_and(|comm| comm.on_landing(transport, nic, budget, (rail, landing))) {
            transport.dropped += 1;
        }
    }

    #[inline(always)]
    fn on_finished(&mut self, transport: &mut Transport, _: &mut N, finished: Finished) {
        match CommId::at_link_index(finished.owner.connection as usize) {
            CommId::Send(SendId(index)) => self.comms.sends[index].on_written(transport, finished),
            CommId::Recv(RecvId(index)) => {
                self.comms.receives[index].on_finished(transport, &mut self.comms.budget, finished)
            }
        }
    }

    fn on_peer_lost(
        &mut self,
        transport: &mut Transport,
        nic: &mut N,
        peer: PeerId,
        error: NicError,
    ) {
        if error.fault != Fault::Local {
            self.unattributed.on_peer_failed(transport.now);
        }
        for id in self.comms.of_peer(peer).collect::<Vec<_>>() {
            self.comms.update(transport, id, |comm, transport| {
                comm.base_mut().connection.on_peer_lost(transport, nic, error.clone())
            });
        }
    }

    #[cold]
    fn on_unattributed(&mut self, transport: &mut Transport, error: NicError) {
        let receives = self.comms.receives.iter();
        let suspects =
            receives.filter_map(|(_, it)| Some((it.base.connection.link, it.granted_end()?)));
        self.unattributed.hold(error, transport.now, suspects.collect());
    }

    #[cold]
    fn on_broken(&mut self, transport: &mut Transport, error: NicError) {
        self.fail_all(transport, error.into());
    }

    fn watch_len(&self) -> usize {
        self.comms.index_limit()
    }

    fn watch(&mut self, transport: &mut Transport, _: &mut N, index: usize) {
        if index == 0 {
            self.watch_unattributed(transport);
        }
        let Some((id, comm)) = self.comms.at(index) else { return };
        let (counts, is_waiting) = (comm.counts(transport), comm.is_waiting());
        self.comms.update(transport, id, |comm, transport| {
            let base = comm.base_mut();
            if base.failure.is_none() && base.released_at.is_none() {
                let awaited = is_waiting.then_some(counts.arrived);
                base.failure = base.connection.watch(transport, counts, awaited).err();
            }
        });
    }
}
