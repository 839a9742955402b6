//! What the process has open: the network, and the contexts and listeners that NCCL holds by number.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use weft_runtime::{Context, Error, ErrorKind, Listener, Nccl, Network, Result, gin};

struct Session {
    /// Set from the first `init` to the last `finalize`.
    network: Option<Arc<Network>>,
    /// The release of NCCL, as the last `init` of a net table identified it.
    nccl: Nccl,
    /// Whether a table without `finalize` has been used. The network then lasts as long as the
    /// process.
    endless: bool,
    contexts: BTreeMap<usize, Arc<Context>>,
    /// Each listener, with the number of its context. After an abort NCCL leaves listeners open, so
    /// `finalize` closes them.
    listeners: BTreeMap<usize, (usize, Arc<Listener>)>,
    /// NCCL's calls of GIN's `init` and `finalize` do not pair up, so these contexts do no more
    /// than keep the network alive.
    gin_contexts: BTreeSet<usize>,
    gin_was_initialised: bool,
    gin_listeners: BTreeMap<usize, Arc<gin::Listener>>,
    last_number: usize,
}

static SESSION: Mutex<Session> = Mutex::new(Session {
    network: None,
    nccl: Nccl::Unknown,
    endless: false,
    contexts: BTreeMap::new(),
    listeners: BTreeMap::new(),
    gin_contexts: BTreeSet::new(),
    gin_was_initialised: false,
    gin_listeners: BTreeMap::new(),
    last_number: 1,
});

impl Session {
    fn start(&mut self, nccl: Nccl) -> Result<Arc<Network>> {
        self.nccl = nccl;
        let network =
            self.network.clone().map_or_else(|| weft_runtime::discover(nccl).map(Arc::new), Ok)?;
        Ok(Arc::clone(self.network.insert(network)))
    }

    fn stop_if_unused(&mut self) {
        if self.contexts.is_empty() && self.gin_contexts.is_empty() && !self.endless {
            self.gin_listeners.clear();
            self.network = None;
        }
    }

    /// The number for a new handle. It is odd, so that it is never taken for a pointer, and is
    /// never used twice.
    fn next_number(&mut self) -> usize {
        self.last_number += 2;
        self.last_number
    }
}

/// The communicator that a call is for.
#[derive(Clone, Copy)]
pub enum Caller {
    /// From net v11, the `ctx` that `init` gave the communicator.
    Context(*mut c_void),
    /// Before net v11, the calling thread, since each communicator makes its connections on a
    /// thread of its own.
    Thread,
}

impl Caller {
    pub fn context(self) -> Result<Arc<Context>> {
        thread_local! {
            static OF_THREAD: std::cell::OnceCell<Arc<Context>> = const { std::cell::OnceCell::new() };
        }
        match self {
            Self::Context(ctx) => {
                let found = SESSION.lock().contexts.get(&ctx.addr()).cloned();
                found.ok_or_else(|| Error::argument("`ctx` is NULL, finalized, or not from `init`"))
            }
            Self::Thread => {
                let network = network()?;
                Ok(OF_THREAD.with(|cell| {
                    Arc::clone(cell.get_or_init(|| Context::unannounced(network).into()))
                }))
            }
        }
    }
}

pub fn network() -> Result<Arc<Network>> {
    SESSION
        .lock()
        .network
        .clone()
        .ok_or_else(|| Error::new(ErrorKind::Usage, "the plugin is not initialised"))
}

/// `init` for a table that has no `finalize`.
pub fn init_for_good(nccl: Nccl) -> Result<()> {
    let mut session = SESSION.lock();
    session.start(nccl)?;
    session.endless = true;
    Ok(())
}

/// `init` for one communicator. Returns its `ctx`.
pub fn init(nccl: Nccl, comm_id: u64) -> Result<*mut c_void> {
    let mut session = SESSION.lock();
    let (context, number) = (Context::new(session.start(nccl)?, comm_id), session.next_number());
    session.contexts.insert(number, context.into());
    Ok(ptr::without_provenance_mut(number))
}

