//! The processes that one `srun`, `mpirun` or `torchrun` started, and how they talk.
//!
//! Rank 0 leads, and has a [`Link`] to each other rank, over TCP or through a shared folder. Every
//! rank makes the same calls in the same order. A rank that never arrives, dies or falls silent
//! becomes a [`Loss`], and the others go on without it. Only the loss of rank 0 is an error.
//!
//! A message from another rank is limited in size, but its text may hold any characters.

mod folder;
mod link;
mod loss;
mod meeting;
pub mod nodelist;
mod options;
mod peer;
mod place;
mod tcp;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::link::{Link, Message};
pub use self::loss::{LeaderLost, Loss};
pub use self::options::Options;
use self::peer::Peer;
pub use self::place::Place;
pub use self::tcp::dial;

/// This rank's part in a job. Dropping it waits until what it has sent is delivered.
pub struct Cluster {
    pub place: Place,
    /// How long rank 0 waits for the other ranks in one call. They wait twice as long for rank 0.
    pub patience: Duration,
    /// On rank 0, these are the ranks from 1 up. On any other rank, there is only rank 0.
    peers: Vec<Peer>,
}

impl Cluster {
    /// Waits up to `patience` for the other ranks of the subcommand `purpose`.
    pub fn meet(
        place: Place,
        options: &Options,
        purpose: &str,
        patience: Duration,
    ) -> Result<Self> {
        let peers = meeting::meet(&place, options, purpose, patience)?;
        Ok(Self { place, patience, peers })
    }

    pub fn is_leader(&self) -> bool {
        self.place.rank == 0
    }

    /// The name of the host of `rank`. Rank 0 knows it for every rank that arrived, and under
    /// `srun` for the absent ones too.
    pub fn host(&self, rank: usize) -> Option<&str> {
        if rank == self.place.rank {
            return Some(&self.place.host);
        }
        let index = if self.is_leader() { Some(rank - 1) } else { (rank == 0).then_some(0) };
        self.peers.get(index?)?.host.as_deref()
    }

    /// Gives rank 0 the value of each rank, or why there is none. The others get `None` at once.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        value: T,
    ) -> Result<Option<Vec<Result<T, Loss>>>> {
        if !self.is_leader() {
            self.peers[0].send(&Message::of(&value)?);
            return Ok(None);
        }
        let (since, patience) = (Instant::now(), self.patience);
        let others = self.peers.iter_mut().map(|peer| peer.receive(since, patience));
        Ok(Some([Ok(value)].into_iter().chain(others).collect()))
    }

    /// Gives every rank the value of rank 0. The others pass `None`.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&mut self, value: Option<T>) -> Result<T> {
        let Some(value) = value.filter(|_| self.is_leader()) else {
            return self.hear_leader();
        };
        let message = Message::of(&value)?;
        self.peers.iter().for_each(|peer| peer.send(&message));
        Ok(value)
    }

    /// Gives each rank one of the `values` of rank 0, by its index. The other ranks pass `None`.
    pub fn scatter<T: Serialize + DeserializeOwned>(
        &mut self,
        values: Option<Vec<T>>,
    ) -> Result<T> {
        let Some(mut values) = values.filter(|_| self.is_leader()) else {
            return self.hear_leader();
        };
        assert_eq!(values.len(), self.place.size, "there is one value for each rank");
        for (peer, value) in self.peers.iter().zip(&values[1..]) {
            peer.send(&Message::of(value)?);
        }
        Ok(values.swap_remove(0))
    }

    fn hear_leader<T: DeserializeOwned>(&mut self) -> Result<T> {
        assert!(!self.is_leader(), "rank 0 gives the value");
        let leader = &mut self.peers[0];
        let value = leader.receive(Instant::now(), 2 * self.patience);
        Ok(value.map_err(|loss| LeaderLost { host: leader.host.clone(), loss })?)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        Link::close_all(self.peers.drain(..).filter_map(|peer| peer.link.ok()).collect());
    }
}
