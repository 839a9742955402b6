//! A Gin or Rma table, whatever its version, behind one set of signatures.
//!
//! Arguments that a version lacks are dropped; nothing else is checked. Where a method takes a
//! `context`, Gin v11 and v12 take the collComm.
//!
//! # Safety
//! As for the [net table](crate::raw).

#![expect(clippy::missing_safety_doc, reason = "the module states it once")]

use std::ffi::{c_int, c_void};
use std::fmt;
use std::ptr::null_mut;
use std::str::FromStr;

use nccl_sys::*;

use super::{Signal, Transfer};
use crate::dispatch::{call, member, table};
use crate::opaque::Opaque;
use crate::{Error, Result};

/// One of the tables that carry GIN's proxy mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Version {
    Gin11 = 11,
    Gin12,
    Gin13,
    Rma14,
    Rma15,
}

impl Version {
    /// Every table, oldest first.
    pub const ALL: [Self; 5] = [Self::Gin11, Self::Gin12, Self::Gin13, Self::Rma14, Self::Rma15];

    /// The name under which a plugin exports this table.
    pub fn symbol(self) -> String {
        format!("nccl{}Plugin_v{}", self.family(), self as u8)
    }

    /// Whether it has `iget`, `iflush`, and contexts that are not the collComm.
    pub fn has_get(self) -> bool {
        self > Self::Gin12
    }

    /// The net table whose struct of properties this one fills.
    pub fn properties_layout(self) -> crate::Version {
        if self <= Self::Gin12 { crate::Version::V11 } else { crate::Version::V12 }
    }

    fn family(self) -> &'static str {
        if self < Self::Rma14 { "Gin" } else { "Rma" }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} v{}", self.family(), *self as u8)
    }
}

impl FromStr for Version {
    type Err = &'static str;

    /// Reads `14` or `v14`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.strip_prefix('v').unwrap_or(text).parse();
        let found = Self::ALL.into_iter().find(|version| number == Ok(*version as u8));
        found.ok_or("the tables are 11 to 13 (Gin), and 14 and 15 (Rma)")
    }
}

/// Gives [`member`] and [`call`] the list of all versions.
macro_rules! in_every_version {
    ($macro:ident($($before:tt)*) $($after:tt)*) => {
        $macro!($($before)* Gin11 Gin12 Gin13 Rma14 Rma15 => $($after)*)
    };
}

/// The memory that a rank brings to a window.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The first byte.
    pub data: *mut c_void,
    /// In bytes.
    pub size: usize,
    /// `NCCL_PTR_HOST` or `NCCL_PTR_CUDA`.
    pub kind: c_int,
    /// Bits of `NCCL_NET_MR_FLAG_*`.
    pub flags: u64,
    /// A DMA-BUF that starts at `data`.
    pub fd: Option<c_int>,
}

table! {
    Gin11: ncclGin_v11_t,
    Gin12: ncclGin_v12_t,
    Gin13: ncclGin_v13_t,
    Rma14: ncclRma_v14_t,
    Rma15: ncclRma_v15_t,
}