/// Tells every context that the calling thread has asked the net table for a device's properties.
pub fn on_properties() {
    SESSION.lock().contexts.values().for_each(|context| context.on_properties());
}

/// Ends the communicator that has this `ctx`. An unknown `ctx` is ignored, since some releases of
/// NCCL call this after a failed `init`, with whatever `ctx` then holds.
pub fn finalize(ctx: *mut c_void) {
    let mut session = SESSION.lock();
    let context = session.contexts.remove(&ctx.addr());
    let mut listeners = Vec::new();
    session.listeners.retain(|_, (owner, listener)| {
        listeners.extend((*owner == ctx.addr()).then(|| Arc::clone(listener)));
        *owner != ctx.addr()
    });
    let is_last = context.is_some() && session.contexts.is_empty();
    let network = session.network.clone().filter(|_| is_last);
    // Closing a port may wait a little for its peers, and other communicators should not wait for
    // this lock meanwhile.
    drop(session);
    context.iter().for_each(|context| context.on_finalize());
    drop((listeners, context));
    if let Some(network) = network {
        network.tuning().outlast_communicators();
    }

    SESSION.lock().stop_if_unused();
}

/// The network, which is started again for good if GIN has been finalized. NCCL up to 2.29.7 calls
/// GIN's `init` once and its `finalize` for each communicator, and then goes on using GIN.
pub fn network_for_gin() -> Result<Arc<Network>> {
    if SESSION.lock().gin_was_initialised && network().is_err() {
        let nccl = SESSION.lock().nccl;
        init_for_good(nccl)?;
    }
    network()
}

pub fn init_gin() -> Result<*mut c_void> {
    let mut session = SESSION.lock();
    let nccl = session.nccl;
    session.start(nccl)?;
    let number = session.next_number();
    session.gin_contexts.insert(number);
    session.gin_was_initialised = true;
    Ok(ptr::without_provenance_mut(number))
}

pub fn finalize_gin(ctx: *mut c_void) {
    let mut session = SESSION.lock();
    session.gin_contexts.remove(&ctx.addr());
    session.stop_if_unused();
}

/// A handle that no other object has had.
pub fn new_handle() -> *mut c_void {
    ptr::without_provenance_mut(SESSION.lock().next_number())
}

pub fn keep_listener(caller: Caller, listener: Listener) -> *mut c_void {
    let mut session = SESSION.lock();
    let (number, owner) =
        (session.next_number(), if let Caller::Context(ctx) = caller { ctx.addr() } else { 1 });
    session.listeners.insert(number, (owner, listener.into()));
    ptr::without_provenance_mut(number)
}

pub fn listener(pointer: *mut c_void) -> Result<Arc<Listener>> {
    SESSION
        .lock()
        .listeners
        .get(&pointer.addr())
        .map(|(_, listener)| Arc::clone(listener))
        .ok_or_else(no_listener)
}

pub fn close_listener(pointer: *mut c_void) -> Result<()> {
    let removed = SESSION.lock().listeners.remove(&pointer.addr());
    closed(pointer, removed)
}

pub fn keep_gin_listener(listener: gin::Listener) -> *mut c_void {
    let mut session = SESSION.lock();
    let number = session.next_number();
    session.gin_listeners.insert(number, listener.into());
    ptr::without_provenance_mut(number)
}

pub fn gin_listener(pointer: *mut c_void) -> Result<Arc<gin::Listener>> {
    SESSION.lock().gin_listeners.get(&pointer.addr()).cloned().ok_or_else(no_listener)
}

pub fn close_gin_listener(pointer: *mut c_void) -> Result<()> {
    let removed = SESSION.lock().gin_listeners.remove(&pointer.addr());
    closed(pointer, removed)
}

/// Drops a listener that has been `removed` from the session, outside the session's lock. Closing
/// null is not an error.
fn closed<T>(pointer: *mut c_void, removed: Option<T>) -> Result<()> {
    if removed.is_none() && !pointer.is_null() { Err(no_listener()) } else { Ok(()) }
}

fn no_listener() -> Error {
    Error::argument("`listenComm` is NULL, closed, or not from `listen`")
}
