//! One NCCL communicator, and the making of its connections.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use weft_protocol::Host;
use weft_protocol::net::{CommId, ListenerId};
use weft_protocol::wire::{Handle, Link};

use super::comm::Comm;
use super::tenant::Tenant;
use crate::error::{Error, Result};
use crate::network::{HandleBytes, Network};
use crate::port::LINGER;

/// The ports of one NCCL communicator. Dropping it gives up the connects that are under way.
pub struct Context {
    network: Arc<Network>,
    /// The communicator, for messages.
    name: Arc<str>,
    /// Whether it leaves its ports when it is dropped, and not with their last comm.
    is_announced: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Where new connections go, by device.
    current: Vec<Weak<Tenant>>,
    dials: BTreeMap<(u64, Link), Dial>,
    /// Empty unless the communicator is announced.
    held: Vec<Arc<Tenant>>,
}

/// A connect that NCCL will call again.
struct Dial {
    handle: Handle,
    tenant: Arc<Tenant>,
}

impl Drop for Dial {
    fn drop(&mut self) {
        self.tenant.tidy(|endpoint, rails| endpoint.hang_up(rails, self.tenant.id, &self.handle));
    }
}

impl Context {
    /// For the communicator that has this `id`, which NCCL will finalize.
    pub fn new(network: Arc<Network>, id: u64) -> Self {
        Self::with(network, format!("communicator {id:#x}"), true)
    }

    /// For the communicator that the calling thread serves, whose end NCCL does not announce.
    pub fn unannounced(network: Arc<Network>) -> Self {
        let thread = rustix::thread::gettid().as_raw_nonzero();
        Self::with(network, format!("the communicator of thread {thread}"), false)
    }

    fn with(network: Arc<Network>, name: String, is_announced: bool) -> Self {
        let current = network.devices.iter().map(|_| Weak::new()).collect();
        Self {
            network,
            name: name.into(),
            is_announced,
            state: Mutex::new(State { current, ..State::default() }),
        }
    }

    /// Opens a listener on `device`, and gives the handle by which senders reach it.
    pub fn listen(&self, device: i32) -> Result<(Listener, HandleBytes)> {
        let tenant = self.tenant(&mut self.state.lock(), self.network.index(device)?)?;
        let (id, handle) = tenant.with(|endpoint, rails| Ok(endpoint.listen(rails, tenant.id)?))?;
        Ok((Listener { id, device, tenant }, handle.encode()))
    }

    /// Starts or continues the connect to `handle`. It never waits.
    pub fn connect(&self, device: i32, handle: &HandleBytes) -> Result<Option<Comm>> {
        let device = self.network.index(device)?;
        self.network.check()?;
        let handle = Handle::decode(handle).map_err(Error::argument)?;
        let key = (handle.contact.endpoint, handle.listener);
        let mut state = self.state.lock();
        let tenant = match state.dials.get(&key) {
            Some(dial) => Arc::clone(&dial.tenant),
            None => self.tenant(&mut state, device)?,
        };
        let outcome = tenant.with(|endpoint, rails| {
            Ok(endpoint.connect(rails, tenant.id, &handle, Instant::now())?)
        });
        if matches!(outcome, Ok(None)) {
            state.dials.entry(key).or_insert_with(|| Dial { handle, tenant });
            return Ok(None);
        }
        state.dials.remove(&key);
        let id = outcome.map_err(|error| {
            let peer = tenant.with(|_, rails| Ok(rails.describe(&handle.contact.first)));
            error.at(format_args!(
                "from {} to {}",
                tenant.port.place(),
                peer.as_deref().unwrap_or("a peer")
            ))
        })?;
        Ok(id.map(|id| Comm::new(tenant, CommId::Send(id))))
    }

    /// Its use of a port on `device`, which is replaced once it has been aborted.
    fn tenant(&self, state: &mut State, device: usize) -> Result<Arc<Tenant>> {
        if let Some(tenant) = state.current[device].upgrade().filter(|tenant| tenant.is_usable()) {
            return Ok(tenant);
        }
        let tenant = Arc::new(Tenant::join(&self.network, device, Arc::clone(&self.name))?);
        state.current[device] = Arc::downgrade(&tenant);
        if self.is_announced {
            // One that has failed stays for as long as it has comms, which must be told why.
            state.held.retain(|tenant| Arc::strong_count(tenant) > 1 || tenant.is_usable());
            state.held.push(Arc::clone(&tenant));
        }
        Ok(tenant)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let State { dials, held, .. } = self.state.get_mut();
        dials.clear();
        // The background thread drives the other ports while one waits, so one deadline serves all.
        let deadline = Instant::now() + LINGER;
        held.iter().for_each(|tenant| tenant.leave(deadline));
    }
}

/// Takes connections. Dropping it closes it, and leaves the comms that it has given alone.
pub struct Listener {
    id: ListenerId,
    device: i32,
    tenant: Arc<Tenant>,
}

impl Listener {
    /// The device that it is on.
    pub fn device(&self) -> i32 {
        self.device
    }

    /// The next connection, if one has come. It never waits.
    pub fn accept(&self) -> Result<Option<Comm>> {
        let id = self
            .tenant
            .with(|endpoint, rails| Ok(endpoint.accept(rails, self.id, Instant::now())?));
        let id = id.map_err(|error| error.at(self.tenant.port.place()))?;
        Ok(id.map(|id| Comm::new(Arc::clone(&self.tenant), CommId::Recv(id))))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.tenant.tidy(|endpoint, rails| endpoint.close_listener(rails, self.id));
    }
}
