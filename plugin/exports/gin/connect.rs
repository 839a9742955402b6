//! The entry points that open and close things.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use nccl_sys::{NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET, ncclDebugLogger_t, ncclResult_t, ncclSuccess};
use weft_runtime::gin::{Listener, MAX_RANKS};
use weft_runtime::{Error, HandleBytes, Network, Result};

use crate::boundary::{self, Any, Out, array, guard, null, out};
use crate::{handles, logger, session};

pub unsafe extern "C" fn init(ctx: Out, _comm_id: u64, logger: ncclDebugLogger_t) -> ncclResult_t {
    guard("GIN init", || {
        logger::use_logger(logger);
        // SAFETY: NCCL passes null or a valid out-parameter.
        let ctx = unsafe { out("ctx", ctx, null_mut()) }?;
        *ctx = session::init_gin()?;
        Ok(())
    })
}

pub unsafe extern "C" fn finalize(ctx: Any) -> ncclResult_t {
    guard("GIN finalize", || {
        session::finalize_gin(ctx);
        Ok(())
    })
}

pub unsafe extern "C" fn listen(
    _ctx: Any,
    dev: c_int,
    handle: Any,
    listen_comm: Out,
) -> ncclResult_t {
    // SAFETY: the callee has the same contract with NCCL, and gets NCCL's arguments.
    unsafe { listen_by(Listener::open, dev, handle, listen_comm) }
}

pub unsafe fn listen_by(
    open: fn(Arc<Network>, i32) -> Result<(Listener, HandleBytes)>,
    dev: c_int,
    handle: Any,
    listen_comm: Out,
) -> ncclResult_t {
    guard("GIN listen", || {
        // SAFETY: NCCL passes null or a valid out-parameter for both, and the handle is an array of
        // bytes, which needs no alignment.
        let (listen_comm, handle) = unsafe {
            (out("listenComm", listen_comm, null_mut())?, out("handle", handle.cast(), [0; _])?)
        };
        let (listener, bytes) = open(session::network_for_gin()?, dev)?;
        (*listen_comm, *handle) = (session::keep_gin_listener(listener), bytes);
        Ok(())
    })
}

pub unsafe extern "C" fn connect(
    _ctx: Any,
    handles: Out,
    nranks: c_int,
    rank: c_int,
    listen_comm: Any,
    coll_comm: Out,
) -> ncclResult_t {
    guard("GIN connect", || {
        // SAFETY: NCCL passes null or a valid out-parameter.
        let coll_comm = unsafe { out("collComm", coll_comm, null_mut()) }?;
        // SAFETY: NCCL passes an array with a handle for each rank.
        let all = unsafe { all_handles(handles, nranks, rank) }?;
        *coll_comm =
            handles::give_group(session::gin_listener(listen_comm)?.connect(&all, rank as usize)?);
        Ok(())
    })
}

/// Borrows the handles that `connect` is given, after checking `rank` and `nranks`.
pub unsafe fn all_handles<'a>(
    handles: Out,
    nranks: c_int,
    rank: c_int,
) -> Result<Vec<&'a HandleBytes>> {
    if !(0..nranks).contains(&rank) || nranks as usize > MAX_RANKS {
        return Err(Error::argument(format_args!(
            "there is no rank {rank} of {nranks}; a group has 1 to {MAX_RANKS}"
        )));
    }
    // SAFETY: NCCL passes one pointer for each rank. Each is null or leads to the bytes of a
    // handle, which need no alignment.
    let all = unsafe {
        array("handles", handles, nranks as usize)?
            .iter()
            .map(|handle| handle.cast::<HandleBytes>().as_ref())
    };
    all.collect::<Option<_>>().ok_or_else(|| null("a handle"))
}

pub unsafe extern "C" fn close_listen(listen_comm: Any) -> ncclResult_t {
    guard("GIN closeListen", || session::close_gin_listener(listen_comm))
}

pub unsafe extern "C" fn close_coll(comm: Any) -> ncclResult_t {
    // SAFETY: NCCL gives up the comm here, and never uses it again.
    guard("closeColl", || unsafe { handles::close_group(comm) })
}

pub unsafe fn create_context(comm: Any, context: Out) -> ncclResult_t {
    guard("createContext", || {
        // SAFETY: NCCL passes null or a valid out-parameter, and a comm that is still open.
        let (context, _) = unsafe { (out("context", context, null_mut())?, handles::group(comm)?) };
        *context = comm;
        Ok(())
    })
}

pub extern "C" fn destroy_context(_context: *mut c_void) -> ncclResult_t {
    ncclSuccess
}

/// Registers a window, and stores its handle in each of `outs`. Of NCCL's `flags`, the one that
/// asks for strong ordering is not needed, since a signal is never written by a peer's NIC.
pub unsafe fn reg_mr(
    comm: Any,
    data: Any,
    size: usize,
    kind: c_int,
    dmabuf: Option<(c_int, u64)>,
    flags: u64,
    outs: &[Out],
) -> ncclResult_t {
    guard("regMrSym", || {
        let set = |handle| {
            // SAFETY: for each of these, NCCL passes null or a valid out-parameter.
            outs.iter().try_for_each(|&place| unsafe { out("mhandle", place, handle) }.map(drop))
        };
        let kind = set(null_mut()).and_then(|()| boundary::memory_kind(kind));
        // SAFETY: NCCL passes null or an open comm. It keeps the descriptor open for the call, and
        // the memory alive until `deregMrSym`.
        let (group, window) = unsafe {
            let dmabuf = dmabuf.and_then(|(fd, offset)| boundary::dmabuf(fd, offset));
            let group = handles::group(comm)?;
            (group, group.register(data as u64, size, kind, dmabuf)?)
        };
        if flags & NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET != 0 {
            group.declare_never_reset(window);
        }
        set(handles::give_number(window as usize))
    })
}

pub unsafe extern "C" fn dereg_mr(comm: Any, mhandle: Any) -> ncclResult_t {
    guard("deregMrSym", || {
        if mhandle.is_null() {
            return Ok(());
        }
        // SAFETY: NCCL passes a comm that is still open.
        unsafe { handles::group(comm) }?.deregister(handles::window(mhandle))
    })
}
