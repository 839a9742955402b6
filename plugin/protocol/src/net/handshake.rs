//! Listening, connecting and accepting: one hello, answered by a welcome or a refusal.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use slab::Slab;

use super::comm::{CommId, Communicator, RecvId, SendId};
use super::comms::Comms;
use crate::failure::Failure;
use crate::limits::MAX_CONNECTIONS;
use crate::nic::{Host, Nic};
use crate::transport::{Mark, PeerId, State, Transport};
use crate::wire::{Control, Handle, Introduction, Link};

/// The most connections that wait at one listener to be accepted.
const BACKLOG: usize = 1024;

/// A listener of an endpoint, until `close_listener`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenerId(usize);

/// It welcomes each hello that reaches it, whether or not `accept` has been called.
#[derive(Debug)]
struct Listener {
    link: Link,
    owner: Communicator,
    has_been_asked: bool,
    /// The senders that it has answered, whose hellos may come again.
    callers: BTreeSet<(u64, Link)>,
    /// What `accept` will give.
    backlog: VecDeque<Result<Welcomed, Failure>>,
}

#[derive(Clone, Copy, Debug)]
struct Welcomed {
    comm: RecvId,
    welcome: Mark,
}

/// A hello, with the listener that it is for.
pub struct Hello<'a> {
    pub listener: Link,
    pub from: Link,
    pub lane: u8,
    pub sender: &'a Introduction,
}

#[derive(Debug, Default)]
pub struct Handshakes {
    listeners: Slab<Listener>,
    /// The connects under way, by the endpoint and the listener that they ask for.
    dials: BTreeMap<(u64, Link), SendId>,
}

impl Handshakes {
    pub fn listen(
        &mut self,
        transport: &Transport,
        nic: &mut impl Host,
        owner: Communicator,
    ) -> Result<(ListenerId, Handle), Failure> {
        if self.listeners.len() >= MAX_CONNECTIONS {
            return Err(Failure::TooManyConnections(MAX_CONNECTIONS));
        }
        let link = Link::new(self.listeners.vacant_key(), nic.random() as u32);
        let (has_been_asked, callers, backlog) = Default::default();
        let id = self.listeners.insert(Listener { link, owner, has_been_asked, callers, backlog });
        let (fabric, contact) = (transport.config.fabric, transport.config.introduction.contact());
        Ok((ListenerId(id), Handle { fabric, contact, listener: link }))
    }

    /// Closes a listener, with the connections that it has not given to `accept`.
    pub fn close_listener(&mut self, transport: &mut Transport, comms: &mut Comms, id: ListenerId) {
        for welcomed in self.listeners.remove(id.0).backlog.into_iter().flatten() {
            comms.discard(transport, CommId::Recv(welcomed.comm));
        }
    }

    /// Closes a communicator's listeners, and forgets its connects.
    pub fn evict(&mut self, transport: &mut Transport, comms: &mut Comms, owner: Communicator) {
        self.dials.retain(|_, id| comms.sends[id.0].base.communicator != owner);
        let theirs = self.listeners.iter().filter(|(_, listener)| listener.owner == owner);
        for id in theirs.map(|(index, _)| ListenerId(index)).collect::<Vec<_>>() {
            self.close_listener(transport, comms, id);
        }
    }

    /// Queues a hello to `handle`, unless a connect to it is under way. Returns whether it has.
    pub fn dial(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        comms: &mut Comms,
        owner: Communicator,
        handle: &Handle,
    ) -> Result<bool, Failure> {
        let (endpoint, listener) = (handle.contact.endpoint, handle.listener);
        if self.dials.contains_key(&(endpoint, listener)) {
            return Ok(false);
        }
        if handle.fabric != transport.config.fabric {
            return Err(Failure::OtherFabric);
        }
        comms.check_room()?;
        let peer = transport.peer_at(nic, handle.contact.clone());
        let comm = comms.add_send(transport, nic, owner, peer);
        let (from, sender) = (
            comms.sends[comm.0].base.connection.link,
            transport.config.introduction.clone().into(),
        );
        let hello = Control::Hello { endpoint, from, lane: lane_for(peer), sender };
        transport.queue(peer, |out| hello.encode(listener, out));
        self.dials.insert((endpoint, listener), comm);
        Ok(true)
    }

    /// The outcome of the connect to `handle`, once there is one.
    pub fn finish_dial(
        &mut self,
        transport: &mut Transport,
        comms: &mut Comms,
        handle: &Handle,
    ) -> Option<Result<SendId, Failure>> {
        let key = (handle.contact.endpoint, handle.listener);
        let comm = *self.dials.get(&key)?;
        let is_welcomed =
            !matches!(comms.sends[comm.0].base.connection.state(), State::Connecting { .. });
        let outcome = conclude(transport, comms, CommId::Send(comm), is_welcomed)?;
        self.dials.remove(&key);
        Some(outcome.map(|()| comm))
    }

