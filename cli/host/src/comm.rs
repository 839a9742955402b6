//! Connections, their registered memory, and their requests. Posting and testing do not allocate.

use std::ffi::{c_int, c_void};
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::{self, null_mut};
use std::sync::Arc;

use arrayvec::ArrayVec;
use nccl_sys::NCCL_NET_OPTIONAL_RECV_COMPLETION;
use parking_lot::Mutex;

use crate::error::require;
use crate::opaque::{Opaque, Owned, STALE, STALE_INT, Token};
use crate::profiler::UNWATCHED;
use crate::raw::{self, MAX_GROUP, Table};
use crate::{Context, Memory, Result, Version};

/// The bytes that a finished request moved: one entry for a send, one per buffer for a receive,
/// none for a flush.
pub type Sizes = ArrayVec<usize, MAX_GROUP>;

/// Either end of a connection.
///
/// As in NCCL, one thread at a time posts and tests, while another may register and deregister.
/// The comm is closed once it and its registrations are gone.
pub struct Comm(Arc<Connection>);

struct Connection {
    raw: Owned,
    close: unsafe fn(&Table, Opaque) -> Result<()>,
    /// Memory that the plugin may use until the comm is closed.
    abandoned: Mutex<Vec<Arc<dyn Memory>>>,
    context: Context,
}

impl Comm {
    fn new(context: &Context, raw: Owned, close: unsafe fn(&Table, Opaque) -> Result<()>) -> Self {
        Self(Arc::new(Connection {
            raw,
            close,
            abandoned: Mutex::default(),
            context: context.clone(),
        }))
    }

    /// The communicator that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The plugin's table.
    pub fn table(&self) -> &Table {
        self.0.context.table()
    }

    /// What `connect` or `accept` gave.
    pub fn raw(&self) -> Opaque {
        self.0.raw.raw()
    }

    /// Registers `range` of `memory`, and keeps the memory alive while it is registered.
    pub fn register(&self, memory: &Arc<dyn Memory>, range: Range<usize>) -> Result<Registration> {
        self.register_by(memory, range, |data, size, kind, mhandle| {
            // SAFETY: the range is live memory of that kind, and `mhandle` is a local.
            unsafe { self.table().reg_mr(self.raw(), data, size, kind, mhandle) }
        })
    }

    /// Like [`Self::register`], through a DMA-BUF that starts where `range` does. As NCCL does, it
    /// closes `fd` at once.
    pub fn register_dma_buf(
        &self,
        memory: &Arc<dyn Memory>,
        range: Range<usize>,
        fd: OwnedFd,
    ) -> Result<Registration> {
        self.register_by(memory, range, |data, size, kind, mhandle| {
            let fd = fd.as_raw_fd();
            // SAFETY: as in `register`.
            unsafe { (self.table()).reg_mr_dma_buf(self.raw(), data, size, kind, fd, mhandle) }
        })
    }

    fn register_by(
        &self,
        memory: &Arc<dyn Memory>,
        range: Range<usize>,
        call: impl FnOnce(*mut c_void, usize, c_int, &mut Opaque) -> Result<()>,
    ) -> Result<Registration> {
        let mut mhandle = STALE;
        call(address(&**memory, &range), range.len(), memory.kind().raw(), &mut mhandle)?;
        Ok(Registration {
            comm: Self(Arc::clone(&self.0)),
            raw: Owned::new(mhandle),
            memory: Arc::clone(memory),
        })
    }

