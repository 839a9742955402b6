//! Calls Gin v14 and v15 as NCCL does. Each value closes what it stands for when it is dropped.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};
use std::sync::Arc;

use libloading::Library;
use nccl_sys::*;
use weft_host::{Code, Memory, MemoryKind, Result, log};
use weft_tests::{artifacts, gpu};

use super::Kernel;

pub type Handle = [u8; weft_host::Handle::BYTES];

/// Calls a member that both tables have in the same place and with the same signature.
macro_rules! call {
    ($members:expr, $member:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are what the contract asks for, and what they lead to outlives the call.
        Code::check(stringify!($member), unsafe { $members.$member.unwrap()($($argument),*) })
    };
}

/// One communicator's use of a table. Pointers are kept as numbers, so that threads can share them.
pub struct Table {
    pub v15: &'static ncclGin_v15_t,
    /// The table in use, if that is v14. `v15` then points to the same memory.
    pub v14: Option<&'static ncclGin_v14_t>,
    ctx: usize,
}

// SAFETY: the tables are only read.
unsafe impl Sync for Table {}

impl Table {
    pub fn init(version: u8) -> Self {
        gpu().make_current().unwrap();
        // SAFETY: the library is the plugin under test, which is never unloaded, and both tables
        // have one size.
        let (v15, v14) = unsafe {
            let library = ManuallyDrop::new(Library::new(artifacts::library()).unwrap());
            let name = format!("ncclGinPlugin_v{version}");
            let address = *library.get::<*const ncclGin_v15_t>(name.as_bytes()).unwrap();
            (&*address, (version == 14).then(|| &*address.cast()))
        };
        let mut ctx = null_mut();
        call!(v15, init(&mut ctx, 1, Some(log::logger()))).unwrap();
        Self { v15, v14, ctx: ctx.expose_provenance() }
    }

    pub fn devices(&self) -> c_int {
        let mut count = -1;
        call!(self.v15, devices(&mut count)).unwrap();
        count
    }

    pub fn properties(&self, device: c_int) -> ncclNetProperties_v12_t {
        let mut properties = ncclNetProperties_v12_t::default();
        call!(self.v15, getProperties(device, &mut properties)).unwrap();
        properties
    }

    /// What `getGinProperties` leaves of eight bytes that were all 0xff.
    pub fn gin_properties(&self) -> [u8; 8] {
        let mut word = u64::MAX;
        call!(self.v15, getGinProperties((&raw mut word).cast())).unwrap();
        word.to_ne_bytes()
    }

    pub fn listen(&self, device: c_int) -> Result<(Listener<'_>, Handle)> {
        let (mut handle, mut raw): (Handle, _) = ([0; _], null_mut());
        call!(self.v15, listen(pointer(self.ctx), device, handle.as_mut_ptr().cast(), &mut raw))?;
        Ok((Listener { table: self, raw: raw.expose_provenance() }, handle))
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        call!(self.v15, finalize(pointer(self.ctx))).unwrap();
    }
}

pub struct Listener<'a> {
    table: &'a Table,
    raw: usize,
}

impl<'a> Listener<'a> {
    pub fn connect(self, handles: &[Handle], rank: usize) -> Result<Comm<'a>> {
        self.connect_unless(handles, rank, null_mut())
    }

    pub fn connect_unless(
        self,
        handles: &[Handle],
        rank: usize,
        abort: *mut u32,
    ) -> Result<Comm<'a>> {
        let (table, ranks, mut raw) = (self.table, handles.len(), null_mut());
        let mut all: Vec<*mut c_void> =
            handles.iter().map(|it| it.as_ptr().cast_mut().cast()).collect();
        let (ctx, all, listener) = (pointer(table.ctx), all.as_mut_ptr(), pointer(self.raw));
        let (count, own) = (ranks as c_int, rank as c_int);
        match table.v14 {
            Some(v14) => call!(v14, connect(ctx, all, count, own, listener, &mut raw)),
            None => call!(table.v15, connect(ctx, all, count, own, listener, &mut raw, abort)),
        }?;
        Ok(Comm { table, raw: raw.expose_provenance(), rank, ranks })
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        call!(self.table.v15, closeListen(pointer(self.raw))).unwrap();
    }
}

