//! The entry points that open and close things.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use nccl_sys::{
    NCCL_NET_HANDLE_MAXSIZE, ncclDebugLogger_t, ncclNetCommConfig_v11_t, ncclProfilerCallback_t,
    ncclResult_t,
};
use weft_runtime::HandleBytes;

use crate::boundary::{guard, null, out};
use crate::session::{self, Caller};
use crate::{handles, logger, profiler};

const _: () = assert!(size_of::<HandleBytes>() == NCCL_NET_HANDLE_MAXSIZE);

pub unsafe fn init_for_good(
    table: u8,
    logger: ncclDebugLogger_t,
    profiler: ncclProfilerCallback_t,
) -> ncclResult_t {
    guard("init", || {
        logger::use_logger(logger);
        session::init_for_good(logger::owner(logger, Some(table)))?;
        profiler::use_callback(profiler)
    })
}

pub unsafe extern "C" fn init<const TABLE: u8>(
    ctx: *mut *mut c_void,
    comm_id: u64,
    _config: *mut ncclNetCommConfig_v11_t,
    logger: ncclDebugLogger_t,
    profiler: ncclProfilerCallback_t,
) -> ncclResult_t {
    guard("init", || {
        logger::use_logger(logger);
        // SAFETY: NCCL passes null or a valid out-parameter.
        let ctx = unsafe { out("ctx", ctx, null_mut()) }?;
        *ctx = session::init(logger::owner(logger, Some(TABLE)), comm_id)?;
        profiler::use_callback(profiler)
    })
}

pub unsafe extern "C" fn finalize(ctx: *mut c_void) -> ncclResult_t {
    guard("finalize", || {
        session::finalize(ctx);
        Ok(())
    })
}

pub unsafe fn listen(
    caller: Caller,
    dev: c_int,
    handle: *mut c_void,
    listen_comm: *mut *mut c_void,
) -> ncclResult_t {
    guard("listen", || {
        // SAFETY: NCCL passes null or a valid out-parameter for both, and the handle is an array of
        // bytes, which needs no alignment.
        let (listen_comm, handle) = unsafe {
            (out("listenComm", listen_comm, null_mut())?, out("handle", handle.cast(), [0; _])?)
        };
        let (listener, bytes) = caller.context()?.listen(dev)?;
        (*listen_comm, *handle) = (session::keep_listener(caller, listener), bytes);
        Ok(())
    })
}

pub unsafe fn connect(
    caller: Caller,
    dev: c_int,
    handle: *mut c_void,
    send_comm: *mut *mut c_void,
) -> ncclResult_t {
    guard("connect", || {
        // SAFETY: NCCL passes null or a valid out-parameter.
        let send_comm = unsafe { out("sendComm", send_comm, null_mut()) }?;
        // SAFETY: NCCL passes null or the bytes of a handle, which need no alignment.
        let handle =
            unsafe { handle.cast::<HandleBytes>().as_ref() }.ok_or_else(|| null("handle"))?;
        *send_comm = handles::give_comm(caller.context()?.connect(dev, handle)?, dev);
        Ok(())
    })
}

pub unsafe extern "C" fn accept(
    listen_comm: *mut c_void,
    recv_comm: *mut *mut c_void,
) -> ncclResult_t {
    guard("accept", || {
        // SAFETY: NCCL passes null or a valid out-parameter.
        let recv_comm = unsafe { out("recvComm", recv_comm, null_mut()) }?;
        let listener = session::listener(listen_comm)?;
        *recv_comm = handles::give_comm(listener.accept()?, listener.device());
        Ok(())
    })
}

pub unsafe extern "C" fn close_listen(listen_comm: *mut c_void) -> ncclResult_t {
    guard("closeListen", || session::close_listener(listen_comm))
}

pub unsafe extern "C" fn close_send(comm: *mut c_void) -> ncclResult_t {
    // SAFETY: NCCL gives up the comm here, and never uses it again.
    guard("closeSend", || unsafe { handles::close_comm(comm, true) })
}

pub unsafe extern "C" fn close_recv(comm: *mut c_void) -> ncclResult_t {
    // SAFETY: NCCL gives up the comm here, and never uses it again.
    guard("closeRecv", || unsafe { handles::close_comm(comm, false) })
}
