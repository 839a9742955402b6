//! Passing what the transport reports to the member that it concerns.

use super::member::Acquaintance;
use super::memory::Memory;
use super::ranks::{Phase, Ranks};
use crate::failure::Failure;
use crate::nic::{Fault, Landing, Nic, NicError};
use crate::transport::{Client, Finished, PeerId, Transport};
use crate::wire::{Control, Link};

/// The transport's client for a group, for the time of one tick.
pub struct Dispatch<'a, M> {
    pub ranks: &'a mut Ranks,
    pub memory: &'a mut M,
}

impl<M: Memory> Dispatch<'_, M> {
    /// Like each handler of what peers send, gives false if it has ignored the frame.
    fn on_frame(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        rail: u8,
        (to, frame, rest): (Link, Control<'_>, &[u8]),
    ) -> Result<bool, Failure> {
        let (ranks, rank) = (&mut *self.ranks, to.index());
        ranks.activate(rank);
        let (is_running, has_failed) = (*ranks.phase() == Phase::Running, ranks.has_failed());
        let (member, depth) = (&mut ranks.members[rank], ranks.local.mode.depth);
        member.connection.on_frame(transport);
        Ok(match frame {
            Control::Close(close) => ranks.on_close(transport, rank, close)?,
            Control::CountRequest { count, .. } => {
                member.connection.on_count(transport, count);
                member.acknowledge(transport);
                // A rank that is closing answers a stranger with the `Close` that it now owes it.
                let answer = member.connection.answer_count_request(member.counts(), None);
                if is_running || !member.connection.is_open() {
                    transport.reply(rank, member.connection.remote(), &answer);
                }
                true
            }
            _ if has_failed => false,
            Control::Operation { seq, ack, action, data } => {
                member.outbound.on_ack(ack);
                let operation = (rail, seq, action, data.map(|(place, _)| (place, rest)));
                member.on_operation(transport, nic, self.memory, &ranks.local, operation)?
            }
            Control::Ack(ack) => {
                member.outbound.on_ack(ack);
                true
            }
            Control::Count(count) => {
                member.connection.on_count(transport, count);
                true
            }
            Control::Written { seq, len } => member.on_written(transport, depth, (rail, seq, len)),
            Control::Ask(question) => member.on_ask(transport, depth, question),
            Control::Answer { question, missing } => {
                member.connection.on_answer(transport, question, missing)
            }
            Control::Chunk { gather, round, number, bytes } => {
                ranks.on_chunk(rank, (gather, round, number), bytes)
            }
            _ => false,
        })
    }
}

impl<N: Nic, M: Memory> Client<N> for Dispatch<'_, M> {
    fn on_packet(&mut self, transport: &mut Transport, nic: &mut N, rail: u8, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let is_ours = |to: Link| {
                self.ranks.members.get(to.index()).is_some_and(|it| it.connection.link == to)
            };
            let Some((to, frame, rest)) = Control::decode(bytes).filter(|&(to, ..)| is_ours(to))
            else {
                return transport.dropped += 1;
            };
            bytes =
                if matches!(frame, Control::Operation { data: Some(_), .. }) { &[] } else { rest };
            let outcome = self.on_frame(transport, nic, rail, (to, frame, rest));
            transport.dropped += u64::from(!self.ranks.check(transport, to.index(), outcome));
        }
    }

    fn on_landing(&mut self, transport: &mut Transport, _: &mut N, rail: u8, landing: Landing) {
        let (rank, depth) = (landing.cookie.connection(), self.ranks.local.mode.depth);
        match self
            .ranks
            .members
            .get_mut(rank)
            .is_some_and(|it| it.on_landing(transport, depth, rail, landing))
        {
            true => self.ranks.activate(rank),
            false => transport.dropped += 1,
        }
    }

    fn on_finished(&mut self, transport: &mut Transport, _: &mut N, finished: Finished) {
        let (ranks, rank) = (&mut *self.ranks, finished.owner.connection as usize);
        let outcome = ranks.members[rank].on_finished(transport, &mut ranks.local, finished);
        ranks.check(transport, rank, outcome);
    }

    /// That is no failure if either rank is closing, or if the peer has never known of this rank.
    fn on_peer_lost(
        &mut self,
        transport: &mut Transport,
        nic: &mut N,
        rank: PeerId,
        error: NicError,
    ) {
        let Some(member) = self.ranks.members.get_mut(rank) else { return };
        let is_failure = member.acquaintance == Acquaintance::Met && !member.is_absent();
        member.connection.on_peer_lost(transport, nic, error.clone());
        if (is_failure || error.fault == Fault::Local) && *self.ranks.phase() == Phase::Running {
            self.ranks.fail(transport, self.ranks.blame(transport, rank, error.into()));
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

    fn watch(&mut self, transport: &mut Transport, _: &mut N, rank: usize) {
        self.ranks.watch(transport, rank);
    }
}
