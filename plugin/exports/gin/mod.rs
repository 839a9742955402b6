//! `ncclGinPlugin_v11` to `v13`, `ncclRmaPlugin_v14` and `v15`: one implementation, and what each
//! version does differently.
//!
//! A collComm serves as its own context, whatever the number of streams, because every signal waits
//! for all that its rank has sent before. `ctx` is never dereferenced, since some releases of NCCL
//! pass null or the net plugin's `ctx`.

pub mod connect;
mod data;

use std::ffi::c_int;

use nccl_sys::*;

use self::connect::{
    close_coll, close_listen, connect, create_context, dereg_mr, destroy_context, finalize, init,
    listen, reg_mr,
};
use self::data::{iflush, iget, iput, progress, query_last_error, test};
use crate::boundary::{Any, Out, Table, adapters};
use crate::name::name;
use crate::properties::{devices, get_properties};

/// Exports a table with the members that every version shares, and those given.
macro_rules! table {
    ($symbol:ident: $type:ident { $($member:ident: $function:expr),* $(,)? } $(without $($absent:ident),+)?) => {
        #[unsafe(no_mangle)]
        static $symbol: Table<$type> = Table($type {
            name: name(),
            init: Some(init),
            devices: Some(devices::<NCCL_NET_DEVICE_GIN_PROXY>),
            getProperties: Some(get_properties::<_, NCCL_NET_DEVICE_GIN_PROXY>),
            listen: Some(listen),
            deregMrSym: Some(dereg_mr),
            closeColl: Some(close_coll),
            closeListen: Some(close_listen),
            test: Some(test),
            finalize: Some(finalize),
            $($member: Some($function),)*
            $($($absent: None,)+)?
        });
    };
}

// v11 and v12 leave three members null. NCCL 2.30.3 would put the result of v11's `createContext`
// in the place of the collComm, and gives `queryLastError` an object of its own.
table!(ncclGinPlugin_v11: ncclGin_v11_t {
    connect: connect,
    regMrSym: reg_mr_v11, regMrSymDmaBuf: reg_dmabuf_v11,
    iput: iput_v11, iputSignal: signal_v11, ginProgress: progress,
} without createContext, destroyContext, queryLastError);
table!(ncclGinPlugin_v12: ncclGin_v12_t {
    connect: connect_v12,
    regMrSym: reg_mr_v11, regMrSymDmaBuf: reg_dmabuf_v11,
    iput: iput_v12, iputSignal: signal_v12, ginProgress: progress,
} without createContext, destroyContext, queryLastError);
table!(ncclGinPlugin_v13: ncclGin_v13_t {
    connect: connect,
    createContext: create_context_v13, destroyContext: destroy_context,
    regMrSym: reg_mr_v11, regMrSymDmaBuf: reg_dmabuf_v11,
    iput: iput_v13, iputSignal: signal_v13, iget: iget_v13, iflush: iflush, ginProgress: progress,
} without queryLastError);
table!(ncclRmaPlugin_v14: ncclRma_v14_t {
    connect: connect,
    createContext: create_context_v14, destroyContext: destroy_context,
    regMrSym: reg_mr_v14, regMrSymDmaBuf: reg_dmabuf_v14,
    iput: iput_v13, iputSignal: signal_v14, iget: iget_v13, iflush: iflush,
    rmaProgress: progress, queryLastError: query_last_error,
});
table!(ncclRmaPlugin_v15: ncclRma_v15_t {
    connect: connect,
    createContext: create_context_v14, destroyContext: destroy_context,
    regMrSym: reg_mr_v14, regMrSymDmaBuf: reg_dmabuf_v14,
    iput: iput_v15, iputSignal: signal_v15, iget: iget_v15, iflush: iflush,
    rmaProgress: progress, queryLastError: query_last_error,
});

adapters! {
    // Operations queue without limit, so any depth is served.
    connect_v12(ctx: Any, handles: Out, ranks: c_int, rank: c_int, _streams: c_int, _depth: c_int, listener: Any, out: Out)
        => connect(ctx, handles, ranks, rank, listener, out);
    create_context_v13(comm: Any, _: *mut ncclGinConfig_v13_t, out: Out, _: *mut *mut ncclNetDeviceHandle_v11_t)
        => create_context(comm, out);
    create_context_v14(comm: Any, _: *mut ncclRmaConfig_v14_t, out: Out) => create_context(comm, out);

    // The Gin tables return two handles for a window. NCCL may pass either to an operation, so the
    // two are equal.
    reg_mr_v11(comm: Any, data: Any, size: usize, kind: c_int, flags: u64, out: Out, twin: Out)
        => reg_mr(comm, data, size, kind, None, flags, &[out, twin]);
    reg_mr_v14(comm: Any, data: Any, size: usize, kind: c_int, flags: u64, out: Out)
        => reg_mr(comm, data, size, kind, None, flags, &[out]);
    reg_dmabuf_v11(comm: Any, data: Any, size: usize, kind: c_int, offset: u64, fd: c_int, flags: u64, out: Out, twin: Out)
        => reg_mr(comm, data, size, kind, Some((fd, offset)), flags, &[out, twin]);
    reg_dmabuf_v14(comm: Any, data: Any, size: usize, kind: c_int, offset: u64, fd: c_int, flags: u64, out: Out)
        => reg_mr(comm, data, size, kind, Some((fd, offset)), flags, &[out]);
}

/// Like `adapters!`, for puts and gets. Each takes a comm, the arguments `[before]`, a source, a
/// size, a destination and a rank, the arguments `[after]`, and a request.
macro_rules! operations {
    ($($name:ident[$($before:ty),*][$($after:tt: $type:ty),*] => $call:ident($($extra:expr)?);)*) => {
        adapters! {$(
            $name(
                comm: Any $(, _: $before)*,
                from: u64, source: Any, size: usize, to: u64, destination: Any, rank: u32
                $(, $after: $type)*,
                request: Out
            ) => $call(comm, rank, (source, from), (destination, to), size $(, $extra)?, request);
        )*}
    };
}

// The `c_int` is the number of the stream. The `bool` asks for a strong signal, and `hints` holds
// NCCL's optimisation flags.
operations! {
    iput_v11[][] => iput((None, 0));
    iput_v12[][_: c_int] => iput((None, 0));
    iput_v13[c_int][] => iput((None, 0));
    iput_v15[c_int][hints: u32] => iput((None, hints));

    signal_v11[][at: u64, word: Any, value: u64, op: u32] => iput((Some(((word, at), value, op)), 0));
    signal_v12[][at: u64, word: Any, value: u64, op: u32, _: c_int] => iput((Some(((word, at), value, op)), 0));
    signal_v13[c_int][at: u64, word: Any, value: u64, op: u32] => iput((Some(((word, at), value, op)), 0));
    signal_v14[c_int][at: u64, word: Any, value: u64, op: u32, _: bool] => iput((Some(((word, at), value, op)), 0));
    signal_v15[c_int][at: u64, word: Any, value: u64, op: u32, _: bool, hints: u32] => iput((Some(((word, at), value, op)), hints));

    iget_v13[c_int][] => iget();
    iget_v15[c_int][_: u32] => iget();
}