    /// Posts a flush, on a receiving end. `None` means that there is nothing to wait for.
    pub fn iflush(&self, group: &[Region<'_>]) -> Result<Option<Request>> {
        let mut data = column(group, |region| region.data);
        let sizes = group.iter().map(|region| raw::narrow(region.size));
        let mut sizes = sizes.collect::<Result<ArrayVec<_, MAX_GROUP>>>()?;
        let mut mhandles = column(group, Region::mhandle);
        // SAFETY: each array has an entry per buffer, and registrations keep the buffers alive.
        self.post("iflush", STALE, 0, |request| unsafe {
            self.table().iflush(
                self.raw(),
                group.len() as c_int,
                data.as_mut_ptr(),
                sizes.as_mut_ptr(),
                mhandles.as_mut_ptr(),
                request,
            )
        })
    }

    /// Asks once whether `request` is done.
    ///
    /// # Panics
    /// If it is another comm's, or was already reported done.
    pub fn test(&self, request: &mut Request) -> Result<Option<Sizes>> {
        assert_eq!(request.comm.0, self.raw(), "the request is another comm's");
        assert!(!request.is_done, "the request was already done");
        let mut done = STALE_INT;
        let mut sizes = [STALE_INT; MAX_GROUP + 1];
        let out = match request.sizes {
            0 => null_mut(),
            _ => sizes.as_mut_ptr(),
        };
        // SAFETY: the request is live, and the other pointers are to locals or null.
        unsafe { self.table().test(request.raw.0, &mut done, out) }?;
        require(done != STALE_INT, "test", "did not write `done`")?;
        if done == 0 {
            return Ok(None);
        }
        request.is_done = true;
        let (sizes, rest) = sizes.split_at(request.sizes);
        require(rest[0] == STALE_INT, "test", "wrote too many sizes")?;
        let written = sizes.iter().all(|&size| size >= 0);
        require(written, "test", "did not write every size")?;
        Ok(Some(sizes.iter().map(|&size| size as usize).collect()))
    }

    /// Makes a call that posts a request. Its out-parameter holds `before`, which it must replace.
    fn post(
        &self,
        call: &'static str,
        before: Opaque,
        sizes: usize,
        post: impl FnOnce(&mut Opaque) -> Result<()>,
    ) -> Result<Option<Request>> {
        let mut raw = before;
        post(&mut raw)?;
        require(raw != before, call, "did not write `request`")?;
        Ok((!raw.is_null()).then_some(Request {
            raw: Token(raw),
            comm: Token(self.raw()),
            sizes,
            is_done: false,
        }))
    }

    fn close(self) -> Result<()> {
        let last = Arc::into_inner(self.0);
        last.expect("the comm still has registrations").release()
    }
}

impl Connection {
    fn release(&mut self) -> Result<()> {
        // SAFETY: `close` is the one for this kind of comm, and this runs once.
        self.raw.release(|raw| unsafe { (self.close)(self.context.table(), raw) })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

/// The sending end of a connection.
pub struct SendComm(Comm);

impl SendComm {
    pub(crate) fn new(context: &Context, raw: Owned) -> Self {
        Self(Comm::new(context, raw, Table::close_send))
    }

    /// Posts a send. `None` means "not now": nothing was posted.
    pub fn isend(&self, region: Region<'_>) -> Result<Option<Request>> {
        let (data, size, tag, mhandle) = (region.data, region.size, region.tag, region.mhandle());
        self.post("isend", STALE, 1, |request| {
            // SAFETY: the registration keeps the memory alive for as long as the plugin may use it.
            unsafe {
                (self.table()).isend_profiled(
                    self.raw(),
                    data,
                    size,
                    tag,
                    mhandle,
                    region.phandle,
                    request,
                )
            }
        })
    }

    /// Calls `closeSend` now and returns its result. Panics if a registration still lives.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

/// The receiving end of a connection.
pub struct RecvComm(Comm);

impl RecvComm {
    pub(crate) fn new(context: &Context, raw: Owned) -> Self {
        Self(Comm::new(context, raw, Table::close_recv))
    }

    /// Posts one receive of up to [`MAX_GROUP`] buffers. `None` means "not now".
    pub fn irecv(&self, group: &[Region<'_>]) -> Result<Option<Request>> {
        self.receive(group, STALE)
    }

    /// Posts a receive as NCCL does for LL and LL128: from v9, with the hint that it need not learn
    /// of the arrival.
    pub fn irecv_optional(&self, region: Region<'_>) -> Result<Option<Request>> {
        if self.table().version() < Version::V9 {
            return self.irecv(&[region]);
        }
        let hint = ptr::without_provenance_mut(NCCL_NET_OPTIONAL_RECV_COMPLETION);
        self.receive(&[region], hint)
    }

    fn receive(&self, group: &[Region<'_>], before: Opaque) -> Result<Option<Request>> {
        let mut data = column(group, |region| region.data);
        let mut sizes = column(group, |region| region.size);
        let mut tags = column(group, |region| region.tag);
        let mut mhandles = column(group, Region::mhandle);
        let mut phandles = column(group, |region| region.phandle);
        // SAFETY: each array has an entry per buffer, and registrations keep the buffers alive.
        self.post("irecv", before, group.len(), |request| unsafe {
            self.table().irecv_profiled(
                self.raw(),
                group.len() as c_int,
                data.as_mut_ptr(),
                sizes.as_mut_ptr(),
                tags.as_mut_ptr(),
                mhandles.as_mut_ptr(),
                phandles.as_mut_ptr(),
                request,
            )
        })
    }

    /// Calls `closeRecv` now and returns its result. Panics if a registration still lives.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

impl Deref for SendComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

impl Deref for RecvComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

/// Memory that is registered on a comm. Dropping it deregisters.
pub struct Registration {
    raw: Owned,
    memory: Arc<dyn Memory>,
    comm: Comm,
}

impl Registration {
    /// What `regMr` gave.
    pub fn raw(&self) -> Opaque {
        self.raw.raw()
    }

    /// The comm that it is on.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// The whole memory, even if only a part of it is registered.
    pub fn memory(&self) -> &dyn Memory {
        &*self.memory
    }

    /// `range` of the memory, with tag 0. The plugin is left to check that the range is registered.
    pub fn region(&self, range: Range<usize>) -> Region<'_> {
        Region {
            data: address(self.memory(), &range),
            size: range.len(),
            tag: 0,
            phandle: UNWATCHED,
            registration: Some(self),
        }
    }

    /// Calls `deregMr` and returns its result.
    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    /// Never deregisters. The memory then lives until the comm is closed.
    pub fn abandon(mut self) {
        self.raw.abandon();
        self.comm.0.abandoned.lock().push(Arc::clone(&self.memory));
    }

    fn release(&mut self) -> Result<()> {
        // SAFETY: the handle came from this comm, and this runs once.
        self.raw.release(|raw| unsafe { self.comm.table().dereg_mr(self.comm.raw(), raw) })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

/// A buffer to send or receive, with its tag.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    data: *mut c_void,
    size: usize,
    tag: c_int,
    phandle: Opaque,
    registration: Option<&'a Registration>,
}

impl Region<'_> {
    /// No bytes, at a null address, with no memory handle.
    pub const NULL: Self =
        Self { data: null_mut(), size: 0, tag: 0, phandle: UNWATCHED, registration: None };

    /// The same buffer with another tag.
    pub fn tagged(self, tag: c_int) -> Self {
        Self { tag, ..self }
    }

    /// The same buffer, whose [events](crate::profiler::events) are kept under the mark `parent`.
    /// With 0 it has no profiler handle.
    pub fn profiled(self, parent: usize) -> Self {
        Self { phandle: ptr::without_provenance_mut(parent), ..self }
    }

    fn mhandle(&self) -> Opaque {
        self.registration.map_or(null_mut(), Registration::raw)
    }
}

/// A posted send, receive or flush, for [`Comm::test`].
#[derive(Debug)]
pub struct Request {
    raw: Token,
    comm: Token,
    /// How many sizes `test` writes.
    sizes: usize,
    is_done: bool,
}

impl Request {
    /// What the posting call gave.
    pub fn raw(&self) -> Opaque {
        self.raw.0
    }
}

/// One field of each buffer, as an array for C.
fn column<'a, T>(group: &[Region<'a>], field: fn(&Region<'a>) -> T) -> ArrayVec<T, MAX_GROUP> {
    group.iter().map(field).collect()
}

pub(crate) fn address(memory: &dyn Memory, range: &Range<usize>) -> *mut c_void {
    let size = memory.size();
    assert!(
        range.start <= range.end && range.end <= size,
        "{range:?} is outside a buffer of {size} bytes"
    );
    memory.address().wrapping_add(range.start).cast()
}
