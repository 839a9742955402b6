//! Turns the NIC's completions and errors into retries, and into calls to the client.

use super::{Client, Ending, TURNS, Transport};
use crate::nic::{Event, Fault, Nic, NicError, Op, Purpose};
use crate::transport::load::Pool;
use crate::transport::peers::PeerId;
use crate::transport::transfer::{Finished, Job, Transfer, TransferId};
use crate::wire::{Answer, Control, Cookie, Link, PROBE};

/// Once this many watches have begun, 2 s have passed, so no late completion is still to come.
const LATE_WATCHES: u64 = 3;

/// Whether a part that has failed can be posted again at once. An error means that it never can.
type Retry = Result<bool, NicError>;

impl Transport {
    #[inline(always)]
    pub(super) fn on_event(
        &mut self,
        nic: &mut impl Nic,
        client: &mut impl Client,
        rail: u8,
        event: Event,
    ) {
        match event {
            Event::Finished(op) => match op.purpose {
                Purpose::Transfer => self.on_part_done(nic, client, rail, op),
                Purpose::Packet => self.on_packet_done(op),
                Purpose::Probe => self.on_probe_done(nic, op),
            },
            Event::Packet(bytes) if *bytes == *PROBE => {}
            Event::Packet(bytes) => client.on_packet(&mut self.with(nic), rail, &bytes),
            Event::Landed(landing) => client.on_landing(&mut self.with(nic), landing),
            Event::Failed(op, error) => self.on_part_failed(rail, op, Some(error)),
            Event::Returned(op) => self.on_part_failed(rail, op, None),
            Event::Undelivered(op, error, bytes) => self.on_undelivered(op, error, bytes),
            Event::Unattributed(error) => client.on_unattributed(self, error),
            Event::Broken(error) => client.on_broken(self, error),
        }
    }

    #[inline(always)]
    fn on_packet_done(&mut self, Op { id, lane, stamp, .. }: Op) {
        let peer = &mut self.peers[id as PeerId];
        peer.lanes.end_packet(lane, &mut self.load);
        peer.outbox.on_delivered(stamp);
        peer.liveness.packets.has_moved = true;
        if peer.is_parked {
            self.peers.make_ready(id as PeerId);
        }
    }

    #[cold]
    fn on_probe_done(&mut self, nic: &mut impl Nic, Op { id, lane, .. }: Op) {
        let peer = self.peers.make_ready(id as PeerId);
        peer.lanes.end_probe(lane, &mut self.load);
        peer.on_probe_answered(nic, lane);
    }

    #[cold]
    #[inline(never)]
    fn on_undelivered(&mut self, op: Op, error: NicError, bytes: Vec<u8>) {
        let (id, lane) = (op.id as PeerId, op.lane);
        let peer = self.peers.make_ready(id);
        match op.purpose {
            Purpose::Probe => peer.lanes.end_probe(lane, &mut self.load),
            _ => peer.lanes.end_packet(lane, &mut self.load),
        }
        let outcome = peer.lanes.fail(lane, error, &mut self.load);
        // The packet may have arrived all the same, but every frame is harmless twice.
        if outcome.is_ok() && op.purpose == Purpose::Packet {
            peer.lanes.get_mut(lane).count(&mut self.load, |it| it.retries += 1);
            peer.outbox.requeue(op.stamp, bytes);
        }
        if let Err(error) = outcome.and_then(|()| peer.lanes.check_last_round()) {
            self.lose(id, error);
        }
    }

    #[inline(always)]
    fn on_part_done(&mut self, nic: &mut impl Nic, client: &mut impl Client, rail: u8, op: Op) {
        let Transfer { job, parts, .. } = &mut self.transfers[op.id];
        parts.on_completion(op.part, rail);
        self.load.end(Pool::Transfers, rail, op.len);
        if let Some(id) = job.peer.map(|id| id as PeerId) {
            let peer = &mut self.peers[id];
            peer.lanes.get_mut(op.lane).writes -= 1;
            peer.liveness.writes.has_moved = true;
            if op.stamp != 0 {
                peer.lanes.on_timed(nic, op.lane, op.len, op.stamp, &peer.host);
            }
            if peer.is_parked {
                self.peers.make_ready(id);
            }
        }
        match (parts.has_ended(), parts.is_stopped()) {
            (true, false) => self.report_transfer(nic, client, op.id, None),
            (true, true) => self.endings.push_back((self.watches, Ending::Transfer(op.id))),
            (false, _) => {}
        }
    }