/// What `createContext` is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub contexts: c_int,
    pub signals: c_int,
    pub counters: c_int,
    pub queue_depth: c_int,
    pub backend: c_int,
}

impl Shape {
    pub const SMALL: Self =
        Self { contexts: 2, signals: 4, counters: 1, queue_depth: 0, backend: 2 };
}

pub struct Comm<'a> {
    table: &'a Table,
    raw: usize,
    pub rank: usize,
    pub ranks: usize,
}

impl Comm<'_> {
    pub fn next(&self) -> usize {
        (self.rank + 1) % self.ranks
    }

    pub fn create(&self, shape: Shape) -> Result<Contexts<'_>> {
        let (comm, mut raw, mut device) = (pointer(self.raw), null_mut(), null_mut());
        macro_rules! config {
            ($type:ident) => {
                &mut $type {
                    nSignals: shape.signals,
                    nCounters: shape.counters,
                    nContexts: shape.contexts,
                    queueDepth: shape.queue_depth,
                    trafficClass: -1,
                    backendVersion: shape.backend,
                    ..Default::default()
                }
            };
        }
        let (old, new) = (config!(ncclGinConfig_v14_t), config!(ncclGinConfig_v15_t));
        match self.table.v14 {
            Some(v14) => call!(v14, createContext(comm, old, &mut raw, &mut device)),
            None => call!(self.table.v15, createContext(comm, new, &mut raw, &mut device)),
        }?;
        // SAFETY: the plugin keeps the handle until the contexts are destroyed.
        let device = unsafe { *device };
        assert_eq!(
            (device.netDeviceType, device.netDeviceVersion, device.needsProxyProgress),
            (5, 0, 0)
        );
        let (raw, address) = (raw.expose_provenance(), device.handle as u64);
        Ok(Contexts { comm: self, raw, address, shape })
    }

    pub fn register(&self, memory: &Arc<dyn Memory>) -> Result<Window<'_>> {
        let (mut raw, mut on_gpu, data) = (null_mut(), null_mut(), memory.address().cast());
        let kind = if memory.kind() == MemoryKind::Cuda { NCCL_PTR_CUDA } else { NCCL_PTR_HOST };
        let (comm, size) = (pointer(self.raw), memory.size());
        call!(self.table.v15, regMrSym(comm, data, size, kind as c_int, 0, &mut raw, &mut on_gpu))?;
        assert!(!raw.is_null());
        let (raw, address) = (raw.expose_provenance(), on_gpu as u64);
        Ok(Window { comm: self, raw, address, memory: Arc::clone(memory) })
    }
}

impl Drop for Comm<'_> {
    fn drop(&mut self) {
        call!(self.table.v15, closeColl(pointer(self.raw))).unwrap();
    }
}

pub struct Contexts<'a> {
    comm: &'a Comm<'a>,
    raw: usize,
    address: u64,
    pub shape: Shape,
}

impl Contexts<'_> {
    pub fn kernel(&self, context: usize) -> Kernel {
        Kernel::new(self.address, context, self.shape.backend)
    }

    pub fn has_error(&self) -> bool {
        let mut has_error = false;
        call!(self.comm.table.v15, queryLastError(pointer(self.raw), &mut has_error)).unwrap();
        has_error
    }
}

impl Drop for Contexts<'_> {
    fn drop(&mut self) {
        call!(self.comm.table.v15, destroyContext(pointer(self.raw))).unwrap();
    }
}

pub struct Window<'a> {
    comm: &'a Comm<'a>,
    raw: usize,
    /// The address by which a kernel names the window.
    pub address: u64,
    pub memory: Arc<dyn Memory>,
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        call!(self.comm.table.v15, deregMrSym(pointer(self.comm.raw), pointer(self.raw))).unwrap();
    }
}
