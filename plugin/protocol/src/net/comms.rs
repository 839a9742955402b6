//! The comms of an endpoint: finding the one that a frame is for, and forgetting those that have ended.

use std::collections::BTreeSet;
use std::time::Duration;

use slab::Slab;

use super::budget::Budget;
use super::comm::{Base, Comm, CommId, Communicator, RecvId, SendId};
use super::receive::RecvComm;
use super::send::SendComm;
use crate::failure::Failure;
use crate::limits::MAX_CONNECTIONS;
use crate::nic::Host;
use crate::transport::{Connection, PeerId, Transport};
use crate::wire::Link;

/// How long a comm that the application has closed waits for its peer's `Close`.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long its index stays out of use if a completion that names it may still come.
const QUARANTINE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Comms {
    pub sends: Slab<SendComm>,
    pub receives: Slab<RecvComm>,
    pub budget: Budget,
    by_peer: BTreeSet<(PeerId, CommId)>,
}

impl Comms {
    pub fn new(budget: Budget) -> Self {
        Self { sends: Slab::new(), receives: Slab::new(), budget, by_peer: BTreeSet::new() }
    }

    pub fn check_room(&self) -> Result<(), Failure> {
        let has_room = self.by_peer.len() < MAX_CONNECTIONS;
        has_room.then_some(()).ok_or(Failure::TooManyConnections(MAX_CONNECTIONS))
    }

    pub fn add_send(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Host,
        owner: Communicator,
        peer: PeerId,
    ) -> SendId {
        let id = SendId(self.sends.vacant_key());
        let connection = self.connect(transport, nic, CommId::Send(id), peer, None);
        self.sends.insert(SendComm::new(Base::new(connection, owner, transport.now)));
        id
    }

    /// Adds a receive comm for the send comm `remote` of a `peer` that has been introduced.
    pub fn add_receive(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Host,
        (owner, checksums): (Communicator, bool),
        peer: PeerId,
        remote: Link,
    ) -> RecvId {
        let id = RecvId(self.receives.vacant_key());
        let connection = self.connect(transport, nic, CommId::Recv(id), peer, Some(remote));
        self.receives.insert(RecvComm::new(
            Base::new(connection, owner, transport.now),
            transport,
            checksums,
        ));
        id
    }

    fn connect(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Host,
        id: CommId,
        peer: PeerId,
        remote: Option<Link>,
    ) -> Connection {
        self.by_peer.insert((peer, id));
        Connection::new(transport, peer, Link::new(id.link_index(), nic.random() as u32), remote)
    }

    pub fn get(&self, id: CommId) -> Option<&dyn Comm> {
        match id {
            CommId::Send(SendId(index)) => self.sends.get(index).map(|comm| comm as _),
            CommId::Recv(RecvId(index)) => self.receives.get(index).map(|comm| comm as _),
        }
    }

    /// The comm that a frame for `link` is meant for.
    pub fn resolve(&self, link: Link) -> Option<CommId> {
        let id = CommId::at_link_index(link.index());
        (self.get(id)?.base().connection.link == link).then_some(id)
    }

    /// All comms are [`Self::at`] an index below this.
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

    /// Has `change` work on a comm, and then does all that follows from that.
    pub fn update<T>(
        &mut self,
        transport: &mut Transport,
        id: CommId,
        change: impl FnOnce(&mut dyn Comm, &mut Transport) -> T,
    ) -> T {
        let comm: &mut dyn Comm = match id {
            CommId::Send(SendId(index)) => &mut self.sends[index],
            CommId::Recv(RecvId(index)) => &mut self.receives[index],
        };
        let outcome = change(comm, transport);
        comm.settle(transport, &mut self.budget);
        self.forget_if_ended(transport, id);
        outcome
    }

    pub fn fail(&mut self, transport: &mut Transport, id: CommId, failure: Failure) {
        self.update(transport, id, |comm, _| _ = comm.base_mut().failure.get_or_insert(failure));
    }

    /// The application lets go of a comm. If it has unfinished requests, that is an abort.
    pub fn release(&mut self, transport: &mut Transport, id: CommId) {
        self.update(transport, id, |comm, transport| {
            if comm.has_unfinished_requests(transport) {
                comm.base_mut().failure.get_or_insert(Failure::Aborted);
            }
            comm.base_mut().released_at = Some(transport.now);
        });
    }

    /// Fails a comm that the application has never been given, and lets go of it.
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
            CommId::Recv(RecvId(index)) if self.receives[index].may_get_late_completions() => {
                QUARANTINE
            }
            _ => Duration::ZERO,
        };
        if transport.now < *released_at + wait || comm.is_using(None) {
            return;
        }
        connection.release(transport);
        self.by_peer.remove(&(connection.peer, id));
        match id {
            CommId::Send(SendId(index)) => drop(self.sends.remove(index)),
            CommId::Recv(RecvId(index)) => self.receives.remove(index).release(&mut self.budget),
        }
    }
}
