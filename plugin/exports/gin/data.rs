//! The entry points for GIN's puts, gets and signals.

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_sys::{
    NCCL_NET_SIGNAL_OP_ADD, NCCL_NET_SIGNAL_OP_INC, ncclResult_t, ncclRmaOptFlagsAggregateRequests,
};
use weft_runtime::gin::{Place, Signal};
use weft_runtime::{Error, Result};

use crate::boundary::{Any, Out, guard, null, out};
use crate::handles;

/// A window's handle, and an offset into it.
type Spot = (Any, u64);

fn place((handle, offset): Spot) -> Place {
    Place { window: handles::window(handle), offset }
}

fn signal((at, value, operation): (Spot, u64, u32)) -> Result<Signal> {
    match operation {
        NCCL_NET_SIGNAL_OP_INC => Ok(Signal { at: place(at), value: 1 }),
        NCCL_NET_SIGNAL_OP_ADD => Ok(Signal { at: place(at), value }),
        _ => Err(Error::argument(format_args!("{operation} is not a signal operation"))),
    }
}

pub unsafe fn iput(
    comm: Any,
    rank: u32,
    from: Spot,
    to: Spot,
    size: usize,
    (then, hints): (Option<(Spot, u64, u32)>, u32),
    request: Out,
) -> ncclResult_t {
    guard("iput", || {
        // SAFETY: NCCL passes null or a valid out-parameter, and a comm that is still open.
        let (request, comm) =
            unsafe { (out("request", request, null_mut())?, handles::group(comm)?) };
        let number = comm.put(
            rank as usize,
            place(from),
            place(to),
            size as u64,
            then.map(signal).transpose()?,
            hints & ncclRmaOptFlagsAggregateRequests != 0,
        )?;
        *request = handles::give_number(number);
        Ok(())
    })
}

pub unsafe fn iget(
    comm: Any,
    rank: u32,
    from: Spot,
    to: Spot,
    size: usize,
    request: Out,
) -> ncclResult_t {
    guard("iget", || {
        // SAFETY: NCCL passes null or a valid out-parameter, and a comm that is still open.
        let (request, comm) =
            unsafe { (out("request", request, null_mut())?, handles::group(comm)?) };
        *request =
            handles::give_number(comm.get(rank as usize, place(from), place(to), size as u64)?);
        Ok(())
    })
}

/// A get is visible to the GPU by the time that it is done, so a flush never has anything to wait
/// for.
pub unsafe extern "C" fn iflush(
    comm: Any,
    _stream: c_int,
    _mhandle: Any,
    _rank: u32,
    request: Out,
) -> ncclResult_t {
    guard("GIN iflush", || {
        // SAFETY: NCCL passes null or a valid out-parameter, and a comm that is still open.
        unsafe { out("request", request, null_mut()).and(handles::group(comm)) }?.check()
    })
}

pub unsafe extern "C" fn test(comm: Any, request: Any, done: *mut c_int) -> ncclResult_t {
    guard("GIN test", || {
        // SAFETY: NCCL passes null or a valid out-parameter, and a comm that is still open.
        let (done, comm) = unsafe { (out("done", done, 0)?, handles::group(comm)?) };
        *done = comm.test(handles::number(request).ok_or_else(|| null("request"))?)?.into();
        Ok(())
    })
}

pub unsafe extern "C" fn progress(comm: Any) -> ncclResult_t {
    // SAFETY: NCCL passes a comm that is still open.
    guard("GIN progress", || unsafe { handles::group(comm) }?.progress())
}

pub unsafe extern "C" fn query_last_error(comm: Any, has_error: *mut bool) -> ncclResult_t {
    guard("queryLastError", || {
        // SAFETY: NCCL passes null or a valid out-parameter, and a comm that is still open.
        let (has_error, comm) =
            unsafe { (out("hasError", has_error, false)?, handles::group(comm)?) };
        *has_error = comm
            .check()
            .inspect_err(|error| crate::boundary::warn("queryLastError", error))
            .is_err();
        Ok(())
    })
}
