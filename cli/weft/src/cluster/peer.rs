//! What one rank knows of another.

use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::link::{Link, Message};
use super::loss::Loss;

/// Another rank.
pub struct Peer {
    pub host: Option<String>,
    pub link: Result<Link, Loss>,
}

impl Peer {
    /// Waits for the rank's next message. A rank that does not answer in time is lost for good,
    /// since its late answer could be taken for the answer to a later call.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        since: Instant,
        patience: Duration,
    ) -> Result<T, Loss> {
        let link = self.link.as_ref().map_err(Loss::clone)?;
        link.receive(since, patience).inspect_err(|loss| self.link = Err(loss.clone()))
    }

    pub fn send(&self, message: &Message) {
        // The next receive tells what became of a rank that is gone.
        if let Ok(link) = &self.link {
            link.send(message);
        }
    }
}
