//! A plugin's net table of any version, called with the signatures of the newest version.
//!
//! Arguments that a version lacks are dropped and sizes are narrowed to fit; nothing else is
//! checked. The methods are NCCL's members in snake case.
//!
//! # Safety
//! Each pointer given to a method is what NCCL's contract asks for at that place, or else a value
//! that the plugin at hand is known to refuse, such as null.

#![expect(clippy::missing_safety_doc, reason = "the module states it once")]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use nccl_sys::*;

use crate::dispatch::{call, member, table};
pub use crate::opaque::{Opaque, STALE};
pub use crate::version::Version;
use crate::{Error, Result, profiler};

/// The most buffers that NCCL puts in one receive.
pub const MAX_GROUP: usize = 8;

/// Gives [`member`] and [`call`] the list of all versions.
macro_rules! in_every_version {
    ($macro:ident($($before:tt)*) $($after:tt)*) => {
        $macro!($($before)* V6 V7 V8 V9 V10 V11 V12 => $($after)*)
    };
}

table! {
    V6: ncclNet_v6_t,
    V7: ncclNet_v7_t,
    V8: ncclNet_v8_t,
    V9: ncclNet_v9_t,
    V10: ncclNet_v10_t,
    V11: ncclNet_v11_t,
    V12: ncclNet_v12_t,
}

