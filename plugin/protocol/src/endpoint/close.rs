//! How connections fail and close.
//!
//! Each end says farewell once: at once when it fails or is closed, or else in answer to the
//! peer's, when all that was sent has arrived. That answer tells a sender that it may shut its rails
//! without losing bytes that the kernel or the NIC still holds. A sender's farewell counts its
//! messages, which tells the receiver when no write can land any more; until then its exposed
//! slots stay out of use.

use std::time::Duration;

use super::connection::Role;
use super::{ConnectionId, Endpoint};
use crate::nic::Purpose;
use crate::paths::WATCH_INTERVAL;
use crate::peer::PeerId;
use crate::slots::Fill;
use crate::wire::{Farewell, Seq};
use crate::{Failure, Fault, Nic, NicError};

/// How long a closed connection is remembered for a peer that does not answer.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(10);

impl Endpoint {
    /// Lets go of a connection and its requests. It does not wait for the peer.
    pub fn close(&mut self, nic: &mut impl Nic, id: ConnectionId) {
        while self.closing.front().is_some_and(|&(_, link)| self.resolve(link).is_none()) {
            self.closing.pop_front();
        }
        let connection = &mut self.connections[id.0];
        self.closing.push_back((self.now + FAREWELL_TIMEOUT, connection.link));
        connection.ending.released = true;
        if !connection.requests.all_done() {
            connection.failure.get_or_insert(Failure::Aborted);
        }
        self.settle(nic, id);
        self.transmit(nic);
    }

    /// Fails every connection, and tells the peers. The rails are about to be closed.
    pub fn abort(&mut self, nic: &mut impl Nic) {
        self.fail_all(nic, Failure::Aborted);
    }

    /// Whether every packet has been sent and has completed.
    pub fn is_silent(&self) -> bool {
        self.peers
            .iter()
            .all(|(_, peer)| peer.outbox.is_empty() && peer.paths.packets_in_flight == 0)
    }

    /// Whether closing the rails now would keep nothing from any peer.
    pub fn is_drained(&self) -> bool {
        self.is_silent()
            && self.connections.iter().all(|(_, connection)| connection.failure.is_some())
    }

    pub(super) fn on_close(
        &mut self,
        nic: &mut impl Nic,
        id: ConnectionId,
        messages: Seq,
        farewell: Farewell,
    ) -> Option<()> {
        let heard = &mut self.connections[id.0].ending.heard;
        if heard.is_some() {
            return None;
        }
        *heard = Some((farewell, messages));
        if Failure::of(farewell).is_some() {
            self.unattributed.on_peer_failed(self.now);
        }
        self.settle(nic, id);
        Some(())
    }

    #[cold]
    pub(super) fn fail(&mut self, nic: &mut impl Nic, id: ConnectionId, failure: Failure) {
        self.connections[id.0].failure.get_or_insert(failure);
        self.settle(nic, id);
    }

    pub(super) fn fail_all(&mut self, nic: &mut impl Nic, failure: Failure) {
        let ids: Vec<_> = self.connections.iter().map(|(index, _)| ConnectionId(index)).collect();
        for id in ids {
            self.fail(nic, id, failure.clone());
        }
        self.broken.get_or_insert(failure);
    }

    /// Looks after the rails to each peer, and after the peers that calls are waiting for.
    pub(super) fn watch(&mut self, nic: &mut impl Nic) {
        self.next_watch = self.now + WATCH_INTERVAL;
        let (mut lost, mut awaited) = (Vec::new(), vec![false; self.peers.capacity()]);
        for (_, connection) in &mut self.connections {
            awaited[connection.peer] |= std::mem::take(&mut connection.awaited);
        }
        for (id, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.connections > 0) {
            lost.extend(
                peer.paths
                    .watch(nic, awaited[id], self.now, self.config.peer_timeout)
                    .err()
                    .map(|error| (id, error)),
            );
        }
        for (id, error) in lost {
            self.fail_peer(nic, id, &error);
            self.forget_peer_if_unused(nic, id);
        }
        self.watch_unattributed(nic);
        if self.config.introduction.pulse.is_some() {
            self.watch_for_loss(nic);
        }
    }

    /// The peer is lost, or a packet for it is, which may have held frames of any of its connections.
    #[cold]
    pub(super) fn fail_peer(&mut self, nic: &mut impl Nic, peer: PeerId, error: &NicError) {
        let theirs = self.connections.iter().filter(|(_, connection)| connection.peer == peer);
        let ids: Vec<_> = theirs.map(|(index, _)| ConnectionId(index)).collect();
        if error.fault != Fault::Local {
            self.unattributed.on_peer_failed(self.now);
        }
        // Keeps the peer while its connections go.
        self.peers[peer].connections += 1;
        let waiting = self.peers[peer].outbox.len();
        self.peers[peer].consume(waiting);
        for id in ids {
            let connection = &mut self.connections[id.0];
            connection.ending.peer_gone = true;
            // If the fault is ours the peer may still hear of it, and must not be left waiting.
            connection.ending.said |= error.fault != Fault::Local;
            match connection.role {
                // A sender whose sends are done is free to leave, and many exit without closing.
                // What one that has said so has written may wait on a rail that has not been read.
                // If it does not, a later probe brings us here again.
                Role::Receiver(_) if error.fault != Fault::Local => {
                    let until = *connection.ending.grace.get_or_insert(self.now + WATCH_INTERVAL);
                    if !connection.peer_is_done() || self.now >= until {
                        connection.ending.loss = Some(error.clone());
                    }
                }
                // So is a receiver that has said farewell.
                Role::Sender(_) if connection.ending.heard.is_some() => {}
                _ => _ = connection.failure.get_or_insert_with(|| error.clone().into()),
            }
            self.settle(nic, id);
        }
        self.peers[peer].connections -= 1;
    }

