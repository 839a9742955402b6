//! The comms of an endpoint: finding the one that a frame is for, and forgetting those that have ended.

use std::collections::BTreeSet;
use std::time::Duration;

use slab::Slab;

use super::comm::{Base, Comm, CommId, Communicator, Options, RecvId, SendId};
use super::receive::RecvComm;
use super::send::SendComm;
use crate::failure::{Failure, Result};
use crate::limits::MAX_CONNECTIONS;
use crate::nic::Nic;
use crate::transport::{Io, PeerId, Transport};
use crate::wire::Link;

/// How long a comm that the application has closed waits for its peer's `Close`.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a closed receive comm's index stays out of use, if a late completion may name it.
const QUARANTINE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Comms {
    pub sends: Slab<SendComm>,
    pub receives: Slab<RecvComm>,

    by_peer: BTreeSet<(PeerId, CommId)>,
    pub options: Options,
}

impl Comms {
    pub fn check_room(&self) -> Result {
        let has_room = self.by_peer.len() < MAX_CONNECTIONS;
        has_room.then_some(()).ok_or(Failure::TooManyConnections(MAX_CONNECTIONS))
    }

    pub fn add_send(&mut self, io: &mut Io<impl Nic>, owner: Communicator, peer: PeerId) -> SendId {
        let id = SendId(self.sends.vacant_key());
        self.by_peer.insert((peer, CommId::Send(id)));
        let base = Base::new(io, CommId::Send(id), owner, peer, None);
        self.sends.insert(SendComm::new(base, self.options));
        id
    }

    /// Adds a receive comm for the send comm `remote` of a `peer` that has been introduced.
    pub fn add_receive(
        &mut self,
        io: &mut Io<impl Nic>,
        owner: Communicator,
        peer: PeerId,
        remote: Link,
    ) -> RecvId {
        let id = RecvId(self.receives.vacant_key());
        self.by_peer.insert((peer, CommId::Recv(id)));
        let base = Base::new(io, CommId::Recv(id), owner, peer, Some(remote));
        self.receives.insert(RecvComm::new(base, io.transport, self.options.checksums));
        id
    }

    pub fn get(&self, id: CommId) -> Option<&dyn Comm> {
        match id {
            CommId::Send(SendId(index)) => self.sends.get(index).map(|comm| comm as _),
            CommId::Recv(RecvId(index)) => self.receives.get(index).map(|comm| comm as _),
        }
    }

    /// A caller that changes the comm must then call [`Self::update`].
    pub fn get_mut(&mut self, id: CommId) -> &mut dyn Comm {
        match id {
            CommId::Send(SendId(index)) => &mut self.sends[index],
            CommId::Recv(RecvId(index)) => &mut self.receives[index],
        }
    }

    /// The comm that a frame for `link` is meant for.
    pub fn resolve(&self, link: Link) -> Option<CommId> {
        let id = CommId::at_link_index(link.index());
        (self.get(id)?.base().connection.link == link).then_some(id)
    }

    /// An exclusive upper bound on the indices of [`Self::at`].
    pub fn index_limit(&self) -> usize {
        2 * self.sends.capacity().max(self.receives.capacity())
    }

    pub fn at(&self, index: usize) -> Option<(CommId, &dyn Comm)> {
        let id = match index % 2 {
            0 => CommId::Send(SendId(index / 2)),
            _ => CommId::Recv(RecvId(index / 2)),
        };
        Some((id, self.get(id)?))
    }

    pub fn iter(&self) -> impl Iterator<Item = (CommId, &dyn Comm)> {
        (0..self.index_limit()).filter_map(|index| self.at(index))
    }

    pub fn of_peer(&self, peer: PeerId) -> impl Iterator<Item = CommId> {
        let first = |peer| (peer, CommId::Send(SendId(0)));
        self.by_peer.range(first(peer)..first(peer + 1)).map(|&(_, id)| id)
    }

    /// Applies `change` to a comm, settles the comm, and forgets it if it has ended.
    pub fn update<T>(
        &mut self,
        transport: &mut Transport,
        id: CommId,
        change: impl FnOnce(&mut dyn Comm, &mut Transport) -> T,
    ) -> T {
        let comm = self.get_mut(id);
        let outcome = change(comm, transport);
        comm.settle(transport);
        self.forget_if_ended(transport, id);
        outcome
    }

    pub fn fail(&mut self, transport: &mut Transport, id: CommId, failure: Failure) {
        self.update(transport, id, |comm, _| _ = comm.base_mut().failure.get_or_insert(failure));
    }

    /// The application closes a comm. If the comm has unfinished requests, that is an abort.
    pub fn release(&mut self, transport: &mut Transport, id: CommId) {
        self.update(transport, id, |comm, transport| {
            if comm.has_unfinished_requests(transport) {
                comm.base_mut().failure.get_or_insert(Failure::Aborted);
            }
            comm.base_mut().released_at = Some(transport.now);
        });
    }

    /// Aborts and releases a comm that the application will not close itself.
    pub fn discard(&mut self, transport: &mut Transport, id: CommId) {
        self.fail(transport, id, Failure::Aborted);
        self.release(transport, id);
    }

    #[cold]
    pub fn forget_if_ended(&mut self, transport: &mut Transport, id: CommId) {
        let Some(comm) = self.get(id) else { return };
        let Base { connection, released_at: Some(released_at), .. } = comm.base() else { return };
        let wait = match id {
            _ if !connection.has_ended() => CLOSE_TIMEOUT,
            CommId::Recv(id) if self.receives[id.0].may_get_late_completions() => QUARANTINE,
            _ => Duration::ZERO,
        };
        if transport.now < *released_at + wait || comm.is_using(None) {
            return;
        }
        connection.release(transport);
        self.by_peer.remove(&(connection.peer, id));
        match id {
            CommId::Send(SendId(index)) => drop(self.sends.remove(index)),
            CommId::Recv(RecvId(index)) => {
                self.receives.remove(index).release(&mut transport.budget)
            }
        }
    }
}
