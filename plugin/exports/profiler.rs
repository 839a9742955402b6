//! Events for NCCL's profiler: one for each buffer of a send or receive, from its posting to its end.
//!
//! NCCL passes a callback and handles whether or not a profiler is loaded. The only sign of a
//! profiler is that starting an event yields one. Until that happens, nothing is kept, locked or
//! stopped.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use nccl_sys::{
    NCCL_PROFILER_NET_IB_VER, NCCL_PROFILER_NET_TYPE_IB, ncclProfileQp, ncclProfilerCallback_t,
    ncclProfilerNetEventStart, ncclProfilerNetEventStop, ncclProfilerNetIbDescr_v1_t,
    ncclProfilerNetIbQp_v1_t,
};
use parking_lot::Mutex;
use weft_runtime::{Error, ErrorKind, RequestId, Result};

use crate::session;

const PLUGIN_ID: i64 = NCCL_PROFILER_NET_TYPE_IB | NCCL_PROFILER_NET_IB_VER;
/// libibverbs' numbers for a write with immediate data, and for its arrival.
const OPCODE_SEND: c_int = 1;
const OPCODE_RECEIVE: c_int = 129;

/// With either of these variables set, a communicator's connections may be closed after its
/// profiler has freed its events.
const SHARING: [&str; 2] = ["NCCL_COMM_SPLIT_SHARE_RESOURCES", "NCCL_COMM_SHRINK_SHARE_RESOURCES"];

static CALLBACK: Mutex<ncclProfilerCallback_t> = Mutex::new(None);

/// Uses `callback` for the comms that are made from now on, unless the callback of this release of
/// NCCL would crash.
pub fn use_callback(callback: ncclProfilerCallback_t) -> Result<()> {
    let is_silenced = session::network()?.tuning().silences_profiler();
    *CALLBACK.lock() = callback.filter(|_| !is_silenced);
    Ok(())
}

/// The events of one comm.
pub struct Profile {
    callback: ncclProfilerCallback_t,
    device: c_int,
    opcode: c_int,
    /// A number that no other comm of this process has. Events carry it in the place of a queue
    /// pair's number.
    number: c_int,
    /// Whether `open` holds any event, so that a finished request need not take the lock to find
    /// out.
    is_active: AtomicBool,
    open: Mutex<Vec<(RequestId, *mut c_void)>>,
}

impl Profile {
    pub fn new(device: c_int, is_sender: bool) -> Self {
        static COMMS: AtomicI32 = AtomicI32::new(1);
        Self {
            callback: *CALLBACK.lock(),
            device,
            opcode: if is_sender { OPCODE_SEND } else { OPCODE_RECEIVE },
            number: COMMS.fetch_add(1, Ordering::Relaxed),
            is_active: AtomicBool::new(false),
            open: Mutex::default(),
        }
    }

    /// Starts the event for one buffer of `request`. A send or receive that NCCL must try again
    /// starts no event: NCCL's example profiler has room for eight under a handle, and does not
    /// check.
    ///
    /// # Safety
    /// `parent` is null, or the handle that NCCL gave to the call under way.
    #[inline]
    pub unsafe fn start(&self, request: RequestId, parent: *mut c_void, length: usize) {
        let (false, Some(callback)) = (parent.is_null(), self.callback) else { return };
        let mut description = ncclProfilerNetIbDescr_v1_t {
            type_: ncclProfileQp,
            qp: ncclProfilerNetIbQp_v1_t {
                device: self.device,
                wr_id: request.0.into(),
                opcode: self.opcode,
                qpNum: self.number,
                length,
            },
        };
        let (mut event, description) = (null_mut(), (&raw mut description).cast());
        // SAFETY: the caller vouches for `parent`, and the description has the type that
        // `PLUGIN_ID` names.
        unsafe { callback(&mut event, ncclProfilerNetEventStart, parent, PLUGIN_ID, description) };
        if !event.is_null() {
            self.keep(request, event);
        }
    }

    /// Stops the events of a request that is done.
    #[inline]
    pub fn finish(&self, request: RequestId) {
        if self.is_active.load(Ordering::Relaxed) {
            self.stop(Some(request));
        }
    }

    /// Stops every event of the comm, unless `error` only refuses the arguments of one call.
    #[cold]
    pub fn fail(&self, error: &Error) {
        if error.kind() != ErrorKind::Argument {
            self.stop(None);
        }
    }

    #[cold]
    fn keep(&self, request: RequestId, event: *mut c_void) {
        let mut open = self.open.lock();
        open.push((request, event));
        self.is_active.store(true, Ordering::Relaxed);
    }

    #[cold]
    fn stop(&self, only: Option<RequestId>) {
        let Some(callback) = self.callback else { return };
        let mut open = self.open.lock();
        for (_, mut event) in open.extract_if(.., |(of, _)| only.is_none_or(|it| it == *of)) {
            // SAFETY: the event came from the same callback, and leaves the list here, so it is
            // stopped only once.
            unsafe { callback(&mut event, ncclProfilerNetEventStop, null_mut(), 0, null_mut()) };
        }
        self.is_active.store(!open.is_empty(), Ordering::Relaxed);
    }
}

impl Drop for Profile {
    /// Stops the events that are left, if the profiler is sure to be there still. NCCL joins the
    /// thread that closes a communicator's comms before it finalizes the profiler, unless another
    /// communicator shares that thread.
    fn drop(&mut self) {
        let is_on = |name| std::env::var_os(name).is_some_and(|value| value != "0");
        if *self.is_active.get_mut() && !SHARING.into_iter().any(is_on) {
            self.stop(None);
        }
    }
}
