//! `ncclNetPlugin_v6` to `v12`: one implementation, and what each version does differently.

mod connect;
mod data;

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_sys::*;

use self::connect::{
    accept, close_listen, close_recv, close_send, connect, finalize, init, init_for_good, listen,
};
use self::data::{dereg_mr, iflush, irecv, irecv_of_ints, isend, reg_mr, reg_mr_dmabuf, test};
use crate::boundary::{Any, Out, Table, adapters};
use crate::name::name;
use crate::properties::{self, Version, devices};
use crate::session::{self, Caller};

/// Exports a table with the members that every version shares, and those given.
macro_rules! table {
    ($symbol:ident: $type:ident { $($member:ident: $function:expr),* $(,)? } $(without $($absent:ident),+)?) => {
        #[unsafe(no_mangle)]
        static $symbol: Table<$type> = Table($type {
            name: name(),
            devices: Some(devices::<NCCL_NET_DEVICE_HOST>),
            getProperties: Some(get_properties),
            regMr: Some(reg_mr),
            regMrDmaBuf: Some(reg_mr_dmabuf),
            deregMr: Some(dereg_mr),
            iflush: Some(iflush),
            test: Some(test),
            closeSend: Some(close_send),
            closeRecv: Some(close_recv),
            closeListen: Some(close_listen),
            $($member: Some($function),)*
            $($($absent: None,)+)?
        });
    };
}

table!(ncclNetPlugin_v6: ncclNet_v6_t {
    init: init_v6, listen: listen_v6, connect: connect_v6, accept: accept, isend: isend_v6, irecv: irecv_of_ints,
});
table!(ncclNetPlugin_v7: ncclNet_v7_t {
    init: init_v7, listen: listen_v6, connect: connect_v7, accept: accept_v7, isend: isend_v6, irecv: irecv_of_ints,
} without getDeviceMr, irecvConsumed);
table!(ncclNetPlugin_v8: ncclNet_v8_t {
    init: init_v8, listen: listen_v6, connect: connect_v7, accept: accept_v7, isend: isend_v6, irecv: irecv_of_ints,
} without getDeviceMr, irecvConsumed);
table!(ncclNetPlugin_v9: ncclNet_v9_t {
    init: init_v9, listen: listen_v6, connect: connect_v7, accept: accept_v7, isend: isend_v9, irecv: irecv_v9,
} without getDeviceMr, irecvConsumed, makeVDevice);
table!(ncclNetPlugin_v10: ncclNet_v10_t {
    init: init_v10, listen: listen_v6, connect: connect_v10, accept: accept_v7, isend: isend, irecv: irecv,
} without getDeviceMr, irecvConsumed, makeVDevice);
table!(ncclNetPlugin_v11: ncclNet_v11_t {
    init: init::<11>, listen: listen_v11, connect: connect_v11, accept: accept_v7, isend: isend, irecv: irecv, finalize: finalize,
} without getDeviceMr, irecvConsumed, makeVDevice, setNetAttr);
table!(ncclNetPlugin_v12: ncclNet_v12_t {
    init: init::<12>, listen: listen_v11, connect: connect_v11, accept: accept_v7, isend: isend, irecv: irecv, finalize: finalize,
} without getDeviceMr, irecvConsumed, makeVDevice, setNetAttr);

unsafe extern "C" fn get_properties<P: Version>(dev: c_int, out: *mut P) -> ncclResult_t {
    session::on_properties();
    // SAFETY: the callee has the same contract with NCCL, and gets NCCL's arguments.
    unsafe { properties::get_properties::<P, NCCL_NET_DEVICE_HOST>(dev, out) }
}

/// The out-parameter for plugins that have device code. It may be null, and Weft leaves it alone.
type Offload = *mut *mut ncclNetDeviceHandle_v7_t;

adapters! {
    init_v6(logger: ncclDebugLogger_t) => init_for_good(6, logger, None);
    init_v7(logger: ncclDebugLogger_t) => init_for_good(7, logger, None);
    init_v8(logger: ncclDebugLogger_t) => init_for_good(8, logger, None);
    init_v9(logger: ncclDebugLogger_t) => init_for_good(9, logger, None);
    init_v10(logger: ncclDebugLogger_t, profiler: ncclProfilerCallback_t) => init_for_good(10, logger, profiler);

    listen_v6(dev: c_int, handle: Any, out: Out) => listen(Caller::Thread, dev, handle, out);
    listen_v11(ctx: Any, dev: c_int, handle: Any, out: Out) => listen(Caller::Context(ctx), dev, handle, out);

    connect_v6(dev: c_int, handle: Any, out: Out) => connect(Caller::Thread, dev, handle, out);
    connect_v7(dev: c_int, handle: Any, out: Out, _: Offload) => connect_v6(dev, handle, out);
    connect_v10(dev: c_int, _: *mut ncclNetCommConfig_v10_t, handle: Any, out: Out, _: Offload) => connect_v6(dev, handle, out);
    connect_v11(ctx: Any, dev: c_int, handle: Any, out: Out, _: Offload) => connect(Caller::Context(ctx), dev, handle, out);

    accept_v7(listener: Any, out: Out, _: Offload) => accept(listener, out);

    isend_v6(comm: Any, data: Any, size: c_int, tag: c_int, mhandle: Any, request: Out) => isend(comm, data, size as usize, tag, mhandle, null_mut(), request);
    isend_v9(comm: Any, data: Any, size: usize, tag: c_int, mhandle: Any, request: Out) => isend(comm, data, size, tag, mhandle, null_mut(), request);
    irecv_v9(comm: Any, n: c_int, data: Out, sizes: *mut usize, tags: *mut c_int, mhandles: Out, request: Out) => irecv(comm, n, data, sizes, tags, mhandles, null_mut(), request);
}