impl Table {
    /// The names of the members that this table has filled, among those that some release of NCCL
    /// allows to be NULL.
    pub fn optional_members(&self) -> Vec<&'static str> {
        let members = [
            member!(self.createContext, |f| f.map(|_| "createContext")),
            member!(self.destroyContext, |f| f.map(|_| "destroyContext")),
            member!(self.queryLastError, |f| f.map(|_| "queryLastError")),
        ];
        members.into_iter().flatten().collect()
    }

    /// `init`.
    pub unsafe fn init(
        &self,
        ctx: *mut Opaque,
        comm_id: u64,
        log: ncclDebugLogger_t,
    ) -> Result<()> {
        call!(self.init(ctx, comm_id, log))
    }

    /// `listen`.
    pub unsafe fn listen(
        &self,
        ctx: Opaque,
        device: c_int,
        handle: *mut c_void,
        listener: *mut Opaque,
    ) -> Result<()> {
        call!(self.listen(ctx, device, handle, listener))
    }

    /// `connect`.
    pub unsafe fn connect(
        &self,
        ctx: Opaque,
        handles: *mut *mut c_void,
        ranks: c_int,
        rank: c_int,
        listener: Opaque,
        comm: *mut Opaque,
    ) -> Result<()> {
        const STREAMS: c_int = 4;
        const QUEUE_DEPTH: c_int = 1024;
        call!(self.connect,
            Gin11 Gin13 Rma14 Rma15 => (ctx, handles, ranks, rank, listener, comm),
            Gin12 => (ctx, handles, ranks, rank, STREAMS, QUEUE_DEPTH, listener, comm))
    }

    /// `createContext`, with only the number of streams set. Proxy mode does not use it in Gin v11
    /// and v12.
    pub unsafe fn create_context(
        &self,
        comm: Opaque,
        streams: c_int,
        context: *mut Opaque,
    ) -> Result<()> {
        // An unset traffic class is negative, and not always -1.
        const UNSET: c_int = c_int::MIN;
        let mut gin =
            ncclGinConfig_v13_t { nContexts: streams, trafficClass: UNSET, ..Default::default() };
        let mut rma =
            ncclRmaConfig_v14_t { nContexts: streams, trafficClass: UNSET, rankStride: 1 };
        call!(self.createContext,
            Gin13 => (comm, &mut gin, context, null_mut()),
            Rma14 Rma15 => (comm, &mut rma, context);
            else Err(Error::NoMember("createContext")))
    }

    /// `regMrSym`, or `regMrSymDmaBuf` if there is an `fd`. The Rma tables have no `gin_handle`.
    pub unsafe fn reg_mr_sym(
        &self,
        comm: Opaque,
        offer: Offer,
        mhandle: *mut Opaque,
        gin_handle: *mut Opaque,
    ) -> Result<()> {
        let Offer { data, size, kind, flags, fd } = offer;
        match fd {
            None => call!(self.regMrSym,
                Gin11 Gin12 Gin13 => (comm, data, size, kind, flags, mhandle, gin_handle),
                Rma14 Rma15 => (comm, data, size, kind, flags, mhandle)),
            Some(fd) => call!(self.regMrSymDmaBuf,
                Gin11 Gin12 Gin13 => (comm, data, size, kind, 0, fd, flags, mhandle, gin_handle),
                Rma14 Rma15 => (comm, data, size, kind, 0, fd, flags, mhandle)),
        }
    }

    /// `deregMrSym`.
    pub unsafe fn dereg_mr_sym(&self, comm: Opaque, mhandle: Opaque) -> Result<()> {
        call!(self.deregMrSym(comm, mhandle))
    }

    /// `iput`.
    pub unsafe fn iput(
        &self,
        context: Opaque,
        stream: c_int,
        put: Transfer<'_>,
        request: *mut Opaque,
    ) -> Result<()> {
        let Transfer { local: from, remote: to, size, rank, .. } = put;
        call!(self.iput,
            Gin11 => (context, from.offset, from.handle, size, to.offset, to.handle, rank, request),
            Gin12 => (context, from.offset, from.handle, size, to.offset, to.handle, rank, stream,
                request),
            Gin13 Rma14 => (context, stream, from.offset, from.handle, size, to.offset, to.handle,
                rank, request),
            Rma15 => (context, stream, from.offset, from.handle, size, to.offset, to.handle, rank,
                opt_flags(put), request))
    }

    /// `iputSignal`.
    pub unsafe fn iput_signal(
        &self,
        context: Opaque,
        stream: c_int,
        put: Transfer<'_>,
        signal: Signal<'_>,
        request: *mut Opaque,
    ) -> Result<()> {
        let Transfer { local: from, remote: to, size, rank, .. } = put;
        let Signal { place: word, op, value, is_strong } = signal;
        call!(self.iputSignal,
            Gin11 => (context, from.offset, from.handle, size, to.offset, to.handle, rank,
                word.offset, word.handle, value, op, request),
            Gin12 => (context, from.offset, from.handle, size, to.offset, to.handle, rank,
                word.offset, word.handle, value, op, stream, request),
            Gin13 => (context, stream, from.offset, from.handle, size, to.offset, to.handle, rank,
                word.offset, word.handle, value, op, request),
            Rma14 => (context, stream, from.offset, from.handle, size, to.offset, to.handle, rank,
                word.offset, word.handle, value, op, is_strong, request),
            Rma15 => (context, stream, from.offset, from.handle, size, to.offset, to.handle, rank,
                word.offset, word.handle, value, op, is_strong, opt_flags(put), request))
    }

    /// `iget`.
    pub unsafe fn iget(
        &self,
        context: Opaque,
        stream: c_int,
        get: Transfer<'_>,
        request: *mut Opaque,
    ) -> Result<()> {
        let Transfer { remote: from, local: to, size, rank, .. } = get;
        call!(self.iget,
            Gin13 Rma14 => (context, stream, from.offset, from.handle, size, to.offset, to.handle,
                rank, request),
            Rma15 => (context, stream, from.offset, from.handle, size, to.offset, to.handle, rank,
                opt_flags(get), request);
            else Err(Error::NoMember("iget")))
    }

    /// `iflush`.
    pub unsafe fn iflush(
        &self,
        context: Opaque,
        stream: c_int,
        mhandle: Opaque,
        rank: u32,
        request: *mut Opaque,
    ) -> Result<()> {
        call!(self.iflush, Gin13 Rma14 Rma15 => (context, stream, mhandle, rank, request);
            else Err(Error::NoMember("iflush")))
    }

    /// `test`.
    pub unsafe fn test(&self, comm: Opaque, request: Opaque, done: *mut c_int) -> Result<()> {
        call!(self.test(comm, request, done))
    }

    /// `ginProgress` or `rmaProgress`.
    pub unsafe fn progress(&self, context: Opaque) -> Result<()> {
        call!(self.ginProgress, Gin11 Gin12 Gin13 => (context);
            else call!(self.rmaProgress, Rma14 Rma15 => (context); else Ok(())))
    }

    /// `queryLastError`.
    pub unsafe fn query_last_error(&self, context: Opaque, has_error: *mut bool) -> Result<()> {
        call!(self.queryLastError(context, has_error))
    }

    /// `destroyContext`.
    pub unsafe fn destroy_context(&self, context: Opaque) -> Result<()> {
        call!(self.destroyContext(context))
    }

    /// `closeColl`.
    pub unsafe fn close_coll(&self, comm: Opaque) -> Result<()> {
        call!(self.closeColl(comm))
    }

    /// `finalize`.
    pub unsafe fn finalize(&self, ctx: Opaque) -> Result<()> {
        call!(self.finalize(ctx))
    }
}

fn opt_flags(transfer: Transfer<'_>) -> u32 {
    if transfer.aggregates { ncclRmaOptFlagsAggregateRequests } else { ncclRmaOptFlagsDefault }
}
