//! What `weft status` and the log say of a communicator, beyond what its ports know.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::thread::{Pid, gettid};
use weft_status::{Communicator, CommunicatorId, Party, STALLED_AFTER};

use crate::background::Source;
use crate::error::Error;
use crate::fork;
use crate::network::Network;

pub(super) struct Record {
    pub id: Option<CommunicatorId>,
    /// Names the communicator in logs and errors.
    pub name: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    creation: Option<Creation>,
    /// When each listener that has had no connection yet was opened, oldest first.
    listeners: BTreeMap<u64, Instant>,
    listeners_opened: u64,
    last_opened: Option<Instant>,
    error: Option<(Error, Option<Party>)>,
}

/// The time between `init` and the meeting of all ranks.
struct Creation {
    thread: Pid,
    since: Instant,
    has_read_properties: bool,
}

/// Marks a listener as waiting for its first connection, until that comes or this is dropped.
pub(super) struct Listening(Arc<Record>, u64);

impl Record {
    /// The record of the communicator that NCCL has begun to create on this thread.
    pub fn announced(id: CommunicatorId) -> Arc<Self> {
        let creation =
            Some(Creation { thread: gettid(), since: Instant::now(), has_read_properties: false });
        let state = Mutex::new(State { creation, ..State::default() });
        Arc::new(Self { id: Some(id), name: format!("communicator {id}"), state })
    }

    /// The record of the communicator that this thread serves, whose id NCCL does not give.
    pub fn unannounced() -> Arc<Self> {
        let name = format!("the communicator of thread {}", gettid().as_raw_nonzero());
        Arc::new(Self { id: None, name, state: Mutex::default() })
    }

    pub fn publish(self: &Arc<Self>, network: &Network) -> Source {
        let record = Arc::clone(self);
        Source::new(network, move |_, snapshot| snapshot.communicators.push(record.read()))
    }

    /// NCCL has no call that says when the ranks have met. But the thread that called `init` reads a
    /// device's properties once before that, to check its version, and again after, for the topology.
    pub fn on_properties(&self) {
        let is_second = |it: &mut Creation| {
            it.thread == gettid() && std::mem::replace(&mut it.has_read_properties, true)
        };
        self.state.lock().creation.take_if(is_second);
    }

    /// The communicator has opened a listener, or has begun or accepted a connection.
    pub fn on_opened(&self) {
        let mut state = self.state.lock();
        (state.creation, state.last_opened) = (None, Some(Instant::now()));
    }

    pub fn on_listen(self: &Arc<Self>) -> Listening {
        self.on_opened();
        let mut state = self.state.lock();
        state.listeners_opened += 1;
        let number = state.listeners_opened;
        state.listeners.insert(number, Instant::now());
        Listening(Arc::clone(self), number)
    }

    /// Adds the communicator and the `place` to an error that goes back to NCCL. The first error is
    /// kept for `weft status`.
    #[cold]
    pub fn explain(&self, error: &Error, place: impl Display, peer: Option<Party>) -> Error {
        let error = error.at(place);
        if !fork::is_child() {
            let kept = &mut self.state.lock().error;
            // NCCL survives some errors that concern no peer, as in registering a user's buffer. So
            // an error that names a peer replaces one that does not.
            if kept.as_ref().is_none_or(|(_, kept)| kept.is_none() && peer.is_some()) {
                *kept = Some((error.clone(), peer));
            }
        }
        error.at(&self.name)
    }

    fn read(&self) -> Communicator {
        let state = self.state.lock();
        let age_ms = |since: Instant| since.elapsed().as_millis() as u64;
        let stalled =
            |since: Option<Instant>| since.filter(|it| it.elapsed() >= STALLED_AFTER).map(age_ms);
        // NCCL 2.28.3 calls `init` even where NCCL_NET names another network, and then nothing more.
        let creation = state.creation.as_ref().filter(|creation| creation.has_read_properties);
        Communicator {
            id: self.id,
            creating_ms: stalled(creation.map(|creation| creation.since)),
            listening_ms: stalled(state.listeners.values().next().copied()),
            last_opened_ms: state.last_opened.map(age_ms),
            error: state.error.as_ref().map(|(error, _)| error.to_string()),
            error_peer: state.error.as_ref().and_then(|(_, peer)| peer.clone()),
        }
    }

    /// Whether the communicator has long waited for ranks that it has no connection to yet.
    pub fn is_stalled(&self) -> bool {
        self.read().wait_ms().is_some()
    }
}

impl Listening {
    pub fn on_accepted(&self) {
        self.0.state.lock().listeners.remove(&self.1);
        self.0.on_opened();
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        if !fork::is_child() {
            self.0.state.lock().listeners.remove(&self.1);
        }
    }
}
