//! The profiler callback that plugins are given. It keeps the events of the buffers that a caller
//! has [marked](crate::Region::profiled), and for the others does as NCCL does with no profiler.

use std::ffi::c_int;
use std::ptr::without_provenance_mut;

use nccl_sys::*;
use parking_lot::Mutex;

use crate::opaque::Opaque;

/// NCCL's proxy passes a handle even where no profiler wants an event.
pub(crate) const UNWATCHED: Opaque = without_provenance_mut(usize::MAX);

static EVENTS: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// An event that a plugin has started.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The mark of its buffer.
    pub parent: usize,
    /// What it says of the transfer, if it has the form that NCCL defines for an RDMA NIC.
    pub transfer: Option<ncclProfilerNetIbQp_v1_t>,
    /// How often it has been stopped.
    pub stops: usize,
}

/// Every event of this process so far, oldest first.
pub fn events() -> Vec<Event> {
    EVENTS.lock().clone()
}

/// The callback itself. It aborts on a call that might crash NCCL or a real profiler.
///
/// # Safety
/// `event` is valid, and a start's `data` is what its `id` says.
pub(crate) unsafe extern "C" fn callback(
    event: *mut Opaque,
    kind: c_int,
    parent: Opaque,
    id: i64,
    data: Opaque,
) -> ncclResult_t {
    if parent != UNWATCHED {
        // SAFETY: by the caller's promise.
        unsafe { record(&mut *event, kind, parent, id, data) };
    }
    ncclSuccess
}

#[cold]
unsafe fn record(event: &mut Opaque, kind: c_int, parent: Opaque, id: i64, data: Opaque) {
    let mut events = EVENTS.lock();
    if kind == ncclProfilerNetEventStart {
        assert!(!parent.is_null(), "the plugin started an event with no handle");
        let transfer = (id == NCCL_PROFILER_NET_TYPE_IB | NCCL_PROFILER_NET_IB_VER)
            // SAFETY: by the promise of `callback`'s caller.
            .then(|| unsafe { data.cast::<ncclProfilerNetIbDescr_v1_t>().read() })
            .filter(|description| description.type_ == ncclProfileQp)
            .map(|description| description.qp);
        events.push(Event { parent: parent.addr(), transfer, stops: 0 });
        *event = without_provenance_mut(events.len());
    } else {
        let known = events.get_mut(event.addr().wrapping_sub(1));
        let known = known.expect("the plugin named an event that it had not started");
        known.stops += usize::from(kind != ncclProfilerNetEventUpdate);
    }
}
