//! One NCCL communicator, and the making of its connections.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use weft_protocol::Host;
use weft_protocol::net::{CommId, ListenerId};
use weft_protocol::wire::{Handle, Link};
use weft_status::CommunicatorId;

use super::comm::Comm;
use super::record::{Listening, Record};
use super::tenant::Tenant;
use crate::background::{self, Source};
use crate::error::{Error, Result};
use crate::fork;
use crate::network::{HandleBytes, Network};
use crate::port::LINGER;

/// The ports of one NCCL communicator. Dropping it gives up the connects that are under way.
pub struct Context {
    network: Arc<Network>,
    record: Arc<Record>,
    /// Set if NCCL will finalize the communicator. It then leaves its ports when it is dropped, and
    /// not when their last comm closes.
    source: Option<Source>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For each device, the tenant that new connections use.
    current: Vec<Weak<Tenant>>,
    dials: BTreeMap<(u64, Link), Dial>,
    /// Keeps the tenants alive until `finalize`. Empty if NCCL will not call that.
    held: Vec<Arc<Tenant>>,
}

/// A connect under way, for which NCCL will call again.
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
    /// The context of the communicator with this `id`, which NCCL will finalize.
    pub fn new(network: Arc<Network>, id: u64) -> Self {
        let record = Record::announced(CommunicatorId(id));
        let source = record.publish(&network);
        Self::with(network, record, Some(source))
    }

    /// The context of the communicator that the calling thread serves, which NCCL will not finalize.
    pub fn unannounced(network: Arc<Network>) -> Self {
        Self::with(network, Record::unannounced(), None)
    }

    fn with(network: Arc<Network>, record: Arc<Record>, source: Option<Source>) -> Self {
        let current = network.devices.iter().map(|_| Weak::new()).collect();
        Self { network, record, source, state: Mutex::new(State { current, ..State::default() }) }
    }

    /// The calling thread has asked for a device's properties, which shows how far NCCL has come.
    pub fn on_properties(&self) {
        self.record.on_properties();
    }

    /// NCCL is about to finalize the communicator. If it still waits for ranks, that is an abort.
    pub fn on_finalize(&self) {
        if !fork::is_child() && self.record.is_stalled() {
            background::on_abort();
        }
    }

    /// Opens a listener on `device`, and gives the handle by which senders reach it.
    pub fn listen(&self, device: i32) -> Result<(Listener, HandleBytes)> {
        let tenant = self.tenant(&mut self.state.lock(), self.network.index(device)?)?;
        let opened = tenant.with(|endpoint, rails| Ok(endpoint.listen(rails, tenant.id)?));
        let (id, handle) = opened.map_err(|error| tenant.explain(error))?;
        let listening = tenant.record.on_listen();
        Ok((Listener { id, device, tenant, listening }, handle.encode()))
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
            None => self.tenant(&mut state, device).inspect(|it| it.record.on_opened())?,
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
            let peer = peer.as_deref().unwrap_or("a peer");
            tenant.record.explain(
                &error,
                format_args!("from {} to {peer}", tenant.port.place()),
                None,
            )
        })?;
        Ok(id.map(|id| Comm::new(tenant, CommId::Send(id))))
    }

    /// The communicator's tenant on `device`. One that has failed or been aborted is replaced.
    fn tenant(&self, state: &mut State, device: usize) -> Result<Arc<Tenant>> {
        if let Some(tenant) = state.current[device].upgrade().filter(|tenant| tenant.is_usable()) {
            return Ok(tenant);
        }
        // With no `finalize`, each tenant has its own record, so that an error goes with its comms.
        let record = match self.source {
            Some(_) => Arc::clone(&self.record),
            None => Record::unannounced(),
        };
        let tenant = Tenant::join(&self.network, device, record).map_err(|error| {
            let place = self.network.place(&self.network.devices[device]);
            self.record.explain(&error, place, None)
        });
        let tenant = Arc::new(tenant?);
        state.current[device] = Arc::downgrade(&tenant);
        if self.source.is_some() {
            // A failed tenant is kept while it has comms, which must be told why it failed.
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

/// Accepts connections. Dropping it closes it, and leaves the accepted comms open.
pub struct Listener {
    id: ListenerId,
    device: i32,
    tenant: Arc<Tenant>,
    listening: Listening,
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
        let id = id.map_err(|error| self.tenant.explain(error))?;
        let id = id.inspect(|_| self.listening.on_accepted());
        Ok(id.map(|id| Comm::new(Arc::clone(&self.tenant), CommId::Recv(id))))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.tenant.tidy(|endpoint, rails| endpoint.close_listener(rails, self.id));
    }
}
