//! The making of connections.

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_sys::{NCCL_NET_ATTR_UNDEF, ncclNetAttr_v11_t};

use crate::error::require;
use crate::opaque::{Opaque, Owned};
use crate::{Context, Handle, RecvComm, Result, SendComm};

impl Context {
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

    /// One try of `connect` or `accept`. Like NCCL, it calls `setNetAttr` first. A call that fails
    /// must leave no comm, since NCCL would close it.
    fn attempt(
        &self,
        call: &'static str,
        attempt: impl FnOnce(&mut Opaque) -> Result<()>,
    ) -> Result<Option<Owned>> {
        if self.takes_hints() {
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
