//! CollComms and their windows.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nccl_sys::NCCL_NET_MR_FLAG_FORCE_SO;

use super::raw::{Offer, Table};
use super::{Context, Place, Version};
use crate::comm::address;
use crate::error::require;
use crate::opaque::{Opaque, Owned, STALE};
use crate::{Memory, Result};

/// This rank's end of a group. It is closed once its clones, windows and proxies are gone too.
///
/// As in NCCL, one thread may register and deregister while another runs a proxy.
#[derive(Clone)]
pub struct CollComm(Arc<Group>);

struct Group {
    raw: Owned,
    rank: usize,
    ranks: usize,
    context: Context,
}

impl CollComm {
    pub(super) fn new(context: &Context, raw: Owned, rank: usize, ranks: usize) -> Self {
        Self(Arc::new(Group { raw, rank, ranks, context: context.clone() }))
    }

    /// The plugin's table.
    pub fn table(&self) -> &Table {
        self.0.context.table()
    }

    /// What `connect` gave.
    pub fn raw(&self) -> Opaque {
        self.0.raw.raw()
    }

    /// The caller's place in the group.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The size of the group.
    pub fn ranks(&self) -> usize {
        self.0.ranks
    }

    /// Makes a window of all of `memory`. It waits for every rank to do the same.
    pub fn register(&self, memory: &Arc<dyn Memory>) -> Result<Window> {
        self.register_with(memory, 0..memory.size(), 0, None)
    }

    /// Like [`Self::register`], with the flag that NCCL sets on an array of signals.
    pub fn register_signals(&self, memory: &Arc<dyn Memory>) -> Result<Window> {
        self.register_with(memory, 0..memory.size(), NCCL_NET_MR_FLAG_FORCE_SO, None)
    }

    /// Makes a window of `range`, perhaps through a DMA-BUF that starts where it does. Like NCCL,
    /// it closes `fd` at once.
    pub fn register_with(
        &self,
        memory: &Arc<dyn Memory>,
        range: Range<usize>,
        flags: u64,
        fd: Option<OwnedFd>,
    ) -> Result<Window> {
        let (data, size, kind) = (address(&**memory, &range), range.len(), memory.kind().raw());
        let offer = Offer { data, size, kind, flags, fd: fd.as_ref().map(AsRawFd::as_raw_fd) };
        let (mut mhandle, mut gin_handle) = (STALE, STALE);
        // SAFETY: the range is live memory of that kind, and the other pointers are to locals.
        unsafe { self.table().reg_mr_sym(self.raw(), offer, &mut mhandle, &mut gin_handle) }?;
        // A handle travels in 63 bits of a descriptor, which also rules out the stale value.
        let fits = (1..1 << 63).contains(&mhandle.addr());
        require(fits, "regMrSym", "gave no handle that NCCL can carry")?;
        let window =
            Window { raw: Owned::new(mhandle), memory: memory.clone(), comm: self.clone() };
        let is_one = self.table().version() >= Version::Rma14 || gin_handle == mhandle;
        require(is_one, "regMrSym", "gave two handles, which NCCL mixes up").map(|()| window)
    }

    /// Calls `closeColl` now and returns its result. Panics if the collComm is still in use.
    pub fn close(self) -> Result<()> {
        Arc::into_inner(self.0).expect("the collComm is still in use").release()
    }
}

impl Group {
    fn release(&mut self) -> Result<()> {
        // SAFETY: the collComm came from `connect`, and this runs once.
        self.raw.release(|raw| unsafe { self.context.table().close_coll(raw) })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

/// Memory that every rank of a collComm has registered together. Dropping it deregisters.
pub struct Window {
    raw: Owned,
    memory: Arc<dyn Memory>,
    comm: CollComm,
}

impl Window {
    /// What `regMrSym` gave.
    pub fn raw(&self) -> Opaque {
        self.raw.raw()
    }

    /// This rank's whole memory, even if only a part of it is registered.
    pub fn memory(&self) -> &Arc<dyn Memory> {
        &self.memory
    }

    /// The place `offset` bytes from the start of the registration.
    pub fn at(&self, offset: usize) -> Place<'_> {
        // SAFETY: the place borrows the window, so the window stays registered.
        unsafe { Place::from_raw(self.raw(), offset) }
    }

    /// Calls `deregMrSym` and returns its result.
    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let comm = &self.comm;
        // SAFETY: the handle came from this collComm, and this runs once.
        self.raw.release(|raw| unsafe { comm.table().dereg_mr_sym(comm.raw(), raw) })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
