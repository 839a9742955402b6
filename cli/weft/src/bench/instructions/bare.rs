//! Two endpoints of `efa-direct` with nothing above them, set up so that libfabric takes no lock
//! and looks up no source. Nothing is closed before the process ends.

use std::env;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libfabric_sys as sys;
use weft_host::{HostMemory, Memory};

const MEMORY_BYTES: usize = 4096;

/// Calls `object->table->function(object, arguments...)` as libfabric's inline functions do. It goes
/// inside an `unsafe` block that vouches for the object and the arguments.
macro_rules! call {
    ($object:expr, $table:ident.$function:ident($($argument:expr),*)) => {{
        let function = (*(*$object).$table).$function.context("the provider lacks a function")?;
        function($object.cast() $(, $argument)*) as isize
    }};
}

/// Like `call!`, and returns an error if the call fails.
macro_rules! must {
    ($object:expr, $table:ident.$function:ident $arguments:tt) => {{
        let status = call!($object, $table.$function $arguments);
        ensure!(status >= 0, "libfabric's {} failed with {status}", stringify!($function));
    }};
}

/// An endpoint with its completion queue and its registered memory. Methods take offsets into that
/// memory. At most one receive and one other operation are under way.
pub struct End {
    endpoint: *mut sys::fid_ep,
    cq: *mut sys::fid_cq,
    av: *mut sys::fid_av,
    memory: &'static HostMemory,
    descriptor: *mut c_void,
    key: u64,
    /// libfabric's contexts for the receive and for the other operation.
    contexts: [*mut c_void; 2],
    /// The other end: its number in `av`, the address of its memory, and the key to that.
    peer: (sys::fi_addr_t, u64, u64),
}

/// Opens an end on each of the first two NICs, with the libfabric that the rig has chosen.
pub fn open_pair() -> Result<[End; 2]> {
    let path = env::var_os("WEFT_LIBFABRIC").unwrap_or_else(|| "libfabric.so.1".into());
    // SAFETY: it is the libfabric that the plugins load too.
    let library = unsafe { sys::Library::open(&path) }?;
    let first = discover(&library)?;
    // SAFETY: the entries of the list are valid, and never freed.
    let mut ends = unsafe {
        let second = Some((*first).next).filter(|next| !next.is_null()).unwrap_or(first);
        [End::open(&library, first)?, End::open(&library, second)?]
    };
    let [near, far] = &mut ends;
    near.meet(far).and(far.meet(near))?;
    Ok(ends)
}

fn discover(library: &sys::Library) -> Result<*mut sys::fi_info> {
    let mut list = null_mut();
    // SAFETY: a blank `fi_info` has all its attribute structs. It is never freed, so it may name
    // static strings.
    let status = unsafe {
        let hints = (library.fi_dupinfo)(null());
        ensure!(!hints.is_null(), "libfabric has no memory");
        (*hints).caps = sys::FI_MSG | sys::FI_RMA;
        (*hints).mode = sys::FI_CONTEXT2;
        (*(*hints).ep_attr).type_ = sys::FI_EP_RDM;
        (*(*hints).domain_attr).cq_data_size = 4;
        (*(*hints).domain_attr).mr_mode =
            sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;
        (*(*hints).fabric_attr).prov_name = c"efa".as_ptr().cast_mut();
        (*(*hints).fabric_attr).name = c"efa-direct".as_ptr().cast_mut();
        (library.fi_getinfo)(sys::fi_version(1, 22), null(), null(), 0, hints, &mut list)
    };
    ensure!(status == 0, "this needs efa-direct, with writes that use up no receive");
    Ok(list)
}

