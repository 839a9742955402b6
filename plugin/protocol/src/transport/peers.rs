//! The peers of an endpoint: how long each is remembered, and whose turn it is to post.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};

use super::config::Config;
use super::peer::Peer;
use crate::nic::Nic;
use crate::table::Table;
use crate::wire::Contact;

/// Peers are numbered from 0 in the order in which they are met. A forgotten one's number is reused.
pub type PeerId = usize;

#[derive(Debug, Default)]
pub struct Peers {
    entries: Table<Peer>,
    len: usize,
    /// The peers that are not lost, by their identities.
    by_endpoint: BTreeMap<u64, PeerId>,
    /// The peers that may have something to post.
    ready: VecDeque<PeerId>,
}

impl Peers {
    /// Adds a peer, even if there is one with its identity.
    pub fn add(&mut self, config: &Config, contact: Contact) -> PeerId {
        let (id, entry) = self.entries.claim();
        self.by_endpoint.insert(contact.endpoint, id as PeerId);
        *entry = Peer::new(config, contact);
        self.len += 1;
        self.ready.reserve(self.len - self.ready.len());
        id as PeerId
    }

    pub fn find(&self, endpoint: u64) -> Option<PeerId> {
        self.by_endpoint.get(&endpoint).copied()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.entries.get(id as u32)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.entries.iter().map(|(_, peer)| peer)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// An exclusive upper bound on the peers' numbers.
    pub fn id_limit(&self) -> usize {
        self.entries.limit()
    }

    pub fn hold(&mut self, id: PeerId) {
        self[id].holders += 1;
    }

    /// Undoes one [`Self::hold`]. The peer is forgotten at its next turn, if it is then unused.
    pub fn release(&mut self, id: PeerId) {
        self.make_ready(id).holders -= 1;
    }

    /// Keeps [`Self::find`] from giving a peer that is lost.
    pub fn unlist(&mut self, id: PeerId) {
        let endpoint = self[id].endpoint;
        if self.find(endpoint) == Some(id) {
            self.by_endpoint.remove(&endpoint);
        }
    }

    #[inline]
    pub fn make_ready(&mut self, id: PeerId) -> &mut Peer {
        let peer = &mut self.entries[id as u32];
        if !peer.is_ready {
            peer.is_ready = true;
            self.ready.push_back(id);
        }
        peer
    }

    pub fn ready_len(&self) -> usize {
        self.ready.len()
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<PeerId> {
        self.ready.pop_front()
    }

    /// Ends a peer's turn. An unused peer is forgotten once it has nothing in flight.
    pub fn end_turn(&mut self, nic: &mut impl Nic, id: PeerId) {
        let peer = &mut self[id];
        peer.is_parked = peer.holders == 0 || peer.has_work();
        if peer.holders == 0 && !peer.is_ready && peer.lanes.is_idle() && peer.is_silent() {
            self.unlist(id);
            let Peer { endpoint, lanes, .. } = std::mem::take(&mut self[id]);
            self.entries.release(id as u32);
            self.len -= 1;
            nic.end_keepalive(endpoint);
            lanes.close(nic);
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    fn index(&self, id: PeerId) -> &Peer {
        &self.entries[id as u32]
    }
}

impl IndexMut<PeerId> for Peers {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.entries[id as u32]
    }
}
