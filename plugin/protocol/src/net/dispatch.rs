//! Passing what the transport reports to the comm or the listener that it concerns.

use zerocopy::little_endian::U64;

use super::comm::{CommId, RecvId};
use super::comms::Comms;
use super::handshake::Handshakes;
use super::receive::RecvComm;
use super::unattributed::Unattributed;
use crate::failure::Failure;
use crate::nic::{Fault, Landing, Nic, NicError};
use crate::transport::{Client, Finished, Io, PeerId, State, Transport};
use crate::wire::{Control, Deliver, Flow, Grant, Link, Reason};

/// The transport's client for sends and receives.
#[derive(Debug, Default)]
pub struct Dispatch {
    pub comms: Comms,
    pub handshakes: Handshakes,
    /// Why the whole endpoint has failed, if it has.
    pub broken: Option<Failure>,
    unattributed: Unattributed,
}

impl Dispatch {
    pub fn fail_all(&mut self, transport: &mut Transport, failure: Failure) {
        for id in self.comms.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.comms.fail(transport, id, failure.clone());
        }
        self.broken.get_or_insert(failure);
    }

    /// Returns false if the frame was ignored, as every handler of frames does.
    #[inline(always)]
    fn on_grant(&mut self, rail: u8, to: Link, grant: Grant, keys: &[U64]) -> bool {
        let CommId::Send(id) = CommId::at_link_index(to.index()) else { return false };
        let Some(comm) = self.comms.sends.get_mut(id.0) else { return false };
        comm.grant_rail = 1 << rail;
        comm.base.connection.hear(to) && comm.grants.on_grant(grant, keys)
    }

    /// The receive comm whose link is `to`.
    #[inline]
    fn receiver(&mut self, to: Link) -> Option<&mut RecvComm> {
        let comm = self.comms.receives.get_mut(to.index())?;
        comm.base.connection.hear(to).then_some(comm)
    }

    /// Handles the frame at the start of `bytes`, and gives what follows it.
    #[inline(never)]
    fn on_frame<'a>(&mut self, io: &mut Io<impl Nic>, rail: u8, bytes: &'a [u8]) -> &'a [u8] {
        let (is_heeded, rest) = match Flow::decode(bytes) {
            Some((to, Flow::Grant(grant, keys), rest)) => {
                (self.on_grant(rail, to, grant, keys), rest)
            }
            Some((to, Flow::Eager(eager), data)) => {
                (self.receiver(to).is_some_and(|it| it.on_eager(io, rail, eager, data)), &[][..])
            }
            Some((to, Flow::Deliver(Deliver { seq, .. }), data)) => {
                (self.receiver(to).is_some_and(|it| it.on_deliver(io, rail, seq, data)), &[][..])
            }
            None => match Control::decode(bytes) {
                Some((to, control, rest)) => (self.on_control(io, rail, to, control), rest),
                None => (false, &[][..]),
            },
        };
        io.transport.dropped += u64::from(!is_heeded);
        rest
    }

    #[cold]
    #[inline(never)]
    fn on_control(&mut self, io: &mut Io<impl Nic>, rail: u8, to: Link, frame: Control) -> bool {
        // Only someone who was given one of our handles knows our identity, and gets an answer.
        let us = io.transport.config.introduction.endpoint;
        match (frame, self.comms.resolve(to)) {
            (Control::Hello { endpoint, from, sender }, _) if endpoint == us => {
                let Self { handshakes, comms, broken, .. } = self;
                broken.is_none() && handshakes.on_hello(io, comms, (to, from), &sender)
            }
            (Control::CountRequest { endpoint, from, asker, .. }, id) if endpoint == us => {
                let answer = id.map_or(Control::Refuse, |id| {
                    self.comms.update(io.transport, id, |comm, transport| {
                        let (counts, base) = (comm.counts(transport), comm.base_mut());
                        base.connection.hear(to);
                        base.connection.answer_count(counts, &base.failure)
                    })
                });
                let peer = io.peer_at(*asker);
                io.transport.reply(peer, from, &answer);
                true
            }
            (frame, Some(id)) => {
                let is_heeded = self.on_comm(io, rail, id, frame);
                self.comms.update(io.transport, id, |it, _| it.base_mut().connection.hear(to));
                is_heeded
            }
            (_, None) => false,
        }
    }

    fn on_comm(&mut self, io: &mut Io<impl Nic>, rail: u8, id: CommId, frame: Control) -> bool {
        let comm = self.comms.get_mut(id);
        let (counts, base) = (comm.counts(io.transport), comm.base_mut());
        let is_connecting = matches!(base.connection.state(), State::Connecting(_));
        let settings = &io.transport.config.introduction.settings;
        match (frame, id) {
            (Control::Welcome { from, credits, receiver }, CommId::Send(id)) if is_connecting => {
                self.comms.sends[id.0].on_welcome(io, from, credits, &receiver)
            }
            (Control::Disagree { settings: theirs }, _) if is_connecting => {
                base.refuse(Failure::disagreement(settings, theirs))
            }
            (Control::Refuse, _) if is_connecting => base.refuse(Failure::Refused),
            // The peer has forgotten this connection, and so has sent its `Close`.
            (Control::Refuse, _) => base.connection.on_missed_frame(counts),
            (Control::Count(count), _) => base.connection.on_count(count),
            (Control::Close(close), _) => {
                if close.reason != Reason::Done {
                    self.unattributed.on_peer_failed(io.transport.now);
                }
                return base.connection.on_close(close);
            }
            (Control::Answer(answer), _) => return base.connection.on_answer(io.transport, answer),
            (frame, CommId::Recv(id)) => {
                return self.comms.receives[id.0].on_frame(io, rail, frame);
            }
            _ => return false,
        }
        true
    }

    fn watch_unattributed(&mut self, transport: &mut Transport) {
        match self.unattributed.due(transport.now, transport.config.peer_timeout) {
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

impl Client for Dispatch {
    #[inline(always)]
    fn on_packet(&mut self, io: &mut Io<impl Nic>, rail: u8, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            bytes = match Flow::decode_grant(bytes) {
                Some((to, grant, rest)) => {
                    if !self.on_grant(rail, to, grant, &[]) {
                        io.transport.dropped += 1;
                    }
                    rest
                }
                None => self.on_frame(io, rail, bytes),
            };
        }
    }

    #[inline(always)]
    fn on_landing(&mut self, io: &mut Io<impl Nic>, landing: Landing) {
        let comm = self.comms.receives.get_mut(landing.cookie.connection());
        if !comm.is_some_and(|comm| comm.on_landing(io, landing)) {
            io.transport.dropped += 1;
        }
    }

    #[inline(always)]
    fn on_finished(&mut self, io: &mut Io<impl Nic>, finished: Finished) {
        match CommId::at_link_index(finished.owner.connection as usize) {
            CommId::Send(id) => self.comms.sends[id.0].on_written(io.transport, finished),
            CommId::Recv(id) => self.comms.receives[id.0].on_finished(io.transport, finished),
        }
    }

    fn on_peer_lost(&mut self, io: &mut Io<impl Nic>, peer: PeerId, error: NicError) {
        if error.fault != Fault::Local {
            self.unattributed.on_peer_failed(io.transport.now);
        }
        for id in self.comms.of_peer(peer).collect::<Vec<_>>() {
            self.comms.update(io.transport, id, |comm, transport| {
                comm.base_mut().connection.on_peer_lost(&mut transport.with(io.nic), error.clone())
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

    fn watch(&mut self, io: &mut Io<impl Nic>, index: usize) {
        if index == 0 {
            self.watch_unattributed(io.transport);
        }
        let Some((id, comm)) = self.comms.at(index) else { return };
        let (counts, is_waiting) = (comm.counts(io.transport), comm.is_waiting());
        self.comms.update(io.transport, id, |comm, transport| {
            let (local, base) = (comm.watch(transport), comm.base_mut());
            base.connection.update_liveness(transport);
            if base.failure.is_none() && base.released_at.is_none() {
                let awaited = is_waiting.then_some(counts.arrived);
                base.failure =
                    local.and_then(|()| base.connection.watch(transport, counts, awaited)).err();
            }
        });
    }
}