    /// Gives up the connect to `handle`, if one is under way.
    pub fn hang_up(&mut self, transport: &mut Transport, comms: &mut Comms, handle: &Handle) {
        if let Some(comm) = self.dials.remove(&(handle.contact.endpoint, handle.listener)) {
            comms.discard(transport, CommId::Send(comm));
        }
    }

    /// Returns whether `accept` had been called on this listener before.
    pub fn note_accept(&mut self, id: ListenerId) -> bool {
        std::mem::replace(&mut self.listeners[id.0].has_been_asked, true)
    }

    /// The first connection whose sender is sure to learn of it with no more calls, or that has failed.
    pub fn accept(
        &mut self,
        transport: &mut Transport,
        comms: &mut Comms,
        id: ListenerId,
    ) -> Option<Result<RecvId, Failure>> {
        let backlog = &mut self.listeners[id.0].backlog;
        let (place, outcome) =
            backlog.iter().enumerate().find_map(|(place, entry)| match *entry {
                Ok(Welcomed { comm, welcome }) => {
                    let connection = &comms.receives[comm.0].base.connection;
                    let is_known = connection.is_delivered(transport, welcome)
                        || connection.peer_close().is_some();
                    Some((
                        place,
                        conclude(transport, comms, CommId::Recv(comm), is_known)?.map(|()| comm),
                    ))
                }
                Err(ref failure) => Some((place, Err(failure.clone()))),
            })?;
        backlog.remove(place);
        Some(outcome)
    }

    /// Returns false if it has ignored or refused the hello.
    pub fn on_hello(
        &mut self,
        transport: &mut Transport,
        nic: &mut impl Nic,
        comms: &mut Comms,
        checksums: bool,
        hello: &Hello<'_>,
    ) -> bool {
        let &Hello { listener, from, sender, .. } = hello;
        let listener = self.listeners.get_mut(listener.index()).filter(|it| it.link == listener);
        if listener.as_ref().is_some_and(|it| it.callers.contains(&(sender.endpoint, from))) {
            return false;
        }
        let peer = transport.peer_at(nic, sender.contact());
        let Some(listener) = listener.filter(|it| it.backlog.len() < BACKLOG) else {
            // It may be a repeat of a hello that was welcomed. A refusal could overtake that welcome.
            let is_repeat =
                |id| comms.get(id).is_some_and(|it| it.base().connection.remote() == from);
            if !comms.of_peer(peer).any(is_repeat) {
                transport.reply(peer, from, &Control::Refuse);
            }
            return false;
        };
        listener.callers.insert((sender.endpoint, from));
        listener.backlog.push_back(welcome(
            transport,
            nic,
            comms,
            (listener.owner, checksums),
            peer,
            hello,
        ));
        true
    }
}

/// The lane by which `peer` is asked to send its packets, so that all peers' are spread over the rails.
fn lane_for(peer: PeerId) -> u8 {
    peer as u8
}

fn welcome(
    transport: &mut Transport,
    nic: &mut impl Nic,
    comms: &mut Comms,
    options: (Communicator, bool),
    peer: PeerId,
    &Hello { from: to, lane, sender, .. }: &Hello<'_>,
) -> Result<Welcomed, Failure> {
    let us = transport.config.introduction.clone();
    transport.introduce(peer, sender, lane.into());
    if us.settings != sender.settings {
        transport.reply(peer, to, &Control::Disagree { settings: &us.settings });
        return Err(Failure::disagreement(&us.settings, &sender.settings));
    }
    let opened =
        comms.check_room().and_then(|()| Ok(transport.open_for_writes(nic, peer, sender)?));
    opened.inspect_err(|_| transport.reply(peer, to, &Control::Refuse))?;

    let id = comms.add_receive(transport, nic, options, peer, to);
    let (comm, budget) = (&mut comms.receives[id.0], &mut comms.budget);
    let credits = if budget.has_plenty_of_credits() { comm.eager.top_up(budget) } else { 0 };
    let from = comm.base.connection.link;
    let frame = Control::Welcome { from, lane: lane_for(peer), credits, receiver: us.into() };
    Ok(Welcomed { comm: id, welcome: comm.base.connection.queue(transport, &frame) })
}

/// Whether a new comm is handed over or has failed, in which case it is closed. `None` is neither.
fn conclude(
    transport: &mut Transport,
    comms: &mut Comms,
    id: CommId,
    is_ready: bool,
) -> Option<Result<(), Failure>> {
    let (base, timeout) = (comms.get(id)?.base(), transport.config.connect_timeout);
    let failure = match (&base.failure, base.connection.state()) {
        (Some(failure), _) => failure.clone(),
        _ if is_ready => return Some(Ok(())),
        (None, State::Lost(error)) => error.clone().into(),
        _ if transport.now >= base.opened_at + timeout => Failure::TimedOut(timeout),
        _ => {
            base.connection.on_wait(transport);
            return None;
        }
    };
    comms.discard(transport, id);
    Some(Err(failure))
}
