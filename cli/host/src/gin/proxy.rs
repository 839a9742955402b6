//! Posts and polls operations.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::raw::Table;
use super::{CollComm, Signal, Transfer, Version, Window};
use crate::Result;
use crate::error::require;
use crate::opaque::{Opaque, Owned, STALE, STALE_INT, Token};

/// What NCCL's proxy thread holds: a context of the plugin's, and the requests outstanding on it.
///
/// Dropping it destroys the context and forgets the requests. Gin v11 and v12 have no contexts,
/// so there the collComm stands in for one.
pub struct Proxy {
    raw: Owned,
    outstanding: Vec<Token>,
    comm: CollComm,
}

impl Proxy {
    /// Creates a context of that many `streams`.
    pub fn new(comm: &CollComm, streams: c_int) -> Result<Self> {
        let mut raw = comm.raw();
        if comm.table().version() > Version::Gin12 {
            raw = STALE;
            // SAFETY: the collComm is open, and the pointer is to a local.
            unsafe { comm.table().create_context(comm.raw(), streams, &mut raw) }?;
            require(raw != STALE && !raw.is_null(), "createContext", "gave no context")?;
        }
        Ok(Self { raw: Owned::new(raw), outstanding: Vec::new(), comm: comm.clone() })
    }

    /// What `createContext` gave.
    pub fn raw(&self) -> Opaque {
        self.raw.raw()
    }

    /// How many requests have not been seen to finish.
    pub fn outstanding(&self) -> usize {
        self.outstanding.len()
    }

    /// Posts a put.
    pub fn put(&mut self, stream: c_int, put: Transfer<'_>) -> Result<()> {
        // SAFETY: the context and the windows are live, and `request` is a local.
        self.post("iput", |table, raw, request| unsafe { table.iput(raw, stream, put, request) })
    }

    /// Posts a put with a signal.
    pub fn put_signal(
        &mut self,
        stream: c_int,
        put: Transfer<'_>,
        signal: Signal<'_>,
    ) -> Result<()> {
        // SAFETY: as in `put`.
        self.post("iputSignal", |table, raw, request| unsafe {
            table.iput_signal(raw, stream, put, signal, request)
        })
    }

    /// Posts a signal without data.
    pub fn signal(&mut self, stream: c_int, rank: usize, signal: Signal<'_>) -> Result<()> {
        self.put_signal(stream, Transfer::nothing(rank), signal)
    }

    /// Posts a get.
    pub fn get(&mut self, stream: c_int, get: Transfer<'_>) -> Result<()> {
        // SAFETY: as in `put`.
        self.post("iget", |table, raw, request| unsafe { table.iget(raw, stream, get, request) })
    }

    /// Posts a flush of the gets that have finished. NCCL passes its signals, if it has any.
    pub fn flush(&mut self, stream: c_int, signals: Option<&Window>) -> Result<()> {
        let (mhandle, rank) = (signals.map_or(null_mut(), Window::raw), self.comm.rank() as u32);
        let mut request = STALE;
        // SAFETY: as in `put`.
        unsafe { self.comm.table().iflush(self.raw(), stream, mhandle, rank, &mut request) }?;
        require(request != STALE, "iflush", "did not write `request`")?;
        self.outstanding.extend((!request.is_null()).then_some(Token(request)));
        Ok(())
    }

    fn post(
        &mut self,
        call: &'static str,
        post: impl FnOnce(&Table, Opaque, &mut Opaque) -> Result<()>,
    ) -> Result<()> {
        let mut request = STALE;
        post(self.comm.table(), self.raw(), &mut request)?;
        require(request != STALE && !request.is_null(), call, "gave no request")?;
        self.outstanding.push(Token(request));
        Ok(())
    }

    /// One turn of NCCL's loop: [`test`](Self::test), and then [`progress`](Self::progress).
    pub fn turn(&mut self) -> Result<()> {
        self.test()?;
        self.progress()
    }

    /// Tests each outstanding request once, oldest first, up to the first that fails.
    pub fn test(&mut self) -> Result<()> {
        let (comm, mut result) = (&self.comm, Ok(()));
        self.outstanding.retain(|request| {
            let mut done = STALE_INT;
            if result.is_ok() {
                // SAFETY: the request is live, and the pointer is to a local.
                result = unsafe { comm.table().test(comm.raw(), request.0, &mut done) }
                    .and_then(|()| require(done != STALE_INT, "test", "did not write `done`"));
            }
            result.is_err() || done == 0
        });
        result
    }

    /// Calls the table's progress function.
    pub fn progress(&self) -> Result<()> {
        // SAFETY: the context is live.
        unsafe { self.comm.table().progress(self.raw()) }
    }

    /// What `queryLastError` says, or `None` if NCCL would not call it on this table.
    pub fn has_error(&self) -> Result<Option<bool>> {
        let table = self.comm.table();
        let context = match table.version() {
            _ if !table.optional_members().contains(&"queryLastError") => return Ok(None),
            Version::Gin11 | Version::Gin12 => return Ok(None),
            Version::Gin13 => STALE,
            Version::Rma14 | Version::Rma15 => self.raw(),
        };
        let mut has_error = false;
        // SAFETY: the context is live or one that the plugin may not follow; the other is a local.
        unsafe { table.query_last_error(context, &mut has_error) }.map(|()| Some(has_error))
    }

    /// Calls `destroyContext` and returns its result.
    pub fn destroy(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let table = self.comm.table();
        if table.version() <= Version::Gin12 {
            return Ok(());
        }
        // SAFETY: the context came from `createContext`, and this runs once.
        self.raw.release(|raw| unsafe { table.destroy_context(raw) })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
