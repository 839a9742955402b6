//! The making of collComms.

use std::ffi::c_int;

use super::{CollComm, Context};
use crate::opaque::{Opaque, Owned};
use crate::{Handle, Result};

impl Context {
    /// Starts to listen on `device`. The handle is for every rank, this one included.
    pub fn listen(&self, device: c_int) -> Result<(Listener, [u8; Handle::BYTES])> {
        let mut handle = Handle::poisoned();
        // SAFETY: the context came from `init`, and is alive.
        let raw = unsafe { self.table().start_listening(self.raw(), device, &mut handle) }?;
        let listener = Listener { context: self.clone(), raw };
        handle.check_bounds("listen").map(|()| (listener, handle.bytes()))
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
        let ctx = self.context.for_connect();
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
