//! The peers of an endpoint: how long each is remembered, and whose turn it is to post.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::config::Config;
use super::peer::Peer;
use crate::nic::Nic;
use crate::wire::Contact;

/// Peers are numbered from 0 in the order in which they are met. A forgotten one's number is reused.
pub type PeerId = usize;

#[derive(Debug)]
struct Entry {
    peer: Peer,
    /// The connections that lead to it, and a report of its loss that has yet to be made.
    holders: usize,
    is_ready: bool,
}

#[derive(Debug, Default)]
pub struct Peers {
    entries: Slab<Entry>,
    /// Those that are not lost, by their identities.
    by_endpoint: BTreeMap<u64, PeerId>,
    /// Those that may have something to post.
    ready: VecDeque<PeerId>,
}

impl Peers {
    /// Adds a peer, even if there is one with its identity.
    pub fn add(&mut self, config: &Config, contact: Contact) -> PeerId {
        self.by_endpoint.insert(contact.endpoint, self.entries.vacant_key());
        self.ready.reserve(self.entries.len() + 1 - self.ready.len());
        self.entries.insert(Entry { peer: Peer::new(config, contact), holders: 0, is_ready: false })
    }

    pub fn find(&self, endpoint: u64) -> Option<PeerId> {
        self.by_endpoint.get(&endpoint).copied()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.entries.get(id).map(|entry| &entry.peer)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.entries.iter().map(|(_, entry)| &entry.peer)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// More than any peer's number.
    pub fn id_limit(&self) -> usize {
        self.entries.capacity()
    }

    pub fn hold(&mut self, id: PeerId) {
        self.entries[id].holders += 1;
    }

    /// Undoes one [`Self::hold`]. The peer is forgotten at its next turn, if it is then unused.
    pub fn release(&mut self, id: PeerId) {
        self.entries[id].holders -= 1;
        self.make_ready(id);
    }

    /// Keeps [`Self::find`] from giving a peer that is lost.
    pub fn unlist(&mut self, id: PeerId) {
        if self.find(self[id].endpoint) == Some(id) {
            self.by_endpoint.remove(&self.entries[id].peer.endpoint);
        }
    }

    #[inline(always)]
    pub fn make_ready(&mut self, id: PeerId) -> &mut Peer {
        let entry = &mut self.entries[id];
        if !std::mem::replace(&mut entry.is_ready, true) {
            self.ready.push_back(id);
        }
        &mut entry.peer
    }

    /// One of its operations has ended, which may let it post more, or be forgotten.
    #[inline(always)]
    pub fn on_completion(&mut self, id: PeerId) {
        if self.entries[id].holders == 0 || self[id].has_work() {
            self.make_ready(id);
        }
    }

    pub fn ready_len(&self) -> usize {
        self.ready.len()
    }

    pub fn next_ready(&mut self) -> Option<PeerId> {
        self.ready.pop_front().inspect(|&id| self.entries[id].is_ready = false)
    }

    #[inline(always)]
    pub fn forget_if_unused(&mut self, nic: &mut impl Nic, id: PeerId) {
        let Entry { peer, holders, is_ready } = &self.entries[id];
        if *holders == 0 && !is_ready && peer.lanes.is_idle() && peer.is_silent() {
            self.forget(nic, id);
        }
    }

    #[cold]
    fn forget(&mut self, nic: &mut impl Nic, id: PeerId) {
        self.unlist(id);
        let Peer { endpoint, lanes, .. } = self.entries.remove(id).peer;
        nic.end_keepalive(endpoint);
        lanes.close(nic);
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    fn index(&self, id: PeerId) -> &Peer {
        &self.entries[id].peer
    }
}

impl IndexMut<PeerId> for Peers {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.entries[id].peer
    }
}