impl Table {
    /// The names of the optional members that this table has filled.
    pub fn optional_members(&self) -> Vec<&'static str> {
        macro_rules! present {
            ($member:ident: $($version:ident)+) => {
                member!(self.$member, |f| $($version)+ => f.map(|_| stringify!($member)); else None)
            };
        }
        let members = [
            member!(self.regMrDmaBuf, |f| f.map(|_| "regMrDmaBuf")),
            present!(getDeviceMr: V7 V8 V9 V10 V11 V12),
            present!(irecvConsumed: V7 V8 V9 V10 V11 V12),
            present!(makeVDevice: V9 V10 V11 V12),
            present!(setNetAttr: V11 V12),
        ];
        members.into_iter().flatten().collect()
    }

    /// `init`. Before v11 it leaves `context` alone.
    pub unsafe fn init(
        &self,
        context: *mut Opaque,
        comm_id: u64,
        config: *mut ncclNetCommConfig_v10_t,
        logger: ncclDebugLogger_t,
    ) -> Result<()> {
        call!(self.init,
            V6 V7 V8 V9 => (logger),
            V10 => (logger, Some(profiler::callback)),
            V11 V12 => (context, comm_id, config, logger, Some(profiler::callback)))
    }

    /// `listen`.
    pub unsafe fn listen(
        &self,
        context: Opaque,
        device: c_int,
        handle: *mut c_void,
        listener: *mut Opaque,
    ) -> Result<()> {
        call!(self.listen,
            V6 V7 V8 V9 V10 => (device, handle, listener),
            V11 V12 => (context, device, handle, listener))
    }

    /// `connect`.
    pub unsafe fn connect(
        &self,
        context: Opaque,
        device: c_int,
        handle: *mut c_void,
        comm: *mut Opaque,
        device_handle: *mut *mut ncclNetDeviceHandle_v7_t,
    ) -> Result<()> {
        call!(self.connect,
            V6 => (device, handle, comm),
            V7 V8 V9 => (device, handle, comm, device_handle),
            V10 => (device, &mut default_config(), handle, comm, device_handle),
            V11 V12 => (context, device, handle, comm, device_handle))
    }

    /// `accept`.
    pub unsafe fn accept(
        &self,
        listener: Opaque,
        comm: *mut Opaque,
        device_handle: *mut *mut ncclNetDeviceHandle_v7_t,
    ) -> Result<()> {
        call!(self.accept,
            V6 => (listener, comm),
            V7 V8 V9 V10 V11 V12 => (listener, comm, device_handle))
    }

    /// `regMr`.
    pub unsafe fn reg_mr(
        &self,
        comm: Opaque,
        data: *mut c_void,
        size: usize,
        kind: c_int,
        mhandle: *mut Opaque,
    ) -> Result<()> {
        call!(self.regMr,
            V6 V7 => (comm, data, narrow(size)?, kind, mhandle),
            V8 V9 V10 V11 V12 => (comm, data, size, kind, mhandle))
    }

    /// `regMrDmaBuf`, with the offset 0 that NCCL always passes.
    pub unsafe fn reg_mr_dma_buf(
        &self,
        comm: Opaque,
        data: *mut c_void,
        size: usize,
        kind: c_int,
        fd: c_int,
        mhandle: *mut Opaque,
    ) -> Result<()> {
        call!(self.regMrDmaBuf(comm, data, size, kind, 0, fd, mhandle))
    }

    /// `deregMr`.
    pub unsafe fn dereg_mr(&self, comm: Opaque, mhandle: Opaque) -> Result<()> {
        call!(self.deregMr(comm, mhandle))
    }

    /// `isend`, with no profiler handle.
    pub unsafe fn isend(
        &self,
        comm: Opaque,
        data: *mut c_void,
        size: usize,
        tag: c_int,
        mhandle: Opaque,
        request: *mut Opaque,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.isend_profiled(comm, data, size, tag, mhandle, null_mut(), request) }
    }

    /// `isend`.
    #[expect(clippy::too_many_arguments, reason = "it mirrors the C function")]
    pub unsafe fn isend_profiled(
        &self,
        comm: Opaque,
        data: *mut c_void,
        size: usize,
        tag: c_int,
        mhandle: Opaque,
        phandle: Opaque,
        request: *mut Opaque,
    ) -> Result<()> {
        call!(self.isend,
            V6 V7 V8 => (comm, data, narrow(size)?, tag, mhandle, request),
            V9 => (comm, data, size, tag, mhandle, request),
            V10 V11 V12 => (comm, data, size, tag, mhandle, phandle, request))
    }

    /// `irecv`, with no profiler handles, as NCCL's bootstrap calls it.
    #[expect(clippy::too_many_arguments, reason = "it mirrors the C function")]
    pub unsafe fn irecv(
        &self,
        comm: Opaque,
        count: c_int,
        data: *mut *mut c_void,
        sizes: *mut usize,
        tags: *mut c_int,
        mhandles: *mut Opaque,
        request: *mut Opaque,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe {
            self.irecv_profiled(comm, count, data, sizes, tags, mhandles, null_mut(), request)
        }
    }

    /// `irecv`. `count` is passed as it is, but before v9 the plugin gets a copy of only the first
    /// [`MAX_GROUP`] sizes, followed by one zero.
    #[expect(clippy::too_many_arguments, reason = "it mirrors the C function")]
    pub unsafe fn irecv_profiled(
        &self,
        comm: Opaque,
        count: c_int,
        data: *mut *mut c_void,
        sizes: *mut usize,
        tags: *mut c_int,
        mhandles: *mut Opaque,
        phandles: *mut Opaque,
        request: *mut Opaque,
    ) -> Result<()> {
        let mut copy = [0; MAX_GROUP + 1];
        let mut ints = null_mut();
        if self.version <= Version::V8 && !sizes.is_null() {
            let given = usize::try_from(count).unwrap_or(0).min(MAX_GROUP);
            for (index, size) in copy[..given].iter_mut().enumerate() {
                // SAFETY: `sizes` has `count` entries.
                *size = narrow(unsafe { *sizes.add(index) })?;
            }
            ints = copy.as_mut_ptr();
        }
        call!(self.irecv,
            V6 V7 V8 => (comm, count, data, ints, tags, mhandles, request),
            V9 => (comm, count, data, sizes, tags, mhandles, request),
            V10 V11 V12 => (comm, count, data, sizes, tags, mhandles, phandles, request))
    }

    /// `iflush`.
    pub unsafe fn iflush(
        &self,
        comm: Opaque,
        count: c_int,
        data: *mut *mut c_void,
        sizes: *mut c_int,
        mhandles: *mut Opaque,
        request: *mut Opaque,
    ) -> Result<()> {
        call!(self.iflush(comm, count, data, sizes, mhandles, request))
    }

    /// `test`.
    pub unsafe fn test(&self, request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Result<()> {
        call!(self.test(request, done, sizes))
    }

    /// `closeSend`.
    pub unsafe fn close_send(&self, comm: Opaque) -> Result<()> {
        call!(self.closeSend(comm))
    }

    /// `closeRecv`.
    pub unsafe fn close_recv(&self, comm: Opaque) -> Result<()> {
        call!(self.closeRecv(comm))
    }

    /// `finalize`. Before v11 it does nothing.
    pub unsafe fn finalize(&self, context: Opaque) -> Result<()> {
        call!(self.finalize, V11 V12 => (context); else Ok(()))
    }

    /// `setNetAttr`. Before v11 it does nothing.
    pub unsafe fn set_net_attr(&self, context: Opaque, hint: *mut ncclNetAttr_v11_t) -> Result<()> {
        call!(self.setNetAttr, V11 V12 => (context, hint); else Ok(()))
    }
}

/// The configuration of a communicator whose user set none.
pub fn default_config() -> ncclNetCommConfig_v10_t {
    ncclNetCommConfig_v10_t { trafficClass: NCCL_NET_TRAFFIC_CLASS_UNDEF }
}

pub(crate) fn narrow(size: usize) -> Result<c_int> {
    size.try_into().map_err(|_| Error::TooLarge(size))
}