    /// A part has failed. With no `error`, the provider has only handed it back to be posted again.
    #[cold]
    #[inline(never)]
    fn on_part_failed(&mut self, rail: u8, op: Op, error: Option<NicError>) {
        let Op { id, part, len, .. } = op;
        let transfer = &mut self.transfers[id];
        transfer.parts.on_completion(part, rail);
        self.load.end(Pool::Transfers, rail, len);
        let outcome = match (transfer.job.peer, error) {
            (Some(peer), error) => self.on_stripe_failed(peer as PeerId, op, error),
            // An upload involves no peer, so it is retried on the next rail. A flush is not: only a
            // read through the same rail proves that the writes of that rail have reached the GPU.
            (None, Some(error)) => {
                let rails = self.config.introduction.rails.len();
                let may_retry = self.config.fails_over && error.fault == Fault::Path;
                if may_retry && transfer.retry_upload(rails) { Ok(true) } else { Err(error) }
            }
            (None, None) => Ok(true),
        };
        let parts = &mut self.transfers[id].parts;
        if !matches!(outcome, Ok(false)) {
            parts.retry(part);
        }
        match outcome {
            Ok(_) if parts.is_stopped() => self.stop(id, None),
            Ok(true) => self.enqueue(id),
            Ok(false) => {}
            Err(error) => self.stop(id, Some(error)),
        }
    }

    fn on_stripe_failed(&mut self, to: PeerId, op: Op, error: Option<NicError>) -> Retry {
        let Op { id, lane, part, .. } = op;
        let (transfer, peer) = (&mut self.transfers[id], self.peers.make_ready(to));
        peer.lanes.get_mut(lane).writes -= 1;
        let Some(error) = error else {
            peer.liveness.writes.was_refused = true;
            return Ok(true);
        };
        peer.lanes.fail(lane, error, &mut self.load)?;
        peer.loss.clone().map_or_else(|| peer.lanes.check_last_round(), Err)?;
        let asked = if transfer.parts.is_stopped() { None } else { transfer.on_timeout(id, part) };
        let may_retry = asked.is_none();
        match asked {
            // The answer wraps the attempt number, so it must wait until no late completion can come.
            Some((link, question)) if question.cookie.attempt() == Cookie::LAST_ATTEMPT => {
                self.held_questions.push_back((self.watches + LATE_WATCHES, link, question))
            }
            Some((link, question)) => {
                _ = peer.outbox.push(|out| Control::Ask(question).encode(link, out))
            }
            None => {}
        }
        peer.lanes.get_mut(lane).count(&mut self.load, |it| it.retries += u64::from(may_retry));
        Ok(may_retry)
    }

    #[cold]
    pub(super) fn put_held_questions(&mut self) {
        while let Some(&(_, to, question)) =
            self.held_questions.front().filter(|it| it.0 <= self.watches)
        {
            self.held_questions.pop_front();
            let asker = self.transfers.get(question.transfer).filter(|it| it.awaits(to, question));
            if let Some(peer) = asker.and_then(|it| it.job.peer) {
                self.queue(peer as PeerId, |out| Control::Ask(question).encode(to, out));
            }
        }
    }

    /// Takes the answer to a question that was put `to` a connection of `peer`. Returns whether it
    /// was awaited.
    pub(in crate::transport) fn on_answer(
        &mut self,
        peer: PeerId,
        to: Link,
        answer: Answer,
    ) -> bool {
        let (id, index) = (answer.question.transfer, answer.question.cookie.index());
        let Some(transfer) = self.transfers.get_mut(id) else { return false };
        if !transfer.job.is_for(peer) || !transfer.on_answer(to, answer) {
            return false;
        }
        if answer.missing {
            let lane = self.peers[peer].lanes.get_mut(transfer.ways[usize::from(index)]);
            lane.count(&mut self.load, |it| it.retries += 1);
            transfer.parts.retry(index);
            self.enqueue(id);
        } else if transfer.parts.has_ended() {
            self.endings.push_back((self.watches, Ending::Transfer(id)));
        }
        true
    }

    /// Reports the endings that are due: any if the rails are `quiet`, and otherwise those that have
    /// waited for a whole watch. The clock would not do, since this process may have been stopped.
    #[cold]
    #[inline(never)]
    pub(super) fn report_ended(
        &mut self,
        nic: &mut impl Nic,
        client: &mut impl Client,
        quiet: bool,
    ) -> bool {
        let is_due = |&&(at, _): &&(u64, _)| quiet || self.watches > at + 1;
        let count = self.endings.iter().take(TURNS).take_while(is_due).count();
        for _ in 0..count {
            match self.endings.pop_front().map(|(_, ending)| ending) {
                Some(Ending::Transfer(id)) => {
                    let error = self.errors.remove(&id);
                    self.report_transfer(nic, client, id, error)
                }
                Some(Ending::Peer(id, error)) => {
                    client.on_peer_lost(&mut self.with(nic), id, error);
                    self.peers.release(id);
                }
                None => {}
            }
        }
        self.transmit(nic);
        count > 0
    }

    #[inline(always)]
    fn report_transfer(
        &mut self,
        nic: &mut impl Nic,
        client: &mut impl Client,
        id: TransferId,
        error: Option<NicError>,
    ) {
        let Job { owner, kind, buffer, .. } = self.transfers[id].job;
        self.transfers.release(id);
        client.on_finished(
            &mut self.with(nic),
            Finished { owner, kind, len: buffer.len() as u32, error },
        );
    }
}
