//! Listening, connecting and accepting: one hello, answered by a welcome or a refusal.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use slab::Slab;

use super::comm::{CommId, Communicator, RecvId, SendId};
use super::comms::Comms;
use crate::failure::{Failure, Result};
use crate::limits::MAX_CONNECTIONS;
use crate::nic::Nic;
use crate::transport::{Io, Mark, PeerId, State, Transport};
use crate::wire::{Control, Handle, Introduction, Link};

/// The most connections that wait at one listener to be accepted.
const BACKLOG: usize = 1024;

/// A listener of an endpoint, until `close_listener`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenerId(usize);

/// A listener welcomes each hello that reaches it, whether or not `accept` has been called.
#[derive(Debug)]
struct Listener {
    link: Link,
    owner: Communicator,
    has_been_asked: bool,
    /// The senders that it has answered, whose hellos may come again.
    callers: BTreeSet<(u64, Link)>,
    /// What `accept` will give.
    backlog: VecDeque<Result<Welcomed>>,
}

#[derive(Clone, Copy, Debug)]
struct Welcomed {
    comm: RecvId,
    welcome: Mark,
}

#[derive(Debug, Default)]
pub struct Handshakes {
    listeners: Slab<Listener>,
    /// The connects under way.
    dials: BTreeMap<(Communicator, u64, Link), SendId>,
}

/// A communicator, and the handle of the listener that it connects to.
pub type Dial<'a> = (Communicator, &'a Handle);

fn key((owner, handle): Dial) -> (Communicator, u64, Link) {
    (owner, handle.contact.endpoint, handle.listener)
}

impl Handshakes {
    /// Opens a listener, which only those who know its `secret` can reach.
    pub fn listen(&mut self, owner: Communicator, secret: u32) -> Result<(ListenerId, Link)> {
        if self.listeners.len() >= MAX_CONNECTIONS {
            return Err(Failure::TooManyConnections(MAX_CONNECTIONS));
        }
        let link = Link::new(self.listeners.vacant_key(), secret);
        let (has_been_asked, callers, backlog) = Default::default();
        let id = self.listeners.insert(Listener { link, owner, has_been_asked, callers, backlog });
        Ok((ListenerId(id), link))
    }

    /// Closes a listener, with the connections that it has not given to `accept`.
    pub fn close_listener(&mut self, transport: &mut Transport, comms: &mut Comms, id: ListenerId) {
        for welcomed in self.listeners.remove(id.0).backlog.into_iter().flatten() {
            comms.discard(transport, CommId::Recv(welcomed.comm));
        }
    }

    /// Closes a communicator's listeners, and forgets its connects.
    pub fn evict(&mut self, transport: &mut Transport, comms: &mut Comms, owner: Communicator) {
        self.dials.retain(|key, _| key.0 != owner);
        let theirs = self.listeners.iter().filter(|(_, listener)| listener.owner == owner);
        for id in theirs.map(|(index, _)| ListenerId(index)).collect::<Vec<_>>() {
            self.close_listener(transport, comms, id);
        }
    }

    /// Queues a hello, unless that connect is under way. Returns whether it queued one.
    pub fn dial(&mut self, io: &mut Io<impl Nic>, comms: &mut Comms, dial: Dial) -> Result<bool> {
        let ((owner, endpoint, listener), handle) = (key(dial), dial.1);
        if self.dials.contains_key(&key(dial)) {
            return Ok(false);
        }
        if handle.fabric != io.transport.config.fabric {
            return Err(Failure::OtherFabric);
        }
        comms.check_room()?;
        let peer = io.peer_at(handle.contact.clone());
        let comm = comms.add_send(io, owner, peer);
        let sender = io.transport.config.introduction.clone().into();
        let hello =
            Control::Hello { endpoint, from: comms.sends[comm.0].base.connection.link, sender };
        io.transport.queue(peer, |out| hello.encode(listener, out));
        self.dials.insert(key(dial), comm);
        Ok(true)
    }

    /// The outcome of a connect, once there is one.
    pub fn finish_dial(
        &mut self,
        transport: &mut Transport,
        comms: &mut Comms,
        dial: Dial,
    ) -> Option<Result<SendId>> {
        let comm = *self.dials.get(&key(dial))?;
        let is_welcomed =
            !matches!(comms.sends[comm.0].base.connection.state(), State::Connecting(..));
        let outcome = conclude(transport, comms, CommId::Send(comm), is_welcomed)?;
        self.dials.remove(&key(dial));
        Some(outcome.map(|()| comm))
    }

