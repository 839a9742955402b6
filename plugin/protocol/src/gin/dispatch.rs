//! Passing what the transport reports to the member that it concerns.

use super::member::Acquaintance;
use super::memory::Memory;
use super::ranks::{Phase, Ranks};
use crate::failure::Result;
use crate::gather::Chunk;
use crate::nic::{Fault, Landing, Nic, NicError};
use crate::transport::{Client, Finished, Io, PeerId, Transport};
use crate::wire::{Control, Link};

/// The transport's client for a group, which lives for one tick.
pub struct Dispatch<'a, M> {
    pub ranks: &'a mut Ranks,
    pub memory: &'a mut M,
}

impl<M: Memory> Dispatch<'_, M> {
    /// Returns false if the frame was ignored, as every handler of frames does.
    fn on_frame(
        &mut self,
        io: &mut Io<impl Nic>,
        rail: u8,
        (to, frame, rest): (Link, Control<'_>, &[u8]),
    ) -> Result<bool> {
        let (ranks, rank) = (&mut *self.ranks, to.index());
        ranks.activate(rank);
        let (is_running, has_failed) = (*ranks.phase() == Phase::Running, ranks.has_failed());
        let member = &mut ranks.members[rank];

        Ok(match frame {
            Control::Close(close) => ranks.on_close(io.transport, rank, close)?,
            Control::CountRequest { count, .. } => {
                member.connection.on_count(count);
                member.acknowledge(io.transport);
                // While we are leaving, a rank that has not had our `Close` gets that as its answer.
                let answer = member.connection.answer_count(member.counts(), &None);
                if is_running || !member.connection.is_open() {
                    io.transport.reply(rank, member.connection.remote(), &answer);
                }
                true
            }
            _ if has_failed => false,
            Control::Operation { seq, ack, action, data } => {
                member.outbound.on_ack(ack);
                let data = data.map(|(place, _)| (rail, place, rest));
                member.on_operation(io, self.memory, &ranks.local, (seq, action), data)?
            }
            Control::Pull { seq, action, pull } => {
                member.on_pull(io, self.memory, &ranks.local, (seq, action), *pull)?
            }
            Control::Pulled(seq) => {
                member.outbound.loans.on_pulled(seq) || member.outbound.is_acked(seq)
            }
            Control::Ack(ack) => {
                member.outbound.on_ack(ack);
                true
            }
            Control::Count(count) => {
                member.connection.on_count(count);
                true
            }
            Control::Written { seq, len } => member.on_written(io.transport, rail, seq, len),
            Control::Ask(question) => member.on_ask(io.transport, question),
            Control::Answer(answer) => member.connection.on_answer(io.transport, answer),
            Control::Chunk { gather, round, number, bytes } => {
                ranks.on_chunk(rank, gather, Chunk { round, number, bytes })
            }
            _ => false,
        })
    }
}

impl<M: Memory> Client for Dispatch<'_, M> {
    fn on_packet(&mut self, io: &mut Io<impl Nic>, rail: u8, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let frame = Control::decode(bytes).filter(|&(to, ..)| {
                let member = self.ranks.members.get_mut(to.index());
                member.is_some_and(|it| it.connection.hear(to))
            });
            let Some((to, frame, rest)) = frame else { return io.transport.dropped += 1 };
            let has_data = matches!(frame, Control::Operation { data: Some(_), .. });
            bytes = if has_data { &[] } else { rest };
            let outcome = self.on_frame(io, rail, (to, frame, rest));
            io.transport.dropped += u64::from(!self.ranks.check(io.transport, to.index(), outcome));
        }
    }

    fn on_landing(&mut self, io: &mut Io<impl Nic>, landing: Landing) {
        let rank = landing.cookie.connection();
        let member = self.ranks.members.get_mut(rank);
        match member.is_some_and(|it| it.on_landing(io.transport, landing)) {
            true => self.ranks.activate(rank),
            false => io.transport.dropped += 1,
        }
    }

    fn on_finished(&mut self, io: &mut Io<impl Nic>, finished: Finished) {
        let (ranks, rank) = (&mut *self.ranks, finished.owner.connection as usize);
        let outcome =
            ranks.members[rank].on_finished(io.transport, self.memory, &mut ranks.local, finished);
        ranks.check(io.transport, rank, outcome);
    }

    /// Fails a running group, if the fault is local, or if we had met that rank and it had not left.
    fn on_peer_lost(&mut self, io: &mut Io<impl Nic>, rank: PeerId, error: NicError) {
        let Some(member) = self.ranks.members.get_mut(rank) else { return };
        let is_failure = member.acquaintance == Acquaintance::Met && !member.is_absent();
        member.connection.on_peer_lost(io, error.clone());
        if (is_failure || error.fault == Fault::Local) && *self.ranks.phase() == Phase::Running {
            self.ranks.fail(io.transport, self.ranks.blame(io.transport, rank, error.into()));
        }
    }

    /// A group fails as a whole, whichever rank is at fault.
    fn on_unattributed(&mut self, transport: &mut Transport, error: NicError) {
        self.ranks.fail(transport, error.into());
    }

    fn on_broken(&mut self, transport: &mut Transport, error: NicError) {
        self.ranks.fail(transport, error.into());
    }

    fn watch_len(&self) -> usize {
        self.ranks.members.len()
    }

    fn watch(&mut self, io: &mut Io<impl Nic>, rank: usize) {
        self.ranks.watch(io.transport, rank);
        if self.ranks.has_failed() {
            self.ranks.members[rank].connection.repeat_close(io);
        }
        self.ranks.members[rank].connection.update_liveness(io.transport);
    }
}
