//! `ncclGinPlugin_v14` and `v15`: GPU-driven GIN.
//!
//! None of these calls is on the data path, so NCCL holds comms and contexts by number. That lets
//! `closeColl` sweep the contexts of device communicators that were never destroyed.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use nccl_sys::*;
use parking_lot::Mutex;
use weft_runtime::gda::{Comm, Request};
use weft_runtime::gin::Listener;
use weft_runtime::{Error, Result};

use crate::boundary::{self, Any, Out, Table, adapters, guard, null, out};
use crate::gin::connect::{all_handles, close_listen, finalize, init, listen_by};
use crate::name::name;
use crate::properties::{devices, get_properties};
use crate::{handles, session};

macro_rules! table {
    ($symbol:ident: $type:ident { $($member:ident: $function:expr),* }) => {
        #[unsafe(no_mangle)]
        static $symbol: Table<$type> = Table($type {
            name: name(),
            init: Some(init),
            devices: Some(devices::<NCCL_NET_DEVICE_GIN_EFA_GDA>),
            getProperties: Some(get_properties::<_, NCCL_NET_DEVICE_GIN_EFA_GDA>),
            listen: Some(listen),
            regMrSym: Some(reg_mr_plain),
            regMrSymDmaBuf: Some(reg_dmabuf),
            deregMrSym: Some(dereg_mr),
            destroyContext: Some(destroy_context),
            closeColl: Some(close_coll),
            closeListen: Some(close_listen),
            ginProgress: Some(progress),
            queryLastError: Some(query_last_error),
            finalize: Some(finalize),
            $($member: Some($function),)*
        });
    };
}

table!(ncclGinPlugin_v14: ncclGin_v14_t {
    getGinProperties: properties_v14, connect: connect_v14, createContext: create_v14
});
table!(ncclGinPlugin_v15: ncclGin_v15_t {
    getGinProperties: properties_v15, connect: connect, createContext: create_v15
});

/// Makes a `Request` of the fields that both versions of the config have.
macro_rules! request {
    ($config:expr) => {
        $config.map(|config| Request {
            contexts: config.nContexts,
            signals: config.nSignals,
            counters: config.nCounters,
            queue_depth: config.queueDepth,
            backend_version: config.backendVersion,
        })
    };
}

// A signal is a counter of the NIC, so it is weak and cannot lie in a window. Each signal takes a
// queue pair, so v15 asks NCCL for the barrier that uses few signals.
adapters! {
    properties_v14(place: *mut ncclGinProperties_v14_t) => give(place, Default::default());
    properties_v15(place: *mut ncclGinProperties_v15_t)
        => give(place, ncclGinProperties_v15_t { barrierOptions: NCCL_GIN_BARRIER_SIGNAL_EFFICIENT, ..Default::default() });

    listen(_ctx: Any, dev: c_int, handle: Any, out: Out) => listen_by(Listener::open_for_gda, dev, handle, out);
    connect_v14(ctx: Any, handles: Out, ranks: c_int, rank: c_int, listener: Any, out: Out)
        => connect(ctx, handles, ranks, rank, listener, out, null_mut());

    create_v14(comm: Any, config: *mut ncclGinConfig_v14_t, out: Out, dev: *mut *mut DeviceHandle)
        => create_context(comm, request!(config.as_ref()), out, dev);
    create_v15(comm: Any, config: *mut ncclGinConfig_v15_t, out: Out, dev: *mut *mut DeviceHandle)
        => create_context(comm, request!(config.as_ref()), out, dev);

    reg_mr_plain(comm: Any, data: Any, size: usize, kind: c_int, _flags: u64, out: Out, on_gpu: Out)
        => reg_dmabuf(comm, data, size, kind, 0, -1, 0, out, on_gpu);
}

type DeviceHandle = ncclNetDeviceHandle_v11_t;

/// The contexts that one call of `createContext` has made.
struct Contexts {
    comm: usize,
    number: u32,
    _device_handle: Box<DeviceHandle>,
}

// SAFETY: the pointer in the handle is an address on the GPU, which is never followed here.
unsafe impl Send for Contexts {}

static COMMS: Mutex<BTreeMap<usize, Arc<Comm>>> = Mutex::new(BTreeMap::new());
static CONTEXTS: Mutex<BTreeMap<usize, Contexts>> = Mutex::new(BTreeMap::new());

fn comm(number: usize) -> Result<Arc<Comm>> {
    COMMS.lock().get(&number).cloned().ok_or_else(no_comm)
}

fn comm_of(context: Any) -> Result<Arc<Comm>> {
    let number = CONTEXTS.lock().get(&context.addr()).map(|contexts| contexts.comm);
    comm(number.ok_or_else(no_context)?)
}

fn no_comm() -> Error {
    Error::argument("the collComm is NULL, closed, or not from this table's `connect`")
}

fn no_context() -> Error {
    Error::argument("the context is NULL, destroyed, or not from this table's `createContext`")
}

unsafe fn give<T>(place: *mut T, properties: T) -> ncclResult_t {
    // SAFETY: NCCL passes null or a valid out-parameter.
    guard("getGinProperties", || unsafe { out("ginProps", place, properties) }.map(drop))
}