    #[inline(always)]
    pub(super) fn forget_peer_if_unused(&mut self, nic: &mut impl Nic, id: PeerId) {
        if self.peers[id].is_unused() {
            self.forget_peer(nic, id);
        }
    }

    #[cold]
    #[inline(never)]
    fn forget_peer(&mut self, nic: &mut impl Nic, id: PeerId) {
        let peer = self.peers.remove(id);
        self.peer_ids.remove(&peer.paths.endpoint);
        self.forgotten.count(&peer.paths.report());
        peer.paths.forget(nic);
    }

    /// Stops waiting for peers that have had their time.
    pub(super) fn expire(&mut self, nic: &mut impl Nic) {
        while let Some(&(deadline, link)) = self.closing.front()
            && deadline <= self.now
        {
            self.closing.pop_front();
            if let Some(id) = self.resolve(link) {
                self.connections[id.0].ending.peer_gone = true;
                self.settle(nic, id);
            }
        }
        for &id in &self.loaded_peers {
            let peer = &mut self.peers[id];
            if peer.connections > 0 {
                peer.give_up_at = None;
            } else if *peer.give_up_at.get_or_insert(self.now + FAREWELL_TIMEOUT) <= self.now {
                peer.consume(peer.outbox.len());
            }
        }
    }

    /// Follows every change to a connection, which it may forget if the application has let go.
    #[inline(always)]
    pub(super) fn settle(&mut self, nic: &mut impl Nic, id: ConnectionId) {
        if self.connections[id.0].is_ending() {
            self.wind_down(nic, id);
        }
    }

    #[cold]
    #[inline(never)]
    fn wind_down(&mut self, nic: &mut impl Nic, id: ConnectionId) {
        let connection = &mut self.connections[id.0];
        // A farewell that overtook the welcome waits for it, since that may give the better reason.
        let heard = connection.ending.heard.filter(|_| connection.remote.is_some());
        if let Some(failure) = heard.and_then(|(farewell, _)| Failure::of(farewell)) {
            connection.failure.get_or_insert(failure);
        }
        // No answer will come, and none is needed: either all has arrived, or nothing counts.
        if heard.is_some() || connection.failure.is_some() {
            for (_, job) in std::mem::take(&mut connection.doubts) {
                self.end_job(id, job);
            }
        }
        // A write that waits for a connection to a dead peer would keep its buffer for ever.
        if self.connections[id.0].failure.is_some() {
            for op in nic.recall(id) {
                if let Purpose::Job { job, .. } = op.purpose {
                    self.end_job(id, job);
                }
            }
        }
        let connection = &mut self.connections[id.0];
        let all_arrived = match &connection.role {
            Role::Sender(_) => heard.is_some() && connection.ops == 0,
            Role::Receiver(receiver) => heard.is_some_and(|(_, sent)| sent == receiver.messages),
        };
        self.withdraw_buffers(id, all_arrived);
        while let connection = &mut self.connections[id.0]
            && connection.failure.is_some()
            && let Some(task) = connection.tasks.pop_front()
        {
            self.end_job(id, task);
        }

        let connection = &mut self.connections[id.0];
        let due = connection.failure.is_some() || connection.ending.released || all_arrived;
        if let Some(to) = connection.remote.filter(|_| due && !connection.ending.said) {
            connection.ending.said = true;
            let (peer, farewell) = (connection.peer, connection.farewell(to));
            self.queue_frame(peer, &farewell);
        }

        let connection = &mut self.connections[id.0];
        let exposed = connection.role.receiver().is_some_and(|receiver| receiver.exposed > 0);
        let parted = heard.is_some() || connection.ending.peer_gone;
        if connection.ending.released && parted && connection.ops == 0 && !exposed {
            self.forget(nic, id);
        }
        self.feed_starved(nic);
    }

    /// Gives up the empty buffers that nothing can fill: all once the last message has arrived, and
    /// after a failure those that the sender does not know of.
    fn withdraw_buffers(&mut self, id: ConnectionId, all_arrived: bool) {
        for place in 0.. {
            let connection = &mut self.connections[id.0];
            let Some(&slot) =
                connection.role.receiver().and_then(|receiver| receiver.window.get(place))
            else {
                break;
            };
            let awaited = matches!(self.slots[slot].fill, Fill::Empty | Fill::Striped { .. });
            if let Some(loss) = connection.ending.loss.as_ref().filter(|_| awaited && !all_arrived)
            {
                connection.failure.get_or_insert_with(|| loss.clone().into());
            }
            let unknown = connection.failure.is_some() && !self.slots[slot].exposed;
            if self.slots[slot].is_empty() && (all_arrived || unknown) {
                connection.failure.get_or_insert(Failure::PeerClosed);
                self.finish_slot(id, slot, 0);
            }
        }
    }

    fn forget(&mut self, nic: &mut impl Nic, id: ConnectionId) {
        let connection = self.connections.remove(id.0);
        if let Role::Receiver(receiver) = connection.role {
            self.spare_credits += usize::from(receiver.credits);
            for stashed in receiver.early.iter().chain(&receiver.unmatched) {
                self.free_bounce(stashed.bounce);
            }
            for slot in receiver.window {
                self.slots.remove(slot);
            }
            if receiver.starved {
                self.starved.retain(|&other| other != id);
            }
        }
        self.peers[connection.peer].connections -= 1;
        self.forget_peer_if_unused(nic, connection.peer);
    }
}
