//! The plugin and its communicators.

use std::ffi::c_int;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::opaque::{Opaque, Owned};
use crate::raw::{self, Table};
use crate::{Properties, Result, Version, log};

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

    /// Whether the table has `setNetAttr`.
    pub(crate) fn takes_hints(&self) -> bool {
        self.0.takes_hints
    }

    /// The number of devices.
    pub fn devices(&self) -> Result<c_int> {
        self.table().count_devices()
    }

    /// The properties of `device`.
    pub fn properties(&self, device: c_int) -> Result<Properties> {
        self.table().properties(device, self.table().version())
    }

    /// Calls `finalize` now and returns its result.
    ///
    /// # Panics
    /// If a clone, listener, comm or registration of this communicator still lives.
    pub fn finalize(self) -> Result<()> {
        let last = Arc::into_inner(self.0);
        last.expect("the communicator is still in use").finalize()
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
