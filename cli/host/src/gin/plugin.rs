//! The plugin, its communicators, and the making of collComms.

use std::ffi::c_int;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::raw::Table;
use super::{CollComm, Version};
use crate::opaque::{Opaque, Owned, Token};
use crate::{Handle, Properties, Result, log};

/// A loaded plugin. The library is closed once this and all that came from it are gone.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    table: Table,
    has_had_a_communicator: AtomicBool,
}

impl Plugin {
    /// Opens the library at `path`, to be driven through the table `version`.
    ///
    /// # Safety
    /// The library is sound to load, and keeps NCCL's contract as far as memory safety goes.
    pub unsafe fn load(path: &Path, version: Version) -> Result<Self> {
        // SAFETY: the caller vouches for the library.
        let table = unsafe { Table::load(path, version) }?;
        Ok(Self(Arc::new(Loaded { table, has_had_a_communicator: AtomicBool::new(false) })))
    }

    /// The table, for calls with no checks.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// Starts a communicator.
    pub fn init(&self, comm_id: u64) -> Result<Context> {
        let init = || {
            let mut ctx = null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { self.table().init(&mut ctx, comm_id, Some(log::logger())) }
                .map(|()| Token(ctx))
        };
        let is_later = self.0.has_had_a_communicator.swap(true, Ordering::Relaxed);
        let version = self.table().version();
        let first = if version <= Version::Gin12 && is_later { Token(null_mut()) } else { init()? };
        let (for_listen, to_finalize) = match version {
            Version::Gin11 => init().map(|second| (second, vec![second, first]))?,
            Version::Rma14 => (first, vec![first, init()?]),
            Version::Gin12 | Version::Gin13 | Version::Rma15 => (first, vec![first]),
        };
        let plugin = self.clone();
        Ok(Context(Arc::new(Communicator { plugin, for_listen, for_connect: first, to_finalize })))
    }
}

/// One NCCL communicator. It is finalized once this and all that came from it are gone.
#[derive(Clone)]
pub struct Context(Arc<Communicator>);

struct Communicator {
    plugin: Plugin,
    for_listen: Token,
    for_connect: Token,
    to_finalize: Vec<Token>,
}

impl Context {
    /// The plugin's table.
    pub fn table(&self) -> &Table {
        self.0.plugin.table()
    }

    /// The `ctx` that `listen` gets.
    pub fn raw(&self) -> Opaque {
        self.0.for_listen.0
    }

    /// The number of devices.
    pub fn devices(&self) -> Result<c_int> {
        self.table().count_devices()
    }

    /// The properties of `device`.
    pub fn properties(&self, device: c_int) -> Result<Properties> {
        self.table().properties(device, self.table().version().properties_layout())
    }

    /// Starts to listen on `device`. The handle is for every rank, this one included.
    pub fn listen(&self, device: c_int) -> Result<(Listener, [u8; Handle::BYTES])> {
        let mut handle = Handle::poisoned();
        // SAFETY: the context came from `init`, and is alive.
        let raw = unsafe { self.table().start_listening(self.raw(), device, &mut handle) }?;
        let listener = Listener { context: self.clone(), raw };
        handle.check_bounds("listen").map(|()| (listener, handle.bytes()))
    }

    /// Calls `finalize` now and returns its result. Panics if the communicator is still in use.
    pub fn finalize(self) -> Result<()> {
        Arc::into_inner(self.0).expect("the communicator is still in use").finalize()
    }
}

impl Communicator {
    fn finalize(&mut self) -> Result<()> {
        // SAFETY: each is null or came from `init`, nothing uses it any more, and each is finalized once.
        let finalize = |ctx: Token| unsafe { self.plugin.table().finalize(ctx.0) };
        self.to_finalize.drain(..).try_for_each(finalize)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let _ = self.finalize();
    }
}

/// A rank's part of a collComm that is yet to be made. Dropping it closes it.
pub struct Listener {
    context: Context,
    raw: Owned,
}

impl Listener {
    /// What `listen` gave.
    pub fn raw(&self) -> Opaque {
        self.raw.raw()
    }

    /// Waits in `connect` for the ranks behind `handles`, and then closes the listener.
    pub fn connect(self, handles: &[[u8; Handle::BYTES]], rank: usize) -> Result<CollComm> {
        let ctx = self.context.0.for_connect.0;
        self.connect_with(ctx, handles, rank)
    }

    /// Like [`Self::connect`], with the net table's `ctx`, as the host API of NCCL 2.30.7 passes it.
    pub fn connect_for_host_api(
        self,
        net: &crate::Context,
        handles: &[[u8; Handle::BYTES]],
        rank: usize,
    ) -> Result<CollComm> {
        self.connect_with(net.raw(), handles, rank)
    }

    fn connect_with(
        mut self,
        ctx: Opaque,
        handles: &[[u8; Handle::BYTES]],
        rank: usize,
    ) -> Result<CollComm> {
        let mut handles: Vec<_> = handles.iter().copied().map(Handle::from).collect();
        let mut pointers: Vec<_> = handles.iter_mut().map(Handle::as_mut_ptr).collect();
        let (table, ranks) = (self.context.table(), handles.len());
        // SAFETY: there are that many handles, the listener is open, and `raw` is a local.
        let raw = Owned::create("connect", "gave no collComm", |raw| unsafe {
            table.connect(
                ctx,
                pointers.as_mut_ptr(),
                ranks as c_int,
                rank as c_int,
                self.raw(),
                raw,
            )
        })?;
        let comm = CollComm::new(&self.context, raw, rank, ranks);
        handles.iter().try_for_each(|handle| handle.check_bounds("connect"))?;
        self.release().map(|()| comm)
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