impl End {
    /// # Safety
    /// `info` is an entry from `library` that is never freed.
    unsafe fn open(library: &sys::Library, info: *mut sys::fi_info) -> Result<Self> {
        let memory = Box::leak(Box::new(HostMemory::new(MEMORY_BYTES)?));
        let (mut fabric, mut domain, mut region) = (null_mut(), null_mut(), null_mut());
        let (mut av, mut cq, mut endpoint) = (null_mut(), null_mut(), null_mut());
        let mut av_attr = sys::fi_av_attr { type_: sys::FI_AV_TABLE, ..Default::default() };
        let mut cq_attr = sys::fi_cq_attr { format: sys::FI_CQ_FORMAT_DATA, ..Default::default() };
        let access = sys::FI_SEND | sys::FI_RECV | sys::FI_WRITE | sys::FI_REMOTE_WRITE;
        // SAFETY: each object is used only once the call that opens it has succeeded, and starts
        // with a `fid`. The other pointers are to locals, and to memory that is never freed.
        let (descriptor, key) = unsafe {
            (*(*info).domain_attr).threading = sys::FI_THREAD_DOMAIN;
            (*(*info).domain_attr).control_progress = sys::FI_PROGRESS_CONTROL_UNIFIED;
            let status = (library.fi_fabric)((*info).fabric_attr, &mut fabric, null_mut());
            ensure!(status == 0, "libfabric's fi_fabric failed with {status}");
            must!(fabric, ops.domain(info, &mut domain, null_mut()));
            must!(domain, ops.av_open(&mut av_attr, &mut av, null_mut()));
            must!(domain, ops.cq_open(&mut cq_attr, &mut cq, null_mut()));
            must!(domain, ops.endpoint(info, &mut endpoint, null_mut()));
            let fid = endpoint.cast::<sys::fid>();
            must!(fid, ops.bind(av.cast(), 0));
            must!(fid, ops.bind(cq.cast(), sys::FI_TRANSMIT | sys::FI_RECV));
            must!(fid, ops.control(sys::FI_ENABLE as c_int, null_mut()));
            let start = memory.address().cast();
            must!(domain, mr.reg(start, MEMORY_BYTES, access, 0, 0, 0, &mut region, null_mut()));
            ((*region).mem_desc, (*region).key)
        };
        let contexts = [(); 2].map(|()| Box::into_raw(Box::new([0_usize; 8])).cast());
        Ok(Self { endpoint, cq, av, memory, descriptor, key, contexts, peer: (0, 0, 0) })
    }

    fn meet(&mut self, other: &Self) -> Result<()> {
        let mut name = [0_u64; 32];
        let (mut len, mut number) = (size_of_val(&name), 0);
        // SAFETY: both objects are open, and there is room for as many bytes as `len` says.
        unsafe {
            must!(other.endpoint, cm.getname(name.as_mut_ptr().cast(), &mut len));
            must!(self.av, ops.insert(name.as_ptr().cast(), 1, &mut number, 0, null_mut()));
        }
        self.peer = (number, other.memory.address().addr() as u64, other.key);
        Ok(())
    }

    pub fn store(&self, at: usize, bytes: &[u8]) {
        self.memory.write(at, bytes);
    }

    pub fn load<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.memory.read(at, &mut bytes);
        bytes
    }

    fn span(&self, at: usize, len: usize) -> *mut c_void {
        assert!(at + len <= MEMORY_BYTES);
        self.memory.address().wrapping_add(at).cast()
    }

    pub fn receive(&self, at: usize, len: usize) -> Result<()> {
        let (bytes, from, context) = (self.span(at, len), sys::FI_ADDR_UNSPEC, self.contexts[0]);
        // SAFETY: the bytes are in the region of that descriptor, and the context is never freed.
        unsafe { must!(self.endpoint, msg.recv(bytes, len, self.descriptor, from, context)) };
        Ok(())
    }

    pub fn send(&self, at: usize, len: usize) -> Result<()> {
        let (bytes, to, context) = (self.span(at, len), self.peer.0, self.contexts[1]);
        // SAFETY: as in `receive`.
        unsafe { must!(self.endpoint, msg.send(bytes, len, self.descriptor, to, context)) };
        Ok(())
    }

    /// Writes to the same offset of the other end, which gets a completion only if there is `data`.
    pub fn write(&self, at: usize, len: usize, data: Option<u64>) -> Result<()> {
        let (bytes, local, context) = (self.span(at, len), self.descriptor, self.contexts[1]);
        let (to, there, key) = (self.peer.0, self.peer.1 + at as u64, self.peer.2);
        // SAFETY: as in `receive`, and the other end's memory is as large.
        unsafe {
            match data {
                Some(data) => must!(
                    self.endpoint,
                    rma.writedata(bytes, len, local, data, to, there, key, context)
                ),
                None => must!(self.endpoint, rma.write(bytes, len, local, to, there, key, context)),
            }
        }
        Ok(())
    }

    /// Reads the queue once, and fails unless it finds the `expected` completions, at most two. It
    /// asks for no more than those.
    pub fn complete(&self, expected: usize) -> Result<()> {
        let mut entries = [sys::fi_cq_data_entry::default(); 2];
        let room = &mut entries[..expected.max(1)];
        // SAFETY: the queue is open, and there is room for that many entries of its format.
        let status = unsafe { call!(self.cq, ops.read(room.as_mut_ptr().cast(), room.len())) };
        let found = if status == -sys::FI_EAGAIN as isize { 0 } else { status };
        ensure!(found == expected as isize, "a read of the queue gave {status}, not {expected}");
        Ok(())
    }
}
