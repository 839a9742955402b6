//! The plugin and its communicators.

use std::ffi::c_int;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Version;
use super::raw::Table;
use crate::opaque::{Opaque, Token};
use crate::{Properties, Result, log};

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

    /// The `ctx` that `connect` gets.
    pub(super) fn for_connect(&self) -> Opaque {
        self.0.for_connect.0
    }

    /// The number of devices.
    pub fn devices(&self) -> Result<c_int> {
        self.table().count_devices()
    }

    /// The properties of `device`.
    pub fn properties(&self, device: c_int) -> Result<Properties> {
        self.table().properties(device, self.table().version().properties_layout())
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
