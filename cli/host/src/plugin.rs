//! The plugin, its communicators, and the making of connections.

use std::ffi::c_int;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use nccl_sys::{NCCL_NET_ATTR_UNDEF, ncclNetAttr_v11_t};
use parking_lot::Mutex;

use crate::error::require;
use crate::opaque::{Opaque, Owned};
use crate::raw::{self, Table};
use crate::{Handle, Properties, RecvComm, Result, SendComm, Version, log};

/// A loaded plugin. The library is closed once this and all that came from it are gone.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    table: Table,
    /// How many communicators are alive. The lock also serialises `init` and `finalize`, as NCCL does.
    contexts: Mutex<usize>,
}

impl Plugin {
    /// Opens the library at `path`, to be driven through the table `version`.
    ///
    /// # Safety
    /// The library is sound to load, and keeps NCCL's contract as far as memory safety goes.
    pub unsafe fn load(path: &Path, version: Version) -> Result<Self> {
        Ok(Self(Arc::new(Loaded {
            // SAFETY: the caller vouches for the library.
            table: unsafe { Table::load(path, version) }?,
            contexts: Mutex::new(0),
        })))
    }

    /// The table, for calls with no checks.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// Starts a communicator. Before v11, `init` is called only if no other communicator is alive.
    pub fn init(&self, comm_id: u64) -> Result<Context> {
        let mut contexts = self.0.contexts.lock();
        let mut raw = null_mut();
        if *contexts == 0 || self.table().version().has_contexts() {
            let (mut config, logger) = (raw::default_config(), Some(log::logger()));
            // SAFETY: the pointers are to locals, and NCCL's config too lives only for the call.
            unsafe { self.table().init(&mut raw, comm_id, &mut config, logger) }?;
        }
        *contexts += 1;
        Ok(Context(Arc::new(Communicator {
            plugin: self.clone(),
            raw: Owned::new(raw),
            takes_hints: self.table().optional_members().contains(&"setNetAttr"),
        })))
    }
}

/// One NCCL communicator. It is finalized once this and all that came from it are gone.
#[derive(Clone)]
pub struct Context(Arc<Communicator>);

struct Communicator {
    plugin: Plugin,
    raw: Owned,
    takes_hints: bool,
}

impl Context {
    /// The plugin's table.
    pub fn table(&self) -> &Table {
        self.0.plugin.table()
    }

    /// What `init` gave; null before v11.
    pub fn raw(&self) -> Opaque {
        self.0.raw.raw()
    }

    /// The number of devices.
    pub fn devices(&self) -> Result<c_int> {
        self.table().count_devices()
    }

    /// The properties of `device`.
    pub fn properties(&self, device: c_int) -> Result<Properties> {
        self.table().properties(device, self.table().version())
    }

    /// Starts to listen on `device`. The handle is for the sender.
    pub fn listen(&self, device: c_int) -> Result<(Listener, Handle)> {
        let mut handle = Handle::poisoned();
        // SAFETY: the context came from `init`, and is alive.
        let raw = unsafe { self.table().start_listening(self.raw(), device, &mut handle) }?;
        let listener = Listener { context: self.clone(), raw };
        handle.check_bounds("listen")?;
        Ok((listener, handle))
    }

    /// One attempt to connect from `device`. Retry with the same handle until there is a comm.
    pub fn connect(&self, device: c_int, handle: &mut Handle) -> Result<Option<SendComm>> {
        let raw = self.attempt("connect", |comm| {
            let handle = handle.as_mut_ptr();
            // SAFETY: the handle has NCCL's size, and the other pointers are to locals.
            unsafe { (self.table()).connect(self.raw(), device, handle, comm, &mut null_mut()) }
        })?;
        handle.check_bounds("connect")?;
        Ok(raw.map(|raw| SendComm::new(self, raw)))
    }

    /// Calls `finalize` now and returns its result.
    ///
    /// # Panics
    /// If a clone, listener, comm or registration of this communicator still lives.
    pub fn finalize(self) -> Result<()> {
        let last = Arc::into_inner(self.0);
        last.expect("the communicator is still in use").finalize()
    }

    /// One try of `connect` or `accept`. Like NCCL, it calls `setNetAttr` first. A call that fails
    /// must leave no comm, since NCCL would close it.
    fn attempt(
        &self,
        call: &'static str,
        attempt: impl FnOnce(&mut Opaque) -> Result<()>,
    ) -> Result<Option<Owned>> {
        if self.0.takes_hints {
            let mut unset = [NCCL_NET_ATTR_UNDEF; size_of::<ncclNetAttr_v11_t>() / 4];
            // SAFETY: the struct is all 4-byte integers. NCCL ignores the result too.
            let _ = unsafe { (self.table()).set_net_attr(self.raw(), unset.as_mut_ptr().cast()) };
        }
        let mut comm = null_mut();
        let result = attempt(&mut comm);
        let is_clean = result.is_ok() || comm.is_null();
        require(is_clean, call, "failed and yet gave a comm")?;
        result.map(|()| (!comm.is_null()).then(|| Owned::new(comm)))
    }
}

impl Communicator {
    fn finalize(&mut self) -> Result<()> {
        self.raw.release(|raw| {
            let mut contexts = self.plugin.0.contexts.lock();
            *contexts -= 1;
            // SAFETY: the context came from `init`, nothing uses it any more, and this runs once.
            unsafe { self.plugin.table().finalize(raw) }
        })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let _ = self.finalize();
    }
}

/// Waits for one sender. Dropping it closes it.
pub struct Listener {
    context: Context,
    raw: Owned,
}

impl Listener {
    /// What `listen` gave.
    pub fn raw(&self) -> Opaque {
        self.raw.raw()
    }

    /// One attempt to accept. Retry until there is a comm.
    pub fn accept(&self) -> Result<Option<RecvComm>> {
        let raw = self.context.attempt("accept", |comm| {
            // SAFETY: the listener is open, and the other pointers are to locals.
            unsafe { (self.context.table()).accept(self.raw(), comm, &mut null_mut()) }
        })?;
        Ok(raw.map(|raw| RecvComm::new(&self.context, raw)))
    }

    /// Calls `closeListen` and returns its result.
    pub fn close(mut self) -> Result<()> {
        self.release()
    }

    /// Forgets the listener without closing it, as NCCL does when it aborts.
    pub fn abandon(mut self) {
        self.raw.abandon();
    }

    fn release(&mut self) -> Result<()> {
        // SAFETY: the listener came from `listen`, and this runs once.
        self.raw.release(|raw| unsafe { self.context.table().close_listen(raw) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