unsafe extern "C" fn connect(
    _ctx: Any,
    handles: Out,
    nranks: c_int,
    rank: c_int,
    listen_comm: Any,
    coll_comm: Out,
    abort_flag: *mut u32,
) -> ncclResult_t {
    guard("GIN connect", || {
        // SAFETY: NCCL passes null or a valid out-parameter, and an array with a handle for each
        // rank.
        let (coll_comm, all) = unsafe {
            (out("collComm", coll_comm, null_mut())?, all_handles(handles, nranks, rank)?)
        };
        // SAFETY: NCCL keeps the flag alive for the call. The read is volatile, since another
        // thread may set the flag.
        let is_aborted = || !abort_flag.is_null() && unsafe { abort_flag.read_volatile() } != 0;
        let comm =
            Comm::connect(&*session::gin_listener(listen_comm)?, &all, rank as usize, is_aborted)?;
        *coll_comm = session::new_handle();
        COMMS.lock().insert(coll_comm.addr(), comm.into());
        Ok(())
    })
}

unsafe extern "C" fn close_coll(coll_comm: Any) -> ncclResult_t {
    guard("closeColl", || {
        CONTEXTS.lock().retain(|_, contexts| contexts.comm != coll_comm.addr());
        let comm = COMMS.lock().remove(&coll_comm.addr());
        if comm.is_some() || coll_comm.is_null() { Ok(()) } else { Err(no_comm()) }
    })
}

unsafe fn create_context(
    coll_comm: Any,
    request: Option<Request>,
    context: Out,
    dev: *mut *mut DeviceHandle,
) -> ncclResult_t {
    guard("createContext", || {
        // SAFETY: for each of these, NCCL passes null or a valid out-parameter.
        let outs =
            unsafe { (out("ginCtx", context, null_mut()), out("devHandle", dev, null_mut())) };
        let outs = outs.0.and_then(|context| Ok((context, outs.1?)));
        let request =
            outs.as_ref().map_err(Clone::clone).and(request.ok_or_else(|| null("config")));
        let (made, size) = comm(coll_comm.addr())?.create_contexts(request)?;
        let (context, dev) = outs?;
        let mut handle = Box::new(DeviceHandle {
            netDeviceType: NCCL_NET_DEVICE_GIN_EFA_GDA,
            netDeviceVersion: 0,
            handle: ptr::without_provenance_mut(made.address as usize),
            size,
            needsProxyProgress: 0,
        });
        (*context, *dev) = (session::new_handle(), &raw mut *handle);
        let contexts =
            Contexts { comm: coll_comm.addr(), number: made.number, _device_handle: handle };
        CONTEXTS.lock().insert(context.addr(), contexts);
        Ok(())
    })
}

unsafe extern "C" fn destroy_context(context: Any) -> ncclResult_t {
    guard("destroyContext", || {
        let contexts = CONTEXTS.lock().remove(&context.addr());
        match contexts {
            Some(contexts) => {
                comm(contexts.comm).map(|comm| comm.destroy_contexts(contexts.number))
            }
            None if context.is_null() => Ok(()),
            None => Err(no_context()),
        }
    })
}

/// The flags are ignored: EFA has no ordering to ask for, and no signal lies in a window.
unsafe extern "C" fn reg_dmabuf(
    coll_comm: Any,
    data: Any,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    _flags: u64,
    mhandle: Out,
    gin_handle: Out,
) -> ncclResult_t {
    guard("regMrSym", || {
        // SAFETY: for each of these, NCCL passes null or a valid out-parameter.
        let outs = unsafe {
            (out("mhandle", mhandle, null_mut()), out("ginHandle", gin_handle, null_mut()))
        };
        let outs = outs.0.and_then(|mhandle| Ok((mhandle, outs.1?)));
        let kind = outs.as_ref().map_err(Clone::clone).and_then(|_| boundary::memory_kind(kind));
        let comm = comm(coll_comm.addr())?;
        // SAFETY: NCCL keeps the descriptor open for the call, and the memory until `deregMrSym`.
        let made = unsafe { comm.register(data as u64, size, kind, boundary::dmabuf(fd, offset)) }?;
        let (mhandle, gin_handle) = outs?;
        *mhandle = handles::give_number(made.number as usize);
        *gin_handle = ptr::without_provenance_mut(made.address as usize);
        Ok(())
    })
}

unsafe extern "C" fn dereg_mr(coll_comm: Any, mhandle: Any) -> ncclResult_t {
    guard("deregMrSym", || match mhandle.is_null() {
        true => Ok(()),
        false => comm(coll_comm.addr())?.deregister(handles::window(mhandle)),
    })
}

/// NCCL need not call this, since the kernels and the NICs do all the work. It only reports a
/// failure.
unsafe extern "C" fn progress(context: Any) -> ncclResult_t {
    guard("GIN progress", || comm_of(context)?.check())
}

unsafe extern "C" fn query_last_error(context: Any, has_error: *mut bool) -> ncclResult_t {
    guard("queryLastError", || {
        // SAFETY: NCCL passes null or a valid out-parameter.
        let has_error = unsafe { out("hasError", has_error, false) }?;
        let checked = comm_of(context)?.check();
        *has_error = checked.inspect_err(|error| boundary::warn("queryLastError", error)).is_err();
        Ok(())
    })
}