    /// Gives up a connect, if it is under way.
    pub fn hang_up(&mut self, transport: &mut Transport, comms: &mut Comms, dial: Dial) {
        if let Some(comm) = self.dials.remove(&key(dial)) {
            comms.discard(transport, CommId::Send(comm));
        }
    }

    /// Returns whether `accept` had been called on this listener before.
    pub fn note_accept(&mut self, id: ListenerId) -> bool {
        std::mem::replace(&mut self.listeners[id.0].has_been_asked, true)
    }

    /// Takes the first connection whose welcome has been delivered, or that has failed.
    pub fn accept(
        &mut self,
        transport: &mut Transport,
        comms: &mut Comms,
        id: ListenerId,
    ) -> Option<Result<RecvId>> {
        let backlog = &mut self.listeners[id.0].backlog;
        let mut outcome_of = |entry: &Result<Welcomed>| match *entry {
            Ok(Welcomed { comm, welcome }) => {
                let connection = &comms.receives[comm.0].base.connection;
                let is_known = connection.is_delivered(transport, welcome)
                    || connection.peer_close().is_some();
                Some(conclude(transport, comms, CommId::Recv(comm), is_known)?.map(|()| comm))
            }
            Err(ref failure) => Some(Err(failure.clone())),
        };
        let (place, outcome) =
            (0..).zip(&*backlog).find_map(|(at, it)| Some((at, outcome_of(it)?)))?;
        backlog.remove(place);
        Some(outcome)
    }

    /// Returns false if it has ignored or refused the hello.
    pub fn on_hello(
        &mut self,
        io: &mut Io<impl Nic>,
        comms: &mut Comms,
        (to, from): (Link, Link),
        sender: &Introduction,
    ) -> bool {
        let listener = self.listeners.get_mut(to.index()).filter(|it| it.link == to);
        if listener.as_ref().is_some_and(|it| it.callers.contains(&(sender.endpoint, from))) {
            return false;
        }
        let peer = io.peer_at(sender.contact());
        let Some(listener) = listener.filter(|it| it.backlog.len() < BACKLOG) else {
            // The hello may repeat one that was welcomed, and a refusal could overtake that welcome.
            let is_repeat =
                |id| comms.get(id).is_some_and(|it| it.base().connection.remote() == from);
            if !comms.of_peer(peer).any(is_repeat) {
                io.transport.reply(peer, from, &Control::Refuse);
            }
            return false;
        };
        listener.callers.insert((sender.endpoint, from));
        listener.backlog.push_back(welcome(io, comms, listener.owner, (peer, from), sender));
        true
    }
}

fn welcome(
    io: &mut Io<impl Nic>,
    comms: &mut Comms,
    owner: Communicator,
    (peer, to): (PeerId, Link),
    sender: &Introduction,
) -> Result<Welcomed> {
    let us = io.transport.config.introduction.clone();
    if us.settings != sender.settings {
        io.transport.reply(peer, to, &Control::Disagree { settings: &us.settings });
        return Err(Failure::disagreement(&us.settings, &sender.settings));
    }
    let opened = comms.check_room().and_then(|()| Ok(io.connect(peer, sender)?));
    opened.inspect_err(|_| io.transport.reply(peer, to, &Control::Refuse))?;

    let id = comms.add_receive(io, owner, peer, to);
    let (comm, budget) = (&mut comms.receives[id.0], &mut io.transport.budget);
    let credits = if budget.has_plenty_of_credits() { comm.eager.top_up(budget) } else { 0 };
    let frame = Control::Welcome { from: comm.base.connection.link, credits, receiver: us.into() };
    Ok(Welcomed { comm: id, welcome: comm.base.connection.queue(io.transport, &frame) })
}

/// The outcome of a new comm's handshake, or `None` while it goes on. A failed comm is discarded.
fn conclude(
    transport: &mut Transport,
    comms: &mut Comms,
    id: CommId,
    is_ready: bool,
) -> Option<Result> {
    let (base, timeout) = (comms.get_mut(id).base_mut(), transport.config.connect_timeout);
    let failure = match (&base.failure, base.connection.state()) {
        (Some(failure), _) => failure.clone(),
        _ if is_ready => return Some(Ok(())),
        (None, State::Lost(error)) => error.clone().into(),
        _ if transport.now >= base.opened_at + timeout => Failure::TimedOut(timeout),
        _ => {
            base.connection.on_wait();
            return None;
        }
    };
    comms.discard(transport, id);
    Some(Err(failure))
}
